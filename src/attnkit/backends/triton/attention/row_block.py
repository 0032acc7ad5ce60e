"""The row block of a program: its sequence, its KV head, and the query that each of its BLOCK_M rows holds.

GQA packing puts the `group` query heads of one KV head in the same block, so that they read their keys once:

    position = row // group
    head     = kv_head * group + row % group

The host never reads the lengths, so the grid covers the capacity, and each program finds its own sequence.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.triton.strided import TensorRef, address, int64, load_clamped, strided
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem, Extents
from attnkit.problem.lengths import Limit, key_limits, query_limits
from attnkit.problem.view import Addressing, Spec, View

_STARTS_AT_ONCE = tl.constexpr(512)
QUERIES_BEFORE = View.of(Spec.dense("queries before", torch.int64, (2,), torch.device("cpu")), "B")
"""The launcher's count of the queries before each sequence, by which a packed mask or bias is addressed."""


class LengthParams(NamedTuple):
    """The `Extents` of the queries or of the keys."""

    capacity: int
    limit: int
    """The longest sequence that masks and scales cover."""
    starts: TensorRef | None
    lengths: TensorRef | None


class BatchParams(NamedTuple):
    size: int
    row_blocks: int
    """The row blocks for each KV head: of one sequence if the queries are padded, and of all if they are packed."""
    queries: LengthParams
    keys: LengthParams
    queries_before: TensorRef | None
    kv_heads: tl.constexpr
    group: tl.constexpr
    BLOCK_M: tl.constexpr


def batch_params(problem: AttentionProblem, row_blocks: int, block_m: int) -> BatchParams:
    def lengths(extents: Extents, limits: list[Limit]) -> LengthParams:
        limit = min([MAX_LENGTH, *(limit.tokens for limit in limits)])
        return LengthParams(extents.capacity, limit, strided(extents.starts), strided(extents.lengths))

    storage = problem.storage
    no_pages = [Limit(storage.k.name, 0)] if storage.block_table and storage.k.shape.outer == 0 else []
    return BatchParams(
        problem.batch,
        row_blocks,
        lengths(storage.queries, query_limits(problem)),
        lengths(storage.keys, key_limits(problem) + no_pages),
        strided(QUERIES_BEFORE) if needs_queries_before(problem) else None,
        *map(tl.constexpr, (storage.k.shape.head, problem.group, block_m)),
    )


def needs_queries_before(problem: AttentionProblem) -> bool:
    options = *vars(problem.scores).values(), problem.visibility.key_ranges
    return any(isinstance(view, View) and view.addressing is Addressing.PACKED for view in options)


class SequenceSpan(NamedTuple):
    start: tl.tensor
    length: tl.tensor
    capacity: tl.tensor


class ProgramRows(NamedTuple):
    """A program's row block. The fields from `head` on have an entry for each row."""

    sequence: tl.tensor
    kv_head: tl.tensor
    q_span: SequenceSpan
    kv_span: SequenceSpan
    head: tl.tensor
    position: tl.tensor
    diagonal: tl.tensor
    """The position of the key that is level with each query."""
    used: tl.tensor
    stored: tl.tensor
    """Rows that are stored but not used are padding, whose results are zeros."""


@triton.jit
def program_rows(batch: BatchParams) -> tl.tuple:
    """Return this program's rows, and whether it has any.

    Neighbouring programs share keys, and later blocks, which see more keys under a causal mask, start first.
    """
    program = tl.program_id(0)
    block, kv_head = batch.row_blocks - 1 - program % batch.row_blocks, program // batch.row_blocks % batch.kv_heads
    sequence = program // batch.row_blocks // batch.kv_heads if batch.queries.starts is None else _owner(batch, block)
    q_span, kv_span = _span(batch.queries, sequence, 0), _span(batch.keys, sequence, kv_head)
    if batch.queries.starts is not None:
        block -= _first_block(batch, q_span.start, sequence)

    first_row = int64(tl.maximum(block, 0)) * batch.BLOCK_M
    row = (first_row % batch.group).to(tl.int32) + tl.arange(0, batch.BLOCK_M)
    head, position = kv_head * batch.group + row % batch.group, first_row // batch.group + row // batch.group
    used, stored = position < q_span.length, position < q_span.capacity
    diagonal = position.to(tl.int32) + (kv_span.length - q_span.length)
    rows = ProgramRows(sequence, kv_head, q_span, kv_span, head, position, diagonal, used, stored)
    return rows, first_row < q_span.capacity * batch.group


@triton.jit
def _first_block(batch: BatchParams, start: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """Return a packed sequence's first row block. With a spare block for each sequence, its start alone gives that."""
    return int64(start) * batch.group // batch.BLOCK_M + sequence


@triton.jit
def _owner(batch: BatchParams, block: tl.tensor) -> tl.tensor:
    """Return the packed sequence that owns a row block. A count takes one round of loads, and a search several."""
    sequence = 0
    for first in range(1, batch.size, _STARTS_AT_ONCE):
        other = first + tl.arange(0, _STARTS_AT_ONCE)
        start = tl.load(address(batch.queries.starts, other, 0, 0), other < batch.size, 0)
        sequence += tl.sum(((other < batch.size) & (_first_block(batch, start, other) <= block)).to(tl.int32))
    return sequence


@triton.jit
def _span(side: LengthParams, sequence: tl.tensor, head: tl.tensor) -> SequenceSpan:
    start, capacity = int64(0), int64(side.capacity)
    if side.starts is not None:
        start = load_clamped(address(side.starts, sequence, 0, 0), 0, capacity)
        capacity = load_clamped(address(side.starts, sequence + 1, 0, 0), start, capacity) - start
    length = tl.minimum(capacity, side.limit)
    if side.lengths is not None:
        length = load_clamped(address(side.lengths, sequence, head, 0), 0, length)
    return SequenceSpan(start, length.to(tl.int32), capacity)


class PerRow(NamedTuple):
    """A tensor with a row for each query, such as a bias."""

    at: TensorRef
    addressing: tl.constexpr


def per_row(view: View | None) -> Any:
    return view and PerRow(strided(view), tl.constexpr(view.addressing.name))


@triton.jit
def row_address(tensor: PerRow, batch: BatchParams, rows: ProgramRows) -> tl.tensor:
    row = rows.position
    if tensor.addressing == "DIAGONAL":
        row = rows.diagonal
    elif tensor.addressing == "PACKED":
        row += tl.load(address(batch.queries_before, rows.sequence, 0, 0))
    return address(tensor.at, rows.sequence, rows.head, row)


@triton.jit
def token_address(view: TensorRef, rows: ProgramRows, outer: tl.tensor) -> tl.tensor:
    """Return each row's address in a tensor that is laid out like the queries."""
    return address(view, outer, rows.head, rows.q_span.start + rows.position)


@triton.jit
def per_head(view: TensorRef, rows: ProgramRows) -> tl.tensor:
    """Load each row's entry from a tensor that has one for each query head."""
    return tl.load(address(view, rows.sequence, rows.head, 0))
