"""Pairs of bfloat16, one to a lane: the operands of AVX-512's `vdpbf16ps`."""

from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, isa
from attnkit.runtime.language import instruction
from attnkit.runtime.values import F32, I16, I32, Pointer, call

HIGH_HALF = -0x10000


class _BFloat(ir.Type):
    """LLVM's `bfloat`, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


@instruction
def pair(low: Vector, high: Vector) -> Vector:
    """Exact for widened bfloat16. Anything else, which is only ever a probability, is rounded to nearest."""
    low, high = (x.bits_as(I32) + 0x8000 for x in (low, high))
    return ((low >> 16) | (high & HIGH_HALF)).bits_as(F32)


def interleaved(low: Pointer[Any], high: Pointer[Any]) -> Vector:
    """Pairs of the bfloat16 at two addresses."""
    lows, highs = (Vector(source.read(ir.VectorType(I16, LANES))) for source in (low, high))
    return lows.shuffled((lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)), highs).bits_as(F32, LANES)


def dot_pairs(a: Vector, b: Vector, total: Vector) -> Vector:
    """total + a.high * b.high + a.low * b.low in each lane."""
    if not isa().emulated:
        operands = (x.bits_as(_BFloat(), 2 * LANES).ir for x in (a, b))
        return Vector(call("llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, total.ir, *operands))
    a, b = a.bits_as(I32), b.bits_as(I32)
    total = fma((a & HIGH_HALF).bits_as(F32), (b & HIGH_HALF).bits_as(F32), total)
    return fma((a << 16).bits_as(F32), (b << 16).bits_as(F32), total)
