"""The elements that take bit arithmetic to become float32, or to be made from it."""

from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, magnitude, select, to_floats
from attnkit.runtime.language import instruction
from attnkit.runtime.values import F32, I16, I32, emit

_FLOAT16_REBIAS = (127 - 15) << 23


def from_float8(codes: Vector) -> Vector:
    """E4M3. Its fields, moved into float16's, are 256 times too small."""
    halves = (codes.converted("sext", I16) << 7) & (-0x8000 | 0x3F80)
    is_nan = (halves & 0x3F80).equals(0x3F80)
    return from_float16(halves | is_nan.converted("sext", I16)) * 256.0


def _nibbles_on_top(words: Vector) -> Vector:
    """Lane i has nibble i of two words in its highest bits."""
    shifts = ir.VectorType(I32, LANES)([28 - 4 * (lane % 8) for lane in range(LANES)])
    return words.shuffled(lane // 8 for lane in range(LANES)) << Vector(shifts)


def from_int4(words: Vector) -> Vector:
    nibbles = _nibbles_on_top(words)
    return to_floats(Vector(emit().ashr(nibbles.ir, nibbles.like(28).ir)))


def from_float4(words: Vector) -> Vector:
    """E2M1. Read as normal numbers, its two subnormals would be 0.5 and 0.75."""
    nibbles = _nibbles_on_top(words)
    normal = (((nibbles >> 6) & (7 << 22)) + (126 << 23)).bits_as(F32)
    size = select(normal < 1.0, fma(normal, 2.0, -1.0), normal)
    return (size.bits_as(I32) | (nibbles >> 31 << 31)).bits_as(F32)


@instruction
def power_of_two(biased_exponent: Any) -> Vector:
    """E8M0, in every lane."""
    return (filled(biased_exponent, I32) << 23).bits_as(F32)


def _is_nan(x: Vector) -> Vector:
    return magnitude(x).bits_as(I32) > 0x7F800000


def to_bfloat16(x: Vector) -> Vector:
    bits = x.bits_as(I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(_is_nan(x), 0x7FC0, rounded).converted("trunc", I16)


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
    bits = size.bits_as(I32)
    normal = (bits - _FLOAT16_REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).bits_as(I32) - filled(0.5).bits_as(I32)  # 2**-24 is the last place of 0.5
    unsigned = select(size < 2.0**-14, subnormal, select(size >= 65520.0, 0x7C00, normal))
    return (select(_is_nan(x), 0x7E00, unsigned) | (x.bits_as(I32) >> 31 << 15)).converted("trunc", I16)
