"""Working out which queries the rows of a block are."""

from attnkit.backends.cpu.attention.records import Call, Rows, Workspace
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.planner.visibility import hull, sequence_of, unfold, visible_keys
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import MAX_LENGTH
from attnkit.runtime.instructions import ceil_div, invoke, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Ints
from attnkit.runtime.strided import Strided, row_address


@step
def is_shared(call: Call, block: Block) -> bool:
    """Whether its keys are a shared prefix, and its rows come from several sequences."""
    return block.sequence >= call.job.batch


@step
def describe_rows(call: Call, block: Block, rows: Rows) -> None:
    job, count = call.job, row_count(block)
    owner, kv_head, folded = job.sequences[block.sequence], block.head, block.row_start
    for row in range(round_up(count, LANES)):
        index, (position, member) = block.sequence, unfold(job, owner, folded)
        if is_shared(call, block):
            index, position = job.members[owner.queries.start + position], 0
        rows.sequence[row], rows.head[row], rows.position[row] = index, kv_head * job.group + member, position
        rows.first_key[row], rows.end_key[row] = visible_keys(job, sequence_of(job, index, kv_head), position)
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
def locate_rows(call: Call, view: Strided, rows: Rows, count: int, addresses: Ints) -> None:
    """Where the rows are in a tensor that has one for each query."""
    for row in range(count):
        token = call.job.sequences[rows.sequence[row]].queries.start + rows.position[row]
        addresses[row] = row_address(view, rows.sequence[row], rows.head[row], token)


@step
def fetch_queries(call: Call, block: Block, work: Workspace, count: int, pitch: int) -> None:
    """Into `work.queries`, with any rotary part in the chunks after the rest."""
    locate_rows(call, call.q, work.rows, count, work.addresses)
    invoke(call.q.stage, call.q, work.addresses, count, 0, call.q.channels, work.queries, pitch)
    if call.dequantise.queries:
        invoke(call.dequantise.queries, call, block, work, count, pitch)
    if call.q_rope.address:
        locate_rows(call, call.q_rope, work.rows, count, work.addresses)
        rotary = work.queries + ceil_div(call.q.channels, LANES) * pitch
        invoke(call.q_rope.stage, call.q_rope, work.addresses, count, 0, call.q_rope.channels, rotary, pitch)
