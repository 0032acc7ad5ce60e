"""Memory that kernels work in."""

import mmap
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from attnkit.runtime.record import CACHE_LINE

_KEPT_FOR_CALL, _KEPT_FOR_WORKER = 4 << 20, 8 << 20  # bytes. Work that needs more takes far longer than its page faults
_Allocate = Callable[[int], np.ndarray]


def _any_pages(size: int) -> np.ndarray:
    return np.empty(size, dtype=np.uint8)


def small_pages(size: int) -> np.ndarray:
    """For a call within a call. NumPy asks for huge pages, which can take longer to clear than a timer's period."""
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=np.uint8)


class Scratch:
    """A buffer that grows as needed."""

    def __init__(self, kept: int = 0, oversized: list[bool] | None = None, allocate: _Allocate = _any_pages) -> None:
        """It notes in `oversized` when it grows beyond `kept` bytes."""
        self._kept, self._oversized, self._allocate, self._size = kept, oversized, allocate, -1

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes, aligned to a cache line. They are valid until the next call."""
        if size > self._size:
            self._size = -1  # in case Ctrl-C comes before the new address
            self._buffer = self._allocate(size + CACHE_LINE)
            self._address = -(-self._buffer.ctypes.data // CACHE_LINE) * CACHE_LINE
            self._size = size
            if self.is_oversized and self._oversized is not None:
                self._oversized.append(True)
        return self._address

    @property
    def is_oversized(self) -> bool:
        return self._size > self._kept


class Buffers:
    """The scratch memory of one call at a time, by name. It is kept between calls so that its pages stay mapped."""

    def __init__(self, allocate: _Allocate = _any_pages) -> None:
        oversized: list[bool] = []
        self.oversized = oversized
        """Not empty when `trim` has something to give back."""
        self.of_call = defaultdict[str, Scratch](lambda: Scratch(_KEPT_FOR_CALL, oversized, allocate))
        """Buffers that grow with the input."""
        self.of_workers = defaultdict[str, Scratch](
            lambda: Scratch(_KEPT_FOR_WORKER * torch.get_num_threads(), oversized, allocate)
        )
        """Buffers that grow with the number of threads."""

    def trim(self) -> None:
        for named in (self.of_call, self.of_workers):
            for name in [name for name, scratch in named.items() if scratch.is_oversized]:
                del named[name]
        self.oversized.clear()
