"""Fetches memory ahead of its use, in address order and a little at a time, so that it overlaps with arithmetic."""

from typing import Annotated

from attnkit.runtime.instructions import address_of, prefetch
from attnkit.runtime.language import step
from attnkit.runtime.record import CACHE_LINE, Ints, Record, record

_MAX_RUNS = 1021  # makes the record a whole number of cache lines


@record
class Prefetcher(Record):
    """A queue of runs of memory."""

    cursor: int
    limit: int
    """What is left of the current run."""
    next_run: int
    runs: int
    queued: int
    """Bytes in all the runs."""
    unused: int
    starts: Annotated[Ints, _MAX_RUNS]
    stops: Annotated[Ints, _MAX_RUNS]


@step
def forget(ahead: Prefetcher) -> None:
    ahead.cursor = ahead.limit = ahead.next_run = ahead.runs = ahead.queued = 0


@step
def expect(ahead: Prefetcher, address: int, size: int) -> None:
    """Queue `size` bytes. They need not be readable, and are dropped when the queue is full."""
    start, stop, last = address & -CACHE_LINE, (address + size + CACHE_LINE - 1) & -CACHE_LINE, ahead.runs - 1
    if last >= 0 and ahead.starts[last] <= start <= ahead.stops[last] <= stop:
        start, ahead.stops[last] = ahead.stops[last], stop
    elif ahead.runs < _MAX_RUNS:
        ahead.starts[last + 1], ahead.stops[last + 1] = start, stop
        ahead.runs += 1
    ahead.queued += stop - start


@step
def _has_more(ahead: Prefetcher) -> bool:
    """Moves on to the next run if this one is used up."""
    if ahead.cursor >= ahead.limit and ahead.next_run < ahead.runs:
        ahead.cursor, ahead.limit = ahead.starts[ahead.next_run], ahead.stops[ahead.next_run]
        ahead.next_run += 1
    return ahead.cursor < ahead.limit


@step
def fetch(ahead: Prefetcher, size: int) -> None:
    """Start loading the next `size` bytes now."""
    while size > 0 and _has_more(ahead):
        cursor = ahead.cursor
        ahead.cursor = stop = min(cursor + size, ahead.limit)
        size -= stop - cursor
        while cursor < stop:
            prefetch(cursor)
            cursor += CACHE_LINE


@step
def take(ahead: Prefetcher, stride: int, turns: int) -> tuple[int, int]:
    """An address and a stride for a loop to prefetch along. A steady trickle gets half as much again as bursts.

    If the next bytes are not in one run they are fetched now, and the loop gets an address that costs nothing.
    """
    size = stride * turns
    if _has_more(ahead) and ahead.cursor + size <= ahead.limit:
        ahead.cursor += size
        return ahead.cursor - size, stride
    fetch(ahead, size)
    return address_of(ahead.starts), 0
