"""Puts queries, keys and values into the slabs that the wide engine's products read."""

from attnkit.backends.cpu.attention.records import Call, Scales, Workspace
from attnkit.backends.cpu.attention.rows import fetch_queries, row_count
from attnkit.backends.cpu.attention.tokens import decode_tokens, keys_of, locate_tokens, values_inside_keys, values_of
from attnkit.backends.cpu.simd.integers import unsigned_offset
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.products import Product, fold, steps_per_lane
from attnkit.backends.cpu.simd.shuffles import lane_sum
from attnkit.backends.cpu.simd.vector import LANES, splat
from attnkit.backends.cpu.simd.wide_tiles import KEY_STEP
from attnkit.backends.cpu.slabs import clear_rows, pitch_of, transpose_strips
from attnkit.planner.records import Block
from attnkit.runtime.instructions import ceil_div, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import Strided


@step
def fetch_query_strips(call: Call, block: Block, work: Workspace, product: Product) -> int:
    """With rows in the lanes. Returns how many chunks deep the products with keys are."""
    rows, chunks = round_up(row_count(block), LANES), _key_chunks(call)
    pitch = pitch_of(rows)
    fetch_queries(call, block, work, rows, pitch)
    for row in range(rows if product.is_integer and unsigned_offset() else 0):
        total = splat(0.0)
        for chunk in range(chunks):
            total += load(work.queries + (chunk * pitch + row * LANES))
        work.offset_terms[row] = lane_sum(total) * unsigned_offset()
    if steps_per_lane(product) > 1:
        chunks = _fold_channels(work.queries, pitch, rows, chunks, 0, product)
    transpose_strips(work.queries, pitch, rows, chunks)
    return chunks


@step
def fetch_keys_and_values(call: Call, block: Block, start: int, end: int, work: Workspace, product: Product) -> Floats:
    """Returns the slab of the values, which may be that of the keys."""
    pitch, count, steps = pitch_of(call.keys_at_once), round_up(end - start, KEY_STEP), steps_per_lane(product)
    _decode(call, keys_of(call, block), call.k_scales, block, start, end, work, work.keys)
    if call.k_rope.address:
        rotary = work.keys + ceil_div(call.k.channels, LANES) * pitch
        _decode(call, call.k_rope, call.no_scales, block, start, end, work, rotary)
    values = work.keys
    if not values_inside_keys(call, block):
        values = work.values
        _decode(call, values_of(call, block), call.v_scales, block, start, end, work, values)
    if steps == 1:
        return values
    for chunk in range(ceil_div(call.v.channels, LANES)):
        for line in range(count // steps):
            source = values + (chunk * pitch + line * steps * LANES)
            store(work.values + (chunk * pitch + line * LANES), fold(source, LANES, steps, 0, product))
    _fold_channels(work.keys, pitch, count, _key_chunks(call), unsigned_offset(), product)
    return work.values


@step
def _decode(
    call: Call, view: Strided, scales: Scales, block: Block, start: int, end: int, work: Workspace, slab: Floats
) -> None:
    pitch, count = pitch_of(call.keys_at_once), end - start
    locate_tokens(call, view, block, start, end, work.addresses)
    decode_tokens(call, view, scales, block, 0, start, count, work, slab)
    clear_rows(slab + count * LANES, pitch, round_up(count, KEY_STEP) - count, view.channels)  # 0 * NaN is NaN


@step
def _key_chunks(call: Call) -> int:
    return ceil_div(call.k.channels, LANES) + ceil_div(call.k_rope.channels, LANES)


@step
def _fold_channels(slab: Floats, pitch: int, rows: int, chunks: int, offset: int, product: Product) -> int:
    """Fold each few chunks into one, in place. Returns how many are left."""
    steps = steps_per_lane(product)
    for chunk in range(0, chunks, steps):
        for row in range(rows):
            folded = fold(slab + (chunk * pitch + row * LANES), pitch, chunks - chunk, offset, product)
            store(slab + (chunk // steps * pitch + row * LANES), folded)
    return ceil_div(chunks, steps)
