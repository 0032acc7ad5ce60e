"""The narrow engine: channels in the lanes, for the handful of rows of a decode step.

Memory is the limit here. Several KV heads go together, so that it is read in order and their rows fill the lanes of
the softmax, and each product prefetches for the next one.
"""

from attnkit.backends.cpu.attention.lookahead import keys_due, values_due
from attnkit.backends.cpu.attention.operands import key_chunks
from attnkit.backends.cpu.attention.records import Call, PartialResult, QuantisationRecord, Workspace
from attnkit.backends.cpu.attention.rows import fetch_queries
from attnkit.backends.cpu.attention.scores import modify_scores
from attnkit.backends.cpu.attention.softmax import reset, weigh
from attnkit.backends.cpu.attention.tokens import decode_tokens, expect_keys, keys_of, locate_tokens, values_of
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.prefetch import fetch, forget, take
from attnkit.backends.cpu.simd.memory import load, mix, store, unmix
from attnkit.backends.cpu.simd.narrow_pairs import cut_query, query_row
from attnkit.backends.cpu.simd.narrow_tiles import (
    KEYS_PER_TURN,
    TILE_KEYS,
    TILE_ROWS,
    chunks_per_tile,
    score_tile,
    value_tile,
)
from attnkit.backends.cpu.simd.products import Product
from attnkit.backends.cpu.simd.vector import LANES, isa, rotate
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, invoke, round_up
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.strided import Strided, channel_offset, row_bytes

_Part = tuple[Strided, QuantisationRecord, Floats, Ints, Floats]
"""Of the keys' channels: their view and scales, the queries, the offsets of their chunks, and where the scores go."""


@instruction
def _block_bytes() -> int:
    """Of keys at a time. As many of values are on their way meanwhile, and CPUs with AVX-512 have the larger caches."""
    return (128 if isa().register_lanes == LANES else 32) << 10


@step
def attend_narrow(
    call: Call,
    block: Block,
    start: int,
    stop: int,
    work: Workspace,
    state: PartialResult,
    element: Element,
    product: Product,
) -> None:
    """`element` is what the products read: that of k and v, or of the slab if these go through one."""
    rows, k = row_count(block), keys_of(call, block)
    pitch, width = pitch_of(rows), round_up(rows, LANES)
    fetch_queries(call, block, work, rows, pitch)
    _arrange_queries(call, work, rows, pitch, element, product)
    _find_chunks(call, k, work.key_chunks, element)
    _find_chunks(call, values_of(call, block), work.value_chunks, element)
    reset(state, rows, call.v.channels)
    at_once = _keys_at_once(call, block)

    forget(work.ahead)
    expect_keys(call, block, start, min(start + at_once, stop), work.ahead)
    while start < stop:
        end = min(start + at_once, stop)
        due = values_due(call, block, start, end, work.ahead)
        part = (k, call.k_scales, work.queries, work.key_chunks, work.scores)
        _score(call, block, part, start, end, due, work, element, product)
        if call.dequantise.scores:
            invoke(call.dequantise.scores, call, block, work, 0, width, start, end - start)
        if call.k_rope.address:
            invoke(call.narrow_rotary, call, block, start, end, work)
        for row in range(0, rows, LANES):
            modify_scores(call, work, row, work.scores + row, width, start, end - start)
            weigh(call, state, work, row, work.scores + row, width, end - start, product)
        if call.dequantise.weights:
            invoke(call.dequantise.weights, call, block, work, 0, width, start, end - start)
        due = keys_due(call, block, end, min(end + at_once, stop), work.ahead)
        _add_values(call, block, start, end, due, work, state, element, product)
        start = end
    _restore_sums(call, state.acc, rows, pitch, element)


@step
def _keys_at_once(call: Call, block: Block) -> int:
    if call.job.keys_in_order:  # the blocks of keys then show in the result, so they must not depend on the heads
        return call.keys_at_once
    keys = _block_bytes() // (block.heads * row_bytes(call.k)) & -LANES
    return min(max(keys, LANES), call.keys_at_once)  # even in place, so that strides do not change the blocks


@step
def add_rotary_scores(
    call: Call, block: Block, start: int, end: int, work: Workspace, element: Element, product: Product
) -> None:
    """A stage of its own, as the rotary part has its own element. It goes through a slab."""
    rows, chunks = row_count(block), work.rotary_chunks
    queries = work.queries + ceil_div(call.k.channels, LANES) * pitch_of(rows)
    _find_chunks(call, call.k_rope, chunks, element)
    part = (call.k_rope, call.no_scales, queries, chunks, work.rotary_scores)
    _score(call, block, part, start, end, 0, work, element, product)
    for at in range(0, (end - start) * round_up(rows, LANES), LANES):
        store(work.scores + at, load(work.scores + at) + load(work.rotary_scores + at))


@step
def _score(
    call: Call,
    block: Block,
    part: _Part,
    start: int,
    end: int,
    due: int,
    work: Workspace,
    element: Element,
    product: Product,
) -> None:
    view, scales, queries, offsets, scores = part
    per_head, rows, count = block.row_stop - block.row_start, row_count(block), end - start
    pitch, width, chunks = pitch_of(rows), round_up(rows, LANES), ceil_div(view.channels, LANES)
    pace = _locate(call, view, block, start, end, due, work, element)
    for head in range(block.heads):
        tokens, base = _head_of(call, view, scales, block, head, start, count, work, element)
        for row in range(head * per_head, (head + 1) * per_head, TILE_ROWS):
            height, tile_queries = min(TILE_ROWS, (head + 1) * per_head - row), query_row(queries, row, product)
            for key in range(0, count, TILE_KEYS):
                target, ahead = scores + (key * width + row), take(work.ahead, pace, TILE_KEYS * chunks)
                where = (tokens + key, base, offsets)
                score_tile(
                    target, width, where, chunks, tile_queries, pitch, height, call.scale, ahead, element, product
                )


@step
def _add_values(
    call: Call,
    block: Block,
    start: int,
    end: int,
    due: int,
    work: Workspace,
    state: PartialResult,
    element: Element,
    product: Product,
) -> None:
    per_head, rows, count = block.row_stop - block.row_start, row_count(block), end - start
    v = values_of(call, block)
    pitch, width, chunks = pitch_of(rows), round_up(rows, LANES), ceil_div(v.channels, LANES)
    pace = _locate(call, v, block, start, end, due, work, element) * KEYS_PER_TURN
    turns = ceil_div(count, KEYS_PER_TURN)
    for head in range(block.heads):
        tokens, base = _head_of(call, v, call.v_scales, block, head, start, count, work, element)
        for row in range(head * per_head, (head + 1) * per_head, TILE_ROWS):
            height, chunk = min(TILE_ROWS, (head + 1) * per_head - row), 0
            rescale, weights = work.rescale + row, work.scores + row
            while chunk < chunks:
                breadth = chunks_per_tile(height, chunks - chunk)
                sums, ahead = state.acc + (chunk * pitch + row * LANES), take(work.ahead, breadth * pace, turns)
                where = (tokens, base, work.value_chunks + chunk)
                value_tile(sums, pitch, rescale, where, breadth, weights, width, turns, height, ahead, element, product)
                chunk += breadth


@step
def _locate(
    call: Call, view: Strided, block: Block, start: int, end: int, due: int, work: Workspace, element: Element
) -> int:
    """Find the tokens, repeating the last for tiles to overrun into. Returns the bytes to prefetch per chunk read."""
    count = end - start
    locate_tokens(call, view, block, start, end, work.addresses)
    for key in range(count, round_up(count, TILE_KEYS)):
        work.addresses[key] = work.addresses[count - 1]
    tiles = block.heads * ceil_div(block.row_stop - block.row_start, TILE_ROWS)
    reads, most = tiles * count * ceil_div(view.channels, LANES), LANES * element.size // element.per_item
    fetch(work.ahead, due - reads * most)  # a faster pace would skip lines
    return min(ceil_div(due, reads), most)


@step
def _head_of(
    call: Call,
    view: Strided,
    scales: QuantisationRecord,
    block: Block,
    head: int,
    start: int,
    count: int,
    work: Workspace,
    element: Element,
) -> tuple[Ints, int]:
    """Addresses of the located tokens, and an offset to them, at which the products find one head."""
    if view.in_place:
        return work.addresses, head * view.head_stride
    decode_tokens(call, view, scales, block, head, start, count, work, work.keys)
    for key in range(round_up(count, TILE_KEYS)):
        work.slab_tokens[key] = address_of(work.keys) + min(key, count - 1) * LANES * element.size
    return work.slab_tokens, 0


@step
def _overlap(view: Strided) -> int:
    """A last chunk that is not full starts this many channels early, so that nothing is read past a row's end."""
    return -view.channels % LANES if view.in_place else 0


@step
def _find_chunks(call: Call, view: Strided, offsets: Ints, element: Element) -> None:
    for chunk in range(ceil_div(view.channels, LANES)):
        if view.in_place:
            offsets[chunk] = channel_offset(view, min(chunk * LANES, view.channels - LANES))
        else:
            offsets[chunk] = chunk * pitch_of(call.keys_at_once) * element.size


@step
def _arrange_queries(call: Call, work: Workspace, rows: int, pitch: int, element: Element, product: Product) -> None:
    """Put the channels of the queries where the products will have those of the keys, in pieces if they take pairs."""
    chunks, overlap = ceil_div(call.k.channels, LANES), _overlap(call.k)
    for chunk in range(chunks):
        for row in range(rows):
            at = work.queries + (chunk * pitch + row * LANES)
            if overlap and chunk == chunks - 1:
                store(at, rotate(load(at), LANES - overlap))
            store(at, mix(load(at), element))
    for chunk in range(key_chunks(call) if product.is_paired else 0):
        for row in range(rows):
            cut_query(work.queries + chunk * pitch, pitch, row)


@step
def _restore_sums(call: Call, sums: Floats, rows: int, pitch: int, element: Element) -> None:
    chunks, overlap = ceil_div(call.v.channels, LANES), _overlap(call.v)
    for chunk in range(chunks):
        for row in range(rows):
            at = sums + (chunk * pitch + row * LANES)
            store(at, unmix(load(at), element))
            if overlap and chunk == chunks - 1:
                store(at, rotate(load(at), overlap))
