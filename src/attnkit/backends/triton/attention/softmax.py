"""The softmax, a tile of scores at a time. Each field has a row for each query."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.numbers import INFINITY, divide, larger

_LOG2_E = tl.constexpr(math.log2(math.e))


class Partial(NamedTuple):
    peak: tl.tensor
    total: tl.tensor
    """Of the weights, which are exp(score - peak)."""
    sums: tl.tensor
    """Of the weighted values."""


@triton.jit
def no_keys(rows: tl.constexpr, channels: tl.constexpr) -> Partial:
    peak = tl.full((rows, 1), -INFINITY, tl.float32)
    return Partial(peak, tl.zeros((rows, 1), tl.float32), tl.zeros((rows, channels), tl.float32))


@triton.jit
def weigh(partial: Partial, scores: tl.tensor, pending_scale: tl.tensor) -> tl.tuple:
    """The new peak and total, the weights, and the factor by which earlier weights decay.

    A positive scale may be left pending, and then costs nothing. Not so with a bias, which it could overflow.
    """
    peak = tl.maximum(partial.peak, tl.max(scores, 1, keep_dims=True))  # skips NaN, which reaches the total instead
    base = tl.where(peak == -INFINITY, 0.0, peak)
    factor = _LOG2_E if pending_scale is None else pending_scale * _LOG2_E
    # Not scores * factor - base * factor: once fused, that leaves a large peak's rounding error in its exponent.
    weights, decay = tl.exp2((scores - base) * factor), tl.exp2((partial.peak - base) * factor)
    return peak, partial.total * decay + tl.sum(weights, 1, keep_dims=True), weights, decay


@triton.jit
def with_sink(peak: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """The new peak and total, and the share of that which the keys keep."""
    new_peak = larger(peak, sink)
    base = tl.where(new_peak == -INFINITY, 0.0, new_peak)
    kept = total * tl.exp(peak - base)
    total = kept + tl.exp(sink - base)
    return new_peak, total, divide(kept, total)
