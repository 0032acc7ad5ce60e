"""The forward kernel of every norm. For each row:

s    = x + zoom * residual + input_bias                   `prologue`
rstd = 1 / sqrt(mean((s - mean) ** 2) + eps)              `_statistic`; for RMS, the mean is taken as 0
y    = (s - mean) * rstd * weight + bias                  `_epilogue`
q    = int8(y / scale + offset)                           `_quantise`, if that is asked for

A row of one segment is read once, into a float32 buffer where the later passes find it. A longer row would need a
buffer as long as itself, so each pass reads it again.
"""

import math

from attnkit.backends.cpu.norm import rows
from attnkit.backends.cpu.norm.rows import NormArgs, NormConfig, NormOperand, NormWorkspace, Place, SegmentMoments
from attnkit.backends.cpu.simd.lanes import first_lane, lane_maximum, lane_sum, largest_lane
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, Stream, get, load, only_first, put, rounded_to, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, larger_size, maximum, select, splat
from attnkit.problem.norm import Scaling
from attnkit.problem.view import Element
from attnkit.runtime.instructions import floats_at, invoke, prefetch, truth
from attnkit.runtime.language import constant, step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import integer_at

SHORT_SUM = 512
"""Sums are taken in two levels, this many channels at a time: one long chain would lose accuracy."""
_SATURATED, _UNSATURATED = constant(Element.INT8), constant(Element.UINT8)
_LEAST_NORMAL = 2.0**-126


@step
def normalise_rows(args: NormArgs, cfg: NormConfig) -> None:
    """Run on each thread. A task is some rows, or a slice of a long row whose moments `take_moments` has found."""
    nest, work, task = args.nest, rows.claim_workspace(args), rows.next_task(args, -1)
    _read_static_scale(args, work)
    while task // args.slices * args.rows_per_task < nest.rows:
        row, segments = task // args.slices * args.rows_per_task, rows.slice_of(args, task)
        stop = min(row + args.rows_per_task, nest.rows)
        while row < stop:
            # Each pass takes a whole group, so that no short row waits for its own square root.
            run, first, members = rows.group_at(nest, row, stop)
            _statistic(args, work, row, run, first, members, cfg)  # s, mean, rstd
            _write_results(args, work, run, first, members, segments, cfg)  # y, and y as int8
            row += members
        task = rows.next_task(args, task)


# The prologue and the statistic


@step
def _statistic(
    args: NormArgs, work: NormWorkspace, row: int, run: int, first: int, members: int, cfg: NormConfig
) -> None:
    """Find the mean and rstd of each row of a group, from the moments of its segments.

    Scalars are float64 here. Segments are combined by Chan's formula, which does not cancel.
    """
    nest = args.nest
    seen, mean, squares, share = 0, 0.0, 0.0, 1 / nest.width
    for segment in range(nest.segments):
        count, moments = rows.channels_in(nest, segment), work.moments
        per_channel, portion = 1 / count, count / (seen + count)  # a short row has no time for a division
        if args.slices > 1:
            moments = args.moments[row * nest.segments + segment]
        else:
            prologue(args, work, (run, first, segment), members, count, nest.segments == 1, cfg)
        for member in range(members):  # a row of several segments is alone in its group
            if args.slices == 1:
                _moments_of(args, work, member, count, moments, cfg)
            squares += moments.squares
            if cfg.extras and args.centred:
                excess = moments.drift * per_channel
                rise = moments.centre - mean + excess
                squares += rise * rise * seen * portion - excess * moments.drift
                mean += rise * portion
            if segment == nest.segments - 1:
                _finish_statistic(args, work, member, mean, squares * share)
                mean, squares = 0.0, 0.0
        seen += count
    _store_statistics(args, work, (run, first, 0), members)


@step
def prologue(
    args: NormArgs, work: NormWorkspace, place: Place, members: int, count: int, last: bool, cfg: NormConfig
) -> None:
    """Put a segment of s in the buffer for each row of a group, and its sum (for RMS, of squares) in `work.reduced`.

    The caller's `sum` is written only when the segment is read for the `last` time, as it may be the residual itself.
    """
    nest, (run, row, segment) = args.nest, place
    x, residual = rows.stream_in(nest, args.x, place), rows.stream_in(nest, args.residual, place)
    target, whole = rows.stream_in(nest, args.sum, place) if last else (0, 0), rows.whole_vectors(nest, count)
    # Later passes fetch the next residual, unless each of them reads the row again.
    ahead = _prefetch_distance(args, args.x), _prefetch_distance(args, args.residual) if nest.segments > 1 else 0
    for member in range(members):
        here = (run, row + member, segment)
        added = rows.advance(residual, args.residual, member)
        if args.indices.address:
            index = integer_at(args.indices, rows.address_in(nest, args.indices, here))
            added = added[0] + index * args.gather_stride, added[1]
        streams = rows.advance(x, args.x, member), added, rows.advance(target, args.sum, member if last else 0)
        bias = rows.load_parameter(nest, args.input_bias, here, count, work.input_bias)
        s, total, start = rows.buffer_of(args, work, member), splat(0.0), 0
        while start < count:
            if start < whole:
                stop = min(start + SHORT_SUM, whole)
                total += _prologue_loop(args, streams, bias, s, start, stop, ahead, cfg, WHOLE)
            else:
                stop = min(start + SHORT_SUM, count)
                total += _prologue_loop(args, streams, bias, s, start, stop, ahead, cfg, PIECEMEAL)
            start = stop
        work.reduced[member] = lane_sum(total)


@step
def _prologue_loop(
    args: NormArgs,
    streams: tuple[Stream, Stream, Stream],
    bias: Floats,
    s: Floats,
    channel: int,
    stop: int,
    ahead: tuple[int, int],
    cfg: NormConfig,
    whole: bool,
) -> Vector:
    x, residual, target = streams
    zoom, total = splat(args.zoom), splat(0.0)
    centred, biased = cfg.extras and args.centred, cfg.extras and args.input_bias.address
    while channel < stop:
        prefetch(x[0] + ahead[0] + channel * cfg.element.size)
        value = get(x, channel, stop, cfg.element, cfg.element, whole)
        if residual[0]:
            prefetch(residual[0] + ahead[1] + channel * cfg.element.size)
            value = fma(get(residual, channel, stop, cfg.element, cfg.element, whole), zoom, value)
        if biased:
            value += load(bias + channel)
        if target[0]:
            put(target, channel, stop, value, cfg.element, cfg.element, whole)
        store(s + channel, value)
        total = total + value if centred else fma(value, value, total)
        channel += LANES
    return total


@step
def _moments_of(
    args: NormArgs, work: NormWorkspace, member: int, count: int, moments: SegmentMoments, cfg: NormConfig
) -> None:
    """Fill `moments` for the segment that `prologue` left in the buffer."""
    if not (cfg.extras and args.centred):
        moments.squares = work.reduced[member]
        return
    moments.centre = work.reduced[member] * (1 / count)
    s, centre, drift, squares = rows.buffer_of(args, work, member), moments.centre, splat(0.0), splat(0.0)
    for start in range(0, count, SHORT_SUM):
        part = splat(0.0)
        for channel in range(start, min(start + SHORT_SUM, count), LANES):
            deviation = load(s + channel) - centre
            if channel + LANES > count:
                deviation = only_first(count - channel, deviation, splat(0.0), cfg.element)
            drift, part = drift + deviation, fma(deviation, deviation, part)
        squares += part
    moments.squares = lane_sum(squares)
    # A mean below the deviation is more accurate than the deviations that would correct it.
    moments.drift = 0.0 if centre * centre * count < moments.squares else lane_sum(drift)


@step
def _finish_statistic(args: NormArgs, work: NormWorkspace, member: int, mean: float, variance: float) -> None:
    """Leave a row's statistic in the workspace, with its variance in `work.reduced`."""
    variance = 0.0 if variance < 0 else variance
    rstd = 1 / math.sqrt(variance + args.eps)
    work.centre[member], work.reduced[member], work.rstd[member] = mean, variance, rstd
    work.shift[member] = (work.centre[member] - mean) * rstd if args.centred else -0.0


@step
def _store_statistics(args: NormArgs, work: NormWorkspace, first: Place, members: int) -> None:
    """Store the parts that the caller asked for, for a whole group."""
    for operand, values in ((args.mean, work.centre), (args.variance, work.reduced), (args.rstd, work.rstd)):
        if operand.address:
            address, stride = rows.address_in(args.nest, operand, first), operand.row_stride
            for member in range(members):
                floats_at(address + member * stride)[0] = values[member]


@step
def take_moments(args: NormArgs, cfg: NormConfig) -> None:
    """Find the moments of every segment, in a launch of its own, when threads share each row in slices."""
    nest, work, task = args.nest, rows.claim_workspace(args), rows.next_task(args, -1)
    while task < nest.rows * args.slices:
        row, (start, stop) = task // args.slices, rows.slice_of(args, task)
        run, first, _ = rows.group_at(nest, row, nest.rows)
        for segment in range(start, stop):
            count = rows.channels_in(nest, segment)
            prologue(args, work, (run, first, segment), 1, count, False, cfg)
            _moments_of(args, work, 0, count, args.moments[row * nest.segments + segment], cfg)
        task = rows.next_task(args, task)


# The epilogue


@step
def _write_results(
    args: NormArgs, work: NormWorkspace, run: int, first: int, members: int, segments: tuple[int, int], cfg: NormConfig
) -> None:
    """Write y and its int8 values. A dynamic scale needs y's range first, which takes a long row one more pass."""
    nest, held = args.nest, args.nest.segments == 1
    size, high, low = 0.0, -math.inf, -math.inf
    for passes_to_come in range(0 if held else args.dynamic, -1, -1):
        for segment in range(segments[0], segments[1]):
            count, last = rows.channels_in(nest, segment), passes_to_come == 0
            if not held:
                prologue(args, work, (run, first, segment), 1, count, last, cfg)
            _epilogue(args, work, (run, first, segment), members, count, last, cfg)
            for member in range(members if args.scaling else 0):
                place, y = (run, first + member, segment), rows.buffer_of(args, work, member)
                if held or not last:
                    size = _running_max(size, work.reduced[member], held)
                    if args.scaling == Scaling.ASYMMETRIC:
                        top, bottom = _extremes(y, count, cfg.element)
                        high, low = _running_max(high, top, held), _running_max(low, bottom, held)
                if last:
                    if segment == 0 and args.dynamic:
                        _choose_scale(args, work, place, size, high, low)
                    _quantise(args, work, place, count, y, cfg.element)


@step
def _epilogue(
    args: NormArgs, work: NormWorkspace, place: Place, members: int, count: int, last: bool, cfg: NormConfig
) -> None:
    """Turn a segment of s into y, for each row of a group, and write it to the caller's tensor on the `last` pass.

    If y is to be quantised, it also replaces s in the buffer, and its largest magnitude goes to `work.reduced`.
    """
    nest, (run, row, segment) = args.nest, place
    target, whole = rows.stream_in(nest, args.normed, place) if last else (0, 0), rows.whole_vectors(nest, count)
    other = args.quantised if args.scaling else _other_stream(args)
    ahead = rows.address_in(nest, other, place) + _prefetch_distance(args, other)
    for member in range(members):
        if member == 0 or args.weight.row_stride or args.bias.row_stride:
            rows.load_parameter(nest, args.weight, (run, row + member, segment), count, work.weight)
            rows.load_parameter(nest, args.bias, (run, row + member, segment), count, work.bias)
        y, fetched = rows.advance(target, args.normed, member if last else 0), ahead + member * other.row_stride
        size = _epilogue_loop(args, work, member, y, 0, whole, (fetched, other.channel_stride), cfg, WHOLE)
        if whole < count:
            size = larger_size(size, _epilogue_loop(args, work, member, y, whole, count, (fetched, 0), cfg, PIECEMEAL))
        if args.scaling:
            work.reduced[member] = first_lane(largest_lane(size))


@step
def _epilogue_loop(
    args: NormArgs,
    work: NormWorkspace,
    member: int,
    target: Stream,
    channel: int,
    stop: int,
    ahead: Stream,
    cfg: NormConfig,
    whole: bool,
) -> Vector:
    s = rows.buffer_of(args, work, member)
    centre, rstd, shift = work.centre[member], work.rstd[member], work.shift[member]
    round_first, biased = cfg.extras and args.round_first, cfg.extras and args.bias.address
    weighted, keep = not cfg.extras or args.weight.address != 0, args.scaling
    size = splat(0.0)
    while channel < stop:
        prefetch(ahead[0] + channel * ahead[1])
        value = fma(load(s + channel) - centre, rstd, shift) if cfg.extras else load(s + channel) * rstd
        if round_first:
            value = rounded_to(value, cfg.element)
        if weighted:
            value *= load(work.weight.values + channel)
        if biased:
            value += load(work.bias.values + channel)
        if target[0]:
            put(target, channel, stop, value, cfg.result, cfg.element, whole)
        if keep:
            store(s + channel, value)
            size = larger_size(size, value if truth(whole) else only_first(stop - channel, value, size, cfg.element))
        channel += LANES
    return size


# Quantisation


@step
def _read_static_scale(args: NormArgs, work: NormWorkspace) -> None:
    store(work.offset, splat(0.0))
    if args.scaling == Scaling.STATIC:
        invoke(args.scale.convert, args.scale.address, 0, LANES, work.scale)
        if args.offset.address:
            invoke(args.offset.convert, args.offset.address, 0, LANES, work.offset)


@step
def _extremes(y: Floats, count: int, order: Element) -> tuple[float, float]:
    """Return the largest y and the largest -y."""
    high = low = splat(y[0])
    for channel in range(0, count, LANES):
        value = load(y + channel)
        if channel + LANES > count:
            value = only_first(count - channel, value, high, order)
        high, low = maximum(high, value), select(low < value, low, value)
    return lane_maximum(high), lane_maximum(low * -1.0)


@step
def _running_max(bound: float, by: float, afresh: bool) -> float:
    """Return the larger, or NaN if either is. With `afresh`, ignore the old bound."""
    return by if afresh or by > bound or by != by else bound


@step
def _choose_scale(args: NormArgs, work: NormWorkspace, place: Place, size: float, high: float, low: float) -> None:
    """Choose and store a row's scale and offset, from its largest magnitude (NaN if it has one) and `_extremes`."""
    scale = floats_at(rows.address_in(args.nest, args.scale, place))
    scale[0] = size / 127 if args.scaling == Scaling.SYMMETRIC or size != size else (0.0 + high + low) / 255
    if scale[0] == 0:
        scale[0] = 1.0
    store(work.scale, splat(scale[0]))
    if args.offset.address:
        offset = floats_at(rows.address_in(args.nest, args.offset, place))
        offset[0] = (0.0 + low - high) / (2 * scale[0])
        store(work.offset, splat(offset[0]))


@step
def _quantise(args: NormArgs, work: NormWorkspace, place: Place, count: int, y: Floats, order: Element) -> None:
    nest, scale, offset = args.nest, load(work.scale), load(work.offset)
    target, whole = rows.stream_in(nest, args.quantised, place), rows.whole_vectors(nest, count)
    ahead = rows.address_in(nest, _other_stream(args), place) + _prefetch_distance(args, _other_stream(args))
    # Symmetric values cannot leave their range, unless the scale is NaN or has lost bits.
    unsaturated = whole if args.scaling == Scaling.SYMMETRIC and work.scale[0] > _LEAST_NORMAL else 0
    for channel in range(0, unsaturated, LANES):
        prefetch(ahead + channel * order.size)
        put(target, channel, count, load(y + channel) / scale, _UNSATURATED, order, WHOLE)
    for channel in range(unsaturated, whole, LANES):
        prefetch(ahead + channel * order.size)
        put(target, channel, count, load(y + channel) / scale + offset, _SATURATED, order, WHOLE)
    for channel in range(whole, count, LANES):
        put(target, channel, count, load(y + channel) / scale + offset, _SATURATED, order, PIECEMEAL)


# Prefetching


@step
def _prefetch_distance(args: NormArgs, operand: NormOperand) -> int:
    """Return the bytes from what is being read of an operand to what will be read next."""
    nest = args.nest
    return nest.group * operand.row_stride if nest.segments == 1 else nest.segment_width * operand.channel_stride


@step
def _other_stream(args: NormArgs) -> NormOperand:
    """Choose what the later passes prefetch, so that memory does not idle. The prologue prefetches the next x."""
    if args.nest.segments > 1 and args.weight.address:
        return args.weight
    return args.residual if args.residual.address else args.normed if args.normed.address else args.x
