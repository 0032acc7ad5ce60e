"""The one attention computation that every attention operator lowers to.

A problem holds shapes, strides and options but no tensor, so it can be cached: callers change lengths and tables in
place between calls.
"""

from dataclasses import dataclass
from enum import IntEnum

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
    """Tokens in use, if not the capacity. Lengths per KV head belong on this view's head axis."""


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

    @property
    def key_channels(self) -> int:
        return self.k.channels + (self.k_rope.channels if self.k_rope else 0)


@dataclass(frozen=True)
class Visibility:
    """The run of keys that each query sees. Keys outside it cost nothing."""

    left: int = MAX_LENGTH
    """How far a query sees before the diagonal, which is aligned to the bottom right."""
    right: int = MAX_LENGTH
    key_ranges: View | None = None
    """A further [first, end) for each query."""


@dataclass(frozen=True)
class Scores:
    """What happens to q.k before the softmax, in order."""

    scale: float
    softcap: float = 0.0
    alibi_slopes: View | None = None
    bias: View | None = None
    hidden: View | None = None
    sinks: View | None = None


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


@dataclass(frozen=True)
class AttentionProblem:
    batch: int
    storage: Storage
    visibility: Visibility
    scores: Scores
    schedule: Schedule

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.storage.q.shape.head // self.storage.k.shape.head
