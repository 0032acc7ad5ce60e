"""The row block of a program: its sequence, its KV head, and the query that each of its BLOCK_M rows holds.

GQA packing puts the `group` query heads of one KV head in the same block, so that they read their keys once:

    position = row // group
    head     = kv_head * group + row % group

With `key_indices` no two queries share their keys. Each then takes whole blocks, and `group` above is rounded up.

The host never reads the lengths, so the grid covers the capacity, and each program finds its own sequence. In the
backward pass some programs own a block of keys instead, and find it in the same way.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.triton.gpu import ceil_div
from attnkit.backends.triton.strided import TensorRef, TokenIndex, address, int64, load_clamped, strided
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
    query_rows: tl.constexpr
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
        *map(tl.constexpr, (storage.k.shape.head, problem.group, query_rows(problem, block_m), block_m)),
    )


def query_rows(problem: AttentionProblem, block_m: int) -> int:
    """Return the rows that each query takes."""
    return ceil_div(problem.group, block_m) * block_m if problem.visibility.key_indices else problem.group


def typical_rows(problem: AttentionProblem) -> int:
    """Return how many rows typically share their keys."""
    return problem.group * (1 if problem.visibility.key_indices else typical_length(problem, problem.storage.queries))


def count_blocks(problem: AttentionProblem, side: Extents, group: int, block: int) -> tuple[int, int]:
    """Count the blocks of rows or keys: as `BatchParams.row_blocks` does, and in the whole call, which is the grid."""
    rows, kv_heads = side.capacity * group, problem.storage.k.shape.head
    if side.starts:  # each packed sequence may leave a block partly empty
        blocks = rows // block + problem.batch if rows and problem.batch else 0
        return blocks, blocks * kv_heads
    blocks = ceil_div(rows, block)
    return blocks, blocks * kv_heads * problem.batch


def typical_length(problem: AttentionProblem, side: Extents) -> int:
    return ceil_div(side.capacity, max(problem.batch, 1) if side.starts else 1)


def needs_queries_before(problem: AttentionProblem) -> bool:
    options = *vars(problem.scores).values(), problem.visibility.key_ranges
    return any(isinstance(view, View) and view.addressing is Addressing.PACKED for view in options)


class SequenceSpan(NamedTuple):
    start: tl.tensor
    length: tl.tensor
    capacity: tl.tensor


class SequenceHead(NamedTuple):
    """One KV head of one sequence. `ProgramRows` begins with the same fields, and can stand in for it."""

    sequence: tl.tensor
    kv_head: tl.tensor
    q_span: SequenceSpan
    kv_span: SequenceSpan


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
    block = batch.row_blocks - 1 - program % batch.row_blocks
    owner, row = locate_block(batch, batch.queries, program, batch.row_blocks, block, batch.query_rows, batch.BLOCK_M)
    return packed_rows(batch, owner, row), row < owner.q_span.capacity * batch.query_rows


@triton.jit
def program_keys(batch: BatchParams, key_blocks: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Return the `SequenceHead` of this program's block of keys, and the block's first position."""
    program = tl.program_id(0)
    return locate_block(batch, batch.keys, program, key_blocks, program % key_blocks, 1, BLOCK_N)


@triton.jit
def keys_from(owner: SequenceHead, start: tl.tensor, BLOCK_N: tl.constexpr) -> TokenIndex:
    """Return the BLOCK_N keys from position `start`, as they are stored unless the cache is paged."""
    position = start + tl.arange(0, BLOCK_N)
    token, exists = owner.kv_span.start + position, position < owner.kv_span.length
    return TokenIndex(owner.sequence, token, owner.sequence, position, exists)


@triton.jit
def sequence_head(batch: BatchParams, sequence: tl.tensor, kv_head: tl.tensor) -> SequenceHead:
    return SequenceHead(sequence, kv_head, _span(batch.queries, sequence, 0), _span(batch.keys, sequence, kv_head))


@triton.jit
def packed_rows(batch: BatchParams, owner: SequenceHead, first_row: tl.tensor) -> ProgramRows:
    row = (first_row % batch.query_rows).to(tl.int32) + tl.arange(0, batch.BLOCK_M)
    head = owner.kv_head * batch.group + row % batch.query_rows
    position = first_row // batch.query_rows + row // batch.query_rows
    if batch.query_rows > batch.group:  # the spare rows are neither used nor stored
        position = tl.where(row < batch.group, position, tl.maximum(position, owner.q_span.capacity))
        head = tl.where(row < batch.group, head, 0)
    return rows_at(owner, head, position)


@triton.jit
def rows_at(owner: SequenceHead, head: tl.tensor, position: tl.tensor) -> ProgramRows:
    used, stored = position < owner.q_span.length, position < owner.q_span.capacity
    diagonal = position.to(tl.int32) + (owner.kv_span.length - owner.q_span.length)
    return ProgramRows(
        owner.sequence, owner.kv_head, owner.q_span, owner.kv_span, head, position, diagonal, used, stored
    )


@triton.jit
def locate_block(
    batch: BatchParams,
    side: LengthParams,
    program: tl.tensor,
    blocks: tl.tensor,
    block: tl.tensor,
    group: tl.constexpr,
    size: tl.constexpr,
) -> tl.tuple:
    """Return whose block of rows or keys a program has, and how far into that sequence it starts."""
    outer = program // blocks
    kv_head = outer % batch.kv_heads
    sequence = outer // batch.kv_heads if side.starts is None else _owner(batch, side, block, group, size)
    owner = sequence_head(batch, sequence, kv_head)
    if side.starts is not None:
        block -= first_block(_span(side, sequence, 0).start, sequence, group, size)
    return owner, int64(tl.maximum(block, 0)) * size


@triton.jit
def first_block(start: tl.tensor, sequence: tl.tensor, group: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    """Return a packed sequence's first block. With a spare block for each sequence, its start alone gives that."""
    return int64(start) * group // size + sequence


@triton.jit
def _owner(
    batch: BatchParams, side: LengthParams, block: tl.tensor, group: tl.constexpr, size: tl.constexpr
) -> tl.tensor:
    """Return the packed sequence that owns a block. A count takes one round of loads, and a search several."""
    sequence = 0
    for first in range(1, batch.size, _STARTS_AT_ONCE):
        other = first + tl.arange(0, _STARTS_AT_ONCE)
        start = tl.load(address(side.starts, other, 0, 0), other < batch.size, 0)
        sequence += tl.sum(((other < batch.size) & (first_block(start, other, group, size) <= block)).to(tl.int32))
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
