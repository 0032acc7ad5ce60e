"""The arguments of the MLA preprocessing kernels. A pitch counts items, and a stride bytes."""

from enum import IntEnum

from attnkit.runtime.record import Counter, Floats, Ints, Record, record
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer


class Phase(IntEnum):
    """A launch over a batch of tokens, and what a ticket stands for in it."""

    INPUTS = 0  # a token
    DOWN = 1  # a block of w_down's rows
    LATENTS = 2  # a token
    HEADS = 3  # a head


@record
class RmsNorm(Record):
    weight: Strided
    bias: Strided


@record
class Matrix(Record):
    view: Strided
    """Its stage is a tile. Unless it is read in place, rows are copied to a workspace and padded."""
    rows: int
    padded_bytes: int
    """Of a row, as tiles read it."""


@record
class Linear(Record):
    weight: Matrix
    descale: Strided
    bias: Strided
    scale: Strided
    offset: Strided
    block_rows: int
    """A segment of a block stays in the second-level cache while every tile of tokens goes by."""

    inputs: int
    input_stride: int
    token_scales: Floats
    token_offsets: Floats


@record
class Workspace(Record):
    row: Floats
    weights: Floats
    biases: Floats
    """A row on its way somewhere, and the parameters of its channels."""
    sums: Floats
    """For each token, a block of w_down's rows or a head of w_uq's. They are int32 until they are descaled."""
    q_nope: Floats
    """For a tile of tokens."""
    copied_rows: int


@record
class Call(Record):
    x: Strided
    input_norm: RmsNorm
    down: Linear
    q_norm: RmsNorm
    up: Linear
    absorbed: Matrix
    kv_norm: RmsNorm
    cos: Strided
    sin: Strided
    activations: int
    eps: float
    slots: Strided
    capacity: int
    latent_cache: Strided
    rope_cache: Strided
    latent_scale: Strided
    q_nope: Strided
    q_rope: Strided
    q_latent: Strided
    q_nope_scale: Strided

    tile_tokens: int
    tile_rows: int
    turn_bytes: int
    turn_input_bytes: int
    segment_turns: int
    """The depth is taken in segments, so that what tiles reuse stays in the caches."""
    counts_weights: int
    """1 if a token of ones follows the others, to sum each row of the weights."""
    project: int
    absorb: int
    """The addresses of those stages."""

    projected: Floats
    projected_pitch: int
    angles: Floats
    angle_pitch: int
    """Each token has a row of cosines and a row of sines."""
    sum_pitch: int
    pairs_at: int
    """Where in a token's sums its factors of w_uk are kept again in bfloat16; 0 unless that product takes pairs."""
    q_nope_pitch: int
    workspaces: Pointer[Workspace]

    first_token: int
    tokens: int
    phase: int
    tickets: int
    claims: Ints
    workers: int
    workers_arrived: Counter
