"""Runs each call of a norm, or of its gradient."""

import ctypes

import numpy as np

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.norm.backward import differentiate_rows
from attnkit.backends.cpu.norm.describe import Describer
from attnkit.backends.cpu.norm.forward import normalise_rows
from attnkit.backends.cpu.norm.records import Call, Form, Moments, Workspace
from attnkit.backends.cpu.norm.statistic import take_moments
from attnkit.problem.norm import NormGradientProblem, NormProblem, check_contents, reads_contents
from attnkit.problem.view import Operands
from attnkit.runtime import threads
from attnkit.runtime.kernel import Kernel, load
from attnkit.runtime.record import pointer_to
from attnkit.runtime.threads import Buffers

_LEAST_SHARED_NUMBERS = 1 << 15  # waking the team costs more than it saves below this
_TICKET_NUMBERS = 1 << 18
_FORWARD_GROUP_FLOATS = 2048  # a group's buffer stays in the first-level cache
_BACKWARD_GROUP_FLOATS = 1 << 16  # a group's rows stay in the second
_LEAST_ROWS_PER_SUM = 8  # which keeps the tickets' sums smaller than the input
_LEAST_SLICED_SEGMENT = 256
_LEAST_ROWS_EACH = 4  # with fewer for each thread, long rows are shared in slices


def _form(problem: NormProblem | NormGradientProblem) -> Form:
    x, epilogue = problem.prologue.x, problem.epilogue
    extras = problem.prologue.input_bias, problem.statistic.centred, epilogue.bias, epilogue.round_first
    return Form(x.element, (epilogue.normed or x).element, any(extras) or not epilogue.weight)


def _run(kernel: Kernel, call: Call, team: int, buffers: Buffers) -> None:
    call.workspaces, call.alone = buffers.of_workers["norm"].reserve(team * Workspace.size), team == 1
    if team > 1:
        call.workers_arrived[0] = call.tickets[0] = 0
    threads.launch(kernel, ctypes.addressof(call), team)


def _sliceable(call: Call) -> bool:
    """A dynamic scale would take a third launch, for the range of each row, and tiny segments too much memory."""
    return call.walk.segments > 1 and call.walk.segment_width >= _LEAST_SLICED_SEGMENT and not call.dynamic


def _share(problem: NormProblem, isa: Isa, kernel: Kernel, call: Call, buffers: Buffers) -> None:
    walk, team = call.walk, threads.available()
    call.rows_per_ticket, call.slices = max(min(_TICKET_NUMBERS // walk.width, walk.rows // (2 * team)), 1), 1
    if team > 1 and _sliceable(call) and walk.rows < _LEAST_ROWS_EACH * team:
        call.rows_per_ticket, call.slices = 1, team
        call.moments = pointer_to(buffers.of_call["moments"].reserve(walk.rows * walk.segments * Moments.size))
        _run(load(take_moments, isa, _form(problem)), call, team, buffers)
    _run(kernel, call, team, buffers)


class Norm:
    def __init__(self, problem: NormProblem, isa: Isa) -> None:
        call, rows = Call(), problem.shape.row_count
        self._problem, self._isa, self._call, self._address = problem, isa, call, ctypes.addressof(call)
        self._bindings = Describer(call, problem, isa, _FORWARD_GROUP_FLOATS).bindings
        self._kernel, self._reads_contents = load(normalise_rows, isa, _form(problem)), reads_contents(problem)
        self._shared = (rows > 1 or _sliceable(call)) and rows * problem.shape.width >= _LEAST_SHARED_NUMBERS
        call.rows_per_ticket, call.slices, call.alone = rows or 1, 1, True

    def run(self, operands: Operands, buffers: Buffers) -> None:
        self._bindings.bind(operands)
        if self._reads_contents:
            check_contents(self._problem, operands)
        if self._shared:
            _share(self._problem, self._isa, self._kernel, self._call, buffers)
        else:
            self._call.workspaces = buffers.of_workers["norm"].reserve(Workspace.size)
            self._kernel.run(self._address)


class NormGradient:
    def __init__(self, problem: NormGradientProblem, isa: Isa) -> None:
        self._problem, self._call = problem, Call()
        describer = Describer(self._call, problem, isa, _BACKWARD_GROUP_FLOATS)
        describer.decoded(self._call.grad_out, problem.grad_out)
        describer.streamed(self._call.normed, problem.grad_sum)
        self._bindings, self._kernel = describer.bindings, load(differentiate_rows, isa, _form(problem))

    def run(self, operands: Operands, buffers: Buffers) -> None:
        call, rows, width = self._call, self._problem.shape.row_count, self._problem.shape.width
        self._bindings.bind(operands)
        team = threads.available() if rows * width >= _LEAST_SHARED_NUMBERS else 1
        tickets = max(min(4 * team, rows // _LEAST_ROWS_PER_SUM), 1)
        address = operands[self._problem.grad_weight.name].data_ptr()
        # NumPy clears and adds the sums, because PyTorch's parallel operators hang in a forked child.
        result = np.frombuffer(memoryview((ctypes.c_float * width).from_address(address)), np.float32)
        sums = result if tickets == 1 else np.empty((tickets, width), np.float32)
        sums.fill(0)
        call.grad_weights, call.rows_per_ticket = pointer_to(sums.ctypes.data), max(-(-rows // tickets), 1)
        _run(self._kernel, call, team if tickets > 1 else 1, buffers)
        if tickets > 1:
            with np.errstate(all="ignore"):
                sums.sum(0, out=result)
