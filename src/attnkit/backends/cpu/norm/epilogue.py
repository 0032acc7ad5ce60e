"""y = n * weight + bias."""

from attnkit.backends.cpu.norm.prologue import distance_ahead
from attnkit.backends.cpu.norm.records import Call, Form, Operand, Workspace
from attnkit.backends.cpu.norm.walk import Place, address_in, buffer_of, line_of, rows_on, stream_in, whole_vectors
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, Stream, load, only_first, put, rounded_to, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, first_lane, fma, larger_size, largest_lane, splat
from attnkit.runtime.instructions import prefetch, truth
from attnkit.runtime.language import step


@step
def apply_affine(call: Call, work: Workspace, place: Place, members: int, count: int, last: bool, form: Form) -> None:
    """Turn a segment of s into y, for each row of a group: in the caller's tensor on the `last` pass, and in the buffer
    if it is to be quantised. Then its largest magnitude goes to `work.totals`."""
    walk, (run, row, segment) = call.walk, place
    target, whole = stream_in(walk, call.normed, place) if last else (0, 0), whole_vectors(walk, count)
    other = call.quantised.codes if call.quantised.scaling else second_stream(call)
    ahead = address_in(walk, other, place) + distance_ahead(call, other)
    for member in range(members):
        if member == 0 or call.weight.row_stride or call.bias.row_stride:
            line_of(walk, call.weight, (run, row + member, segment), count, work.weight)
            line_of(walk, call.bias, (run, row + member, segment), count, work.bias)
        y, fetched = rows_on(target, call.normed, member if last else 0), ahead + member * other.row_stride
        size = _affine(call, work, member, y, 0, whole, (fetched, other.channel_stride), form, WHOLE)
        if whole < count:
            size = larger_size(size, _affine(call, work, member, y, whole, count, (fetched, 0), form, PIECEMEAL))
        if call.quantised.scaling:
            work.totals[member] = first_lane(largest_lane(size))


@step
def second_stream(call: Call) -> Operand:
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
    weighted, keep = not form.extras or call.weight.address != 0, call.quantised.scaling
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
