"""Writing tokens into the slots of paged caches, and quantising them on the way:

    cache[slot // page_size, slot % page_size] = round(x / scale - offset)

The scale and the offset are either given, or fitted to the token and stored too. A program owns a few tokens, and takes
their heads a few at a time. A tile is (rows, channels), with a row for each token and head.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu, Launch, ceil_div, power_of_two
from attnkit.backends.triton.numerics import (
    GROUP_CHANNELS,
    ScaleParams,
    Stored,
    divide,
    from_e8m0,
    larger,
    largest,
    scale_address,
    scale_params,
    stored,
    to_stored,
)
from attnkit.backends.triton.strided import TensorRef, TokenIndex, address, channel_offset, int64, strided
from attnkit.problem import cache_write as rules
from attnkit.problem.cache_write import LARGEST_QUANTISED, CacheWriteProblem, Transfer
from attnkit.problem.view import Operands

_ELEMENTS_PER_TOKEN = 512
_COMPARED_AT_ONCE = tl.constexpr(1024)


class SlotParams(NamedTuple):
    at: TensorRef
    tokens: int
    capacity: int
    page_size: tl.constexpr
    positions: TensorRef | None
    """The sequence and the position of each token, for scales that go by those."""
    sequences: int | None
    length: int | None
    """The scales cover that many sequences, of this length."""


class TransferParams(NamedTuple):
    """The keys of a write, or its values."""

    tokens: TensorRef
    cache: Stored
    scales: ScaleParams | None
    computes_scales: tl.constexpr
    heads_share_scales: tl.constexpr
    largest: tl.constexpr
    """The largest quantised value."""
    heads: tl.constexpr
    tile_heads: tl.constexpr
    tile_channels: tl.constexpr


class _TokenRows(NamedTuple):
    place: TokenIndex
    head: tl.tensor
    numbers: tl.tensor
    exist: tl.tensor
    """Which of the numbers exist."""


def cache_write(problem: CacheWriteProblem, gpu: Gpu) -> Run:
    tokens, tile_tokens = problem.slots.shape.token, gpu.tiles.elements // _ELEMENTS_PER_TOKEN
    page_size = tl.constexpr(problem.transfers[0].cache.shape.token)
    limits = problem.position_limits
    covered = (min(x.sequences for x in limits), min(x.positions for x in limits)) if limits else (None, None)
    positions = strided(problem.positions) if limits else None
    slots = SlotParams(strided(problem.slots), tokens, problem.capacity, page_size, positions, *covered)
    transfers = tuple(_transfer_params(transfer, gpu) for transfer in problem.transfers)
    programs = ceil_div(tokens, tile_tokens) if problem.capacity else 0
    launch = Launch(gpu, cache_write_kernel, (programs,), transfers, slots, tile_tokens, warps=4)

    def checked(operands: Operands) -> None:
        rules.check_given_scales(problem, operands)
        rules.checked_places(problem, operands)
        launch(operands)

    return checked if gpu.is_host else launch


def _transfer_params(transfer: Transfer, gpu: Gpu) -> TransferParams:
    tokens, cache, scales, computes_scales = transfer
    heads, channels = cache.shape.head, power_of_two(cache.channels)
    computes = scales is not None and computes_scales
    shared = computes and scales is not None and scales.scale.shape.head < heads
    tile_heads = min(power_of_two(heads), max(_ELEMENTS_PER_TOKEN // channels, 1))
    constants = computes, shared, LARGEST_QUANTISED.get(cache.element), heads, tile_heads, channels
    return TransferParams(strided(tokens), stored(cache, gpu), scale_params(scales), *map(tl.constexpr, constants))


@triton.jit
def cache_write_kernel(transfers: tl.tuple, slots: SlotParams, tile_tokens: tl.constexpr) -> None:
    first = int64(tl.program_id(0)) * tile_tokens
    token = first + tl.arange(0, tile_tokens)
    keeps_slot, keeps_position = _last_writers(slots, first, token, _locate(slots, token))
    for index in tl.static_range(len(transfers)):
        _write(transfers[index], slots, token, keeps_slot, keeps_position)


@triton.jit
def _locate(slots: SlotParams, token: tl.tensor) -> TokenIndex:
    """Return where tokens go. One that the cache or the scales have no room for is skipped, like a negative slot."""
    slot = int64(tl.load(address(slots.at, 0, 0, token), token < slots.tokens, -1))
    exists = (slot >= 0) & (slot < slots.capacity)
    sequence, position = tl.zeros_like(slot), tl.zeros_like(slot)
    if slots.positions is not None:
        pair = address(slots.positions, 0, 0, token)
        sequence, position = int64(tl.load(pair, exists, 0)), int64(tl.load(pair + slots.positions.channel, exists, 0))
        exists &= (sequence >= 0) & (sequence < slots.sequences)
        exists &= (position >= 0) & (position < slots.length)
    return TokenIndex(slot // slots.page_size, slot % slots.page_size, sequence, position, exists)


@triton.jit
def _last_writers(slots: SlotParams, first: tl.tensor, token: tl.tensor, place: TokenIndex) -> tl.tuple:
    """Tell whether each token is the last for its slot, and for its position. Programs run in no order."""
    same_slot = tl.zeros((token.shape[0], _COMPARED_AT_ONCE), tl.int1)
    same_position = same_slot
    for start in range(first, slots.tokens, _COMPARED_AT_ONCE):
        other = start + tl.arange(0, _COMPARED_AT_ONCE)
        rival = _locate(slots, other)
        later = (other > token[:, None]) & rival.exists
        slot, rival_slot = place.outer * slots.page_size + place.token, rival.outer * slots.page_size + rival.token
        same_slot |= later & (rival_slot == slot[:, None])
        if slots.positions is not None:
            same_position |= (
                later & (rival.sequence == place.sequence[:, None]) & (rival.position == place.position[:, None])
            )
    return place.exists & (tl.max(same_slot, 1) == 0), place.exists & (tl.max(same_position, 1) == 0)


@triton.jit
def _write(
    transfer: TransferParams, slots: SlotParams, tokens: tl.tensor, keeps_slot: tl.tensor, keeps_position: tl.tensor
) -> None:
    token = _per_row(tokens, transfer)
    place = _locate(slots, token)
    keeps_slot, keeps_position = _per_row(keeps_slot, transfer), _per_row(keeps_position, transfer)
    if transfer.heads_share_scales:
        above, below = _range_over_heads(transfer, token, place)
    for first_head in range(0, transfer.heads, transfer.tile_heads):
        rows = _load_rows(transfer, token, place, first_head)
        is_head = rows.head < transfer.heads
        if transfer.scales is None:
            numbers = rows.numbers
        elif not transfer.computes_scales:
            numbers = _by_given_scales(transfer.scales, rows)
        else:
            stores = is_head & (keeps_slot if transfer.scales.by_slot else keeps_position)
            if transfer.scales.varies == "BY_GROUP":
                numbers = _by_fitted_exponents(transfer.scales, rows, stores, transfer.cache.channels, transfer.largest)
            elif transfer.heads_share_scales:
                stores &= rows.head == 0
                numbers = _by_fitted_scales(transfer.scales, rows, stores, above, below, transfer.largest)
            else:
                above, below = largest(rows.numbers, 1), largest(-rows.numbers, 1)
                numbers = _by_fitted_scales(transfer.scales, rows, stores, above, below, transfer.largest)
        item = tl.arange(0, transfer.tile_channels // transfer.cache.per_item)
        pointers = address(transfer.cache.at, place.outer, rows.head, place.token)[:, None]
        mask = (is_head & keeps_slot)[:, None] & (item < transfer.cache.channels // transfer.cache.per_item)
        tl.store(pointers + channel_offset(transfer.cache.at, item), to_stored(numbers, transfer.cache), mask)


@triton.jit
def _per_row(per_token: tl.tensor, transfer: TransferParams) -> tl.tensor:
    repeated = tl.broadcast_to(per_token[:, None], (per_token.shape[0], transfer.tile_heads))
    return tl.reshape(repeated, (repeated.numel,))


@triton.jit
def _load_rows(transfer: TransferParams, token: tl.tensor, place: TokenIndex, first_head: tl.tensor) -> _TokenRows:
    head = first_head + tl.arange(0, token.shape[0]) % transfer.tile_heads
    channel = tl.arange(0, transfer.tile_channels)
    exist = (place.exists & (head < transfer.heads))[:, None] & (channel < transfer.cache.channels)
    pointers = address(transfer.tokens, 0, head, token)[:, None] + channel_offset(transfer.tokens, channel)
    return _TokenRows(place, head, tl.load(pointers, exist, 0).to(tl.float32), exist)


@triton.jit
def _range_over_heads(transfer: TransferParams, token: tl.tensor, place: TokenIndex) -> tl.tuple:
    """Return how far each token's numbers reach above 0 and below it, in all its heads."""
    tokens: tl.constexpr = token.shape[0] // transfer.tile_heads
    above = tl.zeros((tokens, 1), tl.float32)
    below = above
    for first_head in range(0, transfer.heads, transfer.tile_heads):
        numbers = _load_rows(transfer, token, place, first_head).numbers
        numbers = tl.reshape(numbers, (tokens, transfer.tile_heads * transfer.tile_channels))
        above, below = larger(above, largest(numbers, 1)), larger(below, largest(-numbers, 1))
    above, below = tl.reshape(above, (tokens,)), tl.reshape(below, (tokens,))
    return _per_row(above, transfer)[:, None], _per_row(below, transfer)[:, None]


@triton.jit
def _by_given_scales(scales: ScaleParams, rows: _TokenRows) -> tl.tensor:
    numbers = _ratio(rows.numbers, _load_scales(scales.scale, scales, rows))
    if scales.offset is not None:
        numbers -= _load_scales(scales.offset, scales, rows)
    return numbers


@triton.jit
def _by_fitted_scales(
    scales: ScaleParams, rows: _TokenRows, stores: tl.tensor, above: tl.tensor, below: tl.tensor, most: tl.constexpr
) -> tl.tensor:
    """Store a scale, and any offset, with which the quantised values span [-below, above] and 0. Apply them."""
    above, below = larger(above, 0.0), larger(below, 0.0)
    if scales.offset is None:
        scale = divide(larger(above, below), most)
        numbers = _ratio(rows.numbers, scale)
    else:
        scale = divide(above * 0.5 + below * 0.5, most + 0.5)  # halved, or the sum could overflow
        offset = most + 1 - _ratio(below, scale)
        tl.store(_scale_addresses(scales.offset, scales, rows), offset, stores[:, None])
        numbers = _ratio(rows.numbers, scale) - offset
    tl.store(_scale_addresses(scales.scale, scales, rows), scale, stores[:, None])
    return numbers


@triton.jit
def _by_fitted_exponents(
    scales: ScaleParams, rows: _TokenRows, stores: tl.tensor, channels: tl.constexpr, most: tl.constexpr
) -> tl.tensor:
    """Store the least power of two that will do as the scale of each group of channels, and divide by it."""
    group = tl.arange(0, rows.numbers.shape[1] // GROUP_CHANNELS)[None, :, None]
    grouped = tl.reshape(rows.numbers, (rows.numbers.shape[0], group.shape[1], GROUP_CHANNELS))
    least = divide(largest(tl.abs(grouped), 2), most).to(tl.uint32, bitcast=True)
    exponent = tl.minimum(tl.maximum(((least & 0x7FFFFFFF) + 0x7FFFFF) >> 23, 1), 255)  # rounded up
    pointers = _scale_addresses(scales.scale, scales, rows)[:, :, None] + channel_offset(scales.scale, group)
    tl.store(pointers, exponent, stores[:, None, None] & (group < channels // GROUP_CHANNELS))
    return tl.reshape(divide(grouped, from_e8m0(exponent)), rows.numbers.shape)


@triton.jit
def _ratio(numbers: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 0.0, divide(numbers, scale))


@triton.jit
def _scale_addresses(view: TensorRef, scales: ScaleParams, rows: _TokenRows) -> tl.tensor:
    return scale_address(view, scales, rows.place, rows.head)[:, None]


@triton.jit
def _load_scales(view: TensorRef, scales: ScaleParams, rows: _TokenRows) -> tl.tensor:
    pointers = _scale_addresses(view, scales, rows) + channel_offset(view, tl.arange(0, rows.numbers.shape[1]))
    return tl.load(pointers, rows.exist, 0).to(tl.float32)
