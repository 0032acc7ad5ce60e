"""A `Quantisation` as kernels see it, and where a token's scales are."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.strided import Strided, address, strided
from attnkit.problem import view as stored
from attnkit.problem.view import Addressing

GROUP_CHANNELS = tl.constexpr(stored.GROUP_CHANNELS)


class Scales(NamedTuple):
    varies: tl.constexpr
    """The name of a `Varies`; or BY_HEAD, if that is BY_CHANNEL but all channels have one scale."""
    scale: Strided
    offset: Strided | None
    by_slot: tl.constexpr
    tokens_per_scale: tl.constexpr


class Place(NamedTuple):
    """Some tokens. Each field is a vector, or a scalar if they share it."""

    outer: tl.tensor
    token: tl.tensor
    """Where they are stored: as a page and an offset, if the cache is paged."""
    sequence: tl.tensor
    position: tl.tensor
    exists: tl.tensor


def scales_of(given: stored.Quantisation | None) -> Any:
    if given is None:
        return None
    constants = map(tl.constexpr, (given.scale.addressing is not Addressing.PADDED, given.tokens_per_scale))
    by_head = given.varies is stored.Varies.BY_CHANNEL and given.scale.strides.channel == 0
    return Scales(
        tl.constexpr("BY_HEAD" if by_head else given.varies.name),
        strided(given.scale),
        strided(given.offset),
        *constants,
    )


@triton.jit
def scale_address(view: Strided, scales: Scales, place: Place, head: tl.tensor) -> tl.tensor:
    """`view` is the scale or the offset."""
    if scales.by_slot:
        pointers = address(view, place.outer, head, place.token)
    else:
        pointers = address(view, place.sequence, head, place.position // scales.tokens_per_scale)
    return pointers
