"""The backward kernel of every norm. With n = (s - mean) * rstd and g = dy * weight, for each row:

ds       = (g - mean(g) - n * mean(g * n)) * rstd         without mean(g) for RMS
dweight += dy * n
dbias   += dy

The first pass over a group of rows finds the two means. The second finds the rows in the cache, and writes ds. Both
read x and dy where they lie, as that is quicker than a store to a buffer. dweight and dbias are summed in three levels:
over a few rows, over a task, and over the tasks in their order. So timing changes no bit.
"""

import math

from attnkit.backends.cpu.norm import rows
from attnkit.backends.cpu.norm.forward import SHORT_SUM
from attnkit.backends.cpu.norm.rows import NormArgs, NormConfig, NormWorkspace, Place
from attnkit.backends.cpu.simd.lanes import lane_sum
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, Stream, add_first, get, load, put, store, unmix
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, splat
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, clear_bytes, fetch_add, floats_at, prefetch
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats

_SHORT_SUM_ROWS = 32
_Inputs = tuple[Stream, Stream, Stream, Vector, Vector, Vector]
"""A segment's x, residual and dy, and then its row's mean and rstd and the zoom, each in every lane."""


@step
def differentiate_rows(args: NormArgs, cfg: NormConfig) -> None:
    """Run on each thread, and write ds to `args.normed`."""
    nest, work, task = args.nest, rows.claim_workspace(args), rows.next_task(args, -1)
    tasks = ceil_div(nest.rows, args.rows_per_task)
    for channel in range(0, nest.segment_width, LANES):
        store(work.buffer.values + channel, splat(0.0))  # the short sums of dweight
        store(work.bias.values + channel, splat(0.0))  # and of dbias
        store(work.weight.values + channel, splat(1.0))  # in case there is no weight
    while task < tasks:
        _differentiate_task(args, work, task, cfg)
        if tasks > 1 and fetch_add(args.tasks_done, 1) == tasks - 1:
            _add_up(args, tasks)
        task = rows.next_task(args, task)


@step
def _differentiate_task(args: NormArgs, work: NormWorkspace, task: int, cfg: NormConfig) -> None:
    nest, (dweight, dbias) = args.nest, _sums_of(args, task)
    clear_bytes(address_of(dweight), 4 * nest.width)
    if args.sums_dbias:
        clear_bytes(address_of(dbias), 4 * nest.width)
    row = summed = task * args.rows_per_task
    stop = min(row + args.rows_per_task, nest.rows)
    while row < stop:
        run, first, members = rows.group_at(nest, row, stop)
        _find_means(args, work, run, first, members, cfg)
        row, done = row + members, 0
        if nest.segments > 1 or row == stop or row - summed >= _SHORT_SUM_ROWS:
            summed = row
        for segment in range(nest.segments):
            count = rows.channels_in(nest, segment)
            _write_gradients(args, work, (run, first, segment), members, count, cfg)
            if summed == row:
                _empty_into(dweight + done, work.buffer.values, count, cfg.element)
                _empty_into(dbias + done, work.bias.values, count if args.sums_dbias else 0, cfg.element)
            done += count


@step
def _find_means(args: NormArgs, work: NormWorkspace, run: int, first: int, members: int, cfg: NormConfig) -> None:
    """Leave the statistic, mean(g) and mean(g * n) of each row of a group in the workspace."""
    nest, per_channel, row_g, row_g_n = args.nest, 1 / args.nest.width, 0.0, 0.0
    mean, rstd = rows.address_in(nest, args.mean, (run, first, 0)), rows.address_in(nest, args.rstd, (run, first, 0))
    for member in range(members):
        work.centre[member] = _saved_statistic(mean + member * args.mean.row_stride) if args.centred else 0.0
        work.rstd[member] = _saved_statistic(rstd + member * args.rstd.row_stride)
    for segment in range(nest.segments):
        place, count = (run, first, segment), rows.channels_in(nest, segment)
        streams, whole = _streams_at(args, place), rows.whole_vectors(nest, count)
        for member in range(members):  # a row of several segments is alone in its group
            if member == 0 or args.converts_each_row:
                _load_parameters(args, work, (run, first + member, segment), count)
            inputs, ds = _member(args, work, streams, member)
            g_sum, g_dot_n, start = splat(0.0), splat(0.0), 0
            while start < count:
                stop = min(start + SHORT_SUM, whole if start < whole else count)
                if start < whole:
                    sums = _short_sums(args, work, inputs, ds[0], start, stop, cfg, WHOLE)
                else:
                    sums = _short_sums(args, work, inputs, ds[0], start, stop, cfg, PIECEMEAL)
                g_sum, g_dot_n, start = g_sum + sums[0], g_dot_n + sums[1], stop
            row_g, row_g_n = row_g + lane_sum(g_sum), row_g_n + lane_sum(g_dot_n)
            if segment == nest.segments - 1:
                work.mean_gradient[member] = row_g * per_channel if args.centred else 0.0
                work.projection[member], row_g, row_g_n = row_g_n * per_channel, 0.0, 0.0


@step
def _short_sums(
    args: NormArgs, work: NormWorkspace, inputs: _Inputs, ds: int, channel: int, stop: int, cfg: NormConfig, whole: bool
) -> tuple[Vector, Vector]:
    """Sum g and g * n over some channels, and fetch the lines of ds that the second pass will write."""
    g_sum = g_dot_n = splat(0.0)
    while channel < stop:
        prefetch(ds + channel * cfg.element.size)
        n, dy = _terms(args, work, inputs, channel, stop, cfg, whole)
        g = dy * load(work.weight.values + channel)
        g_sum, g_dot_n, channel = g_sum + g, fma(g, n, g_dot_n), channel + LANES
    return g_sum, g_dot_n


@step
def _write_gradients(
    args: NormArgs, work: NormWorkspace, place: Place, members: int, count: int, cfg: NormConfig
) -> None:
    """Take the second pass over a segment of each row of a group."""
    streams, whole, (run, first, segment) = _streams_at(args, place), rows.whole_vectors(args.nest, count), place
    for member in range(members):
        if member == 0 or args.converts_each_row:
            _load_parameters(args, work, (run, first + member, segment), count)
        inputs, ds = _member(args, work, streams, member)
        means = work.mean_gradient[member], work.projection[member]
        _gradient_loop(args, work, inputs, means, ds, 0, whole, cfg, WHOLE)
        if whole < count:
            _gradient_loop(args, work, inputs, means, ds, whole, count, cfg, PIECEMEAL)


@step
def _gradient_loop(
    args: NormArgs,
    work: NormWorkspace,
    inputs: _Inputs,
    means: tuple[float, float],
    ds: Stream,
    channel: int,
    stop: int,
    cfg: NormConfig,
    whole: bool,
) -> None:
    """Write some channels of ds, add their terms to the short sums, and fetch the next group."""
    dweight, dbias, sums_dbias = work.buffer.values, work.bias.values, args.sums_dbias
    mean_gradient, against, rstd = splat(means[0]), splat(-means[1]), inputs[4]
    next_x = inputs[0][0] + args.nest.group * args.x.row_stride
    next_dy = inputs[2][0] + args.nest.group * args.dy.row_stride
    while channel < stop:
        prefetch(next_x + channel * cfg.element.size)
        prefetch(next_dy + channel * cfg.element.size)
        n, dy = _terms(args, work, inputs, channel, stop, cfg, whole)
        g = dy * load(work.weight.values + channel)
        store(dweight + channel, fma(dy, n, load(dweight + channel)))
        if sums_dbias:
            store(dbias + channel, dy + load(dbias + channel))
        put(ds, channel, stop, fma(n, against, g - mean_gradient) * rstd, cfg.element, cfg.element, whole)
        channel += LANES


# Reading a row


@step
def _streams_at(args: NormArgs, place: Place) -> tuple[Stream, Stream, Stream, Stream]:
    """Return a segment of x, the residual, dy and ds."""
    x, residual = rows.stream_in(args.nest, args.x, place), rows.stream_in(args.nest, args.residual, place)
    return x, residual, rows.stream_in(args.nest, args.dy, place), rows.stream_in(args.nest, args.normed, place)


@step
def _member(
    args: NormArgs, work: NormWorkspace, first: tuple[Stream, Stream, Stream, Stream], member: int
) -> tuple[_Inputs, Stream]:
    """Return the inputs and the ds of a row, given the streams of the first in its group."""
    x, residual = rows.advance(first[0], args.x, member), rows.advance(first[1], args.residual, member)
    dy, ds = rows.advance(first[2], args.dy, member), rows.advance(first[3], args.normed, member)
    return (x, residual, dy, splat(work.centre[member]), splat(work.rstd[member]), splat(args.zoom)), ds


@step
def _load_parameters(args: NormArgs, work: NormWorkspace, place: Place, count: int) -> None:
    """Convert a segment of each parameter. dy counts as one if its channels lie apart."""
    rows.load_parameter(args.nest, args.weight, place, count, work.weight)
    rows.load_parameter(args.nest, args.input_bias, place, count, work.input_bias)
    if args.dy.convert:
        rows.load_parameter(args.nest, args.dy, place, count, work.dy)


@step
def _saved_statistic(address: int) -> float:
    """Read a mean or an rstd. The caller's own NaN might be one that `store_mixed` cannot round."""
    value = floats_at(address)[0]
    return value if value == value else math.nan


@step
def _terms(
    args: NormArgs, work: NormWorkspace, inputs: _Inputs, channel: int, stop: int, cfg: NormConfig, whole: bool
) -> tuple[Vector, Vector]:
    """Return 16 channels of n and of dy."""
    x, residual, dy, mean, rstd, zoom = inputs
    s = get(x, channel, stop, cfg.element, cfg.element, whole)
    if cfg.extras and residual[0]:
        s = fma(get(residual, channel, stop, cfg.element, cfg.element, whole), zoom, s)
    if cfg.extras and args.input_bias.address:
        s += load(work.input_bias.values + channel)
    if cfg.extras and args.dy.convert:
        return (s - mean) * rstd, load(work.dy.values + channel)
    return (s - mean) * rstd, get(dy, channel, stop, cfg.element, cfg.element, whole)


# The sums over the rows


@step
def _sums_of(args: NormArgs, task: int) -> tuple[Floats, Floats]:
    """Return a task's dweight and dbias. Those of the first are the results."""
    if task == 0:
        return args.dweight, args.dbias
    dweight = args.partial_sums + (task - 1) * (1 + args.sums_dbias) * args.nest.width
    return dweight, dweight + args.nest.width


@step
def _empty_into(target: Floats, source: Floats, count: int, order: Element) -> None:
    """Add a buffer to `target`, with its lanes back in the order of the channels, and clear it."""
    for channel in range(0, count, LANES):
        add_first(target + channel, unmix(load(source + channel), order), count - channel)
        store(source + channel, splat(0.0))


@step
def _add_up(args: NormArgs, tasks: int) -> None:
    """Add the later tasks' sums to the first's."""
    for task in range(1, tasks):
        dweight, dbias = _sums_of(args, task)
        for channel in range(0, args.nest.width, LANES):
            add_first(args.dweight + channel, load(dweight + channel), args.nest.width - channel)
            if args.sums_dbias:
                add_first(args.dbias + channel, load(dbias + channel), args.nest.width - channel)
