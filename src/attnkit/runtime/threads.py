"""Run kernels on PyTorch's own OpenMP threads, and give each call its own launcher and scratch memory.

A second pool of threads would fight PyTorch's for the cores.
"""

import mmap
import os
import sys
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch

from attnkit.problem.view import Operands
from attnkit.runtime import openmp
from attnkit.runtime.kernel import Kernel
from attnkit.runtime.process import exiting, halt
from attnkit.runtime.record import CACHE_LINE

_KEPT_DEPTH = 4  # of calls within calls, whose buffers a thread keeps
_KEPT_FOR_CALL, _KEPT_FOR_WORKER = 4 << 20, 8 << 20  # bytes. Work that needs more takes far longer than its page faults
_Allocate = Callable[[int], np.ndarray]
_Result = TypeVar("_Result")
_any_pages: _Allocate = partial(np.empty, dtype=np.uint8)
_this_thread = threading.local()
_forked: list[bool] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _forked.append(True))


def available() -> int:
    """Return how many threads a kernel may use: 1 in a forked child, where a team would wait for the lost pool."""
    threads = 1 if _forked else torch.get_num_threads()
    return threads if openmp.FOUND or threads == 1 else _without_a_pool()


def without_lost_pool(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call a function that uses PyTorch's operators. In a forked child, those too must keep to one thread."""
    if not _forked or (threads := torch.get_num_threads()) == 1:
        return function(*arguments)
    torch.set_num_threads(1)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(threads)


@cache
def _without_a_pool() -> int:
    warnings.warn("attnkit's CPU kernels run on one thread, because it finds no OpenMP in this PyTorch", stacklevel=1)
    return 1


def launch(kernel: Kernel, record: int, threads: int) -> None:
    """Call the kernel on up to `threads` threads. Ask for 1 or for `available()`: other sizes respawn the pool."""
    if threads == 1:
        kernel.run(record)
    else:
        _, context, fork = openmp.fork()
        fork(kernel.address, record, threads, context)


def reentrant(launcher: Callable[..., Any], *arguments: Any) -> Callable[[Operands], None]:
    """Return a function that runs calls on `launcher(*arguments)`, from any thread, signal handler or finaliser.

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
            buffers = Buffers(_small_pages)
        try:
            own(operands, buffers)
        finally:
            if buffers.ledger.oversized:
                buffers.trim()
            spare.append(buffers)
        idle.append(own)
        if exiting:
            halt()

    return run


def _small_pages(size: int) -> np.ndarray:
    """Allocate for a call within a call. NumPy asks for huge pages, whose clearing can outlast a timer's period."""
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=np.uint8)


class Ledger:
    """What a call's buffers report as they grow."""

    def __init__(self) -> None:
        self.layout = object()
        """Stays the same object for as long as no buffer moves."""
        self.oversized = False


class Scratch:
    """A buffer that grows as needed. It is oversized beyond `kept` bytes."""

    def __init__(self, kept: int = 0, ledger: Ledger | None = None, allocate: _Allocate = _any_pages) -> None:
        self._kept, self._ledger, self._allocate, self._size = kept, ledger or Ledger(), allocate, -1

    def reserve(self, size: int) -> int:
        """Return the address of at least `size` bytes, aligned to a cache line, and valid until the next call."""
        if size > self._size:
            self._size, self._ledger.layout = -1, object()  # in case Ctrl-C comes before the new address
            self._buffer = self._allocate(size + CACHE_LINE)
            self._address = -(-self._buffer.ctypes.data // CACHE_LINE) * CACHE_LINE
            self._size = size
            self._ledger.oversized |= self.is_oversized
        return self._address

    @property
    def is_oversized(self) -> bool:
        return self._size > self._kept


class Buffers:
    """The scratch memory of one call at a time, by name. It is kept between calls so that its pages stay mapped."""

    def __init__(self, allocate: _Allocate = _any_pages) -> None:
        self.ledger = ledger = Ledger()
        self.of_call = defaultdict[str, Scratch](lambda: Scratch(_KEPT_FOR_CALL, ledger, allocate))
        """Buffers that grow with the input."""
        self.of_workers = defaultdict[str, Scratch](
            lambda: Scratch(_KEPT_FOR_WORKER * torch.get_num_threads(), ledger, allocate)
        )
        """Buffers that grow with the number of threads."""

    def trim(self) -> None:
        """Free the buffers that have grown too large to keep."""
        self.ledger.layout = object()
        for named in (self.of_call, self.of_workers):
            for name in [name for name, scratch in named.items() if scratch.is_oversized]:
                del named[name]
        self.ledger.oversized = False
