"""Describes a problem to the kernel, and runs it."""

import ctypes
import threading

from attnkit.backends.cpu.attention.narrow import attend_narrow
from attnkit.backends.cpu.attention.records import Call, Partial, Workspace
from attnkit.backends.cpu.attention.wide import attend_wide
from attnkit.backends.cpu.attention.worker import run_pieces
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.backends.cpu.slabs import decode_rows, encode_rows
from attnkit.planner.job import Tables, describe, plan
from attnkit.planner.records import Engine
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.element import Element
from attnkit.problem.lengths import checked_spans
from attnkit.problem.view import Operands
from attnkit.runtime import threads
from attnkit.runtime.kernel import load
from attnkit.runtime.scratch import Scratch
from attnkit.runtime.strided import Bindings
from attnkit.runtime.target import Target

_LEAST_CAP = 2.0**-126  # workers take anything smaller for 0, and they divide by the cap
_tables, _workspaces, _slots = Scratch(), Scratch(), Scratch()


class _PerThread(threading.local):
    launch: "_Launch | None" = None


class Attention:
    """Runs calls of one problem, from any number of threads at once."""

    def __init__(self, problem: AttentionProblem, isa: Isa) -> None:
        self._problem, self._isa = problem, isa
        self._local = _PerThread()

    def __call__(self, operands: Operands) -> None:
        if self._local.launch is None:
            self._local.launch = _Launch(self._problem, self._isa)
        self._local.launch.run(operands)


class _Launch:
    """A `Call` record, filled in but for what changes between calls."""

    def __init__(self, problem: AttentionProblem, isa: Isa) -> None:
        self._problem, self._isa, self._bindings = problem, isa, Bindings()
        self._call = Call()
        self._job = self._call.job
        describe(self._job, problem, self._bindings)
        self._describe_operands()
        self._tables = Tables(self._job, problem)
        self._plan, self._worker = load(plan, Target()), load(run_pieces, isa)
        self._engines = 0

    def _describe_operands(self) -> None:
        call, storage, scores = self._call, self._problem.storage, self._problem.scores
        k, v = storage.k, storage.v
        decoded = (call.q, storage.q), (call.k, k), (call.v, v), (call.bias, scores.bias), (call.hidden, scores.hidden)
        others = (call.lse, storage.lse), (call.alibi_slopes, scores.alibi_slopes), (call.sinks, scores.sinks)
        for strided, view in (*decoded, *others, (call.out, storage.out)):
            self._bindings.describe(strided, view)
        for strided, view in decoded:
            if view:
                strided.stage = load(decode_rows, self._isa, view.element).address
        call.out.stage = load(encode_rows, self._isa, storage.out.element).address
        call.scale, call.softcap = scores.scale, scores.softcap and min(max(scores.softcap, _LEAST_CAP), 1 / _LEAST_CAP)
        call.keys_at_once = 128 if k.channels + v.channels <= 256 else 64  # both slabs stay in the second-level cache
        call.values_follow_keys = v.strides == k.strides and v.channels <= k.channels
        call.reads_in_place = all(view.strides.channel == 1 and view.channels >= LANES for view in (k, v))

    def _load_engines(self, engines: int) -> None:
        """Only once a plan needs them: each takes seconds to compile."""
        call, isa, element = self._call, self._isa, self._problem.storage.k.element
        if engines & Engine.WIDE:
            call.wide = load(attend_wide, isa, isa.multiplies_pairs and element is Element.BFLOAT16).address
        if engines & Engine.NARROW:
            call.narrow = load(attend_narrow, isa, element if call.reads_in_place else Element.FLOAT32).address
        self._engines |= engines

    def run(self, operands: Operands) -> None:
        call, job, team = self._call, self._job, threads.available()
        self._bindings.bind(operands)
        self._tables.attach(job, team, _tables)
        self._plan.run(ctypes.addressof(job))
        if not job.valid:
            checked_spans(self._problem, operands)
            raise RuntimeError("the lengths or the block table changed during the call")
        if job.engines & ~self._engines:
            self._load_engines(job.engines)
        if job.slots:
            call.slot_bytes = Partial.size_for(job.slot_rows, call.v.channels)
            call.slots = _slots.reserve(job.slots * call.slot_bytes)
        call.workspaces = _workspaces.reserve(team * Workspace.size)
        threads.launch(self._worker, ctypes.addressof(call), job.workers)
