"""Software prefetching, in address order and a little at a time, so that it overlaps with arithmetic.

A kernel queues what it will read with `expect`. It then works the queue off in bursts between microkernels, with
`fetch`, or hands a stretch of it to a microkernel's loop, with `take` and `prefetch_along`.
"""

from typing import Annotated

from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, prefetch, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import CACHE_LINE, Ints, Record

Ahead = tuple[int, int]
"""An address to prefetch from, and how far it moves in each iteration of a microkernel's loop."""
_MAX_RUNS = 1024


class Prefetcher(Record):
    """A queue of runs of memory, each of which may be repeated at a stride."""

    cursor: int
    limit: int
    """From `cursor` to here is what is left of the current run."""
    next_run: int
    runs: int
    queued: int
    """Bytes in all the runs."""
    unused: Annotated[Ints, 3]  # makes the record a whole number of cache lines
    starts: Annotated[Ints, _MAX_RUNS]
    sizes: Annotated[Ints, _MAX_RUNS]
    strides: Annotated[Ints, _MAX_RUNS]
    repeats: Annotated[Ints, _MAX_RUNS]


@step
def forget(ahead: Prefetcher) -> None:
    ahead.cursor = ahead.limit = ahead.next_run = ahead.runs = ahead.queued = 0


@step
def expect(ahead: Prefetcher, address: int, size: int) -> None:
    """Queue `size` bytes. They need not be readable, and are dropped when the queue is full."""
    last = ahead.runs - 1
    if last >= 0 and ahead.repeats[last] == 1 and 0 <= address - ahead.starts[last] - ahead.sizes[last] < CACHE_LINE:
        ahead.queued -= whole_lines(ahead.starts[last], ahead.sizes[last])
        ahead.runs, address, size = last, ahead.starts[last], address + size - ahead.starts[last]
    expect_strided(ahead, address, size, 0, 1)


@step
def expect_strided(ahead: Prefetcher, address: int, size: int, stride: int, repeats: int) -> None:
    run = ahead.runs
    if run < _MAX_RUNS:
        ahead.starts[run], ahead.sizes[run], ahead.strides[run], ahead.repeats[run] = address, size, stride, repeats
        ahead.runs += 1
    ahead.queued += repeats * whole_lines(address, size)


@step
def whole_lines(address: int, size: int) -> int:
    """Return the bytes of the cache lines that a run touches."""
    return round_up(address + size, CACHE_LINE) - (address & -CACHE_LINE)


@step
def _has_more(ahead: Prefetcher) -> bool:
    """Return whether anything is queued, after moving on to the next run if this one is used up."""
    run = ahead.next_run
    if ahead.cursor >= ahead.limit and run < ahead.runs:
        ahead.cursor = ahead.starts[run] & -CACHE_LINE
        ahead.limit = round_up(ahead.starts[run] + ahead.sizes[run], CACHE_LINE)
        ahead.starts[run] += ahead.strides[run]
        ahead.repeats[run] -= 1
        ahead.next_run += ahead.repeats[run] <= 0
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
def take(ahead: Prefetcher, stride: int, iterations: int) -> tuple[int, int]:
    """Return an address and a stride for a loop to prefetch along. A trickle reads half as much again as bursts do.

    If the next bytes are not in one run they are fetched now, and the loop gets an address that costs nothing.
    """
    size = stride * iterations
    if _has_more(ahead) and ahead.cursor + size <= ahead.limit:
        ahead.cursor += size
        return ahead.cursor - size, stride
    fetch(ahead, size)
    return address_of(ahead.starts), 0


def prefetch_along(ahead: Ahead, iteration: int, chunks_read: range, element: Element) -> None:
    """In a microkernel's loop, prefetch a cache line for each cache line's worth of chunks that it reads."""
    address, stride = ahead
    for line in lines_read(chunks_read, element):
        prefetch(address + iteration * stride + line * CACHE_LINE)


def lines_read(chunks_read: range, element: Element) -> list[int]:
    """Return the cache lines that these chunks would begin, if all chunks followed each other in memory."""
    offsets = (chunk * LANES * element.size // element.per_item for chunk in chunks_read)
    return [offset // CACHE_LINE for offset in offsets if offset % CACHE_LINE == 0]
