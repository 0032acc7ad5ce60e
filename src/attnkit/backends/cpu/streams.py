"""Prefetching along several streams at once, for loops that memory limits.

A core has too few loads in flight to fill its share of the memory bus, and the hardware prefetcher adds only so many
for each sequential stream that it sees. So the queue of a `Prefetcher` is cut into equal streams, which take turns:

    queued    a0 a1 a2 ... b0 b1 b2 ... c0 c1 c2 ...       each a piece of four cache lines
    listed    a0 b0 c0 a1 b1 c1 ...

The list has the address of every cache line. A *position* in it counts the bytes that it lists, so a loop moves along
it as it would along memory, however that memory is scattered.
"""

from typing import Annotated

from attnkit.backends.cpu.prefetch import Ahead, Prefetcher, forget, lines_read, whole_lines
from attnkit.backends.cpu.simd.lanes import spaced_addresses
from attnkit.backends.cpu.simd.vector import Vector, filled, isa, minimum
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, opaque, pointer, prefetch
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import CACHE_LINE, Ints, Record
from attnkit.runtime.values import I64, loop

_PIECE_LINES = 4
_PIECE = _PIECE_LINES * CACHE_LINE
_MOST_PIECES = 1024  # more would push each other out of L2
_SPARE_PIECES = 16  # a loop's last iteration looks past the end of the list
_BYTES_PER_BYTE = CACHE_LINE // Element.INT64.size
"""The bytes that one byte of the list stands for."""


class Streams(Record):
    lines: Annotated[Ints, (_MOST_PIECES + _SPARE_PIECES) * _PIECE_LINES]


@step
def interleave(ahead: Prefetcher, streams: Streams, count: int) -> tuple[int, int]:
    """Move what fits of the queue into a list of `count` streams. Return its first position, and the bytes listed."""
    pieces, lines, stride = 0, streams.lines, count * _PIECE_LINES
    for run in range(ahead.runs):
        pieces += ahead.repeats[run] * ceil_div(whole_lines(ahead.starts[run], ahead.sizes[run]), _PIECE)
    turns = min(ceil_div(pieces, count), _MOST_PIECES // count)
    for slot in range(max(turns - count, 0) * count, turns * count + _SPARE_PIECES):  # a stream may be short
        _repeat_line(lines + slot * _PIECE_LINES, address_of(lines))
    stream = turn = 0
    for run in range(ahead.runs):
        size = whole_lines(ahead.starts[run], ahead.sizes[run])
        for repeat in range(ahead.repeats[run]):
            address = (ahead.starts[run] + repeat * ahead.strides[run]) & -CACHE_LINE
            last = address + size - CACHE_LINE
            while address <= last and stream < count:
                taken = min((last - address) // _PIECE + 1, turns - turn)
                _list_pieces(lines + (turn * stride + stream * _PIECE_LINES), stride, address, taken, last)
                address, turn = address + taken * _PIECE, turn + taken
                if turn == turns:
                    stream, turn = stream + 1, 0
    forget(ahead)
    return address_of(lines) * _BYTES_PER_BYTE, turns * count * _PIECE


@instruction
def _list_pieces(lines: Ints, stride: int, address: int, count: int, last: int) -> None:
    """List `count` pieces of a stream from `address` on. One that would pass the line `last` repeats it."""

    def list_piece(piece: int, addresses: list[Vector]) -> list[Vector]:
        (lines + piece * stride).write(addresses[0].ir)
        return [addresses[0] + _PIECE]

    (beyond,) = loop(count, [spaced_addresses(address, CACHE_LINE, _PIECE_LINES)], list_piece)
    (lines + (count - 1) * stride).write(minimum(beyond - _PIECE, beyond.like(last)).ir)


@instruction
def _repeat_line(lines: Ints, address: int) -> None:
    lines.write(filled(address, I64, _PIECE_LINES).ir)


@instruction
def _lines_from(position: int) -> Ints:
    line = opaque(position // CACHE_LINE)  # so that the load itself scales it
    return pointer(line * Element.INT64.size, Element.INT64)


@instruction
def fetch_line(address: int) -> None:
    """Start loading one line of a list, into the cache that suits the instruction set."""
    prefetch(address, isa().stream_level)


@step
def fetch_listed(position: int, size: int) -> None:
    """Start loading `size` bytes of a list now."""
    lines = _lines_from(position)
    for line in range(ceil_div(size, CACHE_LINE)):
        fetch_line(lines[line])


def prefetch_listed(ahead: Ahead, iteration: int, chunks_read: range, element: Element) -> None:
    """Do as `prefetch_along` does, from a position in a list."""
    position, stride = ahead
    lines = _lines_from(position + iteration * stride)
    for line in lines_read(chunks_read, element):
        fetch_line(lines[line])
