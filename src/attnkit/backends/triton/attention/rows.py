"""The rows of a program: a block of one sequence's queries, with the query heads of one KV head folded in."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.strided import Strided, address, load_index, strided, wide
from attnkit.problem.view import View

_STARTS_AT_ONCE = tl.constexpr(512)


class Extents(NamedTuple):
    capacity: int
    limit: int
    """The longest sequence that masks and scales cover."""
    starts: Strided | None
    lengths: Strided | None


class Batch(NamedTuple):
    size: int
    blocks: int
    queries: Extents
    keys: Extents
    queries_before: Strided | None
    kv_heads: tl.constexpr
    group: tl.constexpr
    tile_rows: tl.constexpr


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor
    capacity: tl.tensor


class Rows(NamedTuple):
    sequence: tl.tensor
    kv_head: tl.tensor
    queries: Span
    keys: Span
    head: tl.tensor
    position: tl.tensor
    diagonal: tl.tensor
    """The key that is level with each query."""
    used: tl.tensor
    stored: tl.tensor
    """Rows that are stored but not used are padding, whose results are zeros."""


class PerRow(NamedTuple):
    """A tensor with a row for each query."""

    at: Strided
    addressing: tl.constexpr


def per_row(view: View | None) -> Any:
    return view and PerRow(strided(view), tl.constexpr(view.addressing.name))


@triton.jit
def rows_of_program(batch: Batch) -> tl.tuple:
    """And whether there are any. Neighbouring programs share keys, and later blocks, which see more, start first."""
    program = tl.program_id(0)
    block, kv_head = batch.blocks - 1 - program % batch.blocks, program // batch.blocks % batch.kv_heads
    sequence = program // batch.blocks // batch.kv_heads if batch.queries.starts is None else _owner(batch, block)
    queries, keys = _span(batch.queries, sequence, 0), _span(batch.keys, sequence, kv_head)
    if batch.queries.starts is not None:
        block -= _first_block(batch, queries.start, sequence)

    first_row = wide(tl.maximum(block, 0)) * batch.tile_rows
    row = (first_row % batch.group).to(tl.int32) + tl.arange(0, batch.tile_rows)
    head, position = kv_head * batch.group + row % batch.group, first_row // batch.group + row // batch.group
    used, stored = position < queries.length, position < queries.capacity
    diagonal = position.to(tl.int32) + (keys.length - queries.length)
    rows = Rows(sequence, kv_head, queries, keys, head, position, diagonal, used, stored)
    return rows, first_row < queries.capacity * batch.group


@triton.jit
def _first_block(batch: Batch, start: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """With one spare block for each sequence, it follows from that sequence's start alone."""
    return wide(start) * batch.group // batch.tile_rows + sequence


@triton.jit
def _owner(batch: Batch, block: tl.tensor) -> tl.tensor:
    """A count takes one round of loads, where a search would take several."""
    sequence = 0
    for first in range(1, batch.size, _STARTS_AT_ONCE):
        other = first + tl.arange(0, _STARTS_AT_ONCE)
        start = tl.load(address(batch.queries.starts, other, 0, 0), other < batch.size, 0)
        sequence += tl.sum(((other < batch.size) & (_first_block(batch, start, other) <= block)).to(tl.int32))
    return sequence


@triton.jit
def _span(extents: Extents, sequence: tl.tensor, head: tl.tensor) -> Span:
    start, capacity = wide(0), wide(extents.capacity)
    if extents.starts is not None:
        start = load_index(address(extents.starts, sequence, 0, 0), 0, capacity)
        capacity = load_index(address(extents.starts, sequence + 1, 0, 0), start, capacity) - start
    length = tl.minimum(capacity, extents.limit)
    if extents.lengths is not None:
        length = load_index(address(extents.lengths, sequence, head, 0), 0, length)
    return Span(start, length.to(tl.int32), capacity)


@triton.jit
def token_address(view: Strided, rows: Rows, outer: tl.tensor) -> tl.tensor:
    """In a tensor that is laid out like the queries."""
    return address(view, outer, rows.head, rows.queries.start + rows.position)


@triton.jit
def row_address(tensor: PerRow, batch: Batch, rows: Rows) -> tl.tensor:
    row = rows.position
    if tensor.addressing == "DIAGONAL":
        row = rows.diagonal
    elif tensor.addressing == "PACKED":
        row += tl.load(address(batch.queries_before, rows.sequence, 0, 0))
    return address(tensor.at, rows.sequence, rows.head, row)


@triton.jit
def per_head(view: Strided, rows: Rows) -> tl.tensor:
    return tl.load(address(view, rows.sequence, rows.head, 0))
