"""The passes over a row.

A row of one segment is read once. A longer one would need a buffer as long as itself, so each pass reads it again.
"""

import math

from attnkit.backends.cpu.norm.epilogue import apply_affine
from attnkit.backends.cpu.norm.prologue import add_up
from attnkit.backends.cpu.norm.quantise import choose_scale, extremes, quantise, read_static_scale
from attnkit.backends.cpu.norm.records import Call, Form, Workspace
from attnkit.backends.cpu.norm.statistic import measure
from attnkit.backends.cpu.norm.walk import (
    buffer_of,
    channels_in,
    claim_workspace,
    group_at,
    next_ticket,
    slice_of,
)
from attnkit.problem.norm import Scaling
from attnkit.runtime.language import step


@step
def normalise_rows(call: Call, form: Form) -> None:
    """A ticket is some rows, or one slice of a long row whose moments were taken beforehand."""
    walk, work, ticket = call.walk, claim_workspace(call), next_ticket(call, -1)
    read_static_scale(call, work)
    while ticket // call.slices * call.rows_per_ticket < walk.rows:
        row, segments = ticket // call.slices * call.rows_per_ticket, slice_of(call, ticket)
        stop = min(row + call.rows_per_ticket, walk.rows)
        while row < stop:
            # Each pass takes a whole group, so that no short row waits for its own square root.
            run, first, members = group_at(walk, row, stop)
            measure(call, work, row, run, first, members, form)
            _emit(call, work, run, first, members, segments, form)
            row += members
        ticket = next_ticket(call, ticket)


@step
def _emit(
    call: Call, work: Workspace, run: int, first: int, members: int, segments: tuple[int, int], form: Form
) -> None:
    """A dynamic scale needs the range of y first. For a row of several segments, that is one more pass."""
    walk, held = call.walk, call.walk.segments == 1
    size, high, low = 0.0, -math.inf, -math.inf
    for passes_to_come in range(0 if held else call.dynamic, -1, -1):
        for segment in range(segments[0], segments[1]):
            count, last = channels_in(walk, segment), passes_to_come == 0
            if not held:
                add_up(call, work, (run, first, segment), 1, count, last, form)
            apply_affine(call, work, (run, first, segment), members, count, last, form)
            for member in range(members if call.quantised.scaling else 0):
                place, y = (run, first + member, segment), buffer_of(call, work, member)
                if held or not last:
                    size = _widened(size, work.totals[member], held)
                    if call.quantised.scaling == Scaling.ASYMMETRIC:
                        top, bottom = extremes(y, count, form.element)
                        high, low = _widened(high, top, held), _widened(low, bottom, held)
                if last:
                    if segment == 0 and call.dynamic:
                        choose_scale(call, work, place, size, high, low)
                    quantise(call, work, place, count, y, form.element)


@step
def _widened(bound: float, by: float, afresh: bool) -> float:
    """The larger, and NaN if either is."""
    return by if afresh or by > bound or by != by else bound
