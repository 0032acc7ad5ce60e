"""Reads and adds to a tensor at an offset for each lane. Every offset must lie inside it.

The offsets are tested as they come. Most are consecutive, as for a bias, or fall by one, as for a table of distances,
or are all the same. Only the others go lane by lane.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.memory import staging
from attnkit.backends.cpu.simd.vector import F64, LANES, Vector, read
from attnkit.problem.view import Element
from attnkit.runtime.values import I32, I64, Int, Pointer, emit

_REVERSED = range(LANES - 1, -1, -1)


def lane_numbers(lane: ir.Type = I32, step: int = 1) -> Vector:
    return Vector(ir.VectorType(lane, LANES)([step * number for number in range(LANES)]))


def lane_bits(mask: Vector) -> Any:
    """Return a mask as a number, with a bit for each lane."""
    return Int(emit().zext(emit().bitcast(mask.ir, ir.IntType(LANES)), I64))


def _at(tensor: Pointer[Any], offsets: Vector, lane: int) -> Pointer[Any]:
    offset: Any = Int(emit().zext(emit().extract_element(offsets.ir, I32(lane)), I64))
    return tensor + offset


def _steps(offsets: Vector) -> Iterator[int | None]:
    """Specialise the body of a `for` loop, for offsets that go up by 1, 0 or -1 from lane to lane, and for others."""
    distances = offsets - offsets.shuffled([0] * LANES)
    with ExitStack() as nested:
        for step in (1, 0, -1):
            fits = lane_bits(distances.equals(lane_numbers(offsets.ir.type.element, step)))
            then, otherwise = nested.enter_context(emit().if_else(emit().icmp_signed("==", fits.ir, I64(2**LANES - 1))))
            with then:
                yield step
            nested.enter_context(otherwise)
        yield None


def gather(tensor: Pointer[Any], offsets: Vector) -> Pointer[Any]:
    """Return room on the stack that holds the 16 elements."""
    cell, item = staging(tensor.item), ir.IntType(8 * tensor.item.size)
    for step in _steps(offsets):
        if step:
            run = read(_at(tensor, offsets, 0 if step > 0 else LANES - 1), item)
            cell.write(run.ir if step > 0 else run.shuffled(_REVERSED).ir)
            continue
        lanes = ir.VectorType(item, LANES)(None)
        for lane in range(1 if step == 0 else LANES):
            lanes = emit().insert_element(lanes, _at(tensor, offsets, lane).read(item), I32(lane))
        cell.write(Vector(lanes).shuffled([0] * LANES).ir if step == 0 else lanes)
    return cell


def scatter_add(tensor: Pointer[Any], offsets: Vector, terms: Vector) -> None:
    """Add float32 terms to a tensor of float32 or float64, in an order that depends on the offsets alone."""

    def add(lane: int, value: ir.Value) -> None:
        at = _at(tensor, offsets, lane)
        at.write(emit().fadd(at.read(value.type), value))

    terms = terms if tensor.item is Element.FLOAT32 else terms.converted("fpext", F64)
    for step in _steps(offsets):
        if step:
            add(0 if step > 0 else LANES - 1, terms.ir if step > 0 else terms.shuffled(_REVERSED).ir)
            continue
        sums = terms
        while step == 0 and (half := sums.lanes // 2):
            sums = sums.shuffled(range(half)) + sums.shuffled(range(half, 2 * half))
        for lane in range(sums.lanes):
            add(lane, emit().extract_element(sums.ir, I32(lane)))
