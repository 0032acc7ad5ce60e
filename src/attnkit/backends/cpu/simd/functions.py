"""The exponential and the hyperbolic tangent."""

import math

from attnkit.backends.cpu.simd.vector import Vector, fma, magnitude, maximum
from attnkit.runtime.language import instruction
from attnkit.runtime.values import F32, I32

# Minimax fits of (2**f - 1) / f on [-1/2, 1/2], lowest power first.
_FOR_EXP = (0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)  # 2**f within 1e-7
_FOR_EXPM1 = (0.693147188, 0.240226498, 0.0555035743, 0.00961823749, 0.00133907355, 0.000154035126)  # itself, 1e-8

_LOG2_E = math.log2(math.e)
_EXPONENT_BIAS = 127
_ROUNDER = 1.5 * 2**23 + _EXPONENT_BIAS  # adding it leaves the nearest integer, biased, in the low bits


def _reduced(x: Vector, coefficients: tuple[float, ...]) -> tuple[Vector, Vector, Vector]:
    """(2**n, f, p) such that e**x = 2**n * (1 + f * p)."""
    x = maximum(x.like(-_EXPONENT_BIAS / _LOG2_E), x)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    fraction = fma(x, _LOG2_E, x.like(_ROUNDER) - rounded)
    polynomial = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        polynomial = fma(polynomial, fraction, coefficient)
    return (rounded.bits_as(I32) << 23).bits_as(F32), fraction, polynomial


@instruction
def exp(x: Vector) -> Vector:
    """For x <= 0. Exactly 1 at 0, exactly 0 from -88 down to -inf, and NaN for NaN."""
    power, fraction, polynomial = _reduced(x, _FOR_EXP)
    return fma(polynomial, fraction, 1.0) * power


@instruction
def tanh(x: Vector) -> Vector:
    """By way of e**y - 1, which keeps its relative accuracy near 0."""
    power, fraction, polynomial = _reduced(magnitude(x) * -2.0, _FOR_EXPM1)
    less_one = fma(polynomial * fraction, power, power - 1.0)
    sign = x.bits_as(I32) >> 31 << 31
    return (magnitude(less_one / (less_one + 2.0)).bits_as(I32) | sign).bits_as(F32)
