"""The indexer's scores, for a block of queries over a run of its keys.

    for each tile of keys:                      16 to 64 keys, packed once for all the queries
        for each group of 16 lines:             a line is one head of one query
            S = Q K^T
            scores[query] += sum over the query's lines of weight[line] * relu(S[line])

Prefill's microkernel computes S, but with its operands swapped: the keys lie in the lanes, and the lines are broadcast.
So the sum over heads crosses no lanes, and one query with few heads still fills every vector.

A group holds 16 heads of one query, or all the heads of as many queries as fit. A query's sums are therefore taken in
the same order wherever it lies in a block.
"""

from typing import Any

from attnkit.backends.cpu.attention.operands import expect_rows
from attnkit.backends.cpu.indexer.records import IndexerArgs, IndexerWorkspace, QueryBlock
from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.panels import SQUARE, pitch_of, read_row
from attnkit.backends.cpu.planner.sequences import entry, hull
from attnkit.backends.cpu.prefetch import fetch, forget
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, maximum
from attnkit.runtime.instructions import address_of, ceil_div, floats_at, invoke, round_up
from attnkit.runtime.language import constant, instruction, step
from attnkit.runtime.record import CACHE_LINE, Floats
from attnkit.runtime.strided import row_address
from attnkit.runtime.values import Pointer, loop, when

_WHOLE_LANES = constant(Dot())


@step
def score_keys(
    args: IndexerArgs,
    block: QueryBlock,
    start: int,
    stop: int,
    work: IndexerWorkspace,
    scores: Floats,
    micro: PrefillMicrokernels,
) -> None:
    """Fill scores[query, key - block.key_start] for the keys from `start` to `stop`, or at least the visible ones."""
    width = isa().prefill_rows
    lines, weights = floats_at(address_of(work) + args.lines_at), floats_at(address_of(work) + args.weights_at)
    groups = ceil_div(block.in_use, args.group_queries) * args.query_groups
    _pack_queries(args, block, work, lines, weights, micro)
    claimed = micro.dot.claim()

    for key in range(start, stop, width):
        end = min(key + width, stop)
        _expect_keys(args, block, end, min(end + width, stop), work)
        prefetch_bytes = round_up(ceil_div(work.ahead.queued, groups + width // LANES), CACHE_LINE)
        _pack_keys(args, block, key, end, prefetch_bytes, work, micro)
        group = lines
        for query in range(0, block.in_use, args.group_queries):
            queries = min(args.group_queries, block.in_use - query)
            for head in range(0, args.heads if _sees_any(work, query, queries, key, end) else 0, LANES):
                heads = min(LANES, args.heads - head)
                fetch(work.ahead, prefetch_bytes)
                _qk(args, micro.dot.packed(group + head // LANES * args.group_floats), queries * heads, work, micro)
                for member in range(queries):
                    row = scores + ((query + member) * block.pitch + key - block.key_start)
                    factors = weights + ((query + member) * args.query_groups * LANES + head)
                    _add_heads(row, head, work.s + member * heads * width, factors, heads)
            group += args.query_groups * args.group_floats
    micro.dot.restore(claimed)


@step
def _sees_any(work: IndexerWorkspace, query: int, queries: int, start: int, stop: int) -> bool:
    first, end = 0, 0
    for member in range(query, query + queries):
        first, end = hull(first, end, work.first_key[member], work.end_key[member])
    return first < stop and start < end


@step
def _qk(args: IndexerArgs, group: Pointer[Any], lines: int, work: IndexerWorkspace, micro: PrefillMicrokernels) -> None:
    """Compute S for one group into `work.s`, a few chunks of the channels at a time."""
    width, chunks, dot = isa().prefill_rows, ceil_div(args.q.channels, LANES), micro.dot
    chunk, pitch = 0, pitch_of(width)
    while chunk < chunks:
        taken = dot.chunks_at_once(chunks)
        channels = min(taken * LANES, args.q.channels - chunk * LANES)
        keys, queries = (work.keys + chunk // dot.depth * pitch, pitch), (group + chunk * SQUARE, SQUARE)
        micro.qk((work.s, width), chunk, keys, work.s, queries, lines, channels, 1.0)
        chunk += taken


@instruction
def _add_heads(row: Floats, adding: int, s: Floats, weights: Floats, heads: int) -> None:
    """Store a tile's sums over `heads` lines of weight * relu(S) in `row`, or add them to it if `adding`."""
    width, zero = isa().prefill_rows, filled(0.0)
    lanes = range(0, width, LANES)

    def add_head(head: int, sums: list[Vector]) -> list[Vector]:
        products = (maximum(zero, load(s + (head * width + lane))) for lane in lanes)  # this order keeps a NaN
        return [fma(x, weights[head], total) for x, total in zip(products, sums, strict=True)]

    sums = loop(heads, [zero] * len(lanes), add_head)
    for comparison in ("==", "!="):
        with when(adding, comparison, 0):
            for lane, total in zip(lanes, sums, strict=True):
                store(row + lane, total if comparison == "==" else total + load(row + lane))


@step
def _pack_queries(
    args: IndexerArgs,
    block: QueryBlock,
    work: IndexerWorkspace,
    lines: Floats,
    weights: Floats,
    micro: PrefillMicrokernels,
) -> None:
    """Pack each group as a panel of its own, so that they are read as one stream. Convert the weights too."""
    first = args.plan.sequences[block.sequence].queries.start + block.position
    for query in range(0, block.in_use, args.group_queries):
        queries = min(args.group_queries, block.in_use - query)
        for head in range(0, args.heads, LANES):
            heads = min(LANES, args.heads - head)
            for line in range(queries * heads):
                token = first + query + line // heads
                work.addresses[line] = row_address(args.q, block.sequence, head + line % heads, token)
            invoke(args.q.stage, args.q, work.addresses, queries * heads, 0, args.q.channels, lines, SQUARE)
            micro.pack_k(micro.dot.packed(lines), SQUARE, LANES, ceil_div(args.q.channels, LANES), micro.dot)
            lines += args.group_floats
    for query in range(block.in_use):
        address = row_address(args.weights, block.sequence, 0, first + query)
        read_row(args.weights, address, args.heads, weights + query * args.query_groups * LANES)


@step
def _pack_keys(
    args: IndexerArgs,
    block: QueryBlock,
    start: int,
    stop: int,
    prefetch_bytes: int,
    work: IndexerWorkspace,
    micro: PrefillMicrokernels,
) -> None:
    """Pack a tile of keys, a vector at a time. The lanes past `stop` hold anything."""
    k, pitch = args.k, pitch_of(isa().prefill_rows)
    _locate_keys(args, block, start, stop, work)
    for key in range(0, stop - start, LANES):
        panel = work.keys + key * LANES
        invoke(k.stage, k, work.addresses + key, min(stop - start - key, LANES), 0, k.channels, panel, pitch)
        fetch(work.ahead, prefetch_bytes)
        if micro.dot.depth == 1 or k.channels < args.q.channels:  # each lane already holds what it should
            micro.pack_q(panel, pitch, LANES, ceil_div(k.channels, LANES), work.s, _WHOLE_LANES)
        else:
            micro.pack_q(panel, pitch, LANES, ceil_div(k.channels, LANES), work.s, micro.dot)


@step
def _stretch(args: IndexerArgs, block: QueryBlock, key: int, stop: int) -> tuple[int, int]:
    """Return the address of `key`, and how many keys before `stop` follow at one stride."""
    k = args.k
    if not k.page_size:
        return row_address(k, block.sequence, 0, args.plan.sequences[block.sequence].keys.start + key), stop - key
    page, slot = entry(args.plan.block_table, block.sequence, key // k.page_size), key % k.page_size
    return row_address(k, page, 0, slot), min(stop - key, k.page_size - slot)


@step
def _locate_keys(args: IndexerArgs, block: QueryBlock, start: int, stop: int, work: IndexerWorkspace) -> None:
    key, stride = start, args.k.token_stride
    while key < stop:
        address, count = _stretch(args, block, key, stop)
        for token in range(count):
            work.addresses[key - start + token] = address + token * stride
        key += count


@step
def _expect_keys(args: IndexerArgs, block: QueryBlock, key: int, stop: int, work: IndexerWorkspace) -> None:
    forget(work.ahead)
    while key < stop:
        address, count = _stretch(args, block, key, stop)
        expect_rows(args.k, address, 1, count, work.ahead)
        key += count
