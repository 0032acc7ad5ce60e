"""Which query a folded row is, and which keys it sees. The planner and the kernels both ask here."""

from attnkit.backends.cpu.planner.records import Job, Sequence
from attnkit.problem.attention import RowOrder
from attnkit.runtime.language import step
from attnkit.runtime.strided import integer_at, row_address


@step
def sequence_of(job: Job, index: int, head: int) -> Sequence:
    """As that KV head has it."""
    return job.sequences[index + head * job.head_step]


@step
def unfold(job: Job, sequence: Sequence, row: int) -> tuple[int, int]:
    """The row's position, and its query head within the group."""
    if job.row_order == RowOrder.POSITION_MAJOR:
        return row // job.group, row % job.group
    return row % sequence.queries.length, row // sequence.queries.length


@step
def diagonal(sequence: Sequence, position: int) -> int:
    return position + sequence.keys.length - sequence.queries.length


@step
def _band(job: Job, sequence: Sequence, low: int, high: int) -> tuple[int, int]:
    """The keys within reach of the positions from `low` to `high`. The run may be reversed."""
    shift = 0 if job.top_left else diagonal(sequence, 0)
    return max(low + shift - job.left, 0), min(high + shift + job.right + 1, sequence.keys.length)


@step
def visible_keys(job: Job, sequence: Sequence, position: int) -> tuple[int, int]:
    """[first, end), or (0, 0) if there are none."""
    (first, end), ranges = _band(job, sequence, position, position), job.key_ranges
    if ranges.address:
        bounds = row_address(ranges, sequence.index, 0, position)
        first = max(first, integer_at(ranges, bounds))
        end = min(end, integer_at(ranges, bounds + ranges.channel_stride))
    return (first, end) if first < end else (0, 0)


@step
def hull(first: int, end: int, other_first: int, other_end: int) -> tuple[int, int]:
    """The shortest run of keys that holds two others. Empty ones are (0, 0)."""
    if end == 0 or other_end == 0:
        return first + other_first, end + other_end
    return min(first, other_first), max(end, other_end)


@step
def keys_of_rows(job: Job, sequence: Sequence, row_start: int, row_stop: int) -> tuple[int, int]:
    """The hull of what these rows see."""
    last = sequence.queries.length - 1
    if last == 0 or (job.row_order == RowOrder.HEAD_MAJOR and row_stop - row_start > last):
        return _keys_of_positions(job, sequence, 0, last)
    low, low_head = unfold(job, sequence, row_start)
    high, high_head = unfold(job, sequence, row_stop - 1)
    if job.row_order == RowOrder.POSITION_MAJOR or low_head == high_head:
        return _keys_of_positions(job, sequence, low, high)
    first, end = _keys_of_positions(job, sequence, low, last)  # the end of one head, and the start of the next
    next_first, next_end = _keys_of_positions(job, sequence, 0, high)
    return hull(first, end, next_first, next_end)


@step
def _keys_of_positions(job: Job, sequence: Sequence, low: int, high: int) -> tuple[int, int]:
    if not job.key_ranges.address:
        first, end = _band(job, sequence, low, high)
        return (first, end) if first < end and job.left + job.right >= 0 else (0, 0)
    first, end = 0, 0
    for position in range(low, high + 1):
        seen_first, seen_end = visible_keys(job, sequence, position)
        first, end = hull(first, end, seen_first, seen_end)
    return first, end
