"""What the engines prefetch while they multiply."""

from attnkit.backends.cpu.attention.records import Call, Workspace
from attnkit.backends.cpu.attention.rows import is_shared
from attnkit.backends.cpu.attention.tokens import (
    expect_keys,
    expect_rows,
    expect_values,
    is_head_major,
    keys_of,
    values_of,
)
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.planner.visibility import unfold
from attnkit.backends.cpu.prefetch import Prefetcher, forget, keep_unfetched
from attnkit.problem.attention import RowOrder
from attnkit.runtime.instructions import address_of, record_at
from attnkit.runtime.language import step
from attnkit.runtime.strided import Strided, row_address

_LEAD_BYTES = 8 << 10


@step
def keys_due(call: Call, block: Block, start: int, stop: int, ahead: Prefetcher) -> int:
    """Queue what the narrow engine's next product reads. Returns how many bytes to fetch during the one before it."""
    left = keep_unfetched(ahead)
    expect_keys(call, block, start, stop, ahead)
    return _due(keys_of(call, block), stop - start, left, ahead)


@step
def values_due(call: Call, block: Block, start: int, stop: int, ahead: Prefetcher) -> int:
    left = keep_unfetched(ahead)
    expect_values(call, block, start, stop, ahead)
    return _due(values_of(call, block), stop - start, left, ahead)


@step
def _due(view: Strided, tokens: int, left: int, ahead: Prefetcher) -> int:
    """Heads that lie apart are read one by one, and a lead of about one head reads a sixth faster than a longer one."""
    if is_head_major(view):
        return min(ahead.queued, left + tokens * view.token_stride + _LEAD_BYTES)
    return ahead.queued


@step
def expect_after(call: Call, block: Block, end: int, stop: int, work: Workspace) -> None:
    """For the wide engine, the keys from `end` on. After the last, most likely, comes the next block."""
    forget(work.ahead)
    following = address_of(block) + Block.size
    if end < stop:
        _expect_tokens(call, block, end, stop, work.ahead)
    elif following < address_of(call.job.blocks + call.job.block_count):
        block = record_at(following, Block)
        if block.heads == 1 and not is_shared(call, block):
            _expect_queries(call, block, work.ahead)
            _expect_tokens(call, block, block.key_start, block.key_stop, work.ahead)


@step
def _expect_tokens(call: Call, block: Block, start: int, stop: int, ahead: Prefetcher) -> None:
    end = min(start + call.keys_at_once, stop)
    expect_keys(call, block, start, end, ahead)
    expect_values(call, block, start, end, ahead)


@step
def _expect_queries(call: Call, block: Block, ahead: Prefetcher) -> None:
    """The block's rows, rounded out to a rectangle of heads and positions."""
    job, sequence = call.job, call.job.sequences[block.sequence]
    position, member = unfold(job, sequence, block.row_start)
    last_position, last_member = unfold(job, sequence, block.row_stop - 1)
    if job.row_order == RowOrder.POSITION_MAJOR and position < last_position:
        member, last_member = 0, job.group - 1
    elif job.row_order == RowOrder.HEAD_MAJOR and member < last_member:
        position, last_position = 0, sequence.queries.length - 1
    address = row_address(call.q, block.sequence, block.head * job.group + member, sequence.queries.start + position)
    expect_rows(call.q, address, last_member + 1 - member, last_position + 1 - position, ahead)
