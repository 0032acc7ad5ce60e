"""The wide engine: query rows in the lanes, for prefill and MLA decode.

Keys and values are decoded a few dozen at a time, and then serve every panel of the block's rows.
"""

from attnkit.backends.cpu.attention.records import Call, Partial, Scales, Workspace
from attnkit.backends.cpu.attention.rows import fetch_queries, row_count
from attnkit.backends.cpu.attention.scores import modify_scores
from attnkit.backends.cpu.attention.softmax import reset, weigh
from attnkit.backends.cpu.attention.tokens import (
    decode_tokens,
    expect_keys,
    expect_values,
    locate_tokens,
    values_inside_keys,
)
from attnkit.backends.cpu.prefetch import fetch, forget
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.pairs import pair
from attnkit.backends.cpu.simd.vector import LANES, splat
from attnkit.backends.cpu.simd.wide_tiles import KEY_STEP, add_values, panel_strips, score_keys
from attnkit.backends.cpu.slabs import clear_rows, pitch_of, transpose_strips
from attnkit.planner.records import Block
from attnkit.planner.visibility import hull
from attnkit.runtime.instructions import ceil_div, invoke, round_up, truth
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import Strided

_CHUNKS_AT_ONCE = 8  # longer sums lose accuracy, and their queries leave the first-level cache


@step
def attend_wide(call: Call, block: Block, start: int, stop: int, work: Workspace, state: Partial, paired: bool) -> None:
    """If `paired`, the products are taken on pairs of bfloat16."""
    rows = row_count(block)
    pitch, strips = pitch_of(rows), ceil_div(rows, LANES)
    fetch_queries(call, block, work, strips * LANES, pitch)
    chunks = _key_chunks(call)
    if truth(paired):
        chunks = _pair_channels(work.queries, pitch, strips * LANES, chunks)
    transpose_strips(work.queries, pitch, rows, chunks)
    reset(state, rows, call.v.channels)

    while start < stop:
        end = min(start + call.keys_at_once, stop)
        values = _fetch_keys_and_values(call, block, start, end, work, paired)
        forget(work.ahead)
        expect_keys(call, block, end, min(end + call.keys_at_once, stop), work.ahead)
        expect_values(call, block, end, min(end + call.keys_at_once, stop), work.ahead)
        ahead = ceil_div(work.ahead.queued, ceil_div(strips, panel_strips()))
        strip, width = 0, panel_strips()
        while strip < strips:
            while strip + width > strips:
                width >>= 1
            _attend_panel(call, block, strip, width, start, end, chunks, pitch, values, ahead, work, state, paired)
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
    paired: bool,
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
        depth = min((coded if chunk < coded else chunks) - chunk, _CHUNKS_AT_ONCE)
        queries = work.queries + (chunk * pitch + row * LANES)
        for key in range(0, count, LANES):
            fetch(work.ahead, ahead)
            keys, scores = work.keys + (chunk * key_pitch + (skipped + key) * LANES), work.scores + key * width
            score_keys(scores, chunk, keys, key_pitch, count - key, queries, pitch, strips, depth, call.scale, paired)
        chunk += depth
        if chunk == coded:  # before any rotary part, which has no scales
            invoke(call.dequantise.scores, call, block, work, row, width, start + skipped, count)
    for lane in range(0, width, LANES):
        modify_scores(call, work, row + lane, work.scores + lane, width, start + skipped, count)
        weigh(state, work, row + lane, work.scores + lane, width, count, paired)
    if call.dequantise.weights:
        invoke(call.dequantise.weights, call, block, work, row, width, start + skipped, count)
    values += (skipped >> truth(paired)) * LANES
    for chunk in range(value_chunks):
        fetch(work.ahead, ahead)
        sums, channels = state.sums + (chunk * pitch + row * LANES), call.v.channels - chunk * LANES
        add_values(sums, work.rescale + row, values + chunk * key_pitch, channels, work.scores, count, strips, paired)


@step
def _fetch_keys_and_values(call: Call, block: Block, start: int, end: int, work: Workspace, paired: bool) -> Floats:
    """Returns the slab of the values, which may be that of the keys."""
    pitch, count = pitch_of(call.keys_at_once), round_up(end - start, KEY_STEP)
    _decode(call, call.k, call.k_scales, block, start, end, work, work.keys)
    if call.k_rope.address:
        rotary = work.keys + ceil_div(call.k.channels, LANES) * pitch
        _decode(call, call.k_rope, call.no_scales, block, start, end, work, rotary)
    values = work.keys
    if not values_inside_keys(call):
        values = work.values
        _decode(call, call.v, call.v_scales, block, start, end, work, values)
    if not truth(paired):
        return values
    for chunk in range(ceil_div(call.v.channels, LANES)):
        for half in range(count >> 1):
            source = values + (chunk * pitch + 2 * half * LANES)
            store(work.values + (chunk * pitch + half * LANES), pair(load(source), load(source + LANES)))
    _pair_channels(work.keys, pitch, count, _key_chunks(call))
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
def _pair_channels(slab: Floats, pitch: int, rows: int, chunks: int) -> int:
    """Fold each two chunks into one, in place. Returns how many are left."""
    for chunk in range(0, chunks, 2):
        for row in range(rows):
            low = slab + (chunk * pitch + row * LANES)
            high = load(low + pitch) if chunk + 1 < chunks else splat(0.0)
            store(slab + ((chunk >> 1) * pitch + row * LANES), pair(load(low), high))
    return ceil_div(chunks, 2)
