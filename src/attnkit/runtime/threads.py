"""Runs kernels on PyTorch's own OpenMP threads: a second pool would fight it for the cores."""

import ctypes
import os

import torch

from attnkit.runtime.kernel import Kernel

_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_parallel.restype = None
_first_process = os.getpid()


def available() -> int:
    """In a forked child the pool's threads are gone, and a team would wait for them for ever."""
    return torch.get_num_threads() if os.getpid() == _first_process else 1


def launch(kernel: Kernel, record: int, threads: int) -> None:
    """Call the kernel on up to `threads` threads. Ask for 1 or for `available()`: other sizes respawn the pool."""
    if threads == 1:
        kernel.run(record)
    else:
        _parallel(kernel.address, record, threads, 0)
