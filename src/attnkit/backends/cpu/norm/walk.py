"""Finding and moving the numbers of a row, whatever their strides."""

import math

from attnkit.backends.cpu.norm.records import Call, Line, Operand, Walk, Workspace
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, Stream, get, load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, select, splat
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, fetch_add, invoke, record_at, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats

Place = tuple[int, int, int]
"""(run, row within the run, segment)"""


@step
def claim_workspace(call: Call) -> Workspace:
    worker = 0 if call.alone else fetch_add(call.workers_arrived, 1)
    work = record_at(call.workspaces + worker * Workspace.size, Workspace)
    work.weight.source[0] = work.bias.source[0] = work.input_bias.source[0] = work.grad_out.source[0] = 0
    return work


@step
def next_ticket(call: Call, last: int) -> int:
    return last + 1 if call.alone else fetch_add(call.tickets, 1)


@step
def slice_of(call: Call, ticket: int) -> tuple[int, int]:
    """The segments that a ticket has of its rows."""
    part, segments = ticket % call.slices, call.walk.segments
    return part * segments // call.slices, (part + 1) * segments // call.slices


@step
def group_at(walk: Walk, row: int, stop: int) -> tuple[int, int, int]:
    """The run of that row, its place in the run, and how many rows from there on make a group."""
    length = walk.sizes[walk.row_axes - 1]
    run, first = (0, row) if walk.row_axes == 1 else (row // length, row % length)
    return run, first, min(min(walk.group, length - first), stop - row)


@step
def _offset(walk: Walk, operand: Operand, first_axis: int, last_axis: int, index: int) -> int:
    offset = 0
    for axis in range(last_axis, first_axis, -1):
        offset, index = offset + index % walk.sizes[axis] * operand.strides[axis], index // walk.sizes[axis]
    return offset + index * operand.strides[first_axis]


@step
def _cut(walk: Walk, segment: int) -> tuple[int, int]:
    """Where a segment is on the outer channel axes, and its first channel on the last."""
    if walk.axes == walk.row_axes + 1:
        return 0, segment * walk.segment_width
    cuts = ceil_div(walk.sizes[walk.axes - 1], walk.segment_width)
    return segment // cuts, segment % cuts * walk.segment_width


@step
def _far_offset(walk: Walk, operand: Operand, run: int, segment: int) -> int:
    outer, channel = _cut(walk, segment)
    across = _offset(walk, operand, walk.row_axes, walk.axes - 2, outer)
    return _offset(walk, operand, 0, walk.row_axes - 2, run) + across + channel * operand.channel_stride


@step
def address_in(walk: Walk, operand: Operand, place: Place) -> int:
    run, row, segment = place
    near = operand.address + row * operand.row_stride
    return near + _far_offset(walk, operand, run, segment) if run | segment and operand.address else near


@step
def stream_in(walk: Walk, operand: Operand, place: Place) -> Stream:
    return address_in(walk, operand, place), operand.channel_stride


@step
def rows_on(stream: Stream, operand: Operand, rows: int) -> Stream:
    return stream[0] + rows * operand.row_stride, stream[1]


@step
def buffer_of(call: Call, work: Workspace, member: int) -> Floats:
    return work.buffer.values + member * round_up(call.walk.segment_width, LANES)


@step
def channels_in(walk: Walk, segment: int) -> int:
    return min(walk.segment_width, walk.sizes[walk.axes - 1] - _cut(walk, segment)[1])


@step
def whole_vectors(walk: Walk, count: int) -> int:
    """How many of a segment's channels can be loaded and stored as vectors."""
    return count & -LANES if walk.contiguous else 0


@step
def decode_line(address: int, stride: int, count: int, line: Floats, element: Element, order: Element) -> None:
    whole = count & -LANES if stride == element.size else 0
    for channel in range(0, whole, LANES):
        store(line + channel, _plain_nan(get((address, stride), channel, count, element, order, WHOLE), element))
    for channel in range(whole, count, LANES):
        if stride == 0 and 0 < channel <= count - LANES:
            store(line + channel, load(line))
        else:
            value = get((address, stride), channel, count, element, order, PIECEMEAL)
            store(line + channel, _plain_nan(value, element))


@step
def _plain_nan(value: Vector, element: Element) -> Vector:
    """A float32 parameter could bring in a NaN that `store_mixed` cannot round."""
    return select(value <= math.inf, value, splat(math.nan)) if element.size > 2 else value


@step
def line_of(walk: Walk, parameter: Operand, place: Place, count: int, line: Line) -> Floats:
    """A segment of a parameter. What it points to is undefined if the parameter is absent."""
    if parameter.address:
        address = address_in(walk, parameter, place)
        if address != line.source[0] or count != line.source[1]:
            invoke(parameter.stage, address, parameter.channel_stride, count, line.values)
            for channel in range(0, count if parameter.plus_one else 0, LANES):
                store(line.values + channel, load(line.values + channel) + 1.0)
            line.source[0], line.source[1] = address, count
    return line.values
