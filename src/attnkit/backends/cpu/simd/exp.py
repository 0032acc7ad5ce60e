"""The exponential and the hyperbolic tangent.

e**x is taken as 2**n * 2**f, with n an integer next to x * log2(e) and a polynomial in what is left, f.
"""

import math
from collections.abc import Sequence

from attnkit.backends.cpu.simd.vector import Vector, fma, magnitude, maximum, select
from attnkit.runtime.language import instruction
from attnkit.runtime.values import F32, I32

# Minimax fits, lowest power first. Of (2**f - 1) / f on [-1/2, 1/2], giving 2**f within 3e-6, 1e-7 and 1e-8:
_ROUGH = (0.693124193, 0.240240986, 0.0559064268, 0.00958285342)
_QUICK = (0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)
_PRECISE = (0.693147188, 0.240226498, 0.0555035743, 0.00961823749, 0.00133907355, 0.000154035126)
# Of (tanh(x) - x) / x**3, in x**2:
_TANH = (-0.333333161, 0.133327189, -0.0538947395, 0.0214591814, -0.00766876874, 0.00174383857)
_TANH_REACH = 0.75

EXPONENT_BIAS = 127
LOG2_E = math.log2(math.e)
_LN2_HIGH = 355 / 512  # so short that its product with n is exact
_ROUNDER = 1.5 * 2**23 + EXPONENT_BIAS  # adding it leaves the nearest integer, biased, in the low bits


def _clamp_and_round(x: Vector) -> tuple[Vector, Vector]:
    x = maximum(x.like(-EXPONENT_BIAS / LOG2_E), x)  # where 2**n becomes exactly 0
    return x, fma(x, LOG2_E, _ROUNDER)


def _power(rounded: Vector) -> Vector:
    return (rounded.bits_as(I32) << 23).bits_as(F32)


def polynomial(f: Vector, coefficients: Sequence[float | Vector]) -> Vector:
    value = f.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = fma(value, f, coefficient)
    return value


@instruction
def exp(x: Vector) -> Vector:
    """Return e**x for x <= 0. It is exactly 1 at 0, exactly 0 from -88 down to -inf, and NaN for NaN."""
    x, rounded = _clamp_and_round(x)
    n = rounded - _ROUNDER
    f = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x)) * LOG2_E
    return fma(polynomial(f, _PRECISE), f, 1.0) * _power(rounded)


def quick_exp(x: Vector, fit: Sequence[float] = _QUICK) -> Vector:
    """Return `exp(x)`, a rounding or two less exact."""
    x, rounded = _clamp_and_round(x)
    f = fma(x, LOG2_E, x.like(_ROUNDER) - rounded)
    return fma(polynomial(f, fit), f, 1.0) * _power(rounded)


def rough_exp(x: Vector) -> Vector:
    return quick_exp(x, _ROUGH)


@instruction
def soft_cap(x: Vector, cap: Vector) -> Vector:
    """Return cap * tanh(x / cap). Well below the cap it is x and a small correction, which keeps x's accuracy."""
    ratio = magnitude(x) * (cap.like(1.0) / cap)
    square, decay = ratio * ratio, exp(ratio * -2.0)
    near = fma(polynomial(square, _TANH) * square, x, x)
    far = fma(decay / (decay + 1.0) * -2.0, cap, cap).bits_as(I32) | (x.bits_as(I32) >> 31 << 31)
    return select(ratio < _TANH_REACH, near, far.bits_as(F32))
