"""Pairs of bfloat16, one to a lane: the operands of AVX-512's `vdpbf16ps`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.convert import to_bfloat16
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, in_register, isa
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


def narrowed(x: Vector) -> Vector:
    """float32 that came from bfloat16, as it was."""
    return x.bits_as(I16, 2 * LANES).shuffled(range(1, 2 * LANES, 2))


def pair(low: Vector, high: Vector) -> Vector:
    """Rounded to nearest, ties to even."""
    if isa().emulated:
        return _zipped(to_bfloat16(low).shuffled(range(2 * LANES), to_bfloat16(high)))
    both = call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_BFloat(), 2 * LANES), high.ir, low.ir)
    return _zipped(Vector(both).bits_as(I16))


def interleaver() -> Callable[[Pointer[Any], Pointer[Any]], Vector]:
    """A function that makes pairs of the bfloat16 at two addresses. Make it outside the loop that calls it."""
    picks = [lane // 2 + lane % 2 * 2 * LANES for lane in range(2 * LANES)]
    order = in_register(Vector(ir.VectorType(I16, 2 * LANES)(picks)))  # or LLVM would spend two more shuffles

    def interleaved(low: Pointer[Any], high: Pointer[Any]) -> Vector:
        halves = (Vector(source.read(ir.VectorType(I16, LANES))) for source in (low, high))
        lows, highs = (half.shuffled(range(2 * LANES), half.like(0)) for half in halves)
        if isa().emulated:
            return lows.shuffled(picks, highs).bits_as(F32, LANES)
        both = call("llvm.x86.avx512.vpermi2var.hi.512", order.ir.type, lows.ir, order.ir, highs.ir)
        return Vector(both).bits_as(F32, LANES)

    return interleaved


def _zipped(halves: Vector) -> Vector:
    return halves.shuffled(lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)).bits_as(F32, LANES)


def dot_pairs(a: Vector, b: Vector, total: Vector) -> Vector:
    """total + a.high * b.high + a.low * b.low in each lane."""
    if not isa().emulated:
        operands = (x.bits_as(_BFloat(), 2 * LANES).ir for x in (a, b))
        return Vector(call("llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, total.ir, *operands))
    a, b = a.bits_as(I32), b.bits_as(I32)
    total = fma((a & HIGH_HALF).bits_as(F32), (b & HIGH_HALF).bits_as(F32), total)
    return fma((a << 16).bits_as(F32), (b << 16).bits_as(F32), total)
