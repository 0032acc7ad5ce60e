"""A process for each library, so that one can neither crash the benchmark nor change how another runs.

`Worker` is the main process's end. It pickles a method of `Runner` and its arguments down a pipe, and `serve`, in the
worker process, calls the method and pickles the answer back.
"""

import ctypes
import importlib
import itertools
import os
import pickle
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from attnkit.backends.cpu import ceilings
from attnkit.bench.peers import ATTNKIT, BenchLibrary
from attnkit.bench.workloads import TURN_SECONDS, Forms, TimedCall, Workload
from attnkit.bench.workloads.attention import AttentionWorkload
from attnkit.bench.workloads.model import ModelWorkload

Answer = TypeVar("Answer")

_ROTATED_BYTES = 256 << 20  # several times a last-level cache
_SHORTEST_SECONDS = 50e-6  # shorter calls are timed several together, or reading the clock would show
_QUIET_SECONDS = 0.032 if sys.platform == "win32" else 0.012  # beyond a scheduler tick, which counts threads' time
_PATIENCE_SECONDS = 5
_WARM_UP_TOKENS = 512
_ENVIRONMENT = {
    # glibc then reuses freed memory, so that a library which allocates its result pays no page faults for it.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "ORT_DISABLE_TELEMETRY": "1",
}


class RequestError(Exception):
    """A worker could not do what it was asked. The message says why, in a line."""


class WorkerDiedError(RequestError):
    """A worker's process has ended, so it can answer no further request."""


class Worker:
    """The main process's handle on the process that runs one library."""

    def __init__(self, library: BenchLibrary, threads: int) -> None:
        self.library = library
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (open until `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | _ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)},
        )

    def ask(self, method: Callable[..., Answer], *arguments: Any) -> Answer:
        """Call a method of the worker's `Runner`. Its threads are asleep again when this returns."""
        assert self._process.stdin
        assert self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerDiedError(self._cause_of_death()) from None
        if isinstance(answer, RequestError):
            raise answer
        return answer

    def close(self) -> None:
        with suppress(OSError), self._process:  # its pipe may be broken
            self._process.kill()
        self._log.close()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status < 0:
            return f"killed by {signal.Signals(-status).name} ({signal.strsignal(-status)})"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"exited with status {hex(status) if status > 255 else status}", *last_words])


@contextmanager
def fresh_worker(threads: int, module: str = ATTNKIT.module) -> Iterator[Worker]:
    """Run attnkit in a new process for the length of the block, with the adapter `module` loaded."""
    with closing(Worker(ATTNKIT, threads)) as worker:
        worker.ask(Runner.load, module, threads)
        yield worker


def serve() -> None:
    """Answer requests from standard input until it closes. This is a worker process's main function."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print must not mix with the answers
    runner = Runner()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = method(runner, *arguments)
        except Exception as error:
            answer = RequestError(": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]))
        wait_until_quiet()
        pickle.dump(answer, answers)
        answers.flush()


class Runner:
    """The requests that a worker process answers, with its library's adapter and the calls that it has prepared."""

    def __init__(self) -> None:
        self.ready: dict[tuple[Workload, str], Iterator[TimedCall]] = {}
        self.model_turns: dict[tuple[ModelWorkload, str], Callable[[], float]] = {}

    def load(self, module: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.library = importlib.import_module(module)

    def call(self, function: str, *arguments: Any) -> Any:
        return getattr(self.library, function)(*arguments)

    def form_names(self, workload: Workload) -> list[str]:
        return list(self._forms(workload))

    def exact_sample(self, workload: Workload) -> np.ndarray:
        """Compute the exact sample here, since the main process maps each large temporary afresh and is slower."""
        return workload.exact_sample().numpy()

    def prepare(self, workload: Workload, form: str) -> np.ndarray:
        """Warm a form up on enough copies of its inputs that none stays cached, and return a sample of its result."""
        make = self._forms(workload)[form]
        calls = [make(workload.inputs())]
        if read := calls[0].read_bytes or workload.streamed_bytes - workload.written_bytes:
            calls += [make(workload.inputs()) for _ in range((_ROTATED_BYTES - 1) // read)]
        for call in calls:
            call.run()
        self.ready[workload, form] = itertools.cycle(calls)
        checked = make(workload.inputs()) if workload.in_place else calls[0]
        return workload.sample(checked.result(checked.run())).double().numpy()

    def turn(self, workload: Workload, form: str) -> float:
        """Time a short burst of calls, and return their median in seconds."""
        calls, times, together = self.ready[workload, form], [], 1
        deadline = time.perf_counter() + TURN_SECONDS
        while True:
            runs = [next(calls).run for _ in range(together)]
            start = time.perf_counter()
            for run in runs:
                run()
            end = time.perf_counter()
            times.append((end - start) / together)
            if end >= deadline:
                return statistics.median(times)
            if end - start < _SHORTEST_SECONDS:
                together *= 2

    def prepare_model(self, workload: ModelWorkload, form: str) -> np.ndarray:
        result, self.model_turns[workload, form] = self.library.whole_model(workload)[form]()
        return result.double().numpy()

    def model_turn(self, workload: ModelWorkload, form: str) -> float:
        return self.model_turns[workload, form]()

    def release(self) -> None:
        self.ready.clear()
        self.model_turns.clear()
        if forget := getattr(self.library, "release", None):
            forget()

    def floors(self, workload: Workload) -> dict[str, float]:
        """Measure this machine's ceilings, and return the seconds that the workload would take at each."""
        floors = {"arithmetic": workload.flops / ceilings.arithmetic_rate(workload.arithmetic_dtype)}
        if workload.streamed_bytes:
            floors["read"] = (workload.streamed_bytes - workload.written_bytes) / ceilings.read_rate()
        if workload.written_bytes:
            floors["read+write"] = workload.streamed_bytes / ceilings.update_rate()
        return floors

    def memory(self, workload: AttentionWorkload) -> tuple[int, int]:
        """Return the bytes of the result, and by how many more the call raises the peak of resident memory."""
        form = next(iter(self._forms(workload)))
        short = replace(workload, keys=(_WARM_UP_TOKENS,))  # compiling and starting threads are not the call's cost
        self._forms(short)[form](short.inputs()).run()
        call = self._forms(workload)[form](workload.inputs())
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # or the call could reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to the present size
        before = _peak_resident_bytes()
        result = call.run()
        return result.nbytes, _peak_resident_bytes() - before - result.nbytes

    def _forms(self, workload: Workload) -> Forms:
        offer = getattr(self.library, workload.family, None)
        return offer(workload) if offer else {}


def wait_until_quiet() -> None:
    """Wait for thread pools to stop spinning after their last job, which would slow whoever is timed next."""
    for _ in range(round(_PATIENCE_SECONDS / _QUIET_SECONDS)):
        before = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - before < _QUIET_SECONDS / 10:
            return
    raise SystemExit("its threads never stop spinning; is OMP_WAIT_POLICY set to active?")


def _peak_resident_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
