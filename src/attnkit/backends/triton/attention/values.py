"""Weights by values, and from the sums of those to a result."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.cache import Cache
from attnkit.backends.triton.attention.products import (
    pair_of,
    pair_product,
    per_channel,
    per_key,
    product,
    with_exponents,
)
from attnkit.backends.triton.attention.rows import Rows, per_head
from attnkit.backends.triton.numbers import divide, nearest
from attnkit.backends.triton.scales import Place
from attnkit.backends.triton.strided import Strided
from attnkit.problem import attention

_LARGEST_PROB = tl.constexpr(float(attention.LARGEST_PROB))


class Values(NamedTuple):
    width: tl.constexpr
    quantised: tl.constexpr
    scales: Strided | None
    prob_steps: Strided | None
    """As in `Int8Gemms`."""


@triton.jit
def add_values(
    values: Values,
    cache: Cache,
    rows: Rows,
    place: Place,
    weights: tl.tensor,
    v: tl.tensor,
    sums: tl.tensor,
    decay: tl.tensor,
) -> tl.tensor:
    """sums * decay + weights @ v"""
    v = with_exponents(v, cache.v, cache.v_scales, rows, place, 0).to(cache.factor)
    if cache.v_scales is not None and cache.v_scales.varies == "BY_TOKEN":
        weights *= per_key(cache.v_scales.scale, cache.v_scales, rows, place)
    if v.dtype == tl.float32:  # in two levels: one chain over all the keys would lose too much
        sums = tl.fma(sums, decay, product(weights, v, tl.zeros_like(sums)))
    elif values.prob_steps is not None:
        codes = nearest(divide(weights, tl.abs(per_head(values.prob_steps, rows))[:, None]), 0.0, _LARGEST_PROB)
        sums = product(codes.to(v.dtype), v, sums * decay)
    elif values.quantised:
        sums = pair_product(pair_of(weights), v, sums * decay, True)
    else:
        sums = product(weights.to(v.dtype), v, sums * decay)
    if cache.v_scales is not None and cache.v_scales.varies == "BY_TOKEN" and cache.v_scales.offset is not None:
        sums += tl.sum(weights * per_key(cache.v_scales.offset, cache.v_scales, rows, place), 1, keep_dims=True)
    return sums


@triton.jit
def dequantised(values: Values, cache: Cache, rows: Rows, means: tl.tensor) -> tl.tensor:
    """Applies the scales that all keys share to a weighted mean of codes."""
    if cache.v_scales is not None and (cache.v_scales.varies == "BY_CHANNEL" or cache.v_scales.varies == "BY_HEAD"):
        if cache.v_scales.offset is not None:
            means += per_channel(cache.v_scales.offset, cache.v, rows, 0, values.width)
        means *= per_channel(cache.v_scales.scale, cache.v, rows, 0, values.width)
    if values.prob_steps is not None:
        means *= tl.abs(per_head(values.prob_steps, rows))[:, None]
    if values.scales is not None:
        means *= per_head(values.scales, rows)[:, None]
    return means
