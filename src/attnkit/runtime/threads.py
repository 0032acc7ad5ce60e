"""Runs kernels on PyTorch's own OpenMP threads: a second pool would fight it for the cores."""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from attnkit.problem.view import Operands
from attnkit.runtime.kernel import Kernel
from attnkit.runtime.process import exiting, halt
from attnkit.runtime.scratch import Buffers, small_pages
from attnkit.runtime.torch_internals import openmp

_parallel = openmp.GOMP_parallel
_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_parallel.restype = None
_KEPT_DEPTH = 4  # of calls within calls, whose buffers a thread keeps
_this_thread = threading.local()
_forked: list[bool] = []
os.register_at_fork(after_in_child=lambda: _forked.append(True))


def available() -> int:
    """In a forked child the pool's threads are gone, and a team would wait for them for ever."""
    return 1 if _forked else torch.get_num_threads()


def launch(kernel: Kernel, record: int, threads: int) -> None:
    """Call the kernel on up to `threads` threads. Ask for 1 or for `available()`: other sizes respawn the pool."""
    if threads == 1:
        kernel.run(record)
    else:
        _parallel(kernel.address, record, threads, 0)


def reentrant(launcher: Callable[..., Any], *arguments: Any) -> Callable[[Operands], None]:
    """Runs calls on `launcher(*arguments)`, for any number of threads, and of signal handlers and finalisers in each.

    A launcher keeps a call's addresses, so each call takes one, and the thread's buffers, for itself. A call that
    raises does not return its launcher, which may be half set up.
    """
    idle = [launcher(*arguments).run]

    def run(operands: Operands) -> None:
        try:
            own = idle.pop()
        except IndexError:
            own = launcher(*arguments).run
        try:
            buffers = (spare := _this_thread.spare).pop()
        except AttributeError:
            buffers, spare = Buffers(), vars(_this_thread).setdefault("spare", deque(maxlen=_KEPT_DEPTH))
        except IndexError:
            buffers = Buffers(small_pages)
        try:
            own(operands, buffers)
        finally:
            if buffers.oversized:
                buffers.trim()
            spare.append(buffers)
        idle.append(own)
        if exiting:
            halt()

    return run
