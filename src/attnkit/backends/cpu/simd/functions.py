"""The exponential and the hyperbolic tangent.

e**x is taken as 2**n * 2**f, with n the integer nearest to x * log2(e) and a polynomial in what is left, f.
"""

import math
from itertools import chain

from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.pairs import pair
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, magnitude, maximum
from attnkit.runtime.instructions import ceil_div
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I32, loop

# Minimax fits of (2**f - 1) / f on [-1/2, 1/2], lowest power first.
_QUICK = (0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)  # gives 2**f within 1e-7
_PRECISE = (0.693147188, 0.240226498, 0.0555035743, 0.00961823749, 0.00133907355, 0.000154035126)  # 2**f - 1, 1e-8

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


def _power_and_excess(x: Vector) -> tuple[Vector, Vector]:
    """2**n and 2**f - 1."""
    x, rounded = _clamp_and_round(x)
    n = rounded - _ROUNDER
    f = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x)) * _LOG2_E
    return _power(rounded), _polynomial(f, _PRECISE) * f


@instruction
def exp(x: Vector) -> Vector:
    """For x <= 0. Exactly 1 at 0, exactly 0 from -88 down to -inf, and NaN for NaN."""
    power, excess = _power_and_excess(x)
    return (excess + 1.0) * power


@instruction
def tanh(x: Vector) -> Vector:
    """By way of e**y - 1, which keeps its relative accuracy near 0."""
    power, excess = _power_and_excess(magnitude(x) * -2.0)
    less_one = fma(excess, power, power - 1.0)
    sign = x.bits_as(I32) >> 31 << 31
    return (magnitude(less_one / (less_one + 2.0)).bits_as(I32) | sign).bits_as(F32)


@instruction
def exponentiate(lines: Floats, stride: int, count: int, peak: Vector, paired: bool) -> Vector:
    """Replace an even `count` of lines by exp(line - peak), and return their sum. If `paired`, two share a line.

    It is `exp`, a rounding less exact. One line is a long chain of dependent operations, too long for the CPU to
    overlap with the next, so each turn works on three stages of different lines. It reads four lines too many.
    """
    together = 2 if isa().register_lanes == LANES else 1

    def begin(turn: int) -> list[Vector]:
        turn_lines = (load(lines + (turn * together + line) * stride) for line in range(together))
        return [*chain.from_iterable(_clamp_and_round(line - peak) for line in turn_lines)]

    def reduce(begun: list[Vector]) -> list[Vector]:
        pairs = zip(begun[::2], begun[1::2], strict=True)
        return [*chain.from_iterable((fma(x, _LOG2_E, x.like(_ROUNDER) - n), _power(n)) for x, n in pairs)]

    def take_turn(turn: int, carried: list[Vector]) -> list[Vector]:
        total, reduced, begun = carried[0], carried[1 : 1 + 2 * together], carried[1 + 2 * together :]
        weights = [_polynomial(f, (1.0, *_QUICK)) * power for f, power in zip(reduced[::2], reduced[1::2], strict=True)]
        following = [total + sum(weights[1:], weights[0]), *reduce(begun), *begin(turn + 2)]
        results = [pair(*weights)] if paired else weights
        for line, result in enumerate(results):
            store(lines + (turn * len(results) + line) * stride, result)
        return following

    return loop(ceil_div(count, together), [filled(0.0), *reduce(begin(0)), *begin(1)], take_turn)[0]
