"""Reading the entries of a mask or a bias as bits, one for each key.

Entries are read as integers, whatever their element: the bitwise or of a column is 0 only if every entry is, and the
least entry tells whether all of them hide.
"""

import math
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, read
from attnkit.problem.view import Element
from attnkit.runtime.instructions import pointer, prefetch
from attnkit.runtime.language import instruction
from attnkit.runtime.record import CACHE_LINE, Record
from attnkit.runtime.values import I64, Int, call, emit, loop

PANEL = 4 * LANES  # keys that are scanned at once: a cache line of a mask
WORD = 32  # keys whose bits share a lane
_AHEAD = 4 * CACHE_LINE


@instruction
def copy_item(target: int, source: int, element: Element) -> None:
    pointer(target, element).write(pointer(source, element).read(ir.IntType(8 * element.size)))


@instruction
def nonzero_bits(address: int, element: Element, whole_word: bool) -> int:
    """Return a bit for each of `WORD` entries of a mask, or for one."""
    return _packed(_flags(address, element, WORD if whole_word else 1).equals(0) ^ 1)


class Entries(NamedTuple):
    element: Element
    are_flags: bool
    """Whether any but 0 hides a key, as in a mask, rather than only -inf, as in a bias."""


class Columns(Record):
    touched: int
    shown: int
    """A bit for each of `PANEL` keys: whether some row's score is changed, and whether some row sees the key."""


@instruction
def scan_columns(found: Any, address: int, stride: int, rows: int, entries: Entries) -> None:
    """Fill a `Columns` from these rows."""
    (element, are_flags), width = entries, 8 * entries.element.size
    lane, lanes = ir.IntType(width), min(PANEL, 2 * CACHE_LINE // element.size)
    touched = shown = I64(0)
    for first in range(0, PANEL, lanes):

        def take_row(row: int, so_far: list[Vector], first: int = first) -> list[Vector]:
            at = address + row * stride + first * element.size
            for line in range(0, lanes * element.size, CACHE_LINE):
                prefetch(at + (line + _AHEAD * element.size))
            bits = _flags(at, element, lanes) if are_flags else read(pointer(at, element), lane, lanes)
            joined, least = so_far
            return [joined | bits, Vector(call(f"llvm.umin.v{lanes}i{width}", bits.ir.type, least.ir, bits.ir))]

        joined, least = loop(rows, [filled(0, lane, lanes), filled(-1, lane, lanes)], take_row)
        untouched, unseen = joined.equals(0), least.equals(0) ^ 1
        if not are_flags:
            hiding = _bits_of(-math.inf, element)
            untouched, unseen = (joined << 1).equals(0), joined.equals(hiding) & least.equals(hiding)
        touched, shown = (
            emit().or_(bits, emit().shl(_packed(absent ^ 1).ir, I64(first)))
            for bits, absent in ((touched, untouched), (shown, unseen))
        )
    found.set("touched", Int(touched))
    found.set("shown", Int(shown))


def _flags(address: int, element: Element, lanes: int) -> Vector:
    """Read a mask as integers that are 0 where it is. A float's sign is left out."""
    bits = read(pointer(address, element), ir.IntType(8 * element.size), lanes)
    return bits << 1 if element.dtype.is_floating_point else bits


def _bits_of(number: float, element: Element) -> int:
    integer = getattr(torch, f"int{8 * element.size}")
    return int(torch.tensor(number, dtype=element.dtype, device="cpu").view(integer))


def _packed(truths: Vector) -> Any:
    return Int(emit().zext(emit().bitcast(truths.ir, ir.IntType(truths.lanes)), I64))
