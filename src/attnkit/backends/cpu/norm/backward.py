"""The backward kernel of every norm. With n = (s - mean) * rstd and g = dy * weight, for each row:

ds       = (g - mean(g) - n * mean(g * n)) * rstd         without mean(g) for RMS
dweight += dy * n

The first pass over a group of rows finds the two means. The second finds the rows in the cache, and writes ds.
"""

import math

from attnkit.backends.cpu.norm import rows
from attnkit.backends.cpu.norm.forward import SHORT_SUM, prologue
from attnkit.backends.cpu.norm.rows import NormArgs, NormConfig, NormWorkspace, Place
from attnkit.backends.cpu.simd.lanes import lane_sum
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, load, put, store, unmix
from attnkit.backends.cpu.simd.vector import LANES, fma, splat
from attnkit.problem.view import Element
from attnkit.runtime.instructions import floats_at
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats


@step
def differentiate_rows(args: NormArgs, cfg: NormConfig) -> None:
    """Run on each thread, and write ds to `args.normed`. Each task has its own dweight, so timing changes no bit."""
    nest, work, task = args.nest, rows.claim_workspace(args), rows.next_task(args, -1)
    group_dweight = work.bias.values
    while task * args.rows_per_task < nest.rows:
        row, stop = task * args.rows_per_task, min((task + 1) * args.rows_per_task, nest.rows)
        while row < stop:
            run, first, members = rows.group_at(nest, row, stop)
            for member in range(members):
                _reduce_row(args, work, run, first + member, member, cfg)
            dweight = args.dweight + task * nest.width
            for segment in range(nest.segments):
                count = rows.channels_in(nest, segment)
                for channel in range(0, count, LANES):
                    store(group_dweight + channel, splat(0.0))
                for member in range(members):
                    _write_gradient(args, work, (run, first + member, segment), member, count, group_dweight, cfg)
                _accumulate(dweight, group_dweight, count, cfg.element)
                dweight += count
            row += members
        task = rows.next_task(args, task)


@step
def _reduce_row(args: NormArgs, work: NormWorkspace, run: int, row: int, member: int, cfg: NormConfig) -> None:
    """Leave a row's statistic, mean(g) and mean(g * n) in the workspace."""
    nest, s = args.nest, work.buffer.values
    work.rstd[member] = _saved_statistic(rows.address_in(nest, args.rstd, (run, row, 0)))
    work.centre[member] = _saved_statistic(rows.address_in(nest, args.mean, (run, row, 0))) if args.centred else 0.0
    centre, rstd, total, projection = work.centre[member], work.rstd[member], 0.0, 0.0
    for segment in range(nest.segments):
        count = rows.channels_in(nest, segment)
        dy, weight = _load_segment(args, work, (run, row, segment), count, cfg)
        for start in range(0, count, SHORT_SUM):
            g_sum = g_dot_n = splat(0.0)
            for channel in range(start, min(start + SHORT_SUM, count), LANES):
                g = load(dy + channel) * load(weight + channel) if args.weight.address else load(dy + channel)
                g_sum, g_dot_n = g_sum + g, fma(g, (load(s + channel) - centre) * rstd, g_dot_n)
            total, projection = total + lane_sum(g_sum), projection + lane_sum(g_dot_n)
    work.mean_gradient[member] = total / nest.width if args.centred else 0.0
    work.projection[member] = projection / nest.width


@step
def _saved_statistic(address: int) -> float:
    """Read a mean or an rstd. The caller's own NaN might be one that `store_mixed` cannot round."""
    value = floats_at(address)[0]
    return value if value == value else math.nan


@step
def _load_segment(
    args: NormArgs, work: NormWorkspace, place: Place, count: int, cfg: NormConfig
) -> tuple[Floats, Floats]:
    """Recompute a segment of s into the buffer, and return the same segment of dy and of the weight."""
    prologue(args, work, place, 1, count, False, cfg)
    dy = rows.load_parameter(args.nest, args.dy, place, count, work.dy)
    return dy, rows.load_parameter(args.nest, args.weight, place, count, work.weight)


@step
def _write_gradient(
    args: NormArgs, work: NormWorkspace, place: Place, member: int, count: int, dweight: Floats, cfg: NormConfig
) -> None:
    """Write a segment of ds, and add its dy * n to `dweight`."""
    s, (dy, weight) = work.buffer.values, _load_segment(args, work, place, count, cfg)
    centre, rstd, weighted = work.centre[member], work.rstd[member], args.weight.address
    mean_gradient, against = work.mean_gradient[member], -work.projection[member]
    for channel in range(0, count, LANES):
        g, n = load(dy + channel), (load(s + channel) - centre) * rstd
        store(dweight + channel, fma(g, n, load(dweight + channel)))
        if weighted:
            g *= load(weight + channel)
        store(s + channel, fma(n, against, g - mean_gradient) * rstd)
    target, whole = rows.stream_in(args.nest, args.normed, place), rows.whole_vectors(args.nest, count)
    for channel in range(0, whole, LANES):
        put(target, channel, count, load(s + channel), cfg.element, cfg.element, WHOLE)
    for channel in range(whole, count, LANES):
        put(target, channel, count, load(s + channel), cfg.element, cfg.element, PIECEMEAL)


@step
def _accumulate(target: Floats, source: Floats, count: int, order: Element) -> None:
    """Add a buffer to `target`, with its lanes back in the order of the channels."""
    for channel in range(0, count, LANES):
        store(source + channel, unmix(load(source + channel), order))
        if channel + LANES <= count:
            store(target + channel, load(target + channel) + load(source + channel))
    for channel in range(count & -LANES, count):
        target[channel] += source[channel]
