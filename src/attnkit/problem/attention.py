"""The one attention computation that every attention operator lowers to.

A problem holds shapes, strides and options but no tensor, so it can be cached: callers change lengths and tables in
place between calls.

Backends check `starts`, `lengths` and the block table against the capacities. An operator that uses tensor lists,
prefixes, frames, lengths per head, or rows that are not addressed by position, has its lengths on the host, and has
checked them against these itself. Such operands stay on the host whatever the device of the others.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from attnkit.problem.quantisation import Quantisation
from attnkit.problem.view import View

MAX_HEAD_SIZE = 1024
MAX_LENGTH = 2**31 - 2**10
"""Kernels compare positions in 32 bits, and round them up to whole blocks."""


@dataclass(frozen=True)
class Extents:
    """Where the sequences of one side, queries or keys, are stored and how much of each is in use."""

    capacity: int
    """Tokens that a sequence has room for; with `starts`, that all of them have."""
    starts: View | None = None
    """Packed storage: the first token of each sequence, and then the total."""
    lengths: View | None = None
    """Tokens in use, if not the capacity. Keys may have a length for each KV head, and so a diagonal for each."""


class Segment(NamedTuple):
    """A run of keys and their values, in tensors of their own. Only a list's tokens and strides may differ."""

    k: View
    v: View


@dataclass(frozen=True)
class Prefixes:
    """Keys that sequences of one query share. A sequence's length counts them, and its own storage holds the rest."""

    segments: tuple[Segment, ...]
    lengths: View
    """Keys in use, for each segment."""
    chosen: View
    """For each sequence, the segment that it begins with, or -1."""


@dataclass(frozen=True)
class Storage:
    """Where each token is, and how it is encoded."""

    q: View
    k: View
    v: View
    out: View
    lse: View | None
    queries: Extents
    keys: Extents
    block_table: View | None = None
    q_scales: Quantisation | None = None
    k_scales: Quantisation | None = None
    v_scales: Quantisation | None = None
    q_rope: View | None = None
    k_rope: View | None = None
    """A second, unquantised part of each query and key, with a width of its own."""
    listed: tuple[Segment, ...] = ()
    """If given, each sequence has a segment. `k` and `v` then tell only the heads, the channels and the element."""
    prefixes: Prefixes | None = None

    @property
    def segments(self) -> tuple[Segment, ...]:
        return self.listed + (self.prefixes.segments if self.prefixes else ())

    @property
    def key_channels(self) -> int:
        return self.k.channels + (self.k_rope.channels if self.k_rope else 0)


class Frames(NamedTuple):
    """Sequences begin with frames of equal length, cut into tiles. A query in tile a of a frame sees, in every frame
    of keys, the tiles from a - before to a + after. Tokens after the frames see all, and all see them.

    It goes with no other option that depends on a key's position. A sequence has all its frames, or no keys.
    """

    length: int
    tile: int
    before: int
    after: int
    of_queries: int
    of_keys: int


@dataclass(frozen=True)
class Visibility:
    """The keys that each query sees. Others cost nothing."""

    left: int = MAX_LENGTH
    """How far a query sees before the diagonal, which is aligned to the bottom right."""
    right: int = MAX_LENGTH
    key_ranges: View | None = None
    """A further [first, end) for each query."""
    frames: Frames | None = None


class Alibi(NamedTuple):
    """Adds sign * slope * distance from the diagonal, or its square root."""

    slopes: View
    sign: int = -1
    root: bool = False


@dataclass(frozen=True)
class Scores:
    """What happens to q.k before the softmax, in order."""

    scale: float
    factors: View | None = None
    """A further scale for each query."""
    clamp: tuple[float, float] | None = None
    softcap: float = 0.0
    alibi: Alibi | None = None
    distance_bias: View | None = None
    """For causal attention: an entry for each head and, on the token axis, each distance before the diagonal."""
    bias: View | None = None
    hidden: View | None = None
    """Anything but 0 hides a key."""
    sinks: View | None = None


LARGEST_WEIGHT = 127
LEAST_WEIGHT_BLOCK = 32


class IntegerProducts(NamedTuple):
    """q, k and v are int8, and their products are exact. Each view holds a float32 for each query head."""

    score_scales: View
    value_scales: View
    weight_steps: View | None
    """If given, the weights exp(score - running peak) are rounded to multiples of this, up to `LARGEST_WEIGHT` of it.
    The peak advances in order, by `LEAST_WEIGHT_BLOCK` keys or more, and the total is of the unrounded weights.
    Otherwise a backend may round a block's weights to a step of their largest / `LARGEST_WEIGHT`, or leave them."""


class RowOrder(IntEnum):
    """How the G query heads of a KV head and the Lq positions fold into rows."""

    POSITION_MAJOR = 0  # row = position * G + head
    HEAD_MAJOR = 1  # row = head * Lq + position


@dataclass(frozen=True)
class Schedule:
    """Constraints on how the work is cut."""

    row_order: RowOrder = RowOrder.POSITION_MAJOR
    batch_invariant: bool = False
    recipe: View | None = None
    """A plan to follow; see `problem.recipe`."""
    only_if: View | None = None
    """A flag that only a GPU may read: where it is false, nothing is written. Other devices never get one."""


@dataclass(frozen=True)
class AttentionProblem:
    batch: int
    storage: Storage
    visibility: Visibility
    scores: Scores
    schedule: Schedule
    integers: IntegerProducts | None = None

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.storage.q.shape.head // self.storage.k.shape.head
