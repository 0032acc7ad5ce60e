"""The wide engine: query rows in the lanes, for prefill and MLA decode.

Keys and values are decoded a few dozen at a time, and then serve every panel of the block's rows.
"""

from typing import Any

from attnkit.backends.cpu.attention.lookahead import expect_after
from attnkit.backends.cpu.attention.operands import fetch_keys_and_values, fetch_query_strips, key_channels, key_chunks
from attnkit.backends.cpu.attention.records import Call, PartialResult, Rows, Workspace
from attnkit.backends.cpu.attention.scores import modify_scores
from attnkit.backends.cpu.attention.softmax import reset, weigh
from attnkit.backends.cpu.attention.weights import encode_weights
from attnkit.backends.cpu.panels import pitch_of, transpose_blocks
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.planner.visibility import hull
from attnkit.backends.cpu.prefetch import fetch
from attnkit.backends.cpu.simd.products import Product, as_factors, steps_per_lane
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.backends.cpu.simd.wide_tiles import KEY_STEP, add_values, panel_strips, score_keys
from attnkit.runtime.instructions import ceil_div, invoke, local, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import CACHE_LINE, Record, record
from attnkit.runtime.values import Pointer

_SQUARES_AT_ONCE = 8  # longer sums lose accuracy, and their queries leave the first-level cache


@record
class _Panel(Record):
    """`width` rows from `row` on, and the `count` keys from `start` on that any of them sees."""

    row: int
    width: int
    start: int
    count: int
    skipped: int
    """The decoded keys before those."""
    ahead: int
    """The bytes to prefetch before each 16 lines of a product."""


@step
def attend_wide(
    call: Call, block: Block, start: int, stop: int, work: Workspace, state: PartialResult, product: Product
) -> None:
    rows, panel = round_up(row_count(block), LANES), local(_Panel)
    passes, value_chunks = ceil_div(key_chunks(call), _chunks_at_once(call, product)), ceil_div(call.v.channels, LANES)
    fetch_query_strips(call, block, work, product)
    reset(state, rows, call.v.channels)

    while start < stop:
        end = min(start + call.keys_at_once, stop)
        values = fetch_keys_and_values(call, block, start, end, work, product)
        expect_after(call, block, end, stop, work)
        panel.row, panel.width = 0, panel_strips() * LANES
        share = ceil_div(work.ahead.queued, ceil_div(rows, panel.width))
        while panel.row < rows:
            while panel.row + panel.width > rows:
                panel.width //= 2
            _find_keys(panel, work.rows, start, end)
            if panel.count > 0:
                pauses = ceil_div(panel.count, LANES) * passes + value_chunks
                panel.ahead = round_up(ceil_div(share, pauses), CACHE_LINE)
                _score(call, block, panel, work, product)
                _weigh(call, block, panel, work, state, product)
                _add_values(call, block, panel, values, work, state, product)
            panel.row += panel.width
        start = end
    transpose_blocks(state.acc, pitch_of(rows), rows, value_chunks)


@step
def _find_keys(panel: _Panel, rows: Rows, start: int, end: int) -> None:
    """Among the decoded ones, `start` to `end`."""
    first, last = 0, 0
    for strip in range(panel.row // LANES, (panel.row + panel.width) // LANES):
        first, last = hull(first, last, rows.some_first[strip], rows.some_end[strip])
    panel.skipped = max(first - start, 0) & -KEY_STEP
    panel.start = start + panel.skipped
    panel.count = min(last, end) - panel.start


@step
def _chunks_at_once(call: Call, product: Product) -> int:
    return key_chunks(call) if product.is_integer else _SQUARES_AT_ONCE * steps_per_lane(product)


@step
def _score(call: Call, block: Block, panel: _Panel, work: Workspace, product: Product) -> None:
    """Into `work.scores`, a few chunks of the channels at a time."""
    pitch, key_pitch, strips = pitch_of(row_count(block)), pitch_of(call.keys_at_once), panel.width // LANES
    chunk, chunks, coded = 0, key_chunks(call), ceil_div(call.k.channels, LANES) if call.dequantise.scores else 0
    while chunk < chunks:
        depth = min((coded if chunk < coded else chunks) - chunk, _chunks_at_once(call, product))
        slab = work.queries + (chunk // steps_per_lane(product) * pitch + panel.row * LANES)
        queries = (slab, pitch, work.offset_terms + panel.row)
        first_key = as_factors(work.keys, product) + (chunk * key_pitch + panel.skipped * LANES)
        channels = min(depth * LANES, key_channels(call) - chunk * LANES)
        for key in range(0, panel.count, LANES):
            fetch(work.ahead, panel.ahead)
            keys, scores = first_key + key * LANES, work.scores + key * panel.width
            score_keys(
                scores, chunk, keys, key_pitch, panel.count - key, queries, strips, channels, call.scale, product
            )
        chunk += depth
        if chunk == coded:  # before any rotary part, which has no scales
            invoke(call.dequantise.scores, call, block, work, panel.row, panel.width, panel.start, panel.count)


@step
def _weigh(call: Call, block: Block, panel: _Panel, work: Workspace, state: PartialResult, product: Product) -> None:
    width, count = panel.width, panel.count
    for lane in range(0, width, LANES):
        row, scores = panel.row + lane, work.scores + lane
        modify_scores(call, work, row, scores, width, panel.start, count)
        largest = weigh(call, state, work, row, scores, width, count, product)
        if product.is_integer:
            encode_weights(call, work, row, scores, width, count, largest, product)
    if call.dequantise.weights and not product.is_integer:
        invoke(call.dequantise.weights, call, block, work, panel.row, width, panel.start, count)


@step
def _add_values(
    call: Call, block: Block, panel: _Panel, slab: Pointer[Any], work: Workspace, state: PartialResult, product: Product
) -> None:
    pitch, key_pitch, strips = pitch_of(row_count(block)), pitch_of(call.keys_at_once), panel.width // LANES
    weights, rescale = (work.scores, work.prob_steps + panel.row), work.rescale + panel.row
    for chunk in range(ceil_div(call.v.channels, LANES)):
        fetch(work.ahead, panel.ahead)
        sums = state.acc + (chunk * pitch + panel.row * LANES)
        values = slab + (chunk * key_pitch + panel.skipped * LANES)
        add_values(sums, rescale, values, call.v.channels - chunk * LANES, weights, panel.count, strips, product)
