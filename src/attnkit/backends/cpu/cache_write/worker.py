"""What each thread does: it takes a run of tokens at a time, and moves each through a slab into its slot."""

from attnkit.backends.cpu.cache_write.records import Call, Transfer
from attnkit.backends.cpu.simd.memory import load, staging, store
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.backends.cpu.slabs import chunk_table, clear_rows, pitch_of
from attnkit.problem.element import Element
from attnkit.problem.quantisation import Varies
from attnkit.runtime.float_mode import flush_denormals, set_float_mode
from attnkit.runtime.instructions import address_of, ceil_div, fetch_add, floats_at, ints_at, invoke, pointer
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.strided import Strided, channel_offset, row_address

RUN_TOKENS = 32


@step
def write_places(call: Call) -> None:
    mode = flush_denormals()
    slab = floats_at(call.workspaces + fetch_add(call.workers_arrived, 1) * call.workspace_bytes)
    rows = ints_at(address_of(slab + 3 * call.slab_floats))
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
        _read_heads(call, scales.scale, 0, channels, rows, slab + call.slab_floats)
        if scales.offset.address:
            _read_heads(call, scales.offset, 0, channels, rows, slab + 2 * call.slab_floats)
        else:
            clear_rows(slab + 2 * call.slab_floats, pitch_of(call.heads), call.heads, channels)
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


@step
def encode_cache_rows(view: Strided, rows: Ints, count: int, slab: Floats, pitch: int, element: Element) -> None:
    """`encode_rows` for a tensor whose channels may be in groups, or packed."""
    stride, channels, rounded = view.channel_stride, view.channels, staging(element)
    chunks, whole = ceil_div(channels, LANES), channels // LANES if stride == element.size else 0
    offsets = chunk_table()
    for chunk in range(chunks):
        offsets[chunk] = channel_offset(view, chunk * LANES)
    for row in range(count):
        source, target = slab + row * LANES, rows[row]
        for chunk in range(whole):
            store(pointer(target + offsets[chunk], element), load(source + chunk * pitch))
        for chunk in range(whole, chunks):
            store(rounded, load(source + chunk * pitch))
            for item in range(min(LANES, channels - chunk * LANES) // element.per_item):
                pointer(target + offsets[chunk] + item * stride, element)[0] = rounded[item]
