"""How a call is cut into programs, from its shapes alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import ceil_div, power_of_two
from attnkit.backends.triton.tiles import ROW_CLASSES, WIDTHS, Tiles
from attnkit.problem.attention import LEAST_PROB_BLOCK, AttentionProblem, Scores

LEAST_TILE = 16  # of any side of a product
_PENDING_SCALES = (2.0**-60, 1.0)  # within these, neither the scale nor a scaled score leaves float32's range
_LEAST_SPLIT_KEYS = 256
_MOST_SPLITS = 128
_WORKSPACE_ELEMENTS = 1 << 24


class Cut(NamedTuple):
    tiles: Tiles
    blocks: int
    """Of rows, for each KV head: of one sequence if they are padded, and of all if they are packed."""
    programs: int
    splits: int
    """Programs that share each block's keys."""


def _table_entry(problem: AttentionProblem) -> tuple[str, int]:
    """The class of rows, and the index of the width."""
    storage = problem.storage
    rows, width = _typical_rows(problem), max(storage.key_channels, storage.v.channels)
    row_class = next(name for name, most in ROW_CLASSES.items() if rows <= most)
    return row_class, next(index for index, most in enumerate(WIDTHS) if width <= most)


def cuts(problem: AttentionProblem, gpu: Gpu) -> Iterator[Cut]:
    """The table's, and then smaller ones, for options whose operands take more shared memory than is left."""
    least_keys = LEAST_PROB_BLOCK if _rounds_weights(problem) else LEAST_TILE
    tiles = _tiles(problem, gpu)
    tiles = tiles._replace(keys=max(tiles.keys, least_keys))
    while True:
        yield _cut(problem, tiles, gpu)
        if tiles.stages > 2:
            tiles = tiles._replace(stages=2)
        elif tiles.keys > least_keys:
            tiles = tiles._replace(keys=tiles.keys // 2)
        elif tiles.rows > LEAST_TILE:
            tiles = tiles._replace(rows=tiles.rows // 2)
        elif tiles.stages > 1:
            tiles = tiles._replace(stages=1)
        else:
            return


def is_quantised(problem: AttentionProblem) -> bool:
    return problem.storage.k_scales is not None or problem.integers is not None


def only_scales(problem: AttentionProblem) -> bool:
    """Whether 16-bit products need nothing before the softmax but a scale, which it can apply."""
    scores, (least, most) = problem.scores, _PENDING_SCALES
    halves = not is_quantised(problem) and problem.storage.q.element.size == 2
    return halves and least <= scores.scale <= most and scores == Scores(scores.scale, sinks=scores.sinks)


def _rounds_weights(problem: AttentionProblem) -> bool:
    return bool(problem.integers and problem.integers.prob_steps)


def _typical_rows(problem: AttentionProblem) -> int:
    if problem.schedule.batch_invariant:
        return int(ROW_CLASSES["short"])
    queries = problem.storage.queries
    return ceil_div(queries.capacity, max(problem.batch, 1) if queries.starts else 1) * problem.group


def _tiles(problem: AttentionProblem, gpu: Gpu) -> Tiles:
    (row_class, width), storage = _table_entry(problem), problem.storage
    tiles = gpu.tiles.attention[row_class][width]
    if storage.q.element.dtype == torch.float32:
        return gpu.tiles.float32._replace(rows=min(gpu.tiles.float32.rows, tiles.rows))
    small_pages = storage.block_table and storage.k.shape.token % tiles.keys
    if only_scales(problem) and not small_pages:
        return tiles
    scores = gpu.tiles.scores_per_warp * tiles.warps // (2 if is_quantised(problem) else 1)
    return tiles._replace(keys=min(tiles.keys, scores // tiles.rows))


def _cut(problem: AttentionProblem, tiles: Tiles, gpu: Gpu) -> Cut:
    storage = problem.storage
    rows, heads = storage.queries.capacity * problem.group, storage.k.shape.head
    if storage.queries.starts:  # each sequence may leave a block partly empty
        blocks = rows // tiles.rows + problem.batch if rows else 0
        programs = blocks * heads
    else:
        blocks = ceil_div(rows, tiles.rows)
        programs = blocks * heads * problem.batch
    if problem.schedule.batch_invariant or problem.schedule.only_if or _rounds_weights(problem) or not programs:
        return Cut(tiles, blocks, programs, 1)
    keys = min(storage.keys.capacity, problem.visibility.left + problem.visibility.right + tiles.rows)
    results = storage.out.shape.outer * heads * rows * power_of_two(storage.out.channels)
    filling = gpu.processors * tiles.fill // programs
    splits = min(filling, keys // _LEAST_SPLIT_KEYS, _WORKSPACE_ELEMENTS // results, _MOST_SPLITS)
    return Cut(tiles, blocks, programs, max(splits, 1))
