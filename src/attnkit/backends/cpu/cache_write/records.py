"""The arguments of the kernels that write a cache."""

from typing import Annotated

from attnkit.backends.cpu.attention.records import QuantisationRecord
from attnkit.runtime.record import Counter, Ints, Record, record
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer


@record
class Place(Record):
    """Where a token goes."""

    token: int
    page: int
    offset: int
    sequence: int
    position: int


@record
class Transfer(Record):
    tokens: Strided
    cache: Strided
    scales: QuantisationRecord
    computes_scales: int
    largest_code: float
    heads_per_scale: int
    chunks_per_scale: int
    """The patch of a token that shares a scale, unless scales vary by channel."""
    quantise: int
    """The address of that stage, or 0."""


@record
class Call(Record):
    transfers: Annotated[Pointer[Transfer], 2]
    transfer_count: int
    slots: Strided
    positions: Strided
    tokens: int
    heads: int
    page_size: int
    slot_limit: int
    sequence_limit: int
    position_limit: int

    places: Pointer[Place]
    place_count: int
    """Of the tokens that are not skipped; -1 if one is out of bounds."""
    seen: Ints
    seen_bits: int
    """A hash set with room for every slot and position, and the base-2 logarithm of its size."""
    workers: int

    workspaces: int
    workspace_bytes: int
    panel_floats: int
    """A workspace holds three slabs with a row for each head (a token, scales, offsets), then an address for each."""
    workers_arrived: Counter
    places_taken: Counter
