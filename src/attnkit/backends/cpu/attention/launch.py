"""Plans and runs each call of a problem."""

import ctypes

from attnkit.backends.cpu.attention.records import Call, PartialResult, Workspace
from attnkit.backends.cpu.attention.relay import carried_bytes
from attnkit.backends.cpu.attention.stages import describe_operands, describe_segments, load_engines, narrow_rows
from attnkit.backends.cpu.attention.worker import run_pieces
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.planner.job import Tables, describe, passes, tune
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.lengths import checked_spans_by_head
from attnkit.problem.recipe import HEADER, Sizes, checked_tuning
from attnkit.problem.view import Operands
from attnkit.runtime import threads
from attnkit.runtime.kernel import load
from attnkit.runtime.record import pointer_to
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Buffers

_Header = ctypes.c_int64 * HEADER


class Attention:
    """A `Call` record, filled in but for what changes between calls."""

    def __init__(self, problem: AttentionProblem, isa: Isa) -> None:
        self._problem, self._isa, self._bindings = problem, isa, Bindings()
        self._call = Call()
        self._job = self._call.job
        self._call_address, self._job_address = ctypes.addressof(self._call), ctypes.addressof(self._job)
        describe(self._job, problem, self._bindings)
        self._job.narrow_rows = narrow_rows(isa)
        describe_operands(self._call, problem, self._bindings, isa)
        self._segments = describe_segments(self._call, problem.storage, self._bindings)
        self._carried_bytes = carried_bytes(problem) if problem.storage.prefixes else 0
        queries = problem.storage.queries
        self._tables = Tables(self._job, queries.capacity * (1 if queries.starts else problem.batch))
        self._passes, self._worker = passes(problem), load(run_pieces, isa)
        self._engines = 0
        self._recipe, self._sizes = problem.schedule.recipe, Sizes.of(problem)

    def run(self, operands: Operands, buffers: Buffers) -> None:
        call, job, team = self._call, self._job, threads.available()
        self._bindings.bind(operands)
        if self._carried_bytes:
            call.carried = pointer_to(buffers.of_call["carried"].reserve(self._carried_bytes))
        call.workspaces = buffers.of_workers["attention"].reserve(team * Workspace.size)
        for planner in self._passes:
            job.workers = team
            if self._recipe:
                tune(job, checked_tuning(self._recipe.name, _Header.from_address(job.recipe.address)[:], self._sizes))
            self._tables.attach(job, buffers.of_call["tables"])
            planner.run(self._job_address)
            if not job.valid:
                checked_spans_by_head(self._problem, operands)
                raise RuntimeError("the lengths or the block table changed during the call")
            if job.engines & ~self._engines:
                load_engines(call, job.engines, self._problem, self._isa)
                self._engines |= job.engines
            if job.slots:
                call.slot_bytes = PartialResult.size_for(job.slot_rows, call.v.channels)
                call.slots = buffers.of_workers["slots"].reserve(job.slots * call.slot_bytes)
            threads.launch(self._worker, self._call_address, team if job.workers > 1 else 1)
