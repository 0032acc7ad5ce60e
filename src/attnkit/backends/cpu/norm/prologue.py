"""s = x + zoom * residual + input_bias, and its moments."""

from attnkit.backends.cpu.norm.records import Call, Form, Operand, Workspace
from attnkit.backends.cpu.norm.walk import Place, address_in, buffer_of, line_of, rows_on, stream_in, whole_vectors
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, Stream, get, load, put, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, lane_sum, splat
from attnkit.runtime.instructions import prefetch
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import integer_at

SHORT_SUM = 512
"""Sums are taken in two levels, this many channels at a time: one long chain would lose accuracy."""


@step
def add_up(call: Call, work: Workspace, place: Place, members: int, count: int, last: bool, form: Form) -> None:
    """Put a segment of s, for each row of a group, in the buffer. Its sum, or unless the statistic is centred that of
    its squares, goes to `work.totals`.

    The caller's `sum` is written only when the segment is read for the `last` time, as it may be the residual itself.
    """
    walk, (run, row, segment) = call.walk, place
    x, residual = stream_in(walk, call.x, place), stream_in(walk, call.residual, place)
    target, whole = stream_in(walk, call.sum, place) if last else (0, 0), whole_vectors(walk, count)
    # Later passes fetch the next residual, unless each of them reads the row again.
    ahead = distance_ahead(call, call.x), distance_ahead(call, call.residual) if walk.segments > 1 else 0
    for member in range(members):
        here = (run, row + member, segment)
        added = rows_on(residual, call.residual, member)
        if call.indices.address:
            index = integer_at(call.indices, address_in(walk, call.indices, here))
            added = added[0] + index * call.gather_stride, added[1]
        streams = rows_on(x, call.x, member), added, rows_on(target, call.sum, member if last else 0)
        bias, s = line_of(walk, call.input_bias, here, count, work.input_bias), buffer_of(call, work, member)
        total, start = splat(0.0), 0
        while start < count:
            if start < whole:
                stop = min(start + SHORT_SUM, whole)
                total += _add(call, streams, bias, s, start, stop, ahead, form, WHOLE)
            else:
                stop = min(start + SHORT_SUM, count)
                total += _add(call, streams, bias, s, start, stop, ahead, form, PIECEMEAL)
            start = stop
        work.totals[member] = lane_sum(total)


@step
def _add(
    call: Call,
    streams: tuple[Stream, Stream, Stream],
    bias: Floats,
    s: Floats,
    channel: int,
    stop: int,
    ahead: tuple[int, int],
    form: Form,
    whole: bool,
) -> Vector:
    x, residual, target = streams
    zoom, total = splat(call.zoom), splat(0.0)
    centred, biased = form.extras and call.centred, form.extras and call.input_bias.address
    while channel < stop:
        prefetch(x[0] + ahead[0] + channel * form.element.size)
        value = get(x, channel, stop, form.element, form.element, whole)
        if residual[0]:
            prefetch(residual[0] + ahead[1] + channel * form.element.size)
            value = fma(get(residual, channel, stop, form.element, form.element, whole), zoom, value)
        if biased:
            value += load(bias + channel)
        if target[0]:
            put(target, channel, stop, value, form.element, form.element, whole)
        store(s + channel, value)
        total = total + value if centred else fma(value, value, total)
        channel += LANES
    return total


@step
def distance_ahead(call: Call, operand: Operand) -> int:
    """From what is being read of an operand to what will be read next."""
    walk = call.walk
    return walk.group * operand.row_stride if walk.segments == 1 else walk.segment_width * operand.channel_stride
