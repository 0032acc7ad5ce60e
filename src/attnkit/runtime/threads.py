"""Runs kernels on PyTorch's own OpenMP threads: a second pool would fight it for the cores."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from attnkit.problem.view import Operands
from attnkit.runtime.kernel import Kernel

_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_parallel.restype = None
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


class _Own(threading.local):
    def __init__(self, launcher: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.run = launcher(*arguments).run


def per_thread(launcher: Callable[..., Any], *arguments: Any) -> Callable[[Operands], None]:
    """`launcher(*arguments).run`, of a launcher made for each calling thread: it keeps a call's addresses."""
    own = _Own(launcher, arguments)
    return lambda operands: own.run(operands)
