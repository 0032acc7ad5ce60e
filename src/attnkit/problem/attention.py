"""The one computation that every attention operator lowers to, its gradients, and the merging of partial results.

    out, lse = softmax(scores(q @ k^T)) @ v, over the keys that each query sees

`Storage` says where the tokens are, `Visibility` which keys a query sees, `Scores` what becomes of q @ k^T, and
`Schedule` how the work may be cut. A problem holds shapes, strides and options but no tensor, so it can be cached:
callers change lengths and tables in place between calls.

Backends check `starts`, `lengths` and the block table against the capacities, by the rules of `problem.lengths`. An
operator that uses tensor lists, prefixes, frames, lengths per head, or rows that are not addressed by position, has its
lengths on the host, and has checked them against these itself. Such operands stay on the host on every device.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from attnkit.problem.dropout import Dropout
from attnkit.problem.program import Mod
from attnkit.problem.view import Quantisation, Spec, View

MAX_HEAD_SIZE = 1024
MAX_LENGTH = 2**31 - 2**10
"""Kernels compare positions in 32 bits, and round them up to whole blocks."""
END_OF_LIST = -1


@dataclass(frozen=True)
class Extents:
    """Where the sequences of one side, queries or keys, are stored and how much of each is in use."""

    capacity: int
    """How many tokens a sequence has room for; with `starts`, how many all the sequences have together."""
    starts: View | None = None
    """For packed storage (cu_seqlens): the first token of each sequence, and then the total."""
    lengths: View | None = None
    """Tokens in use, if not the capacity. Keys may have a length for each KV head, and so a diagonal for each."""


class Segment(NamedTuple):
    """A run of keys and their values, in tensors of their own. Only a list's tokens and strides may differ."""

    k: View
    v: View


@dataclass(frozen=True)
class Prefixes:
    """The shared prefixes of cascade attention, for sequences of one query.

    A sequence's length counts its prefix, and its own storage holds the rest of its keys.
    """

    segments: tuple[Segment, ...]
    lengths: View
    """The number of keys in use in each segment."""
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
    """With two channels it gets `row_max` and `row_sum` instead, which are -inf and 0 for a row without keys."""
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
    query_frames: int
    key_frames: int


class Tile(IntEnum):
    """What a mask leaves of a tile of queries by keys."""

    HIDDEN = 0  # no pair is visible
    EDGE = 1  # the mask decides for each pair
    WHOLE = 2  # every pair is visible, and the mask is not asked


class BlockMap(NamedTuple):
    """A block-sparse mask, whose edges `Scores.hidden` refines. It goes with no bias, frames, prefixes or lists."""

    tiles: View
    """A uint8 `Tile` for each [sequence or 1, query head or 1, tile of queries or 1, contiguous tile of keys]."""
    queries: int
    keys: int
    """The size of a tile. The first tile begins at a sequence's first query and key."""


@dataclass(frozen=True)
class Visibility:
    """The keys that each query sees. Kernels skip the others, so they cost nothing."""

    left: int = MAX_LENGTH
    """How far a query sees before the diagonal, which is aligned to the bottom right."""
    right: int = MAX_LENGTH
    key_ranges: View | None = None
    """A further range of keys, [first, end), for each query."""
    frames: Frames | None = None
    key_indices: View | None = None
    """A list of keys for each query: int32 or int64 positions within the sequence, on the channel axis. It is addressed
    like q, and has one head, or one for each KV head.

    A query sees only the keys in its list, and of those only the ones that the other options leave it. Every option
    refers to a key's position, not to its place in the list. The first `END_OF_LIST` ends a list, and what follows is
    ignored. A key that is listed twice counts twice. Other entries must be below the sequence's length, and not
    negative. The lists of unused queries are not read.

    It goes with no frames, segments, lengths per head, dropout, plan, quantised q or int8 GEMMs.
    """
    block_map: BlockMap | None = None


class Alibi(NamedTuple):
    """ALiBi adds sign * slope * the distance from the diagonal, or with `root` the square root of that distance."""

    slopes: View
    sign: int = -1
    root: bool = False


@dataclass(frozen=True)
class Scores:
    """The score options. Every kernel, and the backward pass, applies them in this order.

    For a query at position i, with its diagonal at key d = i + Lkv - Lq, and a key j:

        s = (q . k) * scale * factors[i]
        s = score_mod(s, b, h, i, j)
        s = min(max(s, clamp[0]), clamp[1])
        s = softcap * tanh(s / softcap)
        s = s + alibi(|d - j|) + distance_bias[d - j] + bias[i, j]
        s = -inf where hidden[i, j] is not 0, bias[i, j] is -inf, mask_mod(b, h, i, j) is false, or `Visibility` says so
        p = exp(s) / (sum over j of exp(s) + exp(sink))

    An option that is None, or a softcap of 0, is skipped.
    """

    scale: float
    factors: View | None = None
    score_mod: Mod | None = None
    clamp: tuple[float, float] | None = None
    softcap: float = 0.0
    alibi: Alibi | None = None
    distance_bias: View | None = None
    """For causal attention: an entry for each head and, on the token axis, each distance before the diagonal."""
    bias: View | None = None
    hidden: View | None = None
    mask_mod: Mod | None = None
    """The two programs go with no other option, prefixes or lists. Triton has neither."""
    sinks: View | None = None
    """A further logit for each head, which has no value."""


LARGEST_PROB = 127
LEAST_PROB_BLOCK = 32


class Int8Gemms(NamedTuple):
    """q, k and v are int8, and both GEMMs are exact. Each view holds a float32 for each query head."""

    score_scales: View
    value_scales: View
    prob_steps: View | None
    """If given, p = exp(s - row_max) is rounded to a multiple of this step, and to at most `LARGEST_PROB` steps. The
    running row_max then advances in key order, by `LEAST_PROB_BLOCK` keys or more, and row_sum is of the unrounded p.
    If None, a backend may round a key block's p to a step of their largest / `LARGEST_PROB`, or leave them exact."""


class RowOrder(IntEnum):
    """GQA packing: how the G query heads of a KV head and the Lq positions are laid out as rows."""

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
    integers: Int8Gemms | None = None
    dropout: Dropout | None = None
    """It acts on p, after row_sum and the lse are taken. It goes with no quantised tensor."""
    may_round_to_int8: bool = False
    """Whether a backend may round q, k, v and p to 8 bits, with scales of its choice. q, k and v are then all floats
    or all int8, and have no segments and no dropout."""

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.storage.q.shape.head // self.storage.k.shape.head


@dataclass(frozen=True)
class AttentionGradientProblem:
    """The backward pass of `forward`, from its inputs alone: its `out` and `lse` are not among the operands.

        p  = softmax(s), and d = p with dropout
        dp = dout @ v^T, with dropout               dv = d^T @ dout
        ds = p * (dp - sum(p * dp) + dlse)          dq = ds @ k * scale, dk = ds^T @ q * scale, through any softcap

    `forward` has float tensors, padded or packed, and of the score options only the softcap, linear ALiBi, `bias`,
    `hidden`, the programs and the sinks. Each gradient has the dtype and shape of its tensor. Every token in use is
    written, with zeros if nothing depends on it; padding is not. A NaN in a hidden key or value reaches no
    gradient.
    """

    forward: AttentionProblem
    dout: View
    dlse: View | None
    dq: View
    dk: View
    dv: View
    dq_rope: View | None
    dk_rope: View | None
    dsinks: View | None
    dslopes: View | None
    """Each row's term of the sinks' and the slopes' gradients: float32, shaped like the lse, and zeros at the start."""
    dbias: View | None
    """Contiguous float32, and zeros at the start."""
    dcaptured: tuple[Spec | None, ...] = ()
    """A gradient like `dbias` for each tensor of `score_mod`, or None where none is wanted."""


class AttentionState(NamedTuple):
    """A partial result: attention over some keys. A row whose `lse` is infinite saw none, whatever `out` holds."""

    out: View
    lse: View


@dataclass(frozen=True)
class MergeProblem:
    """Attention over all the keys: lse = log(sum of exp(lse_i)), and out = sum of exp(lse_i - lse) * out_i."""

    partials: tuple[AttentionState, ...]
    result: AttentionState
