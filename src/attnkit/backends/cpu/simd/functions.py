"""The exponential and the hyperbolic tangent.

e**x is taken as 2**n * 2**f, with n an integer next to x * log2(e) and a polynomial in what is left, f.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from attnkit.backends.cpu.simd.memory import load, read
from attnkit.backends.cpu.simd.pairs import pair
from attnkit.backends.cpu.simd.powers import EXPONENT_BIAS, above_floor, times_power
from attnkit.backends.cpu.simd.products import Product
from attnkit.backends.cpu.simd.vector import (
    LANES,
    Vector,
    filled,
    fma,
    in_register,
    isa,
    joined,
    magnitude,
    maximum,
    select,
)
from attnkit.runtime.instructions import ceil_div
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I32, loop

# Minimax fits, lowest power first. Of (2**f - 1) / f on [-1/2, 1/2], giving 2**f within 1e-7 and 1e-8:
_QUICK = (0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)
_PRECISE = (0.693147188, 0.240226498, 0.0555035743, 0.00961823749, 0.00133907355, 0.000154035126)
# Of the same on [0, 1], within 1e-7, and within 9e-5 for weights that become bfloat16:
_FROM_FLOOR = (0.693151312, 0.240164449, 0.0557999155, 0.00901702695, 0.00186713166)
_FROM_FLOOR_ROUGH = (0.695116689, 0.227645426, 0.0770666438)
# Of (tanh(x) - x) / x**3, in x**2:
_TANH = (-0.333333161, 0.133327189, -0.0538947395, 0.0214591814, -0.00766876874, 0.00174383857)
_TANH_REACH = 0.75

_LOG2_E = math.log2(math.e)
_LN2_HIGH = 355 / 512  # so short that its product with n is exact
_ROUNDER = 1.5 * 2**23 + EXPONENT_BIAS  # adding it leaves the nearest integer, biased, in the low bits


def _clamp_and_round(x: Vector) -> tuple[Vector, Vector]:
    x = maximum(x.like(-EXPONENT_BIAS / _LOG2_E), x)  # where 2**n becomes exactly 0
    return x, fma(x, _LOG2_E, _ROUNDER)


def _power(rounded: Vector) -> Vector:
    return (rounded.bits_as(I32) << 23).bits_as(F32)


def _polynomial(f: Vector, coefficients: Sequence[float | Vector]) -> Vector:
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


def _quick_exp(x: Vector) -> Vector:
    """`exp`, a rounding or two less exact."""
    x, rounded = _clamp_and_round(x)
    f = fma(x, _LOG2_E, x.like(_ROUNDER) - rounded)
    return fma(_polynomial(f, _QUICK), f, 1.0) * _power(rounded)


def quick_exp_for(product: Product) -> Callable[[Vector], Vector]:
    """AVX-512 can split an exponent at its floor, and has room for all the constants. Call this outside the loop."""
    if isa().register_lanes < LANES:
        return _quick_exp
    fit = _FROM_FLOOR_ROUGH if product.is_paired else _FROM_FLOOR
    log2_e, *coefficients = (in_register(filled(number)) for number in (_LOG2_E, 1.0, *fit))

    def quick_exp(x: Vector) -> Vector:
        exponent = x * log2_e
        return times_power(_polynomial(above_floor(exponent), coefficients), exponent)

    return quick_exp


@instruction
def soft_cap(x: Vector, cap: Vector) -> Vector:
    """cap * tanh(x / cap). Well below the cap it is x and a small correction, which loses none of x's accuracy."""
    ratio = magnitude(x) * (cap.like(1.0) / cap)
    square, decay = ratio * ratio, exp(ratio * -2.0)
    near = fma(_polynomial(square, _TANH) * square, x, x)
    far = fma(decay / (decay + 1.0) * -2.0, cap, cap).bits_as(I32) | (x.bits_as(I32) >> 31 << 31)
    return select(ratio < _TANH_REACH, near, far.bits_as(F32))


@instruction
def largest_of(lines: Floats, stride: int, count: int, least: float) -> Vector:
    """Of `count` lines, a multiple of 4, in each lane. NaN does not count."""

    def take_lines(turn: int, tops: list[Vector]) -> list[Vector]:
        return [maximum(load(lines + (turn * 4 + line) * stride), top) for line, top in enumerate(tops)]

    return reduce(maximum, loop(ceil_div(count, 4), [filled(least)] * 4, take_lines))


@instruction
def shortfall_of(lines: Floats, stride: int, count: int, peak: Vector) -> Vector:
    """By how much the sum that `exponentiate` returns for bfloat16 is less than that for float32."""

    def take_line(turn: int, total: list[Vector]) -> list[Vector]:
        score = load(lines + turn * stride) - peak
        return [total[0] + (fine(score) - rough(score))]

    fine, rough = quick_exp_for(Product.FLOAT32), quick_exp_for(Product.BFLOAT16)
    return loop(count, [filled(0.0)], take_line)[0]


@instruction
def exponentiate(lines: Floats, stride: int, count: int, peak: Vector, product: Product) -> Vector:
    """Replace `count` lines, a multiple of 4, by exp(line - peak), and return their sum. In bfloat16, two share a line.

    It goes down one register's lanes at a time, so that the constants stay in the other registers, and takes a few
    lines together to hide the length of each one's chain.
    """
    together = 4 if isa().registers > 16 else 2

    def column(start: Floats, top: Vector) -> Vector:
        def take_lines(turn: int, total: list[Vector]) -> list[Vector]:
            scores = [read(start + (turn * together + line) * stride, F32, top.lanes) - top for line in range(together)]
            weights = quick_exp(joined(scores)).registers()
            pairs = list(zip(weights[::2], weights[1::2], strict=True))
            results = [pair(*two) for two in pairs] if product.is_paired else weights
            for line, result in enumerate(results):
                (start + (turn * len(results) + line) * stride).write(result.ir)
            return [total[0] + reduce(add, (even + odd for even, odd in pairs))]

        return loop(ceil_div(count, together), [top.like(0.0)], take_lines)[0]

    quick_exp = quick_exp_for(product)
    return joined([column(lines + index * top.lanes, top) for index, top in enumerate(peak.registers())])
