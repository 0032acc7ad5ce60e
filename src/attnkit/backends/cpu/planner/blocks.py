"""Cuts the rows of each sequence into blocks, and gives each its keys, its engine and its cost."""

from attnkit.backends.cpu.planner.records import Block, Costs, Engine, Job, Sequence
from attnkit.backends.cpu.planner.visibility import keys_of_rows, sequence_of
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
MOST_PARTS = 32
"""Of a block's keys, as one thread merges them all."""
PART_GRAIN = 8 * KEY_GRAIN
"""A part has a multiple of this many keys."""
_LEAST_INVARIANT_PART = 1024


@step
def cut_blocks(job: Job) -> None:
    for index in range(job.batch):
        if has_blocks(job, job.sequences[index]):
            first = job.block_count
            per_run = cut_sequence(job, index)
            for at in range(first, job.block_count):
                # Every run holds the same positions, and finding their keys may read a range for each.
                if at < first + per_run or job.head_step:
                    _find_keys(job, job.blocks[at])
                else:
                    _copy_keys(job.blocks[at], job.blocks[at - per_run])


@step
def has_blocks(job: Job, sequence: Sequence) -> bool:
    return sequence.queries.length > 0 and (sequence.keys.length > 0 or job.head_step > 0)


@step
def cut_sequence(job: Job, index: int) -> int:
    """Add its blocks, without their keys. They come in runs that cover all its positions: returns the length of one."""
    length, first = job.sequences[index].queries.length, job.block_count
    rows = length * job.group
    cheaper = _key_cost(job, job.narrow, rows) < _key_cost(job, job.wide, round_up(rows, STRIP))
    if rows <= (NARROW_ROWS if cheaper else job.narrow_rows):
        _add_narrow_blocks(job, index, rows)
        return 1
    # A block that ran from the end of one head into the start of the next would need the keys of both ends.
    run = length if job.row_order == RowOrder.HEAD_MAJOR and length >= job.block_rows else rows
    for head in range(job.kv_heads):
        for run_start in range(0, rows, run):
            add_wide_blocks(job, index, head, run_start, run_start + run)
    return (job.block_count - first) // (job.kv_heads * (rows // run))


@step
def _add_narrow_blocks(job: Job, index: int, rows: int) -> None:
    """A block has all the rows of as many heads as fit."""
    heads = job.kv_heads if job.kv_heads * rows <= NARROW_ROWS else _even_share(job.kv_heads, NARROW_ROWS // rows)
    if job.head_step:
        heads = 1
    elif job.keys_in_order:  # then heads are all that workers can share
        heads = min(heads, ceil_div(job.kv_heads * job.batch, job.workers))
    head = 0
    while head < job.kv_heads:
        _add_block(job, index, Engine.NARROW.value, head, min(heads, job.kv_heads - head), 0, rows)
        head += heads


@step
def add_wide_blocks(job: Job, index: int, head: int, row_start: int, row_stop: int) -> None:
    block_rows = round_up(_even_share(row_stop - row_start, job.block_rows), STRIP)
    for row in range(row_start, row_stop, block_rows):
        _add_block(job, index, Engine.WIDE.value, head, 1, row, min(row + block_rows, row_stop))


@step
def _add_block(job: Job, index: int, engine: int, head: int, heads: int, row_start: int, row_stop: int) -> None:
    block = job.blocks[job.block_count]
    block.sequence, block.engine, block.head, block.heads = index, engine, head, heads
    block.row_start, block.row_stop = row_start, row_stop
    block.part_keys, block.unseen_in_frame = MAX_LENGTH, 0
    _price(job, block)
    job.block_count += 1
    job.engines |= engine


@step
def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal shares of `total` that are at most `most`."""
    return ceil_div(total, ceil_div(total, most))


@step
def _find_keys(job: Job, block: Block) -> None:
    sequence = sequence_of(job, block.sequence, block.head)
    first, end = keys_of_rows(job, sequence, block.row_start, block.row_stop)
    block.key_start, block.key_stop = max(first, sequence.shared_keys), max(end, sequence.shared_keys)
    if job.batch_invariant and sequence.queries.length * job.group <= job.block_rows:
        part_keys = ceil_div(block.key_stop - block.key_start, MOST_PARTS)
        block.part_keys = round_up(max(part_keys, _LEAST_INVARIANT_PART), PART_GRAIN)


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
def row_count(block: Block) -> int:
    return block.heads * (block.row_stop - block.row_start)


@step
def cost_of(block: Block, keys: int) -> int:
    """In picoseconds."""
    return block.fixed_cost + keys * block.key_cost
