"""Memory in which a stray access shows: it kills the process, reads NaN, or changes bytes that are watched."""

import math
import mmap
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from attnkit.ops import direct
from attnkit.ops.flash_attn import backward
from attnkit.runtime.record import CACHE_LINE
from attnkit.runtime.threads import Scratch
from tests.support.memory import guarded_bytes
from tests.support.process import stop_replays

_POISON = 0xFF  # NaN in every float, and -1 in every signed integer
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_spare_blocks = defaultdict(list)
_gradients, _new_zeros = backward.gradients, torch.Tensor.new_zeros


def bits(x):
    return (torch._neg_view(x) if x.is_neg() else x).detach().view(_INTEGERS[x.itemsize])


class Arena:
    """Each tensor has a block of its own, and starts or ends at one of its guard pages."""

    def __init__(self, random):
        self._random, self._blocks, self._remembered, self._results = random, [], [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for block in self._blocks:
            _spare_blocks[len(block)].append(block)

    def empty(self, shape, dtype, strides=None):
        if 0 in shape:
            return torch.zeros(shape, dtype=dtype)
        strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        size = dtype.itemsize * (1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)))
        room = max(1 << (size - 1).bit_length(), mmap.PAGESIZE)
        block = _spare_blocks[room].pop() if _spare_blocks[room] else guarded_bytes(room)
        block.fill(_POISON)
        self._blocks.append(block)
        offset = self._random.choice([0, room - size, room - size])
        return torch.frombuffer(block[offset : offset + size], dtype=dtype).as_strided_(shape, strides)

    def placed(self, x, awkward=False):
        """A copy. An `awkward` one has its axes in any order, with gaps."""
        order = self._random.sample(range(x.ndim), x.ndim) if awkward else []
        strides, stride = [0] * len(order), self._random.choice([1, 1, 2])
        for axis in order:
            strides[axis], stride = stride, stride * x.shape[axis] + self._random.choice([0, 0, 1, 3])
        return self.empty(x.shape, x.dtype, strides).copy_(x)

    @contextmanager
    def watching(self):
        """Remembers every byte. Meanwhile, an operator's results and scratch memory lie against guard pages too."""

        def result(shape, strides, dtype):
            self._results.append(self.empty(shape, dtype, strides))
            return self._results[-1]

        def gradient(x, zeros=False):
            """The backward pass has PyTorch allocate its results."""
            placed = result(x.shape, x.stride(), x.dtype) if x.is_cpu else x
            return placed.zero_() if zeros else placed

        def gradients(tensors, options, wanted, like):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch.Tensor, "new_zeros", lambda *a, **k: gradient(_new_zeros(*a, **k), zeros=True))
                return _gradients(tensors, options, wanted, lambda x: gradient(like(x)))

        self._remembered = [block.copy() for block in self._blocks]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(direct, "empty_strided_cpu", result)
            patch.setattr(backward, "gradients", gradients)
            stop_replays(patch)
            patch.setattr(Scratch, "reserve", _reserve_before_a_guard)
            yield

    def undo(self, targets):
        """Restores every byte, and tells whether only the elements of `targets` and of new results had changed."""
        before = self._remembered + [np.uint8(_POISON)] * (len(self._blocks) - len(self._remembered))
        for block, old in zip(self._blocks, before, strict=True):
            block ^= old
        for tensor in (*targets, *self._results):
            bits(tensor).zero_()
        clean = not any(block.any() for block in self._blocks)
        for block, old in zip(self._blocks, before, strict=True):
            block[:] = old
        return clean


def _reserve_before_a_guard(scratch, size):
    if len(getattr(scratch, "guarded", ())) <= size:
        scratch.guarded = guarded_bytes(max(1 << size.bit_length(), mmap.PAGESIZE))
        scratch.guarded.fill(_POISON)
    return (scratch.guarded.ctypes.data + len(scratch.guarded) - size) & -CACHE_LINE
