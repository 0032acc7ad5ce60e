"""The arguments of the attention kernel, and the memory that each worker has to itself."""

from typing import Annotated

from attnkit.backends.cpu.attention.dropout import DropoutRecord, KeptMasks
from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS, RowTable
from attnkit.backends.cpu.attention.score_options import ScoresRecord, ScoresWorkspace
from attnkit.backends.cpu.attention.softmax import ROW_PANEL, WIDEST, PartialResult
from attnkit.backends.cpu.isa.micro_int8 import SHORT_SPAN
from attnkit.backends.cpu.isa.micro_quantised import BLOCK_KEYS, TILE_KEYS, TILE_ROWS
from attnkit.backends.cpu.panels import panel_floats
from attnkit.backends.cpu.planner.blocks import LARGE_HEAD, MAX_BLOCK_ROWS, MAX_DECODE_ROWS
from attnkit.backends.cpu.planner.records import PlannerArgs
from attnkit.backends.cpu.prefetch import Prefetcher
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.backends.cpu.streams import Streams
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.runtime.record import Floats, Ints, Record
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer

_KEY_PANEL = max(
    panel_floats(MAX_BLOCK_KEYS, LARGE_HEAD + LANES),
    panel_floats(MAX_BLOCK_KEYS // 2, WIDEST),
    panel_floats(MAX_BLOCK_KEYS, WIDEST) // 2,  # of elements that are at most half as wide as float32
)
_SCORE_FLOATS = (MAX_BLOCK_KEYS + LANES) * MAX_DECODE_ROWS  # no micro-panel of the prefill kernel has more rows
MOST_HEAVY_KEYS = LANES // 2
"""A key is heavy in a row if this many like it would outweigh all so far."""


class QuantisationRecord(Record):
    """A `Quantisation`, as kernels see it. It is all zeros if there is none."""

    varies: int
    scale: Strided
    offset: Strided
    token_bits: int


class DequantiseStages(Record):
    """The addresses of the stages in `quantisation`, or 0 for those that the call does not need."""

    queries: int
    scores: int
    probs: int
    acc: int
    groups: int


class SegmentRecord(Record):
    k: Strided
    v: Strided


class Int8Record(Record):
    """What `int8_prefill` needs besides."""

    k: Strided
    v: Strided
    k_rope: Strided
    """They differ from the other kernels' views in their stages."""
    stored: int
    """Whether q, k and v are int8 already."""
    rounds_probs: int
    attend: int
    add_rotary: int
    """The addresses of those stages, or 0."""


class Int8Workspace(Record):
    q: Annotated[Floats, ROW_PANEL]
    floats: Annotated[Floats, _KEY_PANEL]
    """The key block's K and then its V, before they are quantised. Then its rotary part."""
    balance: Annotated[Floats, MAX_HEAD_SIZE]
    q_mean: Annotated[Floats, MAX_HEAD_SIZE]
    """It is multiplied by the softmax's scale."""
    k_mean: Annotated[Floats, MAX_HEAD_SIZE]
    v_mean: Annotated[Floats, MAX_HEAD_SIZE]
    q_scales: Annotated[Floats, MAX_BLOCK_ROWS]
    k_scales: Annotated[Floats, MAX_BLOCK_KEYS + LANES]
    v_scales: Annotated[Floats, MAX_HEAD_SIZE]
    starts: Annotated[Floats, MAX_HEAD_SIZE // SHORT_SPAN * MAX_BLOCK_ROWS]
    """The `starting_sums`, as [span][row]."""
    key_terms: Annotated[Floats, MAX_HEAD_SIZE // SHORT_SPAN * MAX_BLOCK_KEYS + LANES]
    """What Q's mean adds to the scores, as [span][key]."""
    mean_terms: Annotated[Floats, MAX_BLOCK_ROWS]
    p_sums: Annotated[Floats, MAX_BLOCK_ROWS]
    """For each row: what K's mean adds to its scores, and what V's mean is multiplied by."""


class AttentionArgs(Record):
    plan: PlannerArgs
    """It holds the lengths, the mask and the block table too."""
    q: Strided
    k: Strided
    v: Strided
    segments: Pointer[SegmentRecord]
    q_rope: Strided
    k_rope: Strided
    q_scales: QuantisationRecord
    k_scales: QuantisationRecord
    v_scales: QuantisationRecord
    no_scales: QuantisationRecord
    dequantise: DequantiseStages
    int8: Int8Record
    out: Strided
    lse: Strided
    sinks: Strided
    scale: float
    scores: ScoresRecord
    dropout: DropoutRecord
    block_keys: int
    """The most keys in a key block."""
    values_follow_keys: int
    """Whether v is laid out as the first channels of k would be. Its address then tells if it is."""
    prefill: int
    decode: int
    decode_rotary: int
    cascade: int
    """The addresses of those stages, or 0."""
    carried: Floats
    """Each row's partial result over its shared prefix."""
    workspaces: int
    partials: int
    partial_bytes: int
    """The address of the KV splits' `PartialResult`s, and the size of each."""


class QuantisedWorkspace(Record):
    """What `quantised_decode` needs besides."""

    sums: Annotated[Floats, TILE_ROWS * TILE_KEYS // 2 * LANES]
    probs: Annotated[Floats, TILE_ROWS * BLOCK_KEYS]
    """A micro-tile's scores before they are summed across lanes, and its packed probabilities."""
    row_scales: Annotated[Floats, MAX_DECODE_ROWS]
    """What turns a row's sums into scores."""
    channels: Annotated[Floats, WIDEST]
    """One row of q or `acc`, in its own order."""
    peaks: Annotated[Floats, MAX_DECODE_ROWS]
    """Each row's largest probability in the key block."""
    coarseness: Annotated[Floats, MAX_DECODE_ROWS]
    """The sum of the squares of the magnitudes against which each row's P was rounded."""
    heavy_shares: Annotated[Floats, MAX_DECODE_ROWS]
    """The share of each row's sum above which a key is heavy."""
    heavy_probs: Annotated[Floats, TILE_ROWS * BLOCK_KEYS]
    heavy_places: Annotated[Ints, TILE_ROWS * BLOCK_KEYS]
    """The probabilities that were taken out of a micro-tile of P, and their indices there."""
    low_starts: Annotated[Ints, MAX_DECODE_ROWS + LANES]
    low_chunks: Annotated[Ints, MAX_DECODE_ROWS * WIDEST // LANES]
    """Row r has a low term in the chunks that are listed from `low_starts[r]` to `low_starts[r + 1]`."""


class AttentionWorkspace(Record):
    """One worker's memory. Every array is a whole number of cache lines, and unneeded pages stay untouched."""

    rows: RowTable
    addresses: Annotated[Ints, MAX_BLOCK_ROWS]
    """Of the rows or the tokens that were located last."""
    key_chunks: Annotated[Ints, MAX_HEAD_SIZE // LANES]
    value_chunks: Annotated[Ints, MAX_HEAD_SIZE // LANES]
    rotary_chunks: Annotated[Ints, MAX_HEAD_SIZE // LANES]
    packed_tokens: Annotated[Ints, MAX_BLOCK_KEYS]
    """Where the decode kernel finds each chunk within a token, and each token that it has packed."""
    rescale: Annotated[Floats, MAX_BLOCK_ROWS]
    prob_steps: Annotated[Floats, MAX_BLOCK_ROWS]
    """What 1 stands for in the latest int8 probabilities."""
    factors: Annotated[Floats, MAX_BLOCK_ROWS]
    """Room for the merge and the epilogue."""
    scores: ScoresWorkspace
    kept: KeptMasks
    s: Annotated[Floats, _SCORE_FLOATS]
    """The scores and then the probabilities, as [key][row]."""
    scales: Annotated[Floats, _SCORE_FLOATS]
    offsets: Annotated[Floats, _SCORE_FLOATS]
    scale_addresses: Annotated[Ints, MAX_BLOCK_KEYS]
    offset_terms: Annotated[Floats, MAX_BLOCK_ROWS]
    offset_sums: Annotated[Floats, MAX_BLOCK_ROWS]
    """These five are for quantised keys and values."""
    quantised: QuantisedWorkspace
    rotary_s: Annotated[Floats, _SCORE_FLOATS]
    ahead: Prefetcher
    streams: Streams
    q: Annotated[Floats, ROW_PANEL]
    k: Annotated[Floats, _KEY_PANEL]
    v: Annotated[Floats, _KEY_PANEL]
    result: PartialResult
    split: PartialResult
    int8: Int8Workspace
