"""What each thread does: it takes a run of tokens at a time, and moves each through a slab into its slot."""

from attnkit.backends.cpu.cache_write.records import Call, Transfer
from attnkit.backends.cpu.panels import clear_rows, pitch_of
from attnkit.problem.view import Varies
from attnkit.runtime.instructions import (
    address_of,
    fetch_add,
    floats_at,
    flush_denormals,
    ints_at,
    invoke,
    set_float_mode,
)
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.strided import Strided, row_address

RUN_TOKENS = 32


@step
def write_places(call: Call) -> None:
    mode = flush_denormals()
    slab = floats_at(call.workspaces + fetch_add(call.workers_arrived, 1) * call.workspace_bytes)
    rows = ints_at(address_of(slab + 3 * call.panel_floats))
    first = fetch_add(call.places_taken, RUN_TOKENS)
    while first < call.place_count:
        for index in range(call.transfer_count):
            _write_run(call, call.transfers[index], first, min(first + RUN_TOKENS, call.place_count), slab, rows)
        first = fetch_add(call.places_taken, RUN_TOKENS)
    set_float_mode(mode)


@step
def _write_run(call: Call, transfer: Transfer, first: int, stop: int, slab: Floats, rows: Ints) -> None:
    scales, cache, channels = transfer.scales, transfer.cache, transfer.tokens.channels
    if scales.varies == Varies.BY_CHANNEL:
        _read_heads(call, scales.scale, 0, channels, rows, slab + call.panel_floats)
        if scales.offset.address:
            _read_heads(call, scales.offset, 0, channels, rows, slab + 2 * call.panel_floats)
        else:
            clear_rows(slab + 2 * call.panel_floats, pitch_of(call.heads), call.heads, channels)
    for index in range(first, stop):
        place = call.places[index]
        _read_heads(call, transfer.tokens, place.token, channels, rows, slab)
        if transfer.quantise:
            invoke(transfer.quantise, call, transfer, place, slab)
        _locate_heads(call, cache, place.page, place.offset, rows)
        invoke(cache.stage, cache, rows, call.heads, slab, pitch_of(call.heads))


@step
def _locate_heads(call: Call, view: Strided, outer: int, token: int, rows: Ints) -> None:
    for head in range(call.heads):
        rows[head] = row_address(view, outer, head, token)


@step
def _read_heads(call: Call, view: Strided, token: int, channels: int, rows: Ints, slab: Floats) -> None:
    _locate_heads(call, view, 0, token, rows)
    invoke(view.stage, view, rows, call.heads, 0, channels, slab, pitch_of(call.heads))
