"""Loads and stores of vectors. Whatever the element in memory, a kernel sees float32.

`load` and `store` take 16 contiguous elements. `load_mixed` and `store_mixed` do so faster, with the lanes in an order
of the instruction set's choice. `get` and `put` take a row of any length and stride, in the mixed order of the element
`order`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd import convert
from attnkit.backends.cpu.simd.lanes import first_lanes
from attnkit.backends.cpu.simd.vector import F64, LANES, Vector, filled, isa, read, select, to_floats
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, on_stack, pointer, smaller
from attnkit.runtime.language import constant, instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I8, I16, I32, Int, Pointer, as_int, call, counting, each_case, emit, when

HIGH_HALF = -0x10000
"""The bits of a float32 that a bfloat16 has."""
_CONVERTERS: dict[Element, Callable[[Vector], Vector]] = {
    Element.BFLOAT16: convert.to_bfloat16,
    Element.FLOAT16: convert.to_float16,
    Element.UINT8: partial(convert.to_integers, lane=I8),
    Element.INT8: convert.to_int8,
    Element.INT16: partial(convert.to_integers, lane=I16),
    Element.INT4: convert.to_int4,
    Element.FLOAT8_E4M3FN: convert.to_float8,
    Element.FLOAT4: convert.to_float4,
}


@instruction
def load(source: Pointer[Any]) -> Vector:
    match source.item:
        case Element.FLOAT32:
            return read(source, F32)
        case Element.BFLOAT16:
            return (read(source, I16).converted("zext", I32) << 16).bits_as(F32)
        case Element.FLOAT16:
            return convert.from_float16(read(source, I16))
        case Element.FLOAT64:
            return read(source, F64).converted("fptrunc", F32)
        case Element.UINT8:
            return to_floats(read(source, I8).converted("zext", I32))
        case Element.INT8 | Element.INT16 | Element.INT32:
            return to_floats(read(source, ir.IntType(8 * source.item.size)).converted("sext", I32))
        case Element.FLOAT8_E4M3FN:
            return convert.from_float8(read(source, I8))
        case Element.INT4:
            return convert.from_int4(read(source, I32, 2))
        case Element.FLOAT4:
            return convert.from_float4(read(source, I32, 2))
    raise TypeError(f"no vector load of {source.item!r}")


@instruction
def load_integers(source: Pointer[Any]) -> Vector:
    return read(source, I32)


@instruction
def store(target: Pointer[Any], value: Vector) -> None:
    """Store with rounding to nearest, ties to even. Quantised elements saturate, and store 0 for a NaN they lack."""
    target.write(_converted(value, target.item).ir)


@instruction
def move(target: Pointer[Any], source: Pointer[Any]) -> None:
    """Do `store(target, load(source))`, without float32 in between where that is needless."""
    if target.item is source.item:
        target.write(read(source, ir.IntType(8 * source.item.size)).ir)
    elif (source.item, target.item) == (Element.INT8, Element.INT16):
        target.write(read(source, I8).converted("sext", I16).ir)
    else:
        store(target, load(source))


@instruction
def keep_lanes(target: Floats, kept: Vector, otherwise: float) -> None:
    """Overwrite the lanes in memory that are not `kept`.

    The fence stops LLVM from making this a masked store, which takes Zen 3 ten times as long.
    """
    value = select(kept, load(target), filled(otherwise)).ir
    target.write(call(f"llvm.arithmetic.fence.v{LANES}f32", value.type, value))


def _converted(value: Vector, element: Element) -> Vector:
    return value if element is Element.FLOAT32 else _CONVERTERS[element](value)


@instruction
def rounded_to(value: Vector, element: Element) -> Vector:
    cell = on_stack(element, LANES)
    store_mixed(cell, value, element)
    return load_mixed(cell)


@instruction
def rounded_keeping_nan(value: Vector, element: Element) -> Vector:
    """Round to a float element. Unlike those of `rounded_to`, the lanes may hold any NaN."""
    cell = staging(element)
    store(cell, value)
    return load(cell)


@instruction
def rounded_as(value: Vector, element: int) -> Vector:
    """Round to a float element that is known only at run time. The lanes may hold any NaN."""
    result = staging(Element.FLOAT32)
    store(result, value)
    for half in each_case(element, (Element.FLOAT16, Element.BFLOAT16)):
        store(result, rounded_keeping_nan(value, Element(half)))
    return load(result)


@instruction
def staging(element: Element) -> Pointer[Any]:
    """Return room on the stack for one vector, for elements that cannot be loaded or stored where they lie."""
    return on_stack(element, LANES)


@instruction
def clear(target: Pointer[Any]) -> None:
    target.write(filled(0, I8, LANES * target.item.size).ir)


@instruction
def copy_first(target: Pointer[Any], source: Pointer[Any], items: int) -> None:
    """Copy the first few of 16 items. The others become 0, and are not read."""
    bits = 8 * source.item.size
    zeros, mask = filled(0, ir.IntType(bits)).ir, first_lanes(items).ir
    target.write(call(f"llvm.masked.load.v{LANES}i{bits}.p0", zeros.type, source.ir, I32(1), mask, zeros))


@instruction
def add_first(target: Pointer[Any], value: Vector, count: int) -> None:
    """Add the first `count` lanes, or all 16, to float32 or float64 in memory. The others are not touched."""
    wide = value if target.item is Element.FLOAT32 else value.converted("fpext", F64)
    with when(count, ">=", LANES):
        target.write(emit().fadd(target.read(wide.ir.type), wide.ir))
    with when(count, "<", LANES):
        for lane in counting(count):
            term = emit().extract_element(wide.ir, as_int(lane))
            (target + lane).write(emit().fadd((target + lane).read(term.type), term))


def _splits_pairs(element: Element) -> bool:
    """Return whether this element is widened as its even and then its odd channels."""
    return element is Element.BFLOAT16 and isa().splits_bfloat16


def load_mixed(source: Pointer[Any]) -> Vector:
    """Return `mix(load(source))`, which takes fewer instructions than `load`."""
    if not _splits_pairs(source.item):
        return load(source)
    pairs = read(source, I32, LANES // 2)
    return (pairs << 16).shuffled(range(LANES), pairs & HIGH_HALF).bits_as(F32)


def store_mixed(target: Pointer[Any], value: Vector, order: Element) -> None:
    """Do `store(target, unmix(value, order))` in fewer instructions. For bfloat16, a NaN's low half must be 0."""
    if not (target.item is order and _splits_pairs(order)):
        target.write(unmix(_converted(value, target.item), order).ir)
        return
    even, odd = (value.bits_as(I32).shuffled(range(first, first + LANES // 2)) for first in (0, LANES // 2))
    high, low = (x.bits_as(I16, LANES) for x in ((even >> 16) | (odd & HIGH_HALF), (even & 0xFFFF) | (odd << 16)))
    past_half = emit().icmp_unsigned(">", (low | (high & 1)).ir, low.like(-0x8000).ir)  # an odd tie counts
    target.write((high - Vector(past_half).converted("sext", I16)).ir)


def _mixed_order(element: Element) -> list[int]:
    return [*range(0, LANES, 2), *range(1, LANES, 2)] if _splits_pairs(element) else [*range(LANES)]


@instruction
def mix(value: Vector, element: Element) -> Vector:
    """Put channels in the order in which `load_mixed` gives those of `element`."""
    return value.shuffled(_mixed_order(element))


@instruction
def unmix(value: Vector, element: Element) -> Vector:
    return value.shuffled(map(_mixed_order(element).index, range(LANES)))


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
    """Return `value` in the first `left` channels, and `otherwise` in the rest."""
    return select(mix(first_lanes(left), order), value, otherwise)


@instruction
def get(stream: Stream, channel: int, count: int, element: Element, order: Element, whole: bool) -> Vector:
    """Load 16 channels from `channel` on, with zeros from `count` on."""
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
    """Store 16 channels from `channel` on, but none from `count` on."""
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
