"""Writing tokens into the slots of paged caches, and the checks of those slots and of the given scales."""

from dataclasses import dataclass
from typing import NamedTuple

from attnkit.problem.view import Addressing, Element, Operands, Quantisation, Varies, View

LARGEST_QUANTISED = {Element.INT8: 127, Element.INT4: 7, Element.FLOAT8_E4M3FN: 448, Element.FLOAT4: 6}
"""The largest quantised value of each element. Integers go one further below zero."""


class Transfer(NamedTuple):
    """One half of a write: the keys with their cache, or the values with theirs."""

    tokens: View
    cache: View
    scales: Quantisation | None
    computes_scales: bool
    """Whether the scales and offsets are results, chosen so that the quantised range spans the numbers and zero."""


@dataclass(frozen=True)
class CacheWriteProblem:
    """Tokens are written as if in order. One whose slot is negative is skipped."""

    transfers: tuple[Transfer, ...]
    slots: View
    """page * page size + offset, for each token."""
    positions: View | None
    """The sequence and the position of each token, for scales that go by those."""

    @property
    def capacity(self) -> int:
        shape = self.transfers[0].cache.shape
        return shape.outer * shape.token

    @property
    def position_limits(self) -> list["PositionLimit"]:
        return [
            PositionLimit(
                scales.scale.name, scales.scale.shape.outer, scales.scale.shape.token * scales.tokens_per_scale
            )
            for _, _, scales, _ in self.transfers
            if scales and scales.varies is not Varies.BY_CHANNEL and scales.scale.addressing is not Addressing.PAGED
        ]


class PositionLimit(NamedTuple):
    """A tensor that has entries for only so many sequences and positions."""

    name: str
    sequences: int
    positions: int


class Place(NamedTuple):
    """Where a token goes in the cache, and which sequence and position it has."""

    token: int
    page: int
    offset: int
    sequence: int = 0
    position: int = 0


def check_slot(name: str, token: int, slot: int, capacity: int) -> None:
    if slot >= capacity:
        raise ValueError(f"{name}[{token}] is {slot}, but the cache has {capacity} slots")


def checked_places(problem: CacheWriteProblem, operands: Operands) -> list[Place]:
    """Return the place of each token that is not skipped. Raise if one is outside the cache or its scales."""
    slots = problem.slots.on(operands).flatten().tolist()
    positions = problem.positions.on(operands).reshape(-1, 2).tolist() if problem.positions else [()] * len(slots)
    limits, page_size, places = problem.position_limits, problem.transfers[0].cache.shape.token, []
    for token, (slot, position) in enumerate(zip(slots, positions, strict=True)):
        if slot < 0:
            continue
        check_slot(problem.slots.name, token, slot, problem.capacity)
        for name, *counts in limits:
            for axis, (index, count) in enumerate(zip(position, counts, strict=True)):
                if not 0 <= index < count:
                    covered = f"{count} {PositionLimit._fields[1 + axis]}"
                    raise ValueError(f"positions[{token}, {axis}] is {index}, but {name} covers {covered}")
        places.append(Place(token, *divmod(slot, page_size), *position))
    return places


def check_given_scales(problem: CacheWriteProblem, operands: Operands) -> None:
    """Raise unless every scale and offset that the write reads is finite."""
    for _, _, scales, computes_scales in problem.transfers:
        if scales is None or computes_scales:
            continue
        for view in filter(None, (scales.scale, scales.offset)):
            used = view.on(operands)
            if scales.varies is not Varies.BY_CHANNEL:
                places = checked_places(problem, operands)
                used = used[[p.sequence for p in places], :, [p.position // scales.tokens_per_scale for p in places]]
            if not (finite := used.isfinite()).all():
                raise ValueError(f"{view.name} holds {used[~finite][0].item()}, but must be finite")
