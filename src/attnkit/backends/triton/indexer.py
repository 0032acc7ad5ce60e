"""DeepSeek's lightning indexer. A program takes BLOCK_Q queries with all their heads, and BLOCK_N keys at a time:

    products = k @ q.T                                   the heads lie along a row, which few threads hold
    score    = sum over heads of weight * relu(products)
    rank     = (score, -position), as one integer

No two ranks of a query are equal, so `torch.topk` has no ties to break, and a second kernel unpacks its result. The
queries go in chunks, which bounds the memory that the ranks take. The products never leave the registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.triton.attention.gemms import LoadedQueries, QueryParams, dot, load_q, query_params
from attnkit.backends.triton.attention.mask import MaskParams, key_blocks, mask_params, visible_keys
from attnkit.backends.triton.attention.paged_kv import KVParams, kv_params, load_tokens, locate_keys, own_source
from attnkit.backends.triton.attention.row_block import (
    BatchParams,
    SequenceHead,
    batch_params,
    count_blocks,
    locate_block,
    rows_at,
    token_address,
    typical_length,
)
from attnkit.backends.triton.gpu import FirstThatFits, Gpu, Launch, Placeholder, ceil_div, power_of_two
from attnkit.backends.triton.numerics import INFINITY, from_sort_key, sort_key
from attnkit.backends.triton.strided import TensorRef, channel_offset, int64, strided
from attnkit.backends.triton.tiles import LEAST_BLOCK, Tiles, shrinking, stages_with_lookups, width_class
from attnkit.problem.attention import END_OF_LIST
from attnkit.problem.indexer import IndexerProblem
from attnkit.problem.lengths import check_lengths_in_shapes, checked_spans
from attnkit.problem.view import Operands

_RANKS, _FIRST = "ranks", "first block of queries"
_END_OF_LIST, _POSITION_BITS, _LAST_POSITION = map(tl.constexpr, (END_OF_LIST, 31, 2**31 - 1))


class ChunkParams(NamedTuple):
    first: tl.tensor
    blocks: int
    """The chunk's first block of queries, and the number of those in the whole call."""
    ranks: tl.tensor
    columns: int
    """A row of this many ranks for each query of the chunk. A rank of 0 stands for no key."""
    BLOCK_Q: tl.constexpr


class Heads(NamedTuple):
    """Some heads of each of a program's queries."""

    q: LoadedQueries
    weight: tl.tensor
    used: tl.tensor


@triton.jit
def rank_kernel(
    batch: BatchParams, chunk: ChunkParams, queries: QueryParams, weights: TensorRef, kv: KVParams, mask: MaskParams
) -> None:
    """The programs along the grid's second axis divide the keys among them."""
    BLOCK_H: tl.constexpr = batch.BLOCK_M // chunk.BLOCK_Q
    owner, first_query, rows, ranks = _program_queries(batch, chunk)
    visible, source = visible_keys(mask, batch, rows), own_source(kv, rows)
    needed, bounds = key_blocks(visible, rows, kv.BLOCK_N)
    heads = _load_heads(batch, queries, weights, kv, owner, first_query, 0, BLOCK_H)
    for block in range(bounds[0], bounds[3]):
        keys, _token = locate_keys(kv, rows, source, needed, block * kv.BLOCK_N, True)
        k = load_tokens(kv.k, source.k, keys, 0, kv.BLOCK_D)
        k_tail = load_tokens(kv.k, source.k, keys, kv.BLOCK_D, kv.BLOCK_D_TAIL) if kv.BLOCK_D_TAIL > 0 else k
        scores = _sum_heads(heads, kv, k, k_tail, BLOCK_H)
        for head in range(BLOCK_H, batch.group, BLOCK_H):  # usually none, and then the compiler removes this loop
            further = _load_heads(batch, queries, weights, kv, owner, first_query, head, BLOCK_H)
            scores += _sum_heads(further, kv, k, k_tail, BLOCK_H)

        position = keys.position[:, None]
        rank = (int64(sort_key(tl.where(scores == 0, 0.0, scores))) + _LAST_POSITION) << _POSITION_BITS
        is_visible = rows.used & (position >= visible.first) & (position < visible.end)
        tl.store(ranks[None, :] + position, rank + (_LAST_POSITION - position), is_visible)


@triton.jit
def unpack_kernel(
    batch: BatchParams,
    chunk: ChunkParams,  # with the best ranks alone, in order
    indices: TensorRef,
    scores: TensorRef | None,
    topk: int,
    BLOCK_K: tl.constexpr,
) -> None:
    _owner, _first_query, rows, ranks = _program_queries(batch, chunk)
    entry = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    rank, stored = (
        tl.load(ranks[:, None] + entry, entry[None, :] < chunk.columns, 0),
        rows.stored[:, None] & (entry < topk),
    )
    index = tl.where(rank == 0, _END_OF_LIST, _LAST_POSITION - (rank & _LAST_POSITION))
    tl.store(token_address(indices, rows, rows.sequence)[:, None] + channel_offset(indices, entry), index, stored)
    if scores is not None:
        score = tl.where(rank == 0, -INFINITY, from_sort_key(((rank >> _POSITION_BITS) - _LAST_POSITION).to(tl.int32)))
        tl.store(token_address(scores, rows, rows.sequence)[:, None] + channel_offset(scores, entry), score, stored)


@triton.jit
def _program_queries(batch: BatchParams, chunk: ChunkParams) -> tl.tuple:
    """Return the program's sequence, its first query, a row for each of its queries, and where their ranks go."""
    wanted, query = tl.load(chunk.first) + tl.program_id(0), tl.arange(0, chunk.BLOCK_Q)
    own = tl.minimum(wanted, chunk.blocks - 1)
    owner, first = locate_block(batch, batch.queries, own, batch.row_blocks, own % batch.row_blocks, 1, chunk.BLOCK_Q)
    first = tl.where(wanted == own, first, owner.q_span.capacity)  # the last chunk may have programs to spare
    ranks = chunk.ranks + (int64(tl.program_id(0)) * chunk.BLOCK_Q + query) * chunk.columns
    return owner, first, rows_at(owner, tl.zeros_like(query), first + query), ranks


@triton.jit
def _load_heads(
    batch: BatchParams,
    queries: QueryParams,
    weights: TensorRef,
    kv: KVParams,
    owner: SequenceHead,
    first_query: tl.tensor,
    first_head: tl.tensor,
    BLOCK_H: tl.constexpr,
) -> Heads:
    row = tl.arange(0, batch.BLOCK_M)
    head = first_head + row % BLOCK_H
    rows = rows_at(owner, head, tl.where(head < batch.group, first_query + row // BLOCK_H, owner.q_span.capacity))
    weight = tl.load(token_address(weights, rows, rows.sequence), rows.used, 0.0).to(tl.float32)
    return Heads(load_q(queries, kv, rows), weight, rows.used)


@triton.jit
def _sum_heads(heads: Heads, kv: KVParams, k: tl.tensor, k_tail: tl.tensor, BLOCK_H: tl.constexpr) -> tl.tensor:
    """Return these heads' share of the scores, as (keys, queries)."""
    products = dot(k, tl.trans(heads.q.lead.high), tl.zeros((kv.BLOCK_N, heads.used.shape[0]), tl.float32))
    if kv.BLOCK_D_TAIL > 0:
        products = dot(k_tail, tl.trans(heads.q.tail.high), products)
    terms = tl.where((products < 0) | ~heads.used, 0.0, products) * heads.weight  # unlike tl.maximum, this keeps NaN
    return tl.sum(tl.reshape(terms, (kv.BLOCK_N, heads.used.shape[0] // BLOCK_H, BLOCK_H)), 2)


class TritonIndexer:
    """A prepared problem. Its first call finds the largest tiles that fit."""

    def __init__(self, problem: IndexerProblem, gpu: Gpu) -> None:
        check_lengths_in_shapes(problem.products)
        self._problem, self._gpu = problem, gpu
        q, table = problem.products.storage.q, gpu.tiles
        best = table.attention["prefill"][width_class(q.channels)] if q.element.size == 2 else table.float32_indexer
        self._run = FirstThatFits(lambda: (_IndexerLaunches(problem, tiles, gpu) for tiles in shrinking(best)))

    def __call__(self, operands: Operands) -> None:
        if self._gpu.is_host:
            checked_spans(self._problem.products, operands)
        self._run(operands)


class _IndexerLaunches:
    """Both kernels, with one choice of tiles."""

    def __init__(self, problem: IndexerProblem, tiles: Tiles, gpu: Gpu) -> None:
        products, storage = problem.products, problem.products.storage
        block_h = min(power_of_two(products.group), tiles.block_m)
        block_m = min(
            max(power_of_two(typical_length(products, storage.queries)) * block_h, LEAST_BLOCK), tiles.block_m
        )
        block_q, columns = block_m // block_h, max(storage.keys.capacity, 1)
        per_sequence, self._blocks = count_blocks(products, storage.queries, 1, block_q)
        self._chunk = max(min(gpu.tiles.workspace // (2 * block_q * columns), self._blocks), 1)
        self._shape, self._kept, self._device = (self._chunk * block_q, columns), min(problem.topk, columns), gpu.device

        batch, kv = batch_params(products, per_sequence, block_m), kv_params(products, tiles.block_n, True, True, gpu)
        chunk = ChunkParams(Placeholder(_FIRST), self._blocks, Placeholder(_RANKS), columns, tl.constexpr(block_q))
        splits = min(ceil_div(gpu.processors * tiles.fill, self._chunk), ceil_div(columns, tiles.block_n))
        inputs = query_params(storage, kv, gpu), strided(problem.weights), kv, mask_params(products)
        stages = stages_with_lookups(tiles.stages, bool(storage.block_table))
        self._rank = Launch(
            gpu, rank_kernel, (self._chunk, splits), batch, chunk, *inputs, warps=tiles.warps, stages=stages
        )

        block_k = min(gpu.tiles.elements // block_q, power_of_two(problem.topk))
        grid, best = (self._chunk, ceil_div(problem.topk, block_k)), chunk._replace(columns=self._kept)
        results = strided(problem.indices), strided(problem.scores), problem.topk, tl.constexpr(block_k)
        self._unpack = Launch(gpu, unpack_kernel, grid, batch, best, *results, warps=4)

    def __call__(self, operands: Operands) -> None:
        ranks = torch.empty(self._shape, dtype=torch.int64, device=self._device)
        operands = {**operands, _FIRST: (first := ranks.new_zeros(()))}
        for _ in range(0, self._blocks, self._chunk):
            self._rank({**operands, _RANKS: ranks.zero_()})
            self._unpack({**operands, _RANKS: ranks.topk(self._kept).values})
            first += self._chunk
