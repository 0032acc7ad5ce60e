"""Working out which queries the rows of a block are."""

from attnkit.backends.cpu.attention.records import Call, Rows, Workspace
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.planner.records import Block
from attnkit.planner.visibility import diagonal, hull, unfold, visible_keys
from attnkit.problem.attention import MAX_LENGTH
from attnkit.runtime.instructions import ceil_div, floats_at, invoke, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Ints
from attnkit.runtime.strided import Strided, row_address


@step
def row_count(block: Block) -> int:
    return block.heads * (block.row_stop - block.row_start)


@step
def describe_rows(call: Call, block: Block, rows: Rows) -> None:
    job, sequence, count = call.job, block.sequence, row_count(block)
    kv_head, folded = block.head, block.row_start
    for row in range(round_up(count, LANES)):
        position, member = unfold(job, sequence, folded)
        head = kv_head * job.group + member
        rows.head[row], rows.position[row] = head, position
        rows.first_key[row], rows.end_key[row] = visible_keys(job, sequence, position)
        rows.bias[row] = row_address(call.bias, sequence, head, position)
        rows.hidden[row] = row_address(call.hidden, sequence, head, position)
        if call.alibi_slopes.address:
            rows.slope[row] = floats_at(row_address(call.alibi_slopes, sequence, head, 0))[0]
            rows.diagonal[row] = diagonal(job, sequence, position)
        if row + 1 < count:
            folded += 1
            if folded == block.row_stop:
                kv_head, folded = kv_head + 1, block.row_start
    for first_row in range(0, count, LANES):
        _bound_strip(rows, first_row)


@step
def _bound_strip(rows: Rows, first_row: int) -> None:
    some_first, some_end, all_first, all_end = 0, 0, 0, MAX_LENGTH
    for row in range(first_row, first_row + LANES):
        first, end = rows.first_key[row], rows.end_key[row]
        some_first, some_end = hull(some_first, some_end, first, end)
        all_first, all_end = max(all_first, first), min(all_end, end)
    strip = first_row // LANES
    rows.some_first[strip], rows.some_end[strip] = some_first, some_end
    rows.all_first[strip], rows.all_end[strip] = all_first, all_end


@step
def locate_rows(call: Call, view: Strided, block: Block, rows: Rows, count: int, addresses: Ints) -> None:
    """Where the rows are in a tensor that has one for each query."""
    start = call.job.sequences[block.sequence].queries.start
    for row in range(count):
        addresses[row] = row_address(view, block.sequence, rows.head[row], start + rows.position[row])


@step
def fetch_queries(call: Call, block: Block, work: Workspace, count: int, pitch: int) -> None:
    """Into `work.queries`, with any rotary part in the chunks after the rest."""
    locate_rows(call, call.q, block, work.rows, count, work.addresses)
    invoke(call.q.stage, call.q, work.addresses, count, 0, call.q.channels, work.queries, pitch)
    if call.dequantise.queries:
        invoke(call.dequantise.queries, call, block, work, count, pitch)
    if call.q_rope.address:
        locate_rows(call, call.q_rope, block, work.rows, count, work.addresses)
        rotary = work.queries + ceil_div(call.q.channels, LANES) * pitch
        invoke(call.q_rope.stage, call.q_rope, work.addresses, count, 0, call.q_rope.channels, rotary, pitch)
