"""Running an `AttentionGradientProblem`: choose the tiles, and launch the kernels of the backward pass in turn.

As in the forward pass, every choice follows from shapes, so no call waits for the GPU.
"""

import math
from functools import partial
from typing import Any

import torch
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.attention.backward.by_query import DkvByQuery
from attnkit.backends.triton.attention.backward.kernels import (
    BiasAxes,
    BiasParams,
    dbias_kernel,
    dkv_kernel,
    dq_kernel,
    statistics_kernel,
)
from attnkit.backends.triton.attention.backward.tile import Matrix, Side, TileParams
from attnkit.backends.triton.attention.block_lists import MaskSummary, needs_summary
from attnkit.backends.triton.attention.dropout import dropout_params
from attnkit.backends.triton.attention.mask import mask_params
from attnkit.backends.triton.attention.row_block import (
    batch_params,
    count_blocks,
    query_rows,
    typical_length,
    typical_rows,
)
from attnkit.backends.triton.attention.scores import score_params
from attnkit.backends.triton.gpu import FirstThatFits, Gpu, Launch, allocate, ceil_div, power_of_two
from attnkit.backends.triton.strided import strided
from attnkit.backends.triton.tiles import LEAST_BLOCK, GradientTiles, shrinking, stages_with_lookups, width_class
from attnkit.problem.attention import AttentionGradientProblem, AttentionProblem
from attnkit.problem.lengths import check_lengths_in_shapes, checked_spans
from attnkit.problem.view import Operands, Spec, View

_STATISTICS, _PARTIAL_SUMS = "row statistics", "partial sums of dbias"
_WIDE = 256  # channels
_SHORT = 32  # rows or keys
_BIAS_FILL = 4  # programs for each multiprocessor


class TritonAttentionGradient:
    """A prepared problem. Its first call finds the largest tiles that fit."""

    def __init__(self, problem: AttentionGradientProblem, gpu: Gpu) -> None:
        check_lengths_in_shapes(problem.forward)
        self._problem, self._gpu = problem, gpu
        best = _best_tiles(problem.forward, gpu)
        self._run = FirstThatFits(lambda: (_GradientLaunches(problem, tiles, gpu) for tiles in shrinking(best)))

    def __call__(self, operands: Operands) -> None:
        if self._gpu.is_host:
            checked_spans(self._problem.forward, operands)
        self._run(operands)


class _GradientLaunches:
    """The kernels with one choice of tiles."""

    def __init__(self, problem: AttentionGradientProblem, tiles: GradientTiles, gpu: Gpu) -> None:
        forward, storage = problem.forward, problem.forward.storage
        outer, heads, tokens = storage.q.shape[:3]
        self._statistics = Spec.dense(_STATISTICS, torch.float32, (outer, heads, 3, tokens), gpu.device)
        row_blocks, row_programs = count_blocks(
            forward, storage.queries, query_rows(forward, tiles.block_m), tiles.block_m
        )
        key_blocks, key_programs = count_blocks(forward, storage.keys, 1, tiles.block_n)
        matrix = partial(_matrix, tiles)
        batch = batch_params(forward, row_blocks, tiles.block_m)
        tile = TileParams(
            queries=Side(*map(matrix, (storage.q, storage.q_rope, problem.dout))),
            keys=Side(*map(matrix, (storage.k, storage.k_rope, storage.v))),
            statistics=strided(View.of(self._statistics, "BNDS")),
            mask=mask_params(forward),
            score_options=score_params(forward),
            dropout=dropout_params(forward.dropout),
            only_if=strided(forward.schedule.only_if),
            BLOCK_N=tl.constexpr(tiles.block_n),
        )

        indices, summarises = forward.visibility.key_indices, needs_summary(forward, tiles.block_n)
        self._summary = MaskSummary(forward, tiles.block_m, tiles.block_n, gpu, backward=True) if summarises else None
        lists = self._summary and self._summary.key_blocks

        def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, stages: int = tiles.stages) -> Launch:
            stages = stages_with_lookups(stages, summarises or bool(indices))
            return Launch(gpu, kernel, grid, batch, tile, *arguments, warps=tiles.warps, stages=stages, fma=False)

        def slices(*gradients: View | None) -> int:
            return max(ceil_div(view.channels, tiles.width) for view in gradients if view)

        dq, dkv = (problem.dq, problem.dq_rope), (problem.dk, problem.dk_rope, problem.dv)
        per_row = map(strided, (problem.dlse, forward.scores.sinks, problem.dsinks))
        self._launches: list[Run] = [
            launch(statistics_kernel, (row_programs,), lists, *per_row),
            launch(dq_kernel, (row_programs, 1, slices(*dq)), lists, *map(matrix, dq), strided(problem.dslopes)),
        ]
        if indices:
            by_query = DkvByQuery(problem, indices.channels, tiles.block_n, slices(*dkv), launch, matrix, gpu)
            self._launches.append(by_query)
        else:
            arguments = self._summary and self._summary.row_blocks, key_blocks, *map(matrix, dkv)
            stages = tiles.stages if tiles.pipelines_dkv else 1
            self._launches.append(launch(dkv_kernel, (key_programs, 1, slices(*dkv)), *arguments, stages=stages))
        self._dbias, self._splits = problem.dbias, 1
        if problem.dbias and row_programs and key_programs:
            bias, programs, self._splits = _plan_bias(forward, problem.dbias, tiles, gpu)
            self._launches.append(launch(dbias_kernel, (programs, self._splits), bias))

    def __call__(self, operands: Operands) -> None:
        operands = {**(self._summary(operands) if self._summary else operands), **allocate([self._statistics])}
        dbias = operands[self._dbias.name] if self._dbias and self._splits > 1 else None
        if dbias is not None:  # zeros, so that a pass that `only_if` stops adds nothing
            operands[_PARTIAL_SUMS] = dbias.new_zeros(self._splits, *dbias.shape)
        for launch in self._launches:
            launch(operands)
        if dbias is not None:
            dbias += operands[_PARTIAL_SUMS].sum(0)


def _matrix(tiles: GradientTiles, view: View | None) -> Any:
    if view is None:
        return None
    whole = max(power_of_two(view.channels), LEAST_BLOCK)
    return Matrix(strided(view), *map(tl.constexpr, (view.channels, min(whole, tiles.depth), min(whole, tiles.width))))


def _best_tiles(problem: AttentionProblem, gpu: Gpu) -> GradientTiles:
    """Look the tiles up by the head size, and cut them down if a typical sequence is short."""
    storage = problem.storage
    width = max(storage.key_channels, storage.v.channels)
    tiles = gpu.tiles.gradient[width_class(width)]
    if storage.q.element.dtype == torch.float32:
        tiles = gpu.tiles.float32_gradient
    indices = problem.visibility.key_indices
    if indices and width > _WIDE and tiles.block_n > LEAST_BLOCK:  # a gather's addresses need registers too
        tiles = tiles._replace(block_n=tiles.block_n // 2)
    if problem.schedule.batch_invariant and not indices:
        return tiles
    rows, keys = typical_rows(problem), indices.channels if indices else typical_length(problem, storage.keys)
    return tiles._replace(block_m=_cut_down(tiles.block_m, rows), block_n=_cut_down(tiles.block_n, keys))


def _cut_down(block: int, count: int) -> int:
    return block if count > _SHORT else min(block, max(power_of_two(count), LEAST_BLOCK))


def _plan_bias(problem: AttentionProblem, dbias: View, tiles: GradientTiles, gpu: Gpu) -> tuple[BiasParams, int, int]:
    """Return the kernel's parameters, the tiles of the bias, and how many programs share each to fill the GPU."""
    sequences, heads, rows = dbias.shape[:3]
    own = BiasAxes(sequences, heads, ceil_div(rows, tiles.block_m))
    row_blocks = ceil_div(typical_length(problem, problem.storage.queries), tiles.block_m) if rows == 1 else 1
    summed = BiasAxes(problem.batch // sequences, problem.storage.q.shape.head // heads, row_blocks)
    programs = math.prod(own) * ceil_div(dbias.channels, tiles.block_n)
    splits = max(min(gpu.processors * _BIAS_FILL // programs, math.prod(summed)), 1)
    if problem.schedule.batch_invariant:
        splits, summed = 1, summed._replace(row_blocks=1)
    if splits > 1:
        shape = (splits * sequences, heads, rows, dbias.channels)
        dbias = View.of(Spec.dense(_PARTIAL_SUMS, torch.float32, shape, gpu.device), "BNSD")
    return BiasParams(strided(dbias), own, summed, rows, dbias.channels, tl.constexpr(rows > 1)), programs, splits
