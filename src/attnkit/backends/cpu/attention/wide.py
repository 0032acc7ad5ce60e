"""The wide engine: query rows in the lanes, for prefill and MLA decode.

Keys and values are decoded a few dozen at a time, and then serve every panel of the block's rows.
"""

from attnkit.backends.cpu.attention.operands import fetch_keys_and_values, fetch_query_strips
from attnkit.backends.cpu.attention.records import Call, Partial, Workspace
from attnkit.backends.cpu.attention.rows import row_count
from attnkit.backends.cpu.attention.scores import modify_scores
from attnkit.backends.cpu.attention.softmax import reset, weigh
from attnkit.backends.cpu.attention.tokens import expect_keys, expect_values
from attnkit.backends.cpu.attention.weights import encode_weights
from attnkit.backends.cpu.prefetch import fetch, forget
from attnkit.backends.cpu.simd.products import Product, steps_per_lane
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.backends.cpu.simd.wide_tiles import KEY_STEP, add_values, panel_strips, score_keys
from attnkit.backends.cpu.slabs import pitch_of, transpose_strips
from attnkit.planner.records import Block
from attnkit.planner.visibility import hull
from attnkit.runtime.instructions import ceil_div, invoke
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats

_CHUNKS_AT_ONCE = 8  # longer sums lose accuracy, and their queries leave the first-level cache


@step
def attend_wide(
    call: Call, block: Block, start: int, stop: int, work: Workspace, state: Partial, product: Product
) -> None:
    rows = row_count(block)
    pitch, strips = pitch_of(rows), ceil_div(rows, LANES)
    chunks = fetch_query_strips(call, block, work, product)
    reset(state, rows, call.v.channels)

    while start < stop:
        end = min(start + call.keys_at_once, stop)
        values = fetch_keys_and_values(call, block, start, end, work, product)
        forget(work.ahead)
        expect_keys(call, block, end, min(end + call.keys_at_once, stop), work.ahead)
        expect_values(call, block, end, min(end + call.keys_at_once, stop), work.ahead)
        ahead = ceil_div(work.ahead.queued, ceil_div(strips, panel_strips()))
        strip, width = 0, panel_strips()
        while strip < strips:
            while strip + width > strips:
                width >>= 1
            _attend_panel(call, block, strip, width, start, end, chunks, pitch, values, ahead, work, state, product)
            strip += width
        start = end
    transpose_strips(state.sums, pitch, rows, ceil_div(call.v.channels, LANES))


@step
def _attend_panel(
    call: Call,
    block: Block,
    strip: int,
    strips: int,
    start: int,
    end: int,
    chunks: int,
    pitch: int,
    values: Floats,
    ahead: int,
    work: Workspace,
    state: Partial,
    product: Product,
) -> None:
    """Of the decoded keys `start` to `end`, take those that the panel sees. Prefetch `ahead` bytes on the way."""
    first, last = 0, 0
    for index in range(strip, strip + strips):
        first, last = hull(first, last, work.rows.some_first[index], work.rows.some_end[index])
    skipped = max(first - start, 0) & -KEY_STEP
    count = min(last, end) - start - skipped
    if count <= 0:
        return
    row, width, key_pitch = strip * LANES, strips * LANES, pitch_of(call.keys_at_once)
    value_chunks = ceil_div(call.v.channels, LANES)
    ahead = ceil_div(ahead, ceil_div(count, LANES) * ceil_div(chunks, _CHUNKS_AT_ONCE) + value_chunks)

    chunk, coded = 0, ceil_div(call.k.channels, LANES) if call.dequantise.scores else 0
    while chunk < chunks:
        depth = chunks if product.is_integer else min((coded if chunk < coded else chunks) - chunk, _CHUNKS_AT_ONCE)
        queries = (work.queries + (chunk * pitch + row * LANES), pitch, work.offset_terms + row)
        for key in range(0, count, LANES):
            fetch(work.ahead, ahead)
            keys, scores = work.keys + (chunk * key_pitch + (skipped + key) * LANES), work.scores + key * width
            score_keys(scores, chunk, keys, key_pitch, count - key, queries, strips, depth, call.scale, product)
        chunk += depth
        if chunk == coded:  # before any rotary part, which has no scales
            invoke(call.dequantise.scores, call, block, work, row, width, start + skipped, count)
    for lane in range(0, width, LANES):
        modify_scores(call, work, row + lane, work.scores + lane, width, start + skipped, count)
        largest = weigh(state, work, row + lane, work.scores + lane, width, count, product)
        if product.is_integer:
            encode_weights(call, work, row + lane, work.scores + lane, width, count, largest, product)
    if call.dequantise.weights and not product.is_integer:
        invoke(call.dequantise.weights, call, block, work, row, width, start + skipped, count)
    values += skipped // steps_per_lane(product) * LANES
    weights = (work.scores, work.weight_steps + row)
    for chunk in range(value_chunks):
        fetch(work.ahead, ahead)
        sums, channels = state.sums + (chunk * pitch + row * LANES), call.v.channels - chunk * LANES
        add_values(sums, work.rescale + row, values + chunk * key_pitch, channels, weights, count, strips, product)
