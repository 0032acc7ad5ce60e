"""Summarising a dense mask or bias, so that attention visits only the tiles that it leaves. With the window on top,

    a tile is HIDDEN   if no row sees any of its keys: each is masked, or has a bias of -inf
              WHOLE    if every row sees every key, with a bias of 0
              EDGE     otherwise

One kernel reads the mask, and finds the kind of each tile. A second makes a *block list* of each row block's key blocks
and, for the backward pass, of each key block's row blocks:

    [the number of whole blocks, the number of all, the whole blocks in order ..., the edge blocks in order ...]

Heads, and sequences, that have the same mask and the same lengths share the work and the lists.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.triton.attention.mask import MaskParams, apply_mask, key_blocks, mask_params, visible_keys
from attnkit.backends.triton.attention.row_block import (
    BatchParams,
    SequenceHead,
    batch_params,
    count_blocks,
    first_block,
    keys_from,
    program_keys,
    program_rows,
)
from attnkit.backends.triton.attention.scores import ScoreParams, apply_dense, load_row_options, score_params
from attnkit.backends.triton.gpu import ALIGNMENT, Gpu, Launch, allocate, ceil_div
from attnkit.backends.triton.numerics import INFINITY
from attnkit.backends.triton.strided import TensorRef, address, int64, strided
from attnkit.problem.attention import AttentionProblem, Extents
from attnkit.problem.view import Addressing, Operands, Spec, View

HIDDEN, WHOLE, EDGE = map(tl.constexpr, range(3))
_HEADER = tl.constexpr(2)
_KINDS_AT_ONCE = tl.constexpr(256)
_FILL = 4  # programs for each multiprocessor


class BlockList(NamedTuple):
    whole: tl.tensor
    count: tl.tensor
    entries: tl.tensor


@triton.jit
def load_list(lists: TensorRef, owner: SequenceHead, blocks: tl.tensor) -> BlockList:
    """Return the list of this program's block, in a grid that has `blocks` of them for each KV head."""
    header = _own_line(lists, owner, blocks)
    return BlockList(tl.load(header), tl.load(header + 1), header + _HEADER)


@triton.jit
def _own_line(lines: TensorRef, owner: SequenceHead, blocks: tl.tensor) -> tl.tensor:
    return address(lines, owner.sequence, owner.kv_head, tl.program_id(0) % blocks)


@triton.jit
def classify_kernel(
    batch: BatchParams, mask: MaskParams, dense: ScoreParams, kinds: TensorRef, columns: int, BLOCK_N: tl.constexpr
) -> None:
    """Find the kinds of a row block's tiles. The programs along the grid's second axis take them in turn."""
    rows, _ = program_rows(batch)
    visible, row_options = visible_keys(mask, batch, rows), load_row_options(dense, batch, rows)
    needed, _ = key_blocks(visible, rows, BLOCK_N)
    line, unused = _own_line(kinds, rows, batch.row_blocks), ~rows.used[:, None]
    for block in range(tl.program_id(1), columns, tl.num_programs(1)):
        start, kind = block * BLOCK_N, tl.full((), HIDDEN, tl.int32)
        if (start < needed.end) & (start + BLOCK_N > needed.first):
            keys = keys_from(rows, start, BLOCK_N)
            terms = apply_dense(tl.zeros((batch.BLOCK_M, BLOCK_N), tl.float32), dense, row_options, rows, keys)
            terms = apply_mask(terms, mask, visible, keys)
            is_seen = tl.max(tl.where(unused | (terms == -INFINITY), 0, 1))
            is_touched = tl.max(tl.where(unused | (terms == 0), 0, 1))
            kind = is_seen * (WHOLE + is_touched)
        tl.store(line + block, kind)


@triton.jit
def list_key_blocks_kernel(kinds: TensorRef, columns: int, lists: TensorRef) -> None:
    line = int64(tl.program_id(0))
    _write_list(lists.pointer + line * lists.token, kinds.pointer + line * kinds.token, 1, columns)


@triton.jit
def list_row_blocks_kernel(
    batch: BatchParams, kinds: TensorRef, blocks: int, lists: TensorRef, BLOCK_N: tl.constexpr
) -> None:
    owner, position = program_keys(batch, blocks, BLOCK_N)
    first = 0
    if batch.queries.starts is not None:
        first = first_block(owner.q_span.start, owner.sequence, batch.group, batch.BLOCK_M)
    count = tl.cdiv(int64(owner.q_span.length) * batch.group, batch.BLOCK_M).to(tl.int32)
    # `program_rows` gives out the row blocks last first.
    column = address(kinds, owner.sequence, owner.kv_head, batch.row_blocks - 1 - first) + position // BLOCK_N
    count = tl.where(position < owner.kv_span.length, count, 0)
    _write_list(_own_line(lists, owner, blocks), column, -kinds.token, count)


@triton.jit
def _write_list(header: tl.tensor, kinds: tl.tensor, stride: tl.tensor, count: tl.tensor) -> None:
    listed = 0
    for kind in tl.static_range(WHOLE, EDGE + 1):
        for first in range(0, count, _KINDS_AT_ONCE):
            block = first + tl.arange(0, _KINDS_AT_ONCE)
            is_wanted = tl.load(kinds + int64(block) * stride, block < count, HIDDEN) == kind
            tl.store(header + _HEADER + listed + tl.cumsum(is_wanted.to(tl.int32), 0) - 1, block, is_wanted)
            listed += tl.sum(is_wanted.to(tl.int32))
        tl.store(header + (kind - WHOLE), listed)


def needs_summary(problem: AttentionProblem, block_n: int) -> bool:
    """Tell whether there is a dense mask or bias, over one run of keys whose blocks may be taken in any order."""
    storage, visibility = problem.storage, problem.visibility
    if not (problem.scores.hidden or problem.scores.bias) or storage.prefixes or visibility.key_indices:
        return False
    if problem.integers and problem.integers.prob_steps:
        return False
    return storage.keys.capacity > block_n or problem.schedule.batch_invariant  # one block would not repay two launches


class MaskSummary:
    """The launches that make the block lists for one choice of tiles. Each call allocates its own lists."""

    def __init__(self, problem: AttentionProblem, block_m: int, block_n: int, gpu: Gpu, backward: bool = False) -> None:
        storage, (sequences, heads) = problem.storage, _distinct_masks(problem)
        row_blocks, _ = count_blocks(problem, storage.queries, problem.group, block_m)
        batch = batch_params(problem, row_blocks, block_m)._replace(kv_heads=tl.constexpr(heads))
        columns = ceil_div(min(batch.keys.capacity, batch.keys.limit), block_n)
        self._specs: list[Spec] = []

        def lines(name: str, dtype: torch.dtype, side: Extents, blocks: int, width: int) -> tuple[TensorRef, int]:
            """Add a tensor with a line for each block. Return it and the number of lines, which is a kernel's grid."""
            outer = 1 if side.starts else sequences
            width = ceil_div(width, ALIGNMENT) * ALIGNMENT  # or Triton would compile anew for each alignment
            self._specs.append(spec := Spec.dense(name, dtype, (outer, heads, blocks, width), gpu.device))
            return strided(View.of(spec, "BNSD"))._replace(token=width), outer * heads * blocks

        kinds, programs = lines("kinds of tiles", torch.int8, storage.queries, row_blocks, columns)
        self.key_blocks, _ = lines("key blocks", torch.int32, storage.queries, row_blocks, _HEADER.value + columns)
        grid = programs, min(ceil_div(gpu.processors * _FILL, max(programs, 1)), columns)
        mask, dense, size = mask_params(problem), score_params(problem), tl.constexpr(block_n)
        self._launches = [
            Launch(gpu, classify_kernel, grid, batch, mask, dense, kinds, columns, size, warps=8),
            Launch(gpu, list_key_blocks_kernel, (programs,), kinds, columns, self.key_blocks, warps=1),
        ]
        if backward:
            blocks, _ = count_blocks(problem, storage.keys, 1, block_n)
            most = ceil_div(min(batch.queries.capacity, batch.queries.limit) * problem.group, block_m)
            self.row_blocks, programs = lines("row blocks", torch.int32, storage.keys, blocks, _HEADER.value + most)
            arguments = batch, kinds, blocks, self.row_blocks, size
            self._launches.append(Launch(gpu, list_row_blocks_kernel, (programs,), *arguments, warps=1))

    def __call__(self, operands: Operands) -> Operands:
        """Return the operands with the lists among them."""
        operands = {**operands, **allocate(self._specs)}
        for launch in self._launches:
            launch(operands)
        return operands


def _distinct_masks(problem: AttentionProblem) -> tuple[int, int]:
    """Return how many sequences and how many KV heads need lists of their own: 1 if all can share."""
    queries, keys = problem.storage.queries, problem.storage.keys
    views = [view for view in (problem.scores.hidden, problem.scores.bias, problem.visibility.key_ranges) if view]
    by_sequence = any(view.strides.outer or view.addressing is Addressing.PACKED for view in views)
    by_sequence |= any((queries.starts, queries.lengths, keys.starts, keys.lengths))
    by_head = any(view.strides.head for view in (*views, keys.lengths) if view)
    return problem.batch if by_sequence else min(problem.batch, 1), problem.storage.k.shape.head if by_head else 1
