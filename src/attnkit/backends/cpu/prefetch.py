"""Fetches memory ahead of its use, in address order and a little at a time, so that it overlaps with arithmetic."""

from typing import Annotated

from attnkit.runtime.instructions import prefetch
from attnkit.runtime.language import step
from attnkit.runtime.record import CACHE_LINE, Ints, Record, record

_MAX_RUNS = 1022  # makes the record a whole number of cache lines


@record
class Prefetcher(Record):
    """A queue of runs of memory."""

    starts: Annotated[Ints, _MAX_RUNS]
    stops: Annotated[Ints, _MAX_RUNS]
    runs: int
    current: int
    lines: int
    """Cache lines in all the runs."""
    spare: int


@step
def forget(ahead: Prefetcher) -> None:
    ahead.runs = ahead.current = ahead.lines = 0


@step
def expect(ahead: Prefetcher, address: int, size: int) -> None:
    """Queue `size` bytes. They need not be readable, and are dropped when the queue is full."""
    start, stop, last = address & -CACHE_LINE, (address + size + CACHE_LINE - 1) & -CACHE_LINE, ahead.runs - 1
    if last >= 0 and ahead.starts[last] <= start <= ahead.stops[last] <= stop:
        start, ahead.stops[last] = ahead.stops[last], stop
    elif ahead.runs < _MAX_RUNS:
        ahead.starts[last + 1], ahead.stops[last + 1] = start, stop
        ahead.runs += 1
    ahead.lines += (stop - start) >> 6


@step
def fetch(ahead: Prefetcher, lines: int) -> None:
    """Start loading the next `lines` cache lines."""
    wanted, run = lines * CACHE_LINE, ahead.current
    while wanted > 0 and run < ahead.runs:
        address = start = ahead.starts[run]
        stop = min(start + wanted, ahead.stops[run])
        while address < stop:
            prefetch(address)
            address += CACHE_LINE
        ahead.starts[run] = stop
        wanted -= stop - start
        run += stop == ahead.stops[run]
    ahead.current = run
