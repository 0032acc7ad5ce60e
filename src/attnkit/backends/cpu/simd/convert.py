"""Conversions between float32 and the elements that need bit arithmetic for it."""

from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, magnitude, maximum, select, to_floats
from attnkit.problem.cache_write import LARGEST_QUANTISED
from attnkit.problem.view import Element
from attnkit.runtime.language import instruction
from attnkit.runtime.values import F32, I8, I16, I32, I64, Int, emit

_FLOAT16_REBIAS = (127 - 15) << 23
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class BFloat(ir.Type):
    """LLVM's `bfloat`, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def from_float8(values: Vector) -> Vector:
    return from_float8_over_256(values) * 256.0


def from_float8_over_256(values: Vector) -> Vector:
    """Widen E4M3. Its fields, moved into float16's, give a number that is 256 times too small."""
    shifted = values.converted("sext", I16) << 7
    # Bit 14 is a copy of the sign. It should be set for NaN alone, whose seven ones carry into it.
    return from_float16(shifted ^ ((shifted + 0x80) & 0x4000))


def _nibbles_on_top(words: Vector) -> Vector:
    """Return a vector whose lane i has nibble i of two words in its highest bits."""
    shifts = ir.VectorType(I32, LANES)([28 - 4 * (lane % 8) for lane in range(LANES)])
    return words.shuffled(lane // 8 for lane in range(LANES)) << Vector(shifts)


def from_int4(words: Vector) -> Vector:
    nibbles = _nibbles_on_top(words)
    return to_floats(Vector(emit().ashr(nibbles.ir, nibbles.like(28).ir)))


def from_float4(words: Vector) -> Vector:
    """Widen E2M1. Read as normal numbers, its two subnormals would be 0.5 and 0.75."""
    nibbles = _nibbles_on_top(words)
    normal = (((nibbles >> 6) & (7 << 22)) + (126 << 23)).bits_as(F32)
    size = select(normal < 1.0, fma(normal, 2.0, -1.0), normal)
    return (size.bits_as(I32) | (nibbles >> 31 << 31)).bits_as(F32)


@instruction
def power_of_two(biased_exponent: Any) -> Vector:
    """Return the number that an E8M0 stands for, in every lane."""
    return (filled(biased_exponent, I32) << 23).bits_as(F32)


@instruction
def exponent_for_float4(size: Vector) -> Any:
    """Return the least E8M0 that brings the first lane within float4's 1.5 * 2**2, or 255 if it is not finite."""
    bits = size.bits_as(I32)
    least = maximum(((bits + 0x3FFFFF) >> 23) - 2, bits.like(1))  # 2**-127 is a denormal, which workers take for 0
    return Int(emit().zext(emit().extract_element(select(bits >= 0x7F800000, 255, least).ir, I32(0)), I64))


def _is_nan(x: Vector) -> Vector:
    return Vector(emit().fcmp_unordered("uno", x.ir, x.ir))


def to_bfloat16(x: Vector) -> Vector:
    bits = x.bits_as(I32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return ((rounded | _is_nan(x).converted("sext", I32)) >> 16).converted("trunc", I16)


def truncated(x: Vector) -> Vector:
    """Return the bfloat16 that these float32 were widened from."""
    return x.bits_as(I16, 2 * x.lanes).shuffled(range(1, 2 * x.lanes, 2))


def _small_float(size: Vector, mantissa_bits: int, bias: int) -> Vector:
    """Return the exponent and mantissa fields nearest to a magnitude that is in their range, ties to even."""
    bits, dropped = size.bits_as(I32), 23 - mantissa_bits
    normal = (bits - ((127 - bias) << 23) + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    rounder = filled(2.0 ** (1 - bias + dropped))  # its last place is that of the subnormals
    return select(size < 2.0 ** (1 - bias), (size + rounder).bits_as(I32) - rounder.bits_as(I32), normal)


def _saturated(x: Vector, element: Element, further_below: int = 0) -> Vector:
    """Clamp to the range of a quantised element, with 0 for NaN."""
    x, largest = select(_is_nan(x), 0.0, x), LARGEST_QUANTISED[element]
    return maximum(select(x > largest, largest, x), x.like(-largest - further_below))


def _packed(nibbles: Vector) -> Vector:
    low, high = (nibbles.shuffled(range(first, LANES, 2)) for first in (0, 1))
    return ((low & 15) | (high << 4)).converted("trunc", I8)


def to_integers(x: Vector, lane: ir.IntType) -> Vector:
    """Round numbers that are known to fit `lane`, of 8 or 16 bits. Others wrap."""
    return (x + ROUNDER).bits_as(I32).converted("trunc", lane)


def to_int8(x: Vector) -> Vector:
    return to_integers(_saturated(x, Element.INT8, further_below=1), I8)


def to_int4(x: Vector) -> Vector:
    return _packed((_saturated(x, Element.INT4, further_below=1) + ROUNDER).bits_as(I32))


def to_float8(x: Vector) -> Vector:
    unsigned = _small_float(magnitude(_saturated(x, Element.FLOAT8_E4M3FN)), mantissa_bits=3, bias=7)
    return (select(_is_nan(x), 0x7F, unsigned) | (x.bits_as(I32) >> 31 << 7)).converted("trunc", I8)


def to_float4(x: Vector) -> Vector:
    x = _saturated(x, Element.FLOAT4)
    return _packed(_small_float(magnitude(x), mantissa_bits=1, bias=1) | (x.bits_as(I32) >> 31 << 3))


# Without a conversion instruction LLVM would call a library for each lane, so these two spell it out.


def from_float16(halves: Vector) -> Vector:
    if isa().converts_float16:
        return halves.bits_as(ir.HalfType()).converted("fpext", F32)
    bits = halves.converted("zext", I32)
    unsigned = bits & 0x7FFF
    normal = (unsigned << 13) + _FLOAT16_REBIAS
    finite = select(unsigned < 0x400, (to_floats(unsigned) * 2.0**-24).bits_as(I32), normal)
    return (select(unsigned >= 0x7C00, normal + _FLOAT16_REBIAS, finite) | (bits >> 15 << 31)).bits_as(F32)


def to_float16(x: Vector) -> Vector:
    if isa().converts_float16:
        return x.converted("fptrunc", ir.HalfType())
    size = magnitude(x)
    unsigned = select(size >= 65520.0, 0x7C00, _small_float(size, mantissa_bits=10, bias=15))
    return (select(_is_nan(x), 0x7E00, unsigned) | (x.bits_as(I32) >> 31 << 15)).converted("trunc", I16)
