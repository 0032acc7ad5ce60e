"""Puts queries, keys and values into the slabs that the wide engine's products read."""

from typing import Any

from attnkit.backends.cpu.attention.records import Call, QuantisationRecord, Workspace
from attnkit.backends.cpu.attention.rows import fetch_queries
from attnkit.backends.cpu.attention.tokens import decode_tokens, keys_of, locate_tokens, values_inside_keys, values_of
from attnkit.backends.cpu.panels import clear_rows, pitch_of, transpose_blocks
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.simd.integers import unsigned_offset
from attnkit.backends.cpu.simd.memory import load
from attnkit.backends.cpu.simd.products import (
    Product,
    as_factors,
    interleave_rows,
    make_unsigned,
    steps_per_lane,
    store_factors,
)
from attnkit.backends.cpu.simd.vector import LANES, lane_sum, splat
from attnkit.backends.cpu.simd.wide_tiles import KEY_STEP
from attnkit.runtime.instructions import ceil_div, round_up
from attnkit.runtime.language import step
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer


@step
def key_channels(call: Call) -> int:
    """In a slab, where a rotary part starts a chunk of its own."""
    return round_up(call.k.channels, LANES) + call.k_rope.channels if call.k_rope.channels else call.k.channels


@step
def key_chunks(call: Call) -> int:
    return ceil_div(key_channels(call), LANES)


@step
def fetch_query_strips(call: Call, block: Block, work: Workspace, product: Product) -> None:
    """With rows in the lanes, and as many neighbouring channels in each as the product takes at once."""
    rows, chunks, steps = round_up(row_count(block), LANES), key_chunks(call), steps_per_lane(product)
    pitch = pitch_of(rows)
    fetch_queries(call, block, work, rows, pitch)
    for row in range(rows if product.is_integer and unsigned_offset() else 0):
        total = splat(0.0)
        for chunk in range(chunks):
            total += load(work.queries + (chunk * pitch + row * LANES))
        work.offset_terms[row] = lane_sum(total) * unsigned_offset()
    for chunk in range(chunks if steps > 1 else 0):
        for row in range(rows):
            line = as_factors(work.queries + (chunk // steps * pitch + row * LANES), product)
            store_factors(line + chunk % steps * LANES, load(work.queries + (chunk * pitch + row * LANES)))
    transpose_blocks(work.queries, pitch, rows, ceil_div(chunks, steps))


@step
def fetch_keys_and_values(
    call: Call, block: Block, start: int, end: int, work: Workspace, product: Product
) -> Pointer[Any]:
    """Returns the slab of the values, which may be that of the keys."""
    pitch, count, steps = pitch_of(call.keys_at_once), round_up(end - start, KEY_STEP), steps_per_lane(product)
    keys, values = as_factors(work.keys, product), as_factors(work.values, product)
    _decode(call, keys_of(call, block), call.k_scales, block, start, end, work, keys)
    if call.k_rope.address:
        rotary = keys + ceil_div(call.k.channels, LANES) * pitch
        _decode(call, call.k_rope, call.no_scales, block, start, end, work, rotary)
    rows_of_values = keys
    if not values_inside_keys(call, block):
        rows_of_values = values
        _decode(call, values_of(call, block), call.v_scales, block, start, end, work, values)
    if steps == 1:
        return rows_of_values
    for chunk in range(ceil_div(call.v.channels, LANES)):
        for at in range(chunk * pitch, chunk * pitch + count * LANES, steps * LANES):
            interleave_rows(values + at, rows_of_values + at)
    for chunk in range(key_chunks(call) if product.is_integer and unsigned_offset() else 0):
        for at in range(chunk * pitch, chunk * pitch + count * LANES, steps * LANES):
            make_unsigned(keys + at)
    return values


@step
def _decode(
    call: Call,
    view: Strided,
    scales: QuantisationRecord,
    block: Block,
    start: int,
    end: int,
    work: Workspace,
    slab: Pointer[Any],
) -> None:
    pitch, count = pitch_of(call.keys_at_once), end - start
    locate_tokens(call, view, block, start, end, work.addresses)
    decode_tokens(call, view, scales, block, 0, start, count, work, slab)
    clear_rows(slab + count * LANES, pitch, round_up(count, KEY_STEP) - count, view.channels)  # 0 * NaN is NaN
