"""The arguments of the attention kernel, and the memory that each worker has to itself."""

from typing import Annotated

from attnkit.backends.cpu.panels import panel_floats
from attnkit.backends.cpu.planner.blocks import LARGE_HEAD, MAX_BLOCK_ROWS, NARROW_ROWS
from attnkit.backends.cpu.planner.records import Job
from attnkit.backends.cpu.prefetch import Prefetcher
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.runtime.record import Floats, Int32s, Ints, Record, record
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer

MAX_ROWS = MAX_BLOCK_ROWS
MAX_KEYS = 128
"""The most keys that an engine takes at a time; half as many fit a float32 slab if D + Dv passes `LARGE_HEAD`."""
_WIDEST = MAX_HEAD_SIZE + LANES  # a rotary part starts a chunk of its own
_ROW_SLAB = max(panel_floats(MAX_ROWS, LARGE_HEAD + LANES), panel_floats(MAX_ROWS // 2, _WIDEST))
_KEY_SLAB = max(
    panel_floats(MAX_KEYS, LARGE_HEAD + LANES),
    panel_floats(MAX_KEYS // 2, _WIDEST),
    panel_floats(MAX_KEYS, _WIDEST) // 2,  # of factors that are at most half as wide as float32
)
_SCORE_FLOATS = (MAX_KEYS + LANES) * NARROW_ROWS  # no panel of the wide engine has more rows


@record
class QuantisationRecord(Record):
    """A `Quantisation`. All zeros if there is none."""

    varies: int
    scale: Strided
    offset: Strided
    token_bits: int


@record
class Dequantise(Record):
    """The addresses of the stages in `dequantise`, or 0 for those that the call does not need."""

    queries: int
    scores: int
    weights: int
    sums: int
    groups: int


@record
class Segment(Record):
    k: Strided
    v: Strided


@record
class Options(Record):
    """The `Scores` beyond their scale, and the scales of `Int8Gemms`."""

    settings: Annotated[Ints, 192]
    """Room for `options.Settings`, so that no other module need know them."""
    score_scales: Strided
    value_scales: Strided
    prob_steps: Strided
    describe: int
    apply: int
    """The addresses of the stages in `options`, or 0 if there is nothing for them to do."""


@record
class Call(Record):
    job: Job
    q: Strided
    k: Strided
    v: Strided
    segments: Pointer[Segment]
    q_rope: Strided
    k_rope: Strided
    q_scales: QuantisationRecord
    k_scales: QuantisationRecord
    v_scales: QuantisationRecord
    no_scales: QuantisationRecord
    dequantise: Dequantise
    out: Strided
    lse: Strided
    sinks: Strided
    scale: float
    options: Options
    keys_at_once: int
    values_follow_keys: int
    """Whether v is laid out as the first channels of k would be. Its address then tells if it is."""
    wide: int
    narrow: int
    narrow_rotary: int
    """The addresses of the engines."""
    relay: int
    """Of the stage that links the passes over shared prefixes and own keys."""
    carried: Floats
    workspaces: int
    slots: int
    slot_bytes: int


@record
class PartialResult(Record):
    """Attention of a block's rows over some of their keys. A row that saw none has a total of 0."""

    row_max: Annotated[Floats, MAX_ROWS]
    """The largest score, or the lowest finite float."""
    row_sum: Annotated[Floats, MAX_ROWS]
    """The sum of exp(score - peak)."""
    shortfall: Annotated[Floats, MAX_ROWS]
    """What the rough exponential for bfloat16 left out of the total. It is kept only for the lse."""
    acc: Annotated[Floats, _ROW_SLAB]
    """A slab of the values, weighted by exp(score - peak). It comes last, so that slots can be cut to size."""

    @classmethod
    def size_for(cls, rows: int, channels: int) -> int:
        return cls.size - 4 * (_ROW_SLAB - panel_floats(rows, channels))


@record
class Rows(Record):
    """What is known of each row of a block. The last row is repeated to the end of its strip."""

    sequence: Annotated[Ints, MAX_ROWS]
    head: Annotated[Ints, MAX_ROWS]
    position: Annotated[Ints, MAX_ROWS]
    first_key: Annotated[Int32s, MAX_ROWS]
    end_key: Annotated[Int32s, MAX_ROWS]
    codes_per_weight: Annotated[Floats, MAX_ROWS]
    options: Annotated[Ints, 8 * MAX_ROWS]
    """Room for `options.RowOptions`."""
    some_first: Annotated[Ints, MAX_ROWS // LANES]
    some_end: Annotated[Ints, MAX_ROWS // LANES]
    """For each strip, the keys that some row of it sees."""
    all_first: Annotated[Ints, MAX_ROWS // LANES]
    all_end: Annotated[Ints, MAX_ROWS // LANES]
    """And those that all its rows see."""


@record
class Workspace(Record):
    """Every array is a whole number of cache lines. Pages that a call does not need are never touched."""

    rows: Rows
    addresses: Annotated[Ints, MAX_ROWS]
    key_chunks: Annotated[Ints, MAX_HEAD_SIZE // LANES]
    value_chunks: Annotated[Ints, MAX_HEAD_SIZE // LANES]
    rotary_chunks: Annotated[Ints, MAX_HEAD_SIZE // LANES]
    slab_tokens: Annotated[Ints, MAX_KEYS]
    rescale: Annotated[Floats, MAX_ROWS]
    prob_steps: Annotated[Floats, MAX_ROWS]
    """What a code of the latest int8 weights is worth."""
    factors: Annotated[Floats, MAX_ROWS]
    """For the stages after an engine."""
    dense: Annotated[Floats, MAX_KEYS * LANES]
    """A strip of a bias or a mask."""
    scores: Annotated[Floats, _SCORE_FLOATS]
    """[key, row]"""
    scales: Annotated[Floats, _SCORE_FLOATS]
    offsets: Annotated[Floats, _SCORE_FLOATS]
    scale_addresses: Annotated[Ints, MAX_KEYS]
    offset_terms: Annotated[Floats, MAX_ROWS]
    offset_sums: Annotated[Floats, MAX_ROWS]
    rotary_scores: Annotated[Floats, _SCORE_FLOATS]
    ahead: Prefetcher
    queries: Annotated[Floats, _ROW_SLAB]
    keys: Annotated[Floats, _KEY_SLAB]
    values: Annotated[Floats, _KEY_SLAB]
    result: PartialResult
    part: PartialResult
