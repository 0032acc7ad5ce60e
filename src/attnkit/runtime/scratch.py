"""Memory that kernels work in."""

from collections import defaultdict

import numpy as np
import torch

from attnkit.runtime.record import CACHE_LINE

_KEPT_FOR_CALL, _KEPT_FOR_WORKER = 4 << 20, 8 << 20  # bytes. Work that needs more takes far longer than its page faults


class Scratch:
    """A buffer that grows as needed."""

    def __init__(self, kept: int = 0, oversized: list[bool] | None = None) -> None:
        """It notes in `oversized` when it grows beyond `kept` bytes."""
        self._kept, self._oversized, self._size = kept, oversized, -1

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes, aligned to a cache line. They are valid until the next call."""
        if size > self._size:
            self._buffer = np.empty(size + CACHE_LINE, dtype=np.uint8)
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

    def __init__(self) -> None:
        oversized: list[bool] = []
        self.oversized = oversized
        """Not empty when `trim` has something to give back."""
        self.of_call = defaultdict[str, Scratch](lambda: Scratch(_KEPT_FOR_CALL, oversized))
        """Buffers that grow with the input."""
        self.of_workers = defaultdict[str, Scratch](
            lambda: Scratch(_KEPT_FOR_WORKER * torch.get_num_threads(), oversized)
        )
        """Buffers that grow with the number of threads."""

    def trim(self) -> None:
        for named in (self.of_call, self.of_workers):
            for name in [name for name, scratch in named.items() if scratch.is_oversized]:
                del named[name]
        self.oversized.clear()
