"""From numbers to multiples of a scale, which is read or else chosen and stored. A row is a token's head."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.codes import power_of_byte
from attnkit.backends.triton.numbers import divide, larger, largest
from attnkit.backends.triton.scales import GROUP_CHANNELS, Place, Scales, scale_address
from attnkit.backends.triton.strided import Strided, channel_offset


class Rows(NamedTuple):
    place: Place
    head: tl.tensor
    numbers: tl.tensor
    exist: tl.tensor
    """Which of the numbers do."""


@triton.jit
def _ratio(numbers: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 0.0, divide(numbers, scale))


@triton.jit
def _addresses(view: Strided, scales: Scales, rows: Rows) -> tl.tensor:
    return scale_address(view, scales, rows.place, rows.head)[:, None]


@triton.jit
def _given(view: Strided, scales: Scales, rows: Rows) -> tl.tensor:
    pointers = _addresses(view, scales, rows) + channel_offset(view, tl.arange(0, rows.numbers.shape[1]))
    return tl.load(pointers, rows.exist, 0).to(tl.float32)


@triton.jit
def by_given_scales(scales: Scales, rows: Rows) -> tl.tensor:
    numbers = _ratio(rows.numbers, _given(scales.scale, scales, rows))
    if scales.offset is not None:
        numbers -= _given(scales.offset, scales, rows)
    return numbers


@triton.jit
def by_fitted_scales(
    scales: Scales, rows: Rows, stores: tl.tensor, above: tl.tensor, below: tl.tensor, largest_code: tl.constexpr
) -> tl.tensor:
    """The codes will span 0 and [-below, above]."""
    above, below = larger(above, 0.0), larger(below, 0.0)
    if scales.offset is None:
        scale = divide(larger(above, below), largest_code)
        numbers = _ratio(rows.numbers, scale)
    else:
        scale = divide(above * 0.5 + below * 0.5, largest_code + 0.5)  # halved, or the sum could overflow
        offset = largest_code + 1 - _ratio(below, scale)
        tl.store(_addresses(scales.offset, scales, rows), offset, stores[:, None])
        numbers = _ratio(rows.numbers, scale) - offset
    tl.store(_addresses(scales.scale, scales, rows), scale, stores[:, None])
    return numbers


@triton.jit
def by_fitted_exponents(
    scales: Scales, rows: Rows, stores: tl.tensor, channels: tl.constexpr, largest_code: tl.constexpr
) -> tl.tensor:
    """The least power of two that will do, for each group of channels."""
    group = tl.arange(0, rows.numbers.shape[1] // GROUP_CHANNELS)[None, :, None]
    grouped = tl.reshape(rows.numbers, (rows.numbers.shape[0], group.shape[1], GROUP_CHANNELS))
    least = divide(largest(tl.abs(grouped), 2), largest_code).to(tl.uint32, bitcast=True)
    exponent = tl.minimum(tl.maximum(((least & 0x7FFFFFFF) + 0x7FFFFF) >> 23, 1), 255)  # rounded up
    pointers = _addresses(scales.scale, scales, rows)[:, :, None] + channel_offset(scales.scale, group)
    tl.store(pointers, exponent, stores[:, None, None] & (group < channels // GROUP_CHANNELS))
    return tl.reshape(divide(grouped, power_of_byte(exponent)), rows.numbers.shape)
