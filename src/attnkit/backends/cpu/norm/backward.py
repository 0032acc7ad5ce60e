"""The gradient, in two passes over a group of rows: the second finds them in the cache."""

import math

from attnkit.backends.cpu.norm.prologue import SHORT_SUM, add_up
from attnkit.backends.cpu.norm.records import Call, Form, Workspace
from attnkit.backends.cpu.norm.walk import (
    Place,
    address_in,
    channels_in,
    claim_workspace,
    group_at,
    line_of,
    next_ticket,
    stream_in,
    whole_vectors,
)
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, load, put, store, unmix
from attnkit.backends.cpu.simd.vector import LANES, fma, lane_sum, splat
from attnkit.problem.view import Element
from attnkit.runtime.instructions import floats_at
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats


@step
def differentiate_rows(call: Call, form: Form) -> None:
    """`call.normed` takes the gradient of s. Each ticket has its own sums for the weight, so timing changes no bit."""
    walk, work, ticket = call.walk, claim_workspace(call), next_ticket(call, -1)
    group_sums = work.bias.values
    while ticket * call.rows_per_ticket < walk.rows:
        row, stop = ticket * call.rows_per_ticket, min((ticket + 1) * call.rows_per_ticket, walk.rows)
        while row < stop:
            run, first, members = group_at(walk, row, stop)
            for member in range(members):
                _measure(call, work, run, first + member, member, form)
            sums = call.grad_weights + ticket * walk.width
            for segment in range(walk.segments):
                count = channels_in(walk, segment)
                for channel in range(0, count, LANES):
                    store(group_sums + channel, splat(0.0))
                for member in range(members):
                    _emit(call, work, (run, first + member, segment), member, count, group_sums, form)
                _add_to(sums, group_sums, count, form.element)
                sums += count
            row += members
        ticket = next_ticket(call, ticket)


@step
def _measure(call: Call, work: Workspace, run: int, row: int, member: int, form: Form) -> None:
    """mean(g) and mean(g * n)."""
    walk, s = call.walk, work.buffer.values
    work.rstd[member] = _statistic(address_in(walk, call.rstd, (run, row, 0)))
    work.centre[member] = _statistic(address_in(walk, call.mean, (run, row, 0))) if call.centred else 0.0
    centre, rstd, total, projection = work.centre[member], work.rstd[member], 0.0, 0.0
    for segment in range(walk.segments):
        count = channels_in(walk, segment)
        grad_out, weight = _fetch(call, work, (run, row, segment), count, form)
        for start in range(0, count, SHORT_SUM):
            part = product = splat(0.0)
            for channel in range(start, min(start + SHORT_SUM, count), LANES):
                g = (
                    load(grad_out + channel) * load(weight + channel)
                    if call.weight.address
                    else load(grad_out + channel)
                )
                part, product = part + g, fma(g, (load(s + channel) - centre) * rstd, product)
            total, projection = total + lane_sum(part), projection + lane_sum(product)
    work.mean_gradient[member] = total / walk.width if call.centred else 0.0
    work.projection[member] = projection / walk.width


@step
def _statistic(address: int) -> float:
    """The caller's own NaN might be one that `store_mixed` cannot round."""
    value = floats_at(address)[0]
    return value if value == value else math.nan


@step
def _fetch(call: Call, work: Workspace, place: Place, count: int, form: Form) -> tuple[Floats, Floats]:
    """A segment of s into the buffer. Returns those of grad_out and the weight."""
    add_up(call, work, place, 1, count, False, form)
    grad_out = line_of(call.walk, call.grad_out, place, count, work.grad_out)
    return grad_out, line_of(call.walk, call.weight, place, count, work.weight)


@step
def _emit(call: Call, work: Workspace, place: Place, member: int, count: int, sums: Floats, form: Form) -> None:
    s, (grad_out, weight) = work.buffer.values, _fetch(call, work, place, count, form)
    centre, rstd, weighted = work.centre[member], work.rstd[member], call.weight.address
    mean_gradient, against = work.mean_gradient[member], -work.projection[member]
    for channel in range(0, count, LANES):
        g, n = load(grad_out + channel), (load(s + channel) - centre) * rstd
        store(sums + channel, fma(g, n, load(sums + channel)))
        if weighted:
            g *= load(weight + channel)
        store(s + channel, fma(n, against, g - mean_gradient) * rstd)
    target, whole = stream_in(call.walk, call.normed, place), whole_vectors(call.walk, count)
    for channel in range(0, whole, LANES):
        put(target, channel, count, load(s + channel), form.element, form.element, WHOLE)
    for channel in range(whole, count, LANES):
        put(target, channel, count, load(s + channel), form.element, form.element, PIECEMEAL)


@step
def _add_to(target: Floats, line: Floats, count: int, order: Element) -> None:
    for channel in range(0, count, LANES):
        store(line + channel, unmix(load(line + channel), order))
        if channel + LANES <= count:
            store(target + channel, load(target + channel) + load(line + channel))
    for channel in range(count & -LANES, count):
        target[channel] += line[channel]
