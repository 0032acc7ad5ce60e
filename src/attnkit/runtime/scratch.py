"""Memory that kernels work in."""

import threading

import numpy as np

from attnkit.runtime.record import CACHE_LINE


class Scratch(threading.local):
    """A buffer for each calling thread, kept between calls so that its pages stay mapped."""

    _size = -1

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes, aligned to a cache line. They are valid until the next call."""
        if size > self._size:
            self._buffer = np.empty(size + CACHE_LINE, dtype=np.uint8)
            self._address = -(-self._buffer.ctypes.data // CACHE_LINE) * CACHE_LINE
            self._size = size
        return self._address
