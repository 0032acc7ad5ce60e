"""AVX-512's `vreduceps` and `vscalefps`, which take an exponent apart and put a power together."""

from llvmlite import ir

from attnkit.backends.cpu.simd.vector import Vector, isa, joined, maximum, select
from attnkit.runtime.values import F32, I16, I32, call

_DOWNWARDS_QUIETLY = I32(0b1001)
_EVERY_LANE, _USUAL_ROUNDING = I16(-1), I32(4)
EXPONENT_BIAS = 127


def _floor(x: Vector) -> Vector:
    return Vector(call(f"llvm.floor.v{x.lanes}f32", x.ir.type, x.ir))


def _masked(name: str, x: Vector, other: ir.Value) -> Vector:
    return Vector(
        call(f"llvm.x86.avx512.mask.{name}.ps.512", x.ir.type, x.ir, other, x.ir, _EVERY_LANE, _USUAL_ROUNDING)
    )


def above_floor(x: Vector) -> Vector:
    """x - floor(x), and 0 for -inf."""
    if isa().emulated:
        return select(x.equals(float("-inf")), 0.0, x - _floor(x))
    return joined([_masked("reduce", part, _DOWNWARDS_QUIETLY) for part in x.registers()])


def times_power(value: Vector, exponent: Vector) -> Vector:
    """value * 2**floor(exponent), for an exponent up to 0."""
    if isa().emulated:
        biased = _floor(maximum(exponent, exponent.like(-EXPONENT_BIAS))) + EXPONENT_BIAS
        return value * (biased.converted("fptosi", I32) << 23).bits_as(F32)
    parts = zip(value.registers(), exponent.registers(), strict=True)
    return joined([_masked("scalef", part, power.ir) for part, power in parts])
