"""Loading and storing a run of channels at any stride.

Vectors have their lanes in the order in which `load_mixed` gives those of the element `order`.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.memory import clear, load, load_mixed, mix, staging, store_mixed
from attnkit.backends.cpu.simd.vector import LANES, Vector, first_lanes, select
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, on_stack, pointer, smaller
from attnkit.runtime.language import constant, instruction
from attnkit.runtime.values import I8, Int, Pointer, as_int, counting, emit, when

Stream = tuple[int, int]
"""The address of channel 0, and the bytes from one channel to the next."""
WHOLE, PIECEMEAL = constant(True), constant(False)
"""Loops are compiled twice: for whole vectors, with no register spent on anything else, and for the rest."""
_SMALLEST_PAGE = 4096


def _lanes(left: int) -> Iterator[int]:
    for lane in counting(LANES):
        with when(lane, "<", left):
            yield lane


def _masked(number: int, mask: int) -> Any:
    return Int(emit().and_(as_int(number), as_int(mask)))


def _load(source: Pointer[Any], order: Element) -> Vector:
    return load_mixed(source) if source.item is order else mix(load(source), order)


@instruction
def only_first(left: int, value: Vector, otherwise: Vector, order: Element) -> Vector:
    """`value` in the first `left` channels."""
    return select(mix(first_lanes(left), order), value, otherwise)


@instruction
def get(stream: Stream, channel: int, count: int, element: Element, order: Element, whole: bool) -> Vector:
    """16 channels from `channel` on, with zeros from `count` on."""
    address, stride = stream
    if whole:
        return _load(pointer(address, element) + channel, order)
    start, left, gathered = address + channel * stride, count - channel, staging(element)
    source = on_stack(Element.INT64, 1)
    source[0] = 0
    # Reading past the end cannot fault while it stays within the page.
    with (
        when(stride, "==", element.size),
        when(_masked(start, _SMALLEST_PAGE - 1), "<=", _SMALLEST_PAGE - LANES * element.size),
    ):
        source[0] = start
    with when(source[0], "==", 0):
        clear(gathered)
        for lane in _lanes(left):
            gathered[lane] = pointer(start + lane * stride, element)[0]
        source[0] = address_of(gathered)
    value = _load(pointer(source[0], element), order)
    return only_first(left, value, value.like(0.0), order)


@instruction
def put(stream: Stream, channel: int, count: int, value: Vector, element: Element, order: Element, whole: bool) -> None:
    address, stride = stream
    rounded = pointer(address, element) + channel if whole else staging(element)
    store_mixed(rounded, value, order)
    if whole:
        return
    start, left = address + channel * stride, count - channel
    with when(stride, "!=", element.size):
        for lane in _lanes(left):
            pointer(start + lane * stride, element)[0] = rounded[lane]
    with when(stride, "==", element.size):
        lanes = smaller(left, LANES)
        for size in (16, 8, 4, 2, 1):  # one move for each bit of the count
            with when(_masked(lanes, size), "!=", 0):
                done = _masked(lanes, -2 * size)
                (pointer(start, element) + done).write((rounded + done).read(ir.VectorType(I8, size * element.size)))
