"""Guard imports and compilations against the host program's signal handlers, forks and exit.

An import or a compilation that stops halfway cannot be taken up again, so they all go through `undisturbed`.
"""

import atexit
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_PATIENCE = 1.0  # seconds that the exit waits for calls in other threads
_WAKING = 0.05 if sys.platform == "win32" else None  # seconds. There Ctrl-C cannot end a wait

_lock = threading.RLock()
_holder: list[int] = []
"""The thread that has the lock, once for each time that it took it."""
if sys.platform != "win32":
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

exiting: list[bool] = []
"""Not empty once the interpreter is about to be taken apart."""


def undisturbed(job: Callable[..., _Result], *arguments: Any) -> _Result:
    """Return `job(*arguments)`, run under a global lock, with no fork or signal handler in the middle of it.

    Python runs handlers in the main thread only, so that one hands the job to another and waits. Ctrl-C then ends the
    wait, and the job goes on.
    """
    if threading.get_ident() != threading.main_thread().ident or threading.get_ident() in _holder:
        return _alone(job, *arguments)
    with in_background(partial(_alone, job, *arguments)) as outcome:
        pass
    return outcome.result()


@contextmanager
def in_background(job: Callable[[], _Result]) -> Iterator[Future[_Result]]:
    """Run a job in another thread while the `with` block runs, and wait for it at the block's end."""
    outcome = Future[_Result]()

    def work() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    helper = threading.Thread(target=work, name="attnkit loader", daemon=True)
    try:
        helper.start()
    except RuntimeError:  # the process may have no more threads
        work()
    try:
        yield outcome
    finally:
        while helper.is_alive():
            helper.join(_WAKING)
        # `join` returns before Linux has let the thread go. Under gevent it was no thread of its own.
        while helper.native_id != threading.get_native_id() and os.path.exists(f"/proc/self/task/{helper.native_id}"):
            time.sleep(0)


def _alone(job: Callable[..., _Result], *arguments: Any) -> _Result:
    with _lock:
        _holder.append(threading.get_ident())
        try:
            return job(*arguments)
        finally:
            _holder.pop()


@cache
def imported(name: str) -> ModuleType:
    """Import a module that a call needs, and that `import attnkit` left out to be quick."""
    return undisturbed(importlib.import_module, name)


def halt() -> None:
    """Stop this thread for good, unless it is the one that exits."""
    if threading.get_ident() not in _holder:
        _lock.acquire()


class _Exit:
    """An exit handler that `halt`s daemon threads outside native code, where the interpreter's end would crash them.

    It acts when `atexit` drops it, after all handlers, because those may still call attnkit or join a thread that does.
    """

    _due = False

    def __call__(self) -> None:
        self._due = True

    def __del__(self) -> None:
        if not self._due:  # multiprocessing drops the handlers that a child inherits
            return
        _lock.acquire()
        _holder.append(threading.get_ident())
        exiting.append(True)
        deadline = time.monotonic() + _PATIENCE
        while threading.active_count() > 1 and time.monotonic() < deadline:
            time.sleep(0.005)  # a thread between two calls gets to the next
            frames = sys._current_frames()
            del frames[threading.get_ident()]
            if not any(map(_is_in_a_call, frames.values())):
                break


def _is_in_a_call(frame: FrameType) -> bool:
    modules = (caller.f_globals.get("__name__", "") for caller, _ in walk_stack(frame))
    return frame.f_globals is not globals() and any(name.startswith("attnkit.ops.") for name in modules)


atexit.register(_Exit())
