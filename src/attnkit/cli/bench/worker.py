"""A process for each library, so that one can neither crash the bench nor change how another runs."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from attnkit.cli.bench.libraries import Library
from attnkit.cli.bench.runner import Runner, wait_until_quiet

Answer = TypeVar("Answer")

_ENVIRONMENT = {
    # glibc then reuses freed memory, so that a library which allocates its result pays no page faults for it.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "ORT_DISABLE_TELEMETRY": "1",
}


class RequestError(Exception):
    """A worker could not do what it was asked. The message says why, in a line."""


class WorkerDiedError(RequestError):
    """Nor can it do anything else."""


class Worker:
    def __init__(self, library: Library, threads: int) -> None:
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
        """Calls a method of the worker's `Runner`. Its threads are asleep again when this returns."""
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
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
        self._log.close()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status < 0:
            return f"killed by {signal.Signals(-status).name} ({signal.strsignal(-status)})"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"exited with status {status}", *last_words])


def serve() -> None:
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
