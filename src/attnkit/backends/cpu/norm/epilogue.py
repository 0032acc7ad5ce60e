"""y = n * weight + bias, and its codes."""

from attnkit.backends.cpu.norm.prologue import distance_ahead
from attnkit.backends.cpu.norm.records import Call, Form, Operand, Quantised, Workspace
from attnkit.backends.cpu.norm.walk import Place, address_in, buffer_of, line_of, rows_on, stream_in, whole_vectors
from attnkit.backends.cpu.simd.memory import load, rounded_to, store
from attnkit.backends.cpu.simd.shuffles import first_lane, lane_maximum, largest_lane
from attnkit.backends.cpu.simd.streams import PIECEMEAL, WHOLE, Stream, only_first, put
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, larger_size, maximum, select, splat
from attnkit.problem.element import Element
from attnkit.problem.norm import Scaling
from attnkit.runtime.instructions import floats_at, prefetch, truth
from attnkit.runtime.language import constant, step
from attnkit.runtime.record import Floats

_CODE, _BYTE = constant(Element.INT8), constant(Element.UINT8)
_LEAST_NORMAL = 2.0**-126


@step
def apply_affine(call: Call, work: Workspace, place: Place, members: int, count: int, last: bool, form: Form) -> None:
    """Turn a segment of s into y, for each row of a group: in the caller's tensor on the `last` pass, and in the buffer
    if it is to be quantised. Then its largest magnitude goes to `work.totals`."""
    walk, (run, row, segment) = call.walk, place
    target, whole = stream_in(walk, call.normed, place) if last else (0, 0), whole_vectors(walk, count)
    other = call.quantised[0].codes if call.quantised_count else _second_stream(call)
    ahead = address_in(walk, other, place) + distance_ahead(call, other)
    for member in range(members):
        if member == 0 or call.weight.row_stride or call.bias.row_stride:
            line_of(walk, call.weight, (run, row + member, segment), count, work.weight)
            line_of(walk, call.bias, (run, row + member, segment), count, work.bias)
        y, fetched = rows_on(target, call.normed, member if last else 0), ahead + member * other.row_stride
        size = _affine(call, work, member, y, 0, whole, (fetched, other.channel_stride), form, WHOLE)
        if whole < count:
            size = larger_size(size, _affine(call, work, member, y, whole, count, (fetched, 0), form, PIECEMEAL))
        if call.quantised_count:
            work.totals[member] = first_lane(largest_lane(size))


@step
def _second_stream(call: Call) -> Operand:
    """The prologue fetches the next x. Memory would idle during the later passes, so they fetch the other streams."""
    if call.walk.segments > 1 and call.weight.address:
        return call.weight
    return call.residual if call.residual.address else call.normed if call.normed.address else call.x


@step
def _affine(
    call: Call,
    work: Workspace,
    member: int,
    target: Stream,
    channel: int,
    stop: int,
    ahead: Stream,
    form: Form,
    whole: bool,
) -> Vector:
    s, centre, rstd, shift = buffer_of(call, work, member), work.centre[member], work.rstd[member], work.shift[member]
    round_first, biased = form.extras and call.round_first, form.extras and call.bias.address
    weighted, keep = not form.extras or call.weight.address != 0, call.quantised_count
    size = splat(0.0)
    while channel < stop:
        prefetch(ahead[0] + channel * ahead[1])
        value = fma(load(s + channel) - centre, rstd, shift) if form.extras else load(s + channel) * rstd
        if round_first:
            value = rounded_to(value, form.element)
        if weighted:
            value *= load(work.weight.values + channel)
        if biased:
            value += load(work.bias.values + channel)
        if target[0]:
            put(target, channel, stop, value, form.result, form.element, whole)
        if keep:
            store(s + channel, value)
            size = larger_size(size, value if truth(whole) else only_first(stop - channel, value, size, form.element))
        channel += LANES
    return size


@step
def extremes(y: Floats, count: int, order: Element) -> tuple[float, float]:
    """The largest y and the largest -y."""
    high = low = splat(y[0])
    for channel in range(0, count, LANES):
        value = load(y + channel)
        if channel + LANES > count:
            value = only_first(count - channel, value, high, order)
        high, low = maximum(high, value), select(low < value, low, value)
    return first_lane(lane_maximum(high)), first_lane(lane_maximum(low * -1.0))


@step
def choose_scale(call: Call, result: Quantised, place: Place, size: float, high: float, low: float) -> None:
    """`size` is the largest magnitude, or NaN if there is one. `high` and `low` are the `extremes`."""
    scale = floats_at(address_in(call.walk, result.scale, place))
    scale[0] = size / 127 if result.scaling == Scaling.SYMMETRIC or size != size else (0.0 + high + low) / 255
    if scale[0] == 0:
        scale[0] = 1.0
    if result.offset.address:
        floats_at(address_in(call.walk, result.offset, place))[0] = (0.0 + low - high) / (2 * scale[0])


@step
def quantise(call: Call, work: Workspace, index: int, place: Place, count: int, y: Floats, order: Element) -> None:
    walk, result = call.walk, call.quantised[index]
    if result.scaling == Scaling.STATIC:
        scales = line_of(walk, result.scale, place, count, work.scales[index])
        offsets, varying = line_of(walk, result.offset, place, count, work.offsets[index]), 1
    else:
        scales, offsets, varying = work.scales[index].values, work.offsets[index].values, 0
        store(scales, splat(floats_at(address_in(walk, result.scale, place))[0]))
        if result.offset.address:
            store(offsets, splat(floats_at(address_in(walk, result.offset, place))[0]))
    codes, whole, shifted = stream_in(walk, result.codes, place), whole_vectors(walk, count), result.offset.address
    ahead = address_in(walk, _second_stream(call), place) + distance_ahead(call, _second_stream(call))
    # Symmetric codes cannot leave their range, unless the scale is NaN or has lost bits.
    scale, unsaturated = load(scales), whole if result.scaling == Scaling.SYMMETRIC and scales[0] > _LEAST_NORMAL else 0
    for channel in range(0, unsaturated, LANES):
        prefetch(ahead + channel * order.size)
        put(codes, channel, count, load(y + channel) / scale, _BYTE, order, WHOLE)
    for channel in range(unsaturated, whole, LANES):
        prefetch(ahead + channel * order.size)
        put(
            codes,
            channel,
            count,
            _scaled(y + channel, scales, offsets, channel * varying, shifted),
            _CODE,
            order,
            WHOLE,
        )
    for channel in range(whole, count, LANES):
        put(
            codes,
            channel,
            count,
            _scaled(y + channel, scales, offsets, channel * varying, shifted),
            _CODE,
            order,
            PIECEMEAL,
        )


@step
def _scaled(y: Floats, scales: Floats, offsets: Floats, at: int, shifted: int) -> Vector:
    value = load(y) / load(scales + at)
    return value + load(offsets + at) if shifted else value
