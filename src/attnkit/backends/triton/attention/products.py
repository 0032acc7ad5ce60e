"""What the two products share: queries by keys, and weights by values.

A quantised cache's codes are exact in bfloat16, and are multiplied as they are: scales are linear, so they move to
the queries, scores, weights or results. Whatever meets codes goes as two bfloat16 numbers, so it is not rounded to one.
Beside float32 queries, all is float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.rows import Rows
from attnkit.backends.triton.codes import Coded, power_of_byte
from attnkit.backends.triton.scales import GROUP_CHANNELS, Place, Scales, scale_address
from attnkit.backends.triton.strided import Strided, address, channel_offset

_LONGEST_CHAIN = tl.constexpr(512)  # float32 is summed one product after another, and longer sums break the error rule


class Pair(NamedTuple):
    high: tl.tensor
    low: tl.tensor


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32 and a.shape[1] > _LONGEST_CHAIN:
        parts: tl.constexpr = a.shape[1] // _LONGEST_CHAIN
        lefts = tl.permute(tl.reshape(a, (a.shape[0], parts, _LONGEST_CHAIN)), (1, 0, 2))
        total += tl.sum(tl.dot(lefts, tl.reshape(b, (parts, _LONGEST_CHAIN, b.shape[1])), input_precision="ieee"), 0)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def pair_of(x: tl.tensor) -> Pair:
    high = x.to(tl.bfloat16)
    return Pair(high, (x - high.to(tl.float32)).to(tl.bfloat16))


@triton.jit
def pair_product(a: Pair, b: tl.tensor, total: tl.tensor, with_low: tl.constexpr) -> tl.tensor:
    return product(a.high, b, product(a.low, b, total) if with_low else total)


@triton.jit
def per_channel(view: Strided, tensor: Coded, rows: Rows, first: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    channel = first + tl.arange(0, width)[None, :]
    pointers = address(view, rows.sequence, rows.kv_head, 0) + channel_offset(view, channel)
    return tl.load(pointers, channel < tensor.channels, 0).to(tl.float32)


@triton.jit
def per_key(view: Strided, scales: Scales, rows: Rows, place: Place) -> tl.tensor:
    return tl.load(scale_address(view, scales, place, rows.kv_head), place.exists, 0).to(tl.float32)[None, :]


@triton.jit
def with_exponents(
    numbers: tl.tensor, tensor: Coded, scales: Scales, rows: Rows, place: Place, first: tl.constexpr
) -> tl.tensor:
    """Of all scales, only powers of two can be applied to a tile of keys or values and leave it exact."""
    if tensor.element == "FLOAT4":
        group = first // GROUP_CHANNELS + tl.arange(0, numbers.shape[1] // GROUP_CHANNELS)
        pointers = scale_address(scales.scale, scales, place, rows.kv_head)[:, None] + channel_offset(
            scales.scale, group
        )
        exponent = tl.load(pointers, place.exists[:, None] & (group < tensor.channels // GROUP_CHANNELS), 0)
        grouped = tl.reshape(numbers.to(tl.float32), (numbers.shape[0], group.shape[0], GROUP_CHANNELS))
        numbers = tl.reshape(grouped * power_of_byte(exponent)[:, :, None], numbers.shape)
    return numbers
