"""Runs each call of a merge."""

import ctypes
import math

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.merge.kernel import Call, State, Workspace, merge_blocks
from attnkit.backends.cpu.panels import pack_rows, unpack_rows
from attnkit.problem.attention import MergeProblem
from attnkit.problem.view import Operands
from attnkit.runtime import threads
from attnkit.runtime.kernel import load
from attnkit.runtime.record import pointer_to
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Buffers

_LEAST_SHARED_NUMBERS = 1 << 16  # waking the team costs more than it saves below this


class Merge:
    """A `Call` record, filled in but for what changes between calls."""

    def __init__(self, problem: MergeProblem, isa: Isa) -> None:
        self._call = call = Call()
        self._parts, self._bindings = (State * len(problem.partials))(), Bindings()
        states = [(*pair, pack_rows) for pair in zip(self._parts, problem.partials, strict=True)]
        for record, state, stage in (*states, (call.result, problem.result, unpack_rows)):
            self._bindings.describe(record.out, state.out)
            self._bindings.describe(record.lse, state.lse)
            record.out.stage = load(stage, isa, state.out.element).address
        shape = problem.result.out.shape
        call.parts, call.part_count = pointer_to(ctypes.addressof(self._parts)), len(problem.partials)
        call.heads, call.tokens, call.rows = shape.head, shape.token, math.prod(shape[:3])
        self._shared = math.prod(shape) * len(problem.partials) >= _LEAST_SHARED_NUMBERS
        self._kernel = load(merge_blocks, isa)

    def run(self, operands: Operands, buffers: Buffers) -> None:
        call, team = self._call, threads.available() if self._shared else 1
        self._bindings.bind(operands)
        call.workspaces = buffers.of_workers["merge"].reserve(team * Workspace.size)
        call.workers_arrived[0] = call.rows_taken[0] = 0
        threads.launch(self._kernel, ctypes.addressof(call), team)
