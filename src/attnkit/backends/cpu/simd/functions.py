"""The exponential and the hyperbolic tangent.

e**x is taken as 2**n * 2**f, with n the integer nearest to x * log2(e) and a polynomial in what is left, f.
"""

import math

from attnkit.backends.cpu.simd.memory import read
from attnkit.backends.cpu.simd.pairs import pair
from attnkit.backends.cpu.simd.products import Product
from attnkit.backends.cpu.simd.vector import Vector, fma, joined, magnitude, maximum, select
from attnkit.runtime.instructions import ceil_div
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I32, loop

# Minimax fits, lowest power first. Of (2**f - 1) / f on [-1/2, 1/2], giving 2**f within 1e-7 and 1e-8:
_QUICK = (0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)
_PRECISE = (0.693147188, 0.240226498, 0.0555035743, 0.00961823749, 0.00133907355, 0.000154035126)
# Of (tanh(x) - x) / x**3, in x**2:
_TANH = (-0.333333161, 0.133327189, -0.0538947395, 0.0214591814, -0.00766876874, 0.00174383857)
_TANH_REACH = 0.75

_LOG2_E = math.log2(math.e)
_LN2_HIGH = 355 / 512  # so short that its product with n is exact
_EXPONENT_BIAS = 127
_ROUNDER = 1.5 * 2**23 + _EXPONENT_BIAS  # adding it leaves the nearest integer, biased, in the low bits


def _clamp_and_round(x: Vector) -> tuple[Vector, Vector]:
    x = maximum(x.like(-_EXPONENT_BIAS / _LOG2_E), x)  # where 2**n becomes exactly 0
    return x, fma(x, _LOG2_E, _ROUNDER)


def _power(rounded: Vector) -> Vector:
    return (rounded.bits_as(I32) << 23).bits_as(F32)


def _polynomial(f: Vector, coefficients: tuple[float, ...]) -> Vector:
    value = f.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = fma(value, f, coefficient)
    return value


@instruction
def exp(x: Vector) -> Vector:
    """For x <= 0. Exactly 1 at 0, exactly 0 from -88 down to -inf, and NaN for NaN."""
    x, rounded = _clamp_and_round(x)
    n = rounded - _ROUNDER
    f = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x)) * _LOG2_E
    return fma(_polynomial(f, _PRECISE), f, 1.0) * _power(rounded)


@instruction
def quick_exp(x: Vector) -> Vector:
    """`exp`, a rounding or two less exact."""
    x, rounded = _clamp_and_round(x)
    f = fma(x, _LOG2_E, x.like(_ROUNDER) - rounded)
    return fma(_polynomial(f, _QUICK), f, 1.0) * _power(rounded)


@instruction
def soft_cap(x: Vector, cap: Vector) -> Vector:
    """cap * tanh(x / cap). Well below the cap it is x and a small correction, which loses none of x's accuracy."""
    ratio = magnitude(x) * (cap.like(1.0) / cap)
    square, decay = ratio * ratio, exp(ratio * -2.0)
    near = fma(_polynomial(square, _TANH) * square, x, x)
    far = fma(decay / (decay + 1.0) * -2.0, cap, cap).bits_as(I32) | (x.bits_as(I32) >> 31 << 31)
    return select(ratio < _TANH_REACH, near, far.bits_as(F32))


@instruction
def exponentiate(lines: Floats, stride: int, count: int, peak: Vector, product: Product) -> Vector:
    """Replace an even `count` of lines by exp(line - peak), and return their sum. In bfloat16, two share a line.

    It goes one register at a time, so that the constants stay in the others.
    """

    def column(start: Floats, top: Vector) -> Vector:
        def take_two(turn: int, total: list[Vector]) -> list[Vector]:
            first, second = (start + (turn * 2 + line) * stride for line in range(2))
            even, odd = (quick_exp(read(cell, F32, top.lanes) - top) for cell in (first, second))
            if product.is_paired:
                (start + turn * stride).write(pair(even, odd).ir)
            else:
                first.write(even.ir)
                second.write(odd.ir)
            return [total[0] + (even + odd)]

        return loop(ceil_div(count, 2), [top.like(0.0)], take_two)[0]

    return joined([column(lines + index * top.lanes, top) for index, top in enumerate(peak.registers())])
