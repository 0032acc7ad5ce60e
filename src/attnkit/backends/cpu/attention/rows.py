"""GQA packing and the mask: which query each row of a row block is, and which keys it sees.

The G query heads of a KV head and the Lq positions are packed into G * Lq rows, in the `RowOrder` that follows q's
layout. Each row sees one run of keys, [first_key, end_key), which covers causal, sliding-window and `key_ranges` masks.
"""

from typing import Annotated

from attnkit.backends.cpu.attention.softmax import HIDDEN
from attnkit.backends.cpu.planner.blocks import MAX_BLOCK_ROWS, row_count
from attnkit.backends.cpu.planner.records import PlannerArgs, RowBlock
from attnkit.backends.cpu.planner.sequences import hull, sequence_of, unpack_row, visible_keys
from attnkit.backends.cpu.simd.memory import keep_lanes, load_integers
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import MAX_LENGTH
from attnkit.runtime.instructions import ceil_div, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Int32s, Ints, Record
from attnkit.runtime.strided import Strided, row_address

MAX_BLOCK_KEYS = 128
"""The most keys in a key block. Half as many fit a float32 panel if D + Dv passes `LARGE_HEAD`."""
VECTORS = MAX_BLOCK_ROWS // LANES


class RowTable(Record):
    """What is known of each row of a block. The last row is repeated to the end of its vector of 16."""

    sequence: Annotated[Ints, MAX_BLOCK_ROWS]
    head: Annotated[Ints, MAX_BLOCK_ROWS]
    position: Annotated[Ints, MAX_BLOCK_ROWS]
    first_key: Annotated[Int32s, MAX_BLOCK_ROWS]
    end_key: Annotated[Int32s, MAX_BLOCK_ROWS]
    some_first: Annotated[Ints, VECTORS]
    some_end: Annotated[Ints, VECTORS]
    """For each vector of rows, the keys that some row sees. The prefill kernel skips the others.
    A block map narrows them for each key block."""
    all_first: Annotated[Ints, VECTORS]
    all_end: Annotated[Ints, VECTORS]
    """The keys that all its rows see, which need no mask."""
    listed: Annotated[Ints, 8]
    """The block's `listed` comes first."""


@step
def describe_rows(plan: PlannerArgs, block: RowBlock, rows: RowTable) -> None:
    count, owner, kv_head, packed = row_count(block), plan.sequences[block.sequence], block.head, block.row_start
    rows.listed[0] = block.listed
    for row in range(round_up(count, LANES)):
        index, (position, member) = block.sequence, unpack_row(plan, owner, packed)
        if is_prefix(plan, block):
            index, position = plan.members[owner.queries.start + position], 0
        rows.sequence[row], rows.head[row], rows.position[row] = index, kv_head * plan.group + member, position
        rows.first_key[row], rows.end_key[row] = visible_keys(plan, sequence_of(plan, index, kv_head), position)
        if block.listed:  # the planner has masked the list
            rows.first_key[row], rows.end_key[row] = 0, block.key_stop
        if row + 1 < count:
            packed += 1
            if packed == block.row_stop:
                kv_head, packed = kv_head + 1, block.row_start
    for vector in range(ceil_div(count, LANES)):
        some_first, some_end, all_first, all_end = 0, 0, 0, MAX_LENGTH
        for row in range(vector * LANES, (vector + 1) * LANES):
            first, end = rows.first_key[row], rows.end_key[row]
            some_first, some_end = hull(some_first, some_end, first, end)
            all_first, all_end = max(all_first, first), min(all_end, end)
        rows.some_first[vector], rows.some_end[vector] = some_first, some_end
        rows.all_first[vector], rows.all_end[vector] = all_first, all_end


@step
def seen_by(rows: RowTable, row: int, count: int) -> tuple[int, int]:
    """Return the shortest run of keys that holds all that `count` rows from `row` on see. Both are multiples of 16."""
    first, end = 0, 0
    for vector in range(row // LANES, (row + count) // LANES):
        first, end = hull(first, end, rows.some_first[vector], rows.some_end[vector])
    return first, end


@step
def apply_mask(rows: RowTable, row: int, s: Floats, stride: int, start: int, keys: int) -> None:
    """Hide what 16 rows from `row` on do not see. `s` has their scores for the keys from `start` on, `stride` apart."""
    first, end = load_integers(rows.first_key + row) - start, load_integers(rows.end_key + row) - start
    common_first = min(max(rows.all_first[row // LANES] - start, 0), keys)
    common_end = max(rows.all_end[row // LANES] - start, common_first)
    for edge_first, edge_end in ((0, common_first), (common_end, keys)):  # every row sees the keys between
        for key in range(edge_first, edge_end):
            keep_lanes(s + key * stride, (first <= key) & (end > key), HIDDEN)


@step
def locate_rows(plan: PlannerArgs, view: Strided, rows: RowTable, count: int, addresses: Ints) -> None:
    """Find the rows' addresses in a tensor that has one row for each query, such as q or out."""
    for row in range(count):
        token = plan.sequences[rows.sequence[row]].queries.start + rows.position[row]
        addresses[row] = row_address(view, rows.sequence[row], rows.head[row], token)


@step
def is_prefix(plan: PlannerArgs, block: RowBlock) -> bool:
    """Return whether the block's keys are a shared prefix, so that its rows come from several sequences."""
    return block.sequence >= plan.batch
