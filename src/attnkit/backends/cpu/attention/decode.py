"""The decode kernel: FlashAttention's forward pass for a handful of query rows, over a run of their keys.

    row_max, row_sum, acc = lowest float, 0, 0
    for each key block:
        S = scale * Q K^T, for each KV head           then the score options, and the mask
        P, rescale, row_max, row_sum = the online softmax of S, for all the heads' rows together
        acc = rescale * acc + P V, for each KV head

The formulas are those of `prefill`, and `worker` again merges KV splits and divides. But with so few rows for each key,
memory is the limit. So K and V are read where they lie, and are packed only if their strides or scales demand it. A row
block has all the rows of several KV heads, so that the cache is read in order and the rows fill the softmax's lanes.
Each GEMM prefetches for the next one, along several streams at once (see `cpu.streams`).

Layouts: the lanes of a vector hold 16 channels, a chunk, except in the softmax, where they hold 16 rows.

    Q, acc    panels [chunk][row][channel], with a chunk's channels in the order in which K and V are loaded
    S, P      [key][row], as in `prefill`. P overwrites S
"""

from attnkit.backends.cpu.attention import operands
from attnkit.backends.cpu.attention.block_map import next_key_block
from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace, QuantisationRecord
from attnkit.backends.cpu.attention.rows import apply_mask
from attnkit.backends.cpu.attention.softmax import PartialResult, online_softmax, reset
from attnkit.backends.cpu.isa.micro_decode import DecodeMicrokernels
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.blocks import even_share, row_count
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.prefetch import Ahead, forget
from attnkit.backends.cpu.simd.lanes import rotate
from attnkit.backends.cpu.simd.memory import load, mix, store, unmix
from attnkit.backends.cpu.simd.vector import LANES, isa, splat
from attnkit.backends.cpu.streams import fetch_listed, interleave
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, invoke, round_up
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.strided import Strided, channel_offset, row_bytes

_FLOAT32_CHAIN = 32  # keys in one sum of P V. The rounding of a longer one shows in a float32 result
_BLOCK_BYTES = 96 << 10
"""A key block is just larger than this, so that it stays in L2 while as many bytes of values are prefetched."""
_LISTED_KEYS = 64  # nothing hides the wait for a first key block, which is long if its keys are scattered
_Channels = tuple[Strided, QuantisationRecord, Floats, Ints, Floats]
"""The keys' plain or rotary channels: their view and scales, their queries, their chunks' offsets, and their scores."""


@step
def decode(
    args: AttentionArgs,
    block: RowBlock,
    start: int,
    stop: int,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: DecodeMicrokernels,
) -> None:
    """Leave in `state` the attention of the block's rows over the keys from `start` to `stop`."""
    rows, k = row_count(block), operands.keys_of(args, block)
    pitch, stride = pitch_of(rows), round_up(rows, LANES)
    operands.pack_queries(args, block, work, rows, pitch)
    _arrange_queries(args, work, rows, pitch, micro)
    _find_chunks(args, k, work.key_chunks, micro.element)
    _find_chunks(args, operands.values_of(args, block), work.value_chunks, micro.element)
    reset(state, rows, args.v.channels)
    origin, block_keys = start, _block_keys(args, block)
    start, end = next_key_block(args.plan, work.scores.map, origin, block_keys, start, stop)

    forget(work.ahead)
    operands.expect_keys(args, block, start, end, work.ahead)
    position, due = interleave(work.ahead, work.streams, _stream_count(block))
    fetch_listed(position, due)
    while start < stop:
        keys = end - start

        # S = scale * Q K^T, while this key block's values are prefetched
        operands.expect_values(args, block, start, end, work.ahead)
        _qk(args, block, (k, args.k_scales, work.q, work.key_chunks, work.s), start, end, work, micro)
        if args.dequantise.scores:
            invoke(args.dequantise.scores, args, block, work, 0, stride, start, keys)
        if args.k_rope.address:
            invoke(args.decode_rotary, args, block, start, end, work)

        # The mask; P, row_max, row_sum and rescale
        for row in range(0, rows, LANES):
            s, depth = work.s + row, micro.dot.depth
            if args.scores.apply:
                invoke(args.scores.apply, args.scores, work.scores, row, s, stride, start, keys)
            apply_mask(work.rows, row, s, stride, start, keys)
            online_softmax(state, row, rows - row, s, stride, keys, work.rescale, args.lse.address, micro.dot)
            if args.dropout.apply:
                invoke(args.dropout.apply, args.dropout, work.kept, work.rows, row, s, stride, start, keys, depth)
        if args.dequantise.probs:
            invoke(args.dequantise.probs, args, block, work, 0, stride, start, keys)

        # acc = rescale * acc + P V, while the next key block's keys are prefetched
        next_start, next_end = next_key_block(args.plan, work.scores.map, origin, block_keys, end, stop)
        operands.expect_keys(args, block, next_start, next_end, work.ahead)
        _pv(args, block, start, end, work, state, micro)
        start, end = next_start, next_end
    _restore_acc(args, state.acc, rows, pitch, micro.element)


@step
def _block_keys(args: AttentionArgs, block: RowBlock) -> int:
    if args.plan.keys_in_order:  # the key blocks then show in the result, so they must not depend on the heads
        return args.block_keys
    keys = round_up(_BLOCK_BYTES // (block.heads * row_bytes(args.k)) + 1, LANES)
    if block.listed:
        keys = min(keys, _LISTED_KEYS)
    return min(keys, args.block_keys)  # even in place, so that strides do not change the key blocks


@step
def _qk(
    args: AttentionArgs,
    block: RowBlock,
    channels: _Channels,
    start: int,
    end: int,
    work: AttentionWorkspace,
    micro: DecodeMicrokernels,
) -> None:
    """Compute the scores of a key block, a micro-tile at a time, and prefetch what is queued meanwhile."""
    view, scales, queries, offsets, scores = channels
    per_head, rows, count = block.row_stop - block.row_start, row_count(block), end - start
    q, stride, chunks = (queries, pitch_of(rows)), round_up(rows, LANES), ceil_div(view.channels, LANES)
    position, pace = _locate(args, view, block, start, end, work, micro)
    tile_rows = even_share(per_head, micro.tile_rows)
    # Where a token's heads lie together, taking them in that order leaves the hardware prefetcher its streams.
    run = micro.tile_keys if view.in_place and view.head_stride < view.token_stride else count
    first = 0
    while first < count:
        for head in range(block.heads):
            tokens, base = _head_of(args, view, scales, block, head, start, count, work, micro)
            row, row_stop = head * per_head, (head + 1) * per_head
            while row < row_stop:
                height = min(tile_rows, row_stop - row)
                for key in range(first, first + run, micro.tile_keys):
                    s, k = (scores + (key * stride + row), stride), (tokens + key, base, offsets)
                    micro.qk(s, q, row, height, k, chunks, args.scale, (position, pace))
                    position += micro.tile_keys * chunks * pace
                row += height
        first += run


@step
def add_rotary_scores(
    args: AttentionArgs, block: RowBlock, start: int, end: int, work: AttentionWorkspace, micro: DecodeMicrokernels
) -> None:
    """Add q_rope . k_rope to the scores. The rotary part has an element of its own, so it is packed, by this stage."""
    rows, chunks = row_count(block), work.rotary_chunks
    queries = work.q + ceil_div(args.k.channels, LANES) * pitch_of(rows)
    _find_chunks(args, args.k_rope, chunks, micro.element)
    _qk(args, block, (args.k_rope, args.no_scales, queries, chunks, work.rotary_s), start, end, work, micro)
    for at in range(0, (end - start) * round_up(rows, LANES), LANES):
        store(work.s + at, load(work.s + at) + load(work.rotary_s + at))


@step
def _pv(
    args: AttentionArgs,
    block: RowBlock,
    start: int,
    end: int,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: DecodeMicrokernels,
) -> None:
    """Compute acc = rescale * acc + P V, a micro-tile at a time, and prefetch what is queued meanwhile."""
    per_head, rows, count = block.row_stop - block.row_start, row_count(block), end - start
    view = operands.values_of(args, block)
    pitch, stride, chunks = pitch_of(rows), round_up(rows, LANES), ceil_div(view.channels, LANES)
    position, pace = _locate(args, view, block, start, end, work, micro)
    chain, ones = _FLOAT32_CHAIN if _is_float32(micro) else count, work.factors
    store(ones, splat(1.0))
    tile_rows = even_share(per_head, micro.tile_rows)
    for head in range(block.heads):
        tokens, base = _head_of(args, view, args.v_scales, block, head, start, count, work, micro)
        row, row_stop = head * per_head, (head + 1) * per_head
        while row < row_stop:
            height, chunk = min(tile_rows, row_stop - row), 0
            while chunk < chunks:
                breadth = micro.pv_chunks(height, chunks - chunk)
                acc, each = state.acc + (chunk * pitch + row * LANES), breadth * micro.dot.key_step * pace
                for key in range(0, count, chain):
                    rescale, p = ones if key else work.rescale + row, (work.s + (key * stride + row), stride)
                    v, steps = (
                        (tokens + key, base, work.value_chunks + chunk),
                        ceil_div(min(count - key, chain), micro.dot.key_step),
                    )
                    micro.pv((acc, pitch), rescale, p, height, v, breadth, steps, (position, each))
                    position += steps * each
                chunk += breadth
            row += height


@instruction
def _is_float32(micro: DecodeMicrokernels) -> bool:
    return micro.element is Element.FLOAT32


# Finding K and V, and pacing their prefetching.


@step
def _stream_count(block: RowBlock) -> int:
    """A third stream speeds up a loop that memory limits, but slows one that arithmetic does."""
    return min(3 if block.row_stop - block.row_start <= 2 else 2, isa().most_streams)


@step
def _locate(
    args: AttentionArgs,
    view: Strided,
    block: RowBlock,
    start: int,
    end: int,
    work: AttentionWorkspace,
    micro: DecodeMicrokernels,
) -> Ahead:
    """Find the tokens, repeating the last for micro-tiles to overrun.

    Return where the GEMM starts to prefetch what is queued, and how many bytes it takes for each chunk that it reads.
    """
    count, element = end - start, micro.element
    operands.locate_tokens(args, view, block, start, end, work.addresses)
    for key in range(count, round_up(count, micro.tile_keys)):
        work.addresses[key] = work.addresses[count - 1]
    tiles = block.heads * ceil_div(block.row_stop - block.row_start, micro.tile_rows)
    reads = tiles * round_up(count, micro.tile_keys) * ceil_div(view.channels, LANES)
    position, due = interleave(work.ahead, work.streams, _stream_count(block))
    pace = min(due // reads, LANES * element.size // element.per_item)  # a faster one would skip cache lines
    fetch_listed(position, due - reads * pace)
    return position + due - reads * pace, pace


@step
def _head_of(
    args: AttentionArgs,
    view: Strided,
    scales: QuantisationRecord,
    block: RowBlock,
    head: int,
    start: int,
    count: int,
    work: AttentionWorkspace,
    micro: DecodeMicrokernels,
) -> tuple[Ints, int]:
    """Return the addresses of the located tokens, and the offset from them of one head. Pack it if need be."""
    if view.in_place:
        return work.addresses, head * view.head_stride
    operands.pack_tokens(args, view, scales, block, head, start, count, work, work.k)
    for key in range(round_up(count, micro.tile_keys)):
        work.packed_tokens[key] = address_of(work.k) + min(key, count - 1) * LANES * micro.element.size
    return work.packed_tokens, 0


@step
def _find_chunks(args: AttentionArgs, view: Strided, offsets: Ints, element: Element) -> None:
    for chunk in range(ceil_div(view.channels, LANES)):
        if view.in_place:
            offsets[chunk] = channel_offset(view, min(chunk * LANES, view.channels - LANES))
        else:
            offsets[chunk] = chunk * pitch_of(args.block_keys) * element.size


# The order of the channels.


@step
def _overlap(view: Strided) -> int:
    """Return how many channels early a last chunk that is not full starts, so that nothing is read past a row's end."""
    return -view.channels % LANES if view.in_place else 0


@step
def _arrange_queries(
    args: AttentionArgs, work: AttentionWorkspace, rows: int, pitch: int, micro: DecodeMicrokernels
) -> None:
    """Put the channels of the queries in the lanes where the microkernel will have those of the keys."""
    chunks, overlap = ceil_div(args.k.channels, LANES), _overlap(args.k)
    for chunk in range(chunks):
        for row in range(rows):
            at = work.q + (chunk * pitch + row * LANES)
            if overlap and chunk == chunks - 1:
                store(at, rotate(load(at), LANES - overlap))
            store(at, mix(load(at), micro.element))
    for chunk in range(operands.key_chunks(args)):
        for row in range(rows):
            micro.pack_query(work.q + chunk * pitch, pitch, row)


@step
def _restore_acc(args: AttentionArgs, acc: Floats, rows: int, pitch: int, element: Element) -> None:
    """Put the channels of `acc` back in their own order."""
    chunks, overlap = ceil_div(args.v.channels, LANES), _overlap(args.v)
    for chunk in range(chunks):
        for row in range(rows):
            at = acc + (chunk * pitch + row * LANES)
            store(at, unmix(load(at), element))
            if overlap and chunk == chunks - 1:
                store(at, rotate(load(at), overlap))
