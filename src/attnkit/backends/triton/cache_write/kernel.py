"""The cache write. A program owns a few tokens, and takes their heads a few at a time.

A tile is (rows, channels), with a row for each token and head.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.cache_write.places import Slots, place_of, staying
from attnkit.backends.triton.codes import Coded, encoded, power_of_byte
from attnkit.backends.triton.numbers import divide, larger, largest
from attnkit.backends.triton.scales import GROUP_CHANNELS, Place, Scales, scale_address
from attnkit.backends.triton.strided import Strided, address, channel_offset, wide


class Transfer(NamedTuple):
    tokens: Strided
    cache: Coded
    scales: Scales | None
    computes_scales: tl.constexpr
    heads_share_scales: tl.constexpr
    largest_code: tl.constexpr
    heads: tl.constexpr
    tile_heads: tl.constexpr
    tile_channels: tl.constexpr


@triton.jit
def cache_write_kernel(transfers: tl.tuple, slots: Slots, tile_tokens: tl.constexpr) -> None:
    first = wide(tl.program_id(0)) * tile_tokens
    token = first + tl.arange(0, tile_tokens)
    keeps_slot, keeps_position = staying(slots, first, token, place_of(slots, token))
    for index in tl.static_range(len(transfers)):
        _transfer(transfers[index], slots, token, keeps_slot, keeps_position)


@triton.jit
def _transfer(
    transfer: Transfer, slots: Slots, tokens: tl.tensor, keeps_slot: tl.tensor, keeps_position: tl.tensor
) -> None:
    token = _per_row(tokens, transfer)
    place = place_of(slots, token)
    keeps_slot, keeps_position = _per_row(keeps_slot, transfer), _per_row(keeps_position, transfer)
    if transfer.heads_share_scales:
        above, below = _extents_over_heads(transfer, token, place)
    for first_head in range(0, transfer.heads, transfer.tile_heads):
        head, numbers = _read(transfer, token, place, first_head)
        is_head = head < transfer.heads
        if transfer.computes_scales:
            keeps_scale = is_head & (keeps_slot if transfer.scales.by_slot else keeps_position)
            if transfer.scales.varies == "BY_GROUP":
                numbers = _fit_groups(transfer, place, head, keeps_scale, numbers)
            elif transfer.heads_share_scales:
                numbers = _fit(transfer, place, head, keeps_scale & (head == 0), numbers, above, below)
            else:
                numbers = _fit(transfer, place, head, keeps_scale, numbers, largest(numbers, 1), largest(-numbers, 1))
        elif transfer.scales is not None:
            numbers = _scaled(transfer, place, head, numbers)
        item = tl.arange(0, transfer.tile_channels // transfer.cache.per_item)
        pointers = address(transfer.cache.at, place.outer, head, place.token)[:, None]
        mask = (is_head & keeps_slot)[:, None] & (item < transfer.cache.channels // transfer.cache.per_item)
        tl.store(pointers + channel_offset(transfer.cache.at, item), encoded(numbers, transfer.cache), mask)


@triton.jit
def _per_row(per_token: tl.tensor, transfer: Transfer) -> tl.tensor:
    return tl.ravel(tl.broadcast_to(per_token[:, None], (per_token.shape[0], transfer.tile_heads)))


@triton.jit
def _read(transfer: Transfer, token: tl.tensor, place: Place, first_head: tl.tensor) -> tl.tuple:
    head = first_head + tl.arange(0, token.shape[0]) % transfer.tile_heads
    return head, _rows(transfer.tokens, address(transfer.tokens, 0, head, token), transfer, place, head)


@triton.jit
def _rows(view: Strided, starts: tl.tensor, transfer: Transfer, place: Place, head: tl.tensor) -> tl.tensor:
    channel = tl.arange(0, transfer.tile_channels)
    mask = (place.exists & (head < transfer.heads))[:, None] & (channel < transfer.cache.channels)
    return tl.load(starts[:, None] + channel_offset(view, channel), mask, 0).to(tl.float32)


@triton.jit
def _extents_over_heads(transfer: Transfer, token: tl.tensor, place: Place) -> tl.tuple:
    by_token: tl.constexpr = (token.shape[0] // transfer.tile_heads, transfer.tile_heads * transfer.tile_channels)
    above = tl.zeros((by_token[0], 1), tl.float32)
    below = above
    for first_head in range(0, transfer.heads, transfer.tile_heads):
        numbers = tl.reshape(_read(transfer, token, place, first_head)[1], (by_token[0], by_token[1]))
        above, below = larger(above, largest(numbers, 1)), larger(below, largest(-numbers, 1))
    return _per_row(tl.ravel(above), transfer)[:, None], _per_row(tl.ravel(below), transfer)[:, None]


@triton.jit
def _ratio(numbers: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 0.0, divide(numbers, scale))


@triton.jit
def _scaled(transfer: Transfer, place: Place, head: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    starts = scale_address(transfer.scales.scale, transfer.scales, place, head)
    numbers = _ratio(numbers, _rows(transfer.scales.scale, starts, transfer, place, head))
    if transfer.scales.offset is not None:
        starts = scale_address(transfer.scales.offset, transfer.scales, place, head)
        numbers -= _rows(transfer.scales.offset, starts, transfer, place, head)
    return numbers


@triton.jit
def _fit(
    transfer: Transfer,
    place: Place,
    head: tl.tensor,
    keeps: tl.tensor,
    numbers: tl.tensor,
    above: tl.tensor,
    below: tl.tensor,
) -> tl.tensor:
    """Chooses and stores the scale and offset with which the codes span 0 and [-below, above], and applies them."""
    above, below = larger(above, 0.0), larger(below, 0.0)
    if transfer.scales.offset is None:
        scale = divide(larger(above, below), transfer.largest_code)
        numbers = _ratio(numbers, scale)
    else:
        scale = divide(above * 0.5 + below * 0.5, transfer.largest_code + 0.5)  # halved, or the sum could overflow
        offset = transfer.largest_code + 1 - _ratio(below, scale)
        tl.store(scale_address(transfer.scales.offset, transfer.scales, place, head)[:, None], offset, keeps[:, None])
        numbers = _ratio(numbers, scale) - offset
    tl.store(scale_address(transfer.scales.scale, transfer.scales, place, head)[:, None], scale, keeps[:, None])
    return numbers


@triton.jit
def _fit_groups(transfer: Transfer, place: Place, head: tl.tensor, keeps: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """The same with a power of two for each group of channels."""
    group = tl.arange(0, transfer.tile_channels // GROUP_CHANNELS)[None, :, None]
    grouped = tl.reshape(numbers, (numbers.shape[0], group.shape[1], GROUP_CHANNELS))
    least = divide(largest(tl.abs(grouped), 2), transfer.largest_code).to(tl.uint32, bitcast=True)
    exponent = tl.minimum(tl.maximum(((least & 0x7FFFFFFF) + 0x7FFFFF) >> 23, 1), 255)  # rounded up
    pointers = scale_address(transfer.scales.scale, transfer.scales, place, head)[:, None, None]
    mask = keeps[:, None, None] & (group < transfer.cache.channels // GROUP_CHANNELS)
    tl.store(pointers + channel_offset(transfer.scales.scale, group), exponent, mask)
    return tl.reshape(divide(grouped, power_of_byte(exponent)), numbers.shape)
