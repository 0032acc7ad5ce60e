"""The cache write. A program owns a few tokens, and takes their heads a few at a time.

A tile is (rows, channels), with a row for each token and head.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.cache_write.places import Slots, place_of, staying
from attnkit.backends.triton.cache_write.quantise import Rows, by_fitted_exponents, by_fitted_scales, by_given_scales
from attnkit.backends.triton.codes import Coded, encoded
from attnkit.backends.triton.numbers import larger, largest
from attnkit.backends.triton.scales import Place, Scales
from attnkit.backends.triton.strided import Strided, address, channel_offset, wide


class Transfer(NamedTuple):
    tokens: Strided
    cache: Coded
    scales: Scales | None
    computes_scales: tl.constexpr
    heads_share_scales: tl.constexpr
    largest: tl.constexpr
    """Of the codes."""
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
        rows = _read(transfer, token, place, first_head)
        is_head = rows.head < transfer.heads
        if transfer.scales is None:
            numbers = rows.numbers
        elif not transfer.computes_scales:
            numbers = by_given_scales(transfer.scales, rows)
        else:
            stores = is_head & (keeps_slot if transfer.scales.by_slot else keeps_position)
            if transfer.scales.varies == "BY_GROUP":
                numbers = by_fitted_exponents(transfer.scales, rows, stores, transfer.cache.channels, transfer.largest)
            elif transfer.heads_share_scales:
                stores &= rows.head == 0
                numbers = by_fitted_scales(transfer.scales, rows, stores, above, below, transfer.largest)
            else:
                above, below = largest(rows.numbers, 1), largest(-rows.numbers, 1)
                numbers = by_fitted_scales(transfer.scales, rows, stores, above, below, transfer.largest)
        item = tl.arange(0, transfer.tile_channels // transfer.cache.per_item)
        pointers = address(transfer.cache.at, place.outer, rows.head, place.token)[:, None]
        mask = (is_head & keeps_slot)[:, None] & (item < transfer.cache.channels // transfer.cache.per_item)
        tl.store(pointers + channel_offset(transfer.cache.at, item), encoded(numbers, transfer.cache), mask)


@triton.jit
def _per_row(per_token: tl.tensor, transfer: Transfer) -> tl.tensor:
    repeated = tl.broadcast_to(per_token[:, None], (per_token.shape[0], transfer.tile_heads))
    return tl.reshape(repeated, (repeated.numel,))


@triton.jit
def _read(transfer: Transfer, token: tl.tensor, place: Place, first_head: tl.tensor) -> Rows:
    head, channel = (
        first_head + tl.arange(0, token.shape[0]) % transfer.tile_heads,
        tl.arange(0, transfer.tile_channels),
    )
    exist = (place.exists & (head < transfer.heads))[:, None] & (channel < transfer.cache.channels)
    pointers = address(transfer.tokens, 0, head, token)[:, None] + channel_offset(transfer.tokens, channel)
    return Rows(place, head, tl.load(pointers, exist, 0).to(tl.float32), exist)


@triton.jit
def _extents_over_heads(transfer: Transfer, token: tl.tensor, place: Place) -> tl.tuple:
    tokens: tl.constexpr = token.shape[0] // transfer.tile_heads
    above = tl.zeros((tokens, 1), tl.float32)
    below = above
    for first_head in range(0, transfer.heads, transfer.tile_heads):
        numbers = _read(transfer, token, place, first_head).numbers
        numbers = tl.reshape(numbers, (tokens, transfer.tile_heads * transfer.tile_channels))
        above, below = larger(above, largest(numbers, 1)), larger(below, largest(-numbers, 1))
    above, below = tl.reshape(above, (tokens,)), tl.reshape(below, (tokens,))
    return _per_row(above, transfer)[:, None], _per_row(below, transfer)[:, None]
