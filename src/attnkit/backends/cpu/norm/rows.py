"""What the norm's forward and backward kernels share: their arguments, and the way to a row at any strides."""

import math
from typing import Annotated, NamedTuple

from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, Stream, get, load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, select, splat
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, fetch_add, invoke, record_at, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Counter, Floats, Ints, Record
from attnkit.runtime.values import Pointer

MAX_AXES = 64
"""No tensor has more axes that are longer than 1."""
MAX_SEGMENT = 16384
MAX_GROUP = 32
Place = tuple[int, int, int]
"""(run, row within the run, segment)"""


class NormOperand(Record):
    """A `Grid` over the axes of the `LoopNest`, with strides in bytes. An absent operand is all zeros."""

    address: int
    element: int
    row_stride: int
    channel_stride: int
    convert: int
    """For a parameter, the address of the `convert_segment` kernel for its element."""
    plus_one: int
    strides: Annotated[Ints, MAX_AXES]


class LoopNest(Record):
    """The axes of a problem, merged where all operands allow it: those of the rows, and then those of the channels.

    Along the last row axis, rows form *runs*. Short rows are handled a *group* at a time, as its *members*. Along the
    last channel axis, a row is cut into *segments* that fit a buffer. Most rows are one segment.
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
    """Whether the channels of every streamed operand are contiguous."""


class SegmentMoments(Record):
    """The moments of one segment about its own mean. For RMS the centre is 0, and only `squares` is kept."""

    centre: float
    drift: float
    """The sum of s - centre: what the rounding of the centre left over."""
    squares: float
    """The sum of (s - centre) ** 2."""


class NormArgs(Record):
    """The arguments of both kernels. Threads take *tasks* from a counter: some rows, or a slice of a long row."""

    nest: LoopNest
    x: NormOperand
    residual: NormOperand
    indices: NormOperand
    gather_stride: int
    input_bias: NormOperand
    sum: NormOperand
    mean: NormOperand
    variance: NormOperand
    rstd: NormOperand
    weight: NormOperand
    bias: NormOperand
    normed: NormOperand
    scaling: int
    """A `Scaling`, or 0 if y is not quantised."""
    quantised: NormOperand
    scale: NormOperand
    offset: NormOperand
    dy: NormOperand
    dweight: Floats
    dbias: Floats
    sums_dbias: int
    partial_sums: Floats
    """For each task but the first, a row of dweight, and one of dbias if that is summed."""
    converts_each_row: int
    """Whether a parameter of the backward pass differs from row to row."""
    zoom: float
    eps: float
    centred: int
    round_first: int
    dynamic: int
    """Whether each row has a scale of its own."""
    workspaces: int
    rows_per_task: int
    slices: int
    """How many tasks share each row."""
    moments: Pointer[SegmentMoments]
    """The moments of every segment, if there is more than one slice."""
    alone: int
    """Whether one thread does all the work, without the counters."""
    workers_arrived: Counter
    tasks: Counter
    tasks_done: Counter


class SegmentBuffer(Record):
    """A segment as float32. That of a parameter is converted again only when a row needs another."""

    values: Annotated[Floats, MAX_SEGMENT + 3 * LANES]  # the excess keeps buffers off each other's cache sets
    source: Annotated[Ints, 8]
    """The address and the count that were last converted. The rest fills the cache line."""


class NormWorkspace(Record):
    """The memory that each thread has to itself."""

    buffer: SegmentBuffer
    weight: SegmentBuffer
    bias: SegmentBuffer
    input_bias: SegmentBuffer
    dy: SegmentBuffer
    scale: Annotated[Floats, LANES]
    offset: Annotated[Floats, LANES]
    """The scale and the offset of the row that is being quantised, in every lane."""
    reduced: Annotated[Floats, MAX_GROUP]
    """What the last pass reduced each row of a group to: a sum, a variance, or a largest magnitude."""
    centre: Annotated[Floats, MAX_GROUP]
    shift: Annotated[Floats, MAX_GROUP]
    rstd: Annotated[Floats, MAX_GROUP]
    """n = (s - centre) * rstd + shift, for each row of a group. `shift` makes up for the rounding of the mean."""
    mean_gradient: Annotated[Floats, MAX_GROUP]
    projection: Annotated[Floats, MAX_GROUP]
    """mean(g) and mean(g * n), in the backward pass."""
    moments: SegmentMoments
    padding: Annotated[Floats, LANES - 3]


class NormConfig(NamedTuple):
    """What a norm kernel knows at compile time."""

    element: Element
    result: Element
    extras: bool
    """Whether the loops must test for rarer options.

    Forward, that is anything beyond a weighted RMSNorm with a residual. Backward, it is a residual, an input bias, or a
    dy whose channels lie apart.
    """


@step
def claim_workspace(args: NormArgs) -> NormWorkspace:
    worker = 0 if args.alone else fetch_add(args.workers_arrived, 1)
    work = record_at(args.workspaces + worker * NormWorkspace.size, NormWorkspace)
    work.weight.source[0] = work.bias.source[0] = work.input_bias.source[0] = work.dy.source[0] = 0
    return work


@step
def next_task(args: NormArgs, last: int) -> int:
    return last + 1 if args.alone else fetch_add(args.tasks, 1)


@step
def slice_of(args: NormArgs, task: int) -> tuple[int, int]:
    """Return the range of segments that a task covers in its rows."""
    part, segments = task % args.slices, args.nest.segments
    return part * segments // args.slices, (part + 1) * segments // args.slices


@step
def group_at(nest: LoopNest, row: int, stop: int) -> tuple[int, int, int]:
    """Return a row's run, its index in the run, and how many rows from there on make a group."""
    length = nest.sizes[nest.row_axes - 1]
    run, first = (0, row) if nest.row_axes == 1 else (row // length, row % length)
    return run, first, min(min(nest.group, length - first), stop - row)


@step
def address_in(nest: LoopNest, operand: NormOperand, place: Place) -> int:
    run, row, segment = place
    near = operand.address + row * operand.row_stride
    return near + _far_offset(nest, operand, run, segment) if run | segment and operand.address else near


@step
def stream_in(nest: LoopNest, operand: NormOperand, place: Place) -> Stream:
    return address_in(nest, operand, place), operand.channel_stride


@step
def advance(stream: Stream, operand: NormOperand, rows: int) -> Stream:
    return stream[0] + rows * operand.row_stride, stream[1]


@step
def _far_offset(nest: LoopNest, operand: NormOperand, run: int, segment: int) -> int:
    outer, channel = _cut(nest, segment)
    across = _offset(nest, operand, nest.row_axes, nest.axes - 2, outer)
    return _offset(nest, operand, 0, nest.row_axes - 2, run) + across + channel * operand.channel_stride


@step
def _offset(nest: LoopNest, operand: NormOperand, first_axis: int, last_axis: int, index: int) -> int:
    """Return the byte offset of a flat index into a range of axes."""
    offset = 0
    for axis in range(last_axis, first_axis, -1):
        offset, index = offset + index % nest.sizes[axis] * operand.strides[axis], index // nest.sizes[axis]
    return offset + index * operand.strides[first_axis]


@step
def _cut(nest: LoopNest, segment: int) -> tuple[int, int]:
    """Return a segment's flat index on the outer channel axes, and its first channel on the last."""
    if nest.axes == nest.row_axes + 1:
        return 0, segment * nest.segment_width
    cuts = ceil_div(nest.sizes[nest.axes - 1], nest.segment_width)
    return segment // cuts, segment % cuts * nest.segment_width


@step
def buffer_of(args: NormArgs, work: NormWorkspace, member: int) -> Floats:
    return work.buffer.values + member * round_up(args.nest.segment_width, LANES)


@step
def channels_in(nest: LoopNest, segment: int) -> int:
    return min(nest.segment_width, nest.sizes[nest.axes - 1] - _cut(nest, segment)[1])


@step
def whole_vectors(nest: LoopNest, count: int) -> int:
    """Return how many of a segment's channels can be loaded and stored as whole vectors."""
    return count & -LANES if nest.contiguous else 0


@step
def load_parameter(nest: LoopNest, parameter: NormOperand, place: Place, count: int, buffer: SegmentBuffer) -> Floats:
    """Return a segment of a parameter as float32. If the parameter is absent, the buffer holds anything."""
    if parameter.address:
        address = address_in(nest, parameter, place)
        if address != buffer.source[0] or count != buffer.source[1]:
            invoke(parameter.convert, address, parameter.channel_stride, count, buffer.values)
            for channel in range(0, count if parameter.plus_one else 0, LANES):
                store(buffer.values + channel, load(buffer.values + channel) + 1.0)
            buffer.source[0], buffer.source[1] = address, count
    return buffer.values


@step
def convert_segment(address: int, stride: int, count: int, buffer: Floats, element: Element, order: Element) -> None:
    """Convert a segment of a parameter to float32, with its lanes in the order that x's element gives them."""
    whole = count & -LANES if stride == element.size else 0
    for channel in range(0, whole, LANES):
        store(buffer + channel, _plain_nan(get((address, stride), channel, count, element, order, WHOLE), element))
    for channel in range(whole, count, LANES):
        if stride == 0 and 0 < channel <= count - LANES:
            store(buffer + channel, load(buffer))
        else:
            value = get((address, stride), channel, count, element, order, PIECEMEAL)
            store(buffer + channel, _plain_nan(value, element))


@step
def _plain_nan(value: Vector, element: Element) -> Vector:
    """Make every NaN the usual one: a float32 parameter could bring in one that `store_mixed` cannot round."""
    return select(value <= math.inf, value, splat(math.nan)) if element.size > 2 else value
