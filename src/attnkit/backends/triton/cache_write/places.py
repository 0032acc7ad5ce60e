"""Where the tokens of a write go, and which of them stay."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.scales import Place
from attnkit.backends.triton.strided import Strided, address, wide

_COMPARED_AT_ONCE = tl.constexpr(1024)


class Positions(NamedTuple):
    at: Strided
    sequences: int
    length: int
    """How many of each the scales cover."""


class Slots(NamedTuple):
    at: Strided
    tokens: int
    capacity: int
    page_size: tl.constexpr
    positions: Positions | None


@triton.jit
def place_of(slots: Slots, token: tl.tensor) -> Place:
    """A token that the cache or the scales have no room for is skipped, like one whose slot is negative."""
    slot = wide(tl.load(address(slots.at, 0, 0, token), token < slots.tokens, -1))
    exists = (slot >= 0) & (slot < slots.capacity)
    sequence, position = tl.zeros_like(slot), tl.zeros_like(slot)
    if slots.positions is not None:
        pair = address(slots.positions.at, 0, 0, token)
        sequence, position = wide(tl.load(pair, exists, 0)), wide(tl.load(pair + slots.positions.at.channel, exists, 0))
        exists &= (sequence >= 0) & (sequence < slots.positions.sequences)
        exists &= (position >= 0) & (position < slots.positions.length)
    return Place(slot // slots.page_size, slot % slots.page_size, sequence, position, exists)


@triton.jit
def staying(slots: Slots, first: tl.tensor, token: tl.tensor, place: Place) -> tl.tuple:
    """Whether each token is the last for its slot, and for its position. Programs have no order to rely on."""
    same_slot = tl.zeros((token.shape[0], _COMPARED_AT_ONCE), tl.int1)
    same_position = same_slot
    for start in range(first, slots.tokens, _COMPARED_AT_ONCE):
        other = start + tl.arange(0, _COMPARED_AT_ONCE)
        rival = place_of(slots, other)
        later = (other > token[:, None]) & rival.exists
        slot, rival_slot = place.outer * slots.page_size + place.token, rival.outer * slots.page_size + rival.token
        same_slot |= later & (rival_slot == slot[:, None])
        if slots.positions is not None:
            same_position |= (
                later & (rival.sequence == place.sequence[:, None]) & (rival.position == place.position[:, None])
            )
    return place.exists & (tl.max(same_slot, 1) == 0), place.exists & (tl.max(same_position, 1) == 0)
