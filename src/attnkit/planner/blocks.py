"""Cuts the rows of each sequence into blocks, and gives each its keys, its engine and its cost."""

from attnkit.planner.records import Block, Costs, Engine, Job
from attnkit.planner.visibility import keys_of_rows
from attnkit.problem.attention import MAX_LENGTH, RowOrder
from attnkit.runtime.instructions import ceil_div, round_up
from attnkit.runtime.language import step

STRIP = 16
"""Rows that the wide engine handles as one."""
MAX_BLOCK_ROWS = 256
LARGE_HEAD = 256
"""Blocks of larger heads have half as many rows."""
NARROW_ROWS = 64
"""The most rows, over all its heads, in a block of the narrow engine."""
KEY_GRAIN = 16
"""Keys are split at multiples of this, counted from a block's first key."""
_INVARIANT_PARTS = 32
_LEAST_INVARIANT_PART = 1024


@step
def cut_blocks(job: Job) -> None:
    job.block_count = job.engines = 0
    for sequence in range(job.batch):
        rows = job.sequences[sequence].queries.length * job.group
        if rows == 0 or job.sequences[sequence].keys.length == 0:
            continue
        if rows <= NARROW_ROWS and _key_cost(job, job.narrow, rows) < _key_cost(job, job.wide, round_up(rows, STRIP)):
            _cut_narrow(job, sequence, rows)
        else:
            _cut_wide(job, sequence, rows)


@step
def _cut_narrow(job: Job, sequence: int, rows: int) -> None:
    """A block has all the rows of as many heads as fit."""
    heads = job.kv_heads if job.kv_heads * rows <= NARROW_ROWS else _even_share(job.kv_heads, NARROW_ROWS // rows)
    head = 0
    while head < job.kv_heads:
        block = _add_block(job, sequence, Engine.NARROW.value, head, min(heads, job.kv_heads - head), 0, rows)
        _find_keys(job, block, rows)
        head += heads


@step
def _cut_wide(job: Job, sequence: int, rows: int) -> None:
    # A block that ran from the end of one head into the start of the next would need the keys of both ends.
    length = job.sequences[sequence].queries.length
    run = length if job.row_order == RowOrder.HEAD_MAJOR and length >= job.block_rows else rows
    block_rows = round_up(_even_share(run, job.block_rows), STRIP)
    first = job.block_count
    for head in range(job.kv_heads):
        for run_start in range(0, rows, run):
            twin = first
            for row in range(run_start, run_start + run, block_rows):
                block = _add_block(
                    job, sequence, Engine.WIDE.value, head, 1, row, min(row + block_rows, run_start + run)
                )
                if head == run_start == 0:
                    _find_keys(job, block, rows)
                else:  # every run holds the same positions, and finding their keys may read a range for each
                    _copy_keys(block, job.blocks[twin])
                twin += 1


@step
def _add_block(job: Job, sequence: int, engine: int, head: int, heads: int, row_start: int, row_stop: int) -> Block:
    block = job.blocks[job.block_count]
    block.sequence, block.engine, block.head, block.heads = sequence, engine, head, heads
    block.row_start, block.row_stop = row_start, row_stop
    _price(job, block)
    job.block_count += 1
    job.engines |= engine
    return block


@step
def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal shares of `total` that are at most `most`."""
    return ceil_div(total, ceil_div(total, most))


@step
def _find_keys(job: Job, block: Block, rows: int) -> None:
    block.key_start, block.key_stop = keys_of_rows(job, block.sequence, block.row_start, block.row_stop)
    block.part_keys = MAX_LENGTH
    if job.batch_invariant and rows <= job.block_rows:
        part_keys = ceil_div(block.key_stop - block.key_start, _INVARIANT_PARTS)
        block.part_keys = round_up(max(part_keys, _LEAST_INVARIANT_PART), 8 * KEY_GRAIN)


@step
def _copy_keys(block: Block, twin: Block) -> None:
    block.key_start, block.key_stop, block.part_keys = twin.key_start, twin.key_stop, twin.part_keys


@step
def _price(job: Job, block: Block) -> None:
    costs, rows = job.narrow, block.row_stop - block.row_start
    if block.engine == Engine.WIDE:
        costs, rows = job.wide, round_up(rows, STRIP)
    block.fixed_cost = block.heads * (costs.call + rows * job.channels * costs.row) // 1000
    block.key_cost = block.heads * _key_cost(job, costs, rows) // 1000


@step
def _key_cost(job: Job, costs: Costs, rows: int) -> int:
    return rows * (job.channels * costs.product + costs.score) + job.channels * costs.fetch


@step
def cost_of(block: Block, keys: int) -> int:
    """In picoseconds."""
    return block.fixed_cost + keys * block.key_cost
