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
def soft_capped(x: tl.tensor, cap: tl.tensor, inverse_cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap), as what it falls short of x or of the cap. The GPU's own tanh has only 11 good bits."""
    size = tl.abs(x * inverse_cap)
    square, tail = size * size, tl.exp(-2 * size)
    near = size < 0.75  # the exponential would cancel there, and a Padé approximant is exact
    lead = tl.where(near, x, tl.where(x < 0, -cap, cap))
    above = tl.where(near, square * (315 + 14 * square), 2 * tail)
    below = tl.where(near, 945 + square * (420 + 15 * square), 1 + tail)
    return lead - lead * (above / below)
