"""Float32 arithmetic that Triton lacks, or has only with other rounding or without NaN."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # its last place is 1


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded, unlike `/`."""
    x, y = tl.broadcast(tl.cast(x, tl.float32), tl.cast(y, tl.float32))
    return tl.div_rn(x, y)


@triton.jit
def nearest(x: tl.tensor, least: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    """The nearest int32 in that range, ties to even; 0 for NaN."""
    clamped = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), least), most)
    return (clamped + _ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts like it, in either direction."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The maximum, or NaN if there is one, which `tl.max` would skip. The axis is kept."""
    keys = tl.where(x == x, _ordered(x.to(tl.int32, bitcast=True)), _MAGNITUDE)
    return _ordered(tl.max(keys, axis, keep_dims=True)).to(tl.float32, bitcast=True)


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The GPU's own instruction has only 11 good bits. Near 0 the exponential would cancel, so a series serves."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    size = 1 - 2 / (tl.exp(2 * tl.abs(x)) + 1)
    return tl.where(square < 1 / 16, series, tl.where(x < 0, -size, size))
