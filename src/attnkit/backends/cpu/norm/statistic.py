"""The mean and the variance of a row, from the moments of its segments."""

import math

from attnkit.backends.cpu.norm.prologue import SHORT_SUM, add_up
from attnkit.backends.cpu.norm.records import Call, Form, Moments, Workspace
from attnkit.backends.cpu.norm.walk import (
    Place,
    address_in,
    buffer_of,
    channels_in,
    claim_workspace,
    group_at,
    next_ticket,
    slice_of,
)
from attnkit.backends.cpu.simd.memory import load, only_first
from attnkit.backends.cpu.simd.vector import LANES, fma, lane_sum, splat
from attnkit.runtime.instructions import floats_at
from attnkit.runtime.language import step


@step
def take_moments(call: Call, form: Form) -> None:
    """A launch of its own, when there are too few rows for the threads and these share each row in slices."""
    walk, work, ticket = call.walk, claim_workspace(call), next_ticket(call, -1)
    while ticket < walk.rows * call.slices:
        row, (start, stop) = ticket // call.slices, slice_of(call, ticket)
        run, first, _ = group_at(walk, row, walk.rows)
        for segment in range(start, stop):
            count = channels_in(walk, segment)
            add_up(call, work, (run, first, segment), 1, count, False, form)
            _moments_of(call, work, 0, count, call.moments[row * walk.segments + segment], form)
        ticket = next_ticket(call, ticket)


@step
def measure(call: Call, work: Workspace, row: int, run: int, first: int, members: int, form: Form) -> None:
    """Scalars are float64 here. Segments are combined by Chan's formula, which does not cancel."""
    walk = call.walk
    seen, mean, squares, share = 0, 0.0, 0.0, 1 / walk.width
    for segment in range(walk.segments):
        count, moments = channels_in(walk, segment), work.moments
        if call.slices > 1:
            moments = call.moments[row * walk.segments + segment]
        else:
            add_up(call, work, (run, first, segment), members, count, walk.segments == 1, form)
        for member in range(members):  # a row of several segments is alone in its group
            if call.slices == 1:
                _moments_of(call, work, member, count, moments, form)
            squares += moments.spread
            if form.extras and call.centred:
                excess = moments.drift / count
                rise = moments.centre - mean + excess
                squares += rise * rise * seen * count / (seen + count) - excess * moments.drift
                mean += rise * count / (seen + count)
            if segment == walk.segments - 1:
                _conclude(call, work, (run, first + member, 0), member, mean, squares * share)
                mean, squares = 0.0, 0.0
        seen += count


@step
def _moments_of(call: Call, work: Workspace, member: int, count: int, moments: Moments, form: Form) -> None:
    """Of the segment that `add_up` left in the buffer."""
    if not (form.extras and call.centred):
        moments.spread = work.totals[member]
        return
    moments.centre = work.totals[member] / count
    s, centre, drift, spread = buffer_of(call, work, member), moments.centre, splat(0.0), splat(0.0)
    for start in range(0, count, SHORT_SUM):
        part = splat(0.0)
        for channel in range(start, min(start + SHORT_SUM, count), LANES):
            deviation = load(s + channel) - centre
            if channel + LANES > count:
                deviation = only_first(count - channel, deviation, splat(0.0), form.element)
            drift, part = drift + deviation, fma(deviation, deviation, part)
        spread += part
    moments.spread = lane_sum(spread)
    # A mean below the deviation is more accurate than the deviations that would correct it.
    moments.drift = 0.0 if centre * centre * count < moments.spread else lane_sum(drift)


@step
def _conclude(call: Call, work: Workspace, row: Place, member: int, mean: float, variance: float) -> None:
    variance = 0.0 if variance < 0 else variance
    rstd = 1 / math.sqrt(variance + call.eps)
    work.centre[member], work.rstd[member] = mean, rstd
    work.shift[member] = (work.centre[member] - mean) * rstd if call.centred else -0.0
    if call.mean.address:
        floats_at(address_in(call.walk, call.mean, row))[0] = mean
    if call.variance.address:
        floats_at(address_in(call.walk, call.variance, row))[0] = variance
    if call.rstd.address:
        floats_at(address_in(call.walk, call.rstd, row))[0] = rstd
