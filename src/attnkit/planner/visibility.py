"""Which query a folded row is, and which keys it sees. The planner and the kernels both ask here."""

from attnkit.planner.records import Job
from attnkit.problem.attention import RowOrder
from attnkit.runtime.language import step
from attnkit.runtime.strided import integer_at, row_address


@step
def unfold(job: Job, sequence: int, row: int) -> tuple[int, int]:
    """The row's position, and its query head within the group."""
    if job.row_order == RowOrder.POSITION_MAJOR:
        return row // job.group, row % job.group
    length = job.sequences[sequence].queries.length
    return row % length, row // length


@step
def diagonal(job: Job, sequence: int, position: int) -> int:
    return position + job.sequences[sequence].keys.length - job.sequences[sequence].queries.length


@step
def visible_keys(job: Job, sequence: int, position: int) -> tuple[int, int]:
    """[first, end), or (0, 0) if there are none."""
    own, ranges = diagonal(job, sequence, position), job.key_ranges
    first, end = max(own - job.left, 0), min(own + job.right + 1, job.sequences[sequence].keys.length)
    if ranges.address:
        bounds = row_address(ranges, sequence, 0, position)
        first, end = (
            max(first, integer_at(ranges, bounds)),
            min(end, integer_at(ranges, bounds + ranges.channel_stride)),
        )
    return (first, end) if first < end else (0, 0)


@step
def hull(first: int, end: int, other_first: int, other_end: int) -> tuple[int, int]:
    """The shortest run of keys that holds two others. Empty ones are (0, 0)."""
    if end == 0 or other_end == 0:
        return first + other_first, end + other_end
    return min(first, other_first), max(end, other_end)


@step
def keys_of_rows(job: Job, sequence: int, row_start: int, row_stop: int) -> tuple[int, int]:
    """The hull of what these rows see."""
    low, low_head = unfold(job, sequence, row_start)
    high, high_head = unfold(job, sequence, row_stop - 1)
    if job.row_order == RowOrder.HEAD_MAJOR and low_head != high_head:
        low, high = 0, job.sequences[sequence].queries.length - 1
    first, end = 0, 0
    for position in range(low, high + 1):
        seen_first, seen_end = visible_keys(job, sequence, position)
        first, end = hull(first, end, seen_first, seen_end)
    return first, end
