"""The arguments of the norm kernels, and the memory that each worker has to itself."""

from typing import Annotated, NamedTuple

from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.view import Element
from attnkit.runtime.record import Counter, Floats, Ints, Record, record
from attnkit.runtime.values import Pointer

MAX_AXES = 64
"""No tensor has more that are longer than 1."""
MAX_SEGMENT = 16384
MAX_GROUP = 32


@record
class Operand(Record):
    """A `Grid`, over the axes of the `Walk`. Strides are in bytes. An absent operand is all zeros."""

    address: int
    element: int
    row_stride: int
    channel_stride: int
    stage: int
    """For a parameter, the kernel that decodes a line of it."""
    plus_one: int
    strides: Annotated[Ints, MAX_AXES]


@record
class Walk(Record):
    """The axes of a problem, merged where all operands allow it: those of the rows, and then those of the channels.

    Along the last row axis, rows form *runs*; short ones are handled a *group* at a time. Along the last channel axis,
    a row is cut into *segments*. Most rows are one segment.
    """

    sizes: Annotated[Ints, MAX_AXES]
    row_axes: int
    axes: int
    rows: int
    width: int
    segment_width: int
    segments: int
    group: int
    contiguous: int
    """Whether all that is streamed has its channels side by side."""


@record
class Quantised(Record):
    scaling: int
    """0 if there are no codes."""
    codes: Operand
    scale: Operand
    offset: Operand


@record
class Moments(Record):
    """Of one segment. For RMS the centre is 0, and only the spread is kept."""

    centre: float
    drift: float
    """The sum of s - centre: what the rounding of the centre left over."""
    spread: float
    """The sum of its squares."""


@record
class Call(Record):
    walk: Walk
    x: Operand
    residual: Operand
    indices: Operand
    gather_stride: int
    input_bias: Operand
    sum: Operand
    mean: Operand
    variance: Operand
    rstd: Operand
    weight: Operand
    bias: Operand
    normed: Operand
    quantised: Quantised
    grad_out: Operand
    grad_weights: Floats
    """A row for each ticket."""
    zoom: float
    eps: float
    centred: int
    round_first: int
    dynamic: int
    """Whether each row has a scale of its own."""
    workspaces: int
    rows_per_ticket: int
    slices: int
    moments: Pointer[Moments]
    """Of every segment, if rows are cut into more than one slice."""
    alone: int
    """One thread does it all, and the counters are not used."""
    workers_arrived: Counter
    tickets: Counter


@record
class Line(Record):
    """A segment of a parameter as float32. It is decoded again only when a row needs another."""

    values: Annotated[Floats, MAX_SEGMENT + 3 * LANES]  # the excess keeps lines off each other's cache sets
    source: Annotated[Ints, 8]
    """The address and the count that were decoded. The rest fills the cache line."""


@record
class Workspace(Record):
    buffer: Line
    weight: Line
    bias: Line
    input_bias: Line
    grad_out: Line
    scale: Annotated[Floats, LANES]
    offset: Annotated[Floats, LANES]
    """Of the row that is being quantised, in every lane."""
    totals: Annotated[Floats, MAX_GROUP]
    centre: Annotated[Floats, MAX_GROUP]
    shift: Annotated[Floats, MAX_GROUP]
    rstd: Annotated[Floats, MAX_GROUP]
    """n = (s - centre) * rstd + shift, for each row of a group. `shift` makes up for the rounding of the mean."""
    mean_gradient: Annotated[Floats, MAX_GROUP]
    projection: Annotated[Floats, MAX_GROUP]
    moments: Moments
    padding: Annotated[Floats, LANES - 3]


class Form(NamedTuple):
    """What is known at compile time."""

    element: Element
    result: Element
    extras: bool
    """Whether there is anything beyond a weighted RMSNorm with a residual. Without, the loops do not test for it."""
