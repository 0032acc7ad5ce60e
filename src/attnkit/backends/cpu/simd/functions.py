"""Functions of any float32, with IEEE's results at the ends, for the programs of `flex_attention`.

Most work in float64 and round once. Programs turn logarithms into indices, as T5's buckets do, and a result that
differed from PyTorch's in its last bit would pick another entry.
"""

import math
from collections.abc import Callable, Sequence

from attnkit.backends.cpu.simd import activation, exp
from attnkit.backends.cpu.simd.vector import F64, Vector, minimum, select
from attnkit.runtime.values import F32, I32, I64, call, emit

_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_ONE, _ROOT_OF_HALF = 0x3FF << 52, 0x3FE6A09E667F3BCD
_PI_HIGH = round(math.pi * 2**24) / 2**24  # so short that its product with a count of half turns is exact
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)


def intrinsic(name: str, *args: Vector) -> Vector:
    kind = args[0].ir.type
    return Vector(call(f"llvm.{name}.v{kind.count}f{64 if kind.element == F64 else 32}", kind, *(x.ir for x in args)))


def negated(x: Vector) -> Vector:
    return Vector(emit().fneg(x.ir)) if x.is_float else x.like(0) - x


def clamped(x: Vector, reach: float) -> Vector:
    """Limit the magnitude, and keep NaN."""
    return select(x < -reach, -reach, minimum(x.like(reach), x))


def rounded(x: Vector) -> Vector:
    """Round to the nearest integer, ties to even. LLVM's own would call the C library on a generic CPU."""
    size, whole = intrinsic("fabs", x), 2.0**52 if x.ir.type.element == F64 else 2.0**23
    return select(size < whole, intrinsic("copysign", size + whole - whole, x), x)


def floor(x: Vector) -> Vector:
    nearest = rounded(x)
    return select(nearest > x, nearest - 1.0, nearest)


def _in_float64(formula: Callable[..., Vector]) -> Callable[..., Vector]:
    return lambda *args: formula(*(x.converted("fpext", F64) for x in args)).converted("fptrunc", F32)


def _series(x: Vector, coefficients: Sequence[float]) -> Vector:
    value = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = intrinsic("fmuladd", value, x, x.like(coefficient))
    return value


def _exp2(x: Vector) -> Vector:
    x = clamped(x, 200.0)
    biased = x + (_ROUNDER + 1023)
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(10)]
    return _series(x - (biased - (_ROUNDER + 1023)), taylor) * (biased.bits_as(I64) << 52).bits_as(F64)


def _log(x: Vector, of_two: float = math.log(2)) -> Vector:
    """Return the logarithm that takes 2 to `of_two`. With x = 2**e * m, log(m) is 2 * atanh((m - 1) / (m + 1))."""
    shifted = x.bits_as(I64) + (_ONE - _ROOT_OF_HALF)
    e = ((shifted >> 52).converted("trunc", I32) - 1023).converted("sitofp", F64)
    m = ((shifted & (1 << 52) - 1) + _ROOT_OF_HALF).bits_as(F64)
    s = (m - 1.0) / (m + 1.0)
    value = e * of_two + s * _series(s * s, [2 * of_two / math.log(2) / (2 * n + 1) for n in range(7)])
    at_the_ends = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), value, at_the_ends)


def _power(x: Vector, y: Vector) -> Vector:
    size = intrinsic("fabs", x)
    value = select(y.equals(0.0) | size.equals(1.0), 1.0, _exp2(y * _log(size, 1.0)))
    whole, even = rounded(y).equals(y), rounded(y * 0.5).equals(y * 0.5)
    of_fraction = select((x < 0.0) & (size < math.inf), math.nan, value)
    return select(even, value, select(whole, intrinsic("copysign", value, x), of_fraction))


def _sin(x: Vector) -> Vector:
    biased = x * (1 / math.pi) + _ROUNDER
    turns = biased - _ROUNDER
    rest = clamped(x - turns * _PI_HIGH - turns * _PI_LOW, 2.0)
    value = rest * _series(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)])
    return (value.bits_as(I64) ^ (biased.bits_as(I64) << 63)).bits_as(F64)


def _atan(x: Vector) -> Vector:
    x = clamped(x, 1e30)
    for _ in range(3):  # each halves the angle
        x = x / (intrinsic("sqrt", x * x + 1.0) + 1.0)
    return x * _series(x * x, [8 * (-1) ** n / (2 * n + 1) for n in range(7)])


def _fmod(x: Vector, y: Vector) -> Vector:
    times = floor(intrinsic("fabs", x / y))
    rest = intrinsic("copysign", intrinsic("fabs", x) - times * intrinsic("fabs", y), x)
    return select(times.equals(0.0), x, rest)


def _near_zero(x: Vector, reach: float, near: Vector, far: Vector) -> Vector:
    return select(intrinsic("fabs", x) < reach, near, far)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "exp": lambda x: exp.exp(minimum(x.like(89.0), x)),
    "exp2": _in_float64(_exp2),
    "expm1": _in_float64(lambda x: _near_zero(x, 1e-8, x, _exp2(x * exp.LOG2_E) - 1.0)),
    "log": _in_float64(_log),
    "log2": _in_float64(lambda x: _log(x, 1.0)),
    "log10": _in_float64(lambda x: _log(x, math.log10(2))),
    "log1p": _in_float64(lambda x: _near_zero(x, 1e-8, x, _log(x + 1.0))),
    "pow": _in_float64(_power),
    "fmod": _in_float64(_fmod),
    "sin": _in_float64(_sin),
    "cos": _in_float64(lambda x: _sin(x + math.pi / 2)),
    "atan": _in_float64(_atan),
    "tanh": lambda x: exp.soft_cap(x, x.like(1.0)),
    "sigmoid": activation.sigmoid,
    "erf": lambda x: select(x.equals(x), activation.normal_cdf(x * math.sqrt(2)) * 2.0 - 1.0, x),
    "sqrt": lambda x: intrinsic("sqrt", x),
    "abs": lambda x: intrinsic("fabs", x),
    "floor": floor,
    "round": rounded,
}
