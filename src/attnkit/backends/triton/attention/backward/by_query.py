"""dk and dv with `key_indices`. A key's queries are scattered, so the work goes by query, and is then summed by key:

    by query and block of its list    a term of dk and dv for each entry, summed over the query heads of the KV head
    by key                            the sum of the terms that name the key, in the order of the queries

A stable sort brings each key's terms together, so there are no atomics, and every run gives the same bits. The queries
go in chunks, which bounds the memory that the terms take.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.triton.attention.backward.kernels import add_dkv, is_wanted, store_dkv, tile_keys, zeros_of
from attnkit.backends.triton.attention.backward.tile import Matrix, TileParams, Tokens, load_keys
from attnkit.backends.triton.attention.mask import visible_keys
from attnkit.backends.triton.attention.row_block import BatchParams, count_blocks, locate_block, packed_rows
from attnkit.backends.triton.attention.walk import plan_walk
from attnkit.backends.triton.gpu import Gpu, Launch, Placeholder, allocate, ceil_div, power_of_two
from attnkit.backends.triton.strided import int64
from attnkit.problem.attention import AttentionGradientProblem
from attnkit.problem.view import Operands, Spec, View

_TERMS, _TARGETS, _ORDER, _SUMS, _FIRST = "terms", "targets of terms", "order of terms", "sums of terms", "first list"
_NO_KEY = tl.constexpr(-1)
_MOST_CHANNELS = 256  # that a program sums


class ChunkParams(NamedTuple):
    first: tl.tensor
    """The chunk's first list. There is a list for each query and KV head."""
    lists: int
    queries: int
    """As `BatchParams.row_blocks`, for blocks of one query."""
    list_blocks: int
    targets: tl.tensor
    """For each term, its key's row among the sums, or -1."""


@triton.jit
def dkv_terms_kernel(
    batch: BatchParams, tile: TileParams, chunk: ChunkParams, dk: Matrix, dk_rope: Matrix | None, dv: Matrix
) -> None:
    own = tl.load(chunk.first) + tl.program_id(0) // chunk.list_blocks
    term = int64(tl.program_id(0)) * tile.BLOCK_N + tl.arange(0, tile.BLOCK_N)
    target = tl.full((tile.BLOCK_N,), _NO_KEY, tl.int64)
    if (own < chunk.lists) & is_wanted(tile):
        owner, query = locate_block(batch, batch.queries, own, chunk.queries, own % chunk.queries, 1, 1)
        first_rows = packed_rows(batch, owner, query * batch.query_rows)
        visible = visible_keys(tile.mask, batch, first_rows)
        walk, _ = plan_walk(batch, tile.mask, None, first_rows, visible, tile.BLOCK_N)
        start = tl.program_id(0) % chunk.list_blocks * tile.BLOCK_N
        if start < walk.count:
            keys = tile_keys(tile, first_rows, walk, start)
            k = load_keys(tile, owner, keys)
            sums = zeros_of(dk, tile.BLOCK_N), zeros_of(dk_rope, tile.BLOCK_N), zeros_of(dv, tile.BLOCK_N)
            for first in range(0, batch.query_rows, batch.BLOCK_M):
                rows = packed_rows(batch, owner, query * batch.query_rows + first)
                sums = add_dkv(sums, tile, batch, rows, start, keys, k, True)
            store_dkv(tile, sums, Tokens(0, 0, term, keys.exists), dk, dk_rope, dv)
            outer = owner.sequence if batch.keys.starts is None else 0
            row = (int64(outer) * batch.kv_heads + owner.kv_head) * batch.keys.capacity + keys.token
            target = tl.where(keys.exists, row, _NO_KEY)
    if tl.program_id(2) == 0:
        tl.store(chunk.targets + term, target)


@triton.jit
def sum_terms_kernel(
    terms: tl.tensor,
    targets: tl.tensor,  # sorted
    order: tl.tensor,  # where each of those came from
    sums: tl.tensor,
    count: int,
    channels: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The first of each run of equal targets adds up the whole run."""
    rank = int64(tl.program_id(0)) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    target = tl.load(targets + rank, rank < count, _NO_KEY)
    is_first = (target != _NO_KEY) & (target != tl.load(targets + rank - 1, (rank > 0) & (rank < count), _NO_KEY))
    pointers, is_channel, goes_on = sums + target * channels + channel, channel < channels, is_first
    acc = tl.load(pointers, is_first & is_channel, 0.0).to(tl.float64)  # there may be thousands of terms
    while tl.max(goes_on.to(tl.int32)) != 0:
        term = terms + tl.load(order + rank, goes_on, 0) * channels + channel
        acc += tl.load(term, goes_on & is_channel, 0.0).to(tl.float64)
        rank += 1
        goes_on &= tl.load(targets + rank, goes_on & (rank < count), _NO_KEY) == target
    tl.store(pointers, acc, is_first & is_channel)


class DkvByQuery:
    """The launches of both kernels. `launch` and `matrix` are those of the other kernels of the pass."""

    def __init__(
        self,
        problem: AttentionGradientProblem,
        topk: int,
        block_n: int,
        slices: int,
        launch: Callable[..., Launch],
        matrix: Callable[[View | None], Any],
        gpu: Gpu,
    ) -> None:
        forward, gradients = problem.forward, (problem.dk, problem.dk_rope, problem.dv)
        self._gradients, self._only_if = [view for view in gradients if view], forward.schedule.only_if
        self._widths = [view.channels for view in self._gradients]
        channels, list_blocks = sum(self._widths), max(ceil_div(topk, block_n), 1)
        queries, self._lists = count_blocks(forward, forward.storage.queries, 1, 1)
        self._chunk = max(min(gpu.tiles.workspace // (list_blocks * block_n * channels), self._lists), 1)
        count = self._chunk * list_blocks * block_n
        terms = Spec.dense(_TERMS, torch.float32, (count, channels), gpu.device)
        self._specs = [terms, Spec.dense(_TARGETS, torch.int64, (count,), gpu.device)]

        def terms_of(view: View | None) -> Any:
            return view and matrix(View.of(terms._replace(name=_terms_name(view), shape=(count, view.channels)), "SD"))

        chunk = ChunkParams(Placeholder(_FIRST), self._lists, queries, list_blocks, Placeholder(_TARGETS))
        grid = self._chunk * list_blocks, 1, slices
        self._find_terms = launch(dkv_terms_kernel, grid, chunk, *map(terms_of, gradients), stages=1)
        block_d = min(power_of_two(channels), _MOST_CHANNELS)
        block_t = gpu.tiles.elements // block_d
        arguments = *map(Placeholder, (_TERMS, _TARGETS, _ORDER, _SUMS)), count, channels, block_t, block_d
        grid_of_sums = ceil_div(count, block_t), ceil_div(channels, block_d)
        self._sum_terms = Launch(gpu, sum_terms_kernel, grid_of_sums, *arguments, warps=4)

    def __call__(self, operands: Operands) -> None:
        own = allocate(self._specs)
        terms, targets = own[_TERMS], own[_TARGETS]
        own |= dict(zip(map(_terms_name, self._gradients), terms.split(self._widths, -1), strict=True))
        own[_SUMS] = terms.new_zeros(*self._gradients[0].shape[:3], 1, terms.shape[1])
        own[_FIRST] = targets.new_zeros(())
        for _ in range(0, self._lists, self._chunk):
            self._find_terms({**operands, **own})
            ranked, order = targets.sort(stable=True)
            self._sum_terms(own | {_TARGETS: ranked, _ORDER: order})
            own[_FIRST] += self._chunk
        for view, sums in zip(self._gradients, own[_SUMS].split(self._widths, -1), strict=True):
            gradient = view.on(operands)
            gradient.copy_(sums.where(operands[self._only_if.name], gradient) if self._only_if else sums)


def _terms_name(gradient: View) -> str:
    return f"{_TERMS} of {gradient.name}"
