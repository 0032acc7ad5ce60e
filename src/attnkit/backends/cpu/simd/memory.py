"""Loading and storing vectors. Whatever the element, a kernel sees float32."""

from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, isa, magnitude, select, to_floats
from attnkit.problem.element import Element
from attnkit.runtime.instructions import on_stack
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Int32s
from attnkit.runtime.values import F32, I8, I16, I32, Pointer

_HIGH_HALF = -0x10000
_FLOAT16_REBIAS = (127 - 15) << 23


def read(source: Pointer[Any], lane: ir.Type, lanes: int = LANES) -> Vector:
    return Vector(source.read(ir.VectorType(lane, lanes)))


@instruction
def load(source: Pointer[Any]) -> Vector:
    match source.item:
        case Element.FLOAT32:
            return read(source, F32)
        case Element.BFLOAT16:
            return (read(source, I16).converted("zext", I32) << 16).bits_as(F32)
        case Element.FLOAT16:
            return _from_float16(read(source, I16))
        case Element.FLOAT64:
            return read(source, ir.DoubleType()).converted("fptrunc", F32)
        case Element.INT8 | Element.UINT8:
            return to_floats(read(source, I8).converted("sext" if source.item is Element.INT8 else "zext", I32))
    raise TypeError(f"no vector load of {source.item!r}")


@instruction
def load_integers(source: Int32s) -> Vector:
    return read(source, I32)


@instruction
def store(target: Pointer[Any], value: Vector) -> None:
    """Rounds to nearest, ties to even."""
    encode = {Element.FLOAT32: lambda x: x, Element.BFLOAT16: _to_bfloat16, Element.FLOAT16: _to_float16}[target.item]
    target.write(encode(value).ir)


@instruction
def staging(element: Element) -> Pointer[Any]:
    """Room on the stack for one vector, for elements that cannot be loaded or stored where they lie."""
    return on_stack(element, LANES)


@instruction
def clear(target: Pointer[Any]) -> None:
    target.write(filled(0, I8, LANES * target.item.size).ir)


def _splits_pairs(element: Element) -> bool:
    """Two registers of float32 are one shift and one mask away from one register of bfloat16."""
    return element is Element.BFLOAT16 and isa().register_lanes < LANES


def load_mixed(source: Pointer[Any]) -> Vector:
    """`mix(load(source))`, which takes fewer instructions than `load`."""
    if not _splits_pairs(source.item):
        return load(source)
    pairs = read(source, I32, LANES // 2)
    return (pairs << 16).shuffled(range(LANES), pairs & _HIGH_HALF).bits_as(F32)


def _mixed_order(element: Element) -> list[int]:
    return [*range(0, LANES, 2), *range(1, LANES, 2)] if _splits_pairs(element) else [*range(LANES)]


@instruction
def mix(value: Vector, element: Element) -> Vector:
    """Put channels in the order in which `load_mixed` gives those of `element`."""
    return value.shuffled(_mixed_order(element))


@instruction
def unmix(value: Vector, element: Element) -> Vector:
    return value.shuffled(map(_mixed_order(element).index, range(LANES)))


def _is_nan(x: Vector) -> Vector:
    return magnitude(x).bits_as(I32) > 0x7F800000


def _to_bfloat16(x: Vector) -> Vector:
    bits = x.bits_as(I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(_is_nan(x), 0x7FC0, rounded).converted("trunc", I16)


# Without a conversion instruction LLVM would call a library for each lane, so these two spell it out.


def _from_float16(halves: Vector) -> Vector:
    if isa().converts_float16:
        return halves.bits_as(ir.HalfType()).converted("fpext", F32)
    bits = halves.converted("zext", I32)
    unsigned = bits & 0x7FFF
    normal = (unsigned << 13) + _FLOAT16_REBIAS
    finite = select(unsigned < 0x400, (to_floats(unsigned) * 2.0**-24).bits_as(I32), normal)
    return (select(unsigned >= 0x7C00, normal + _FLOAT16_REBIAS, finite) | (bits >> 15 << 31)).bits_as(F32)


def _to_float16(x: Vector) -> Vector:
    if isa().converts_float16:
        return x.converted("fptrunc", ir.HalfType())
    size = magnitude(x)
    bits = size.bits_as(I32)
    normal = (bits - _FLOAT16_REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).bits_as(I32) - filled(0.5).bits_as(I32)  # 2**-24 is the last place of 0.5
    unsigned = select(size < 2.0**-14, subnormal, select(size >= 65520.0, 0x7C00, normal))
    return (select(_is_nan(x), 0x7E00, unsigned) | (x.bits_as(I32) >> 31 << 15)).converted("trunc", I16)
