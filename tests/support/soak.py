"""Calls of ever-changing lengths and strides, after which a process must hold no more than before."""

import ctypes
import gc
import mmap
import sys
from itertools import cycle, islice
from pathlib import Path
from random import Random

from attnkit.runtime import kernel
from tests.support.samples import SAMPLES, inputs_of

_CALLS_THAT_FILL_THE_CACHES = 270 * len(SAMPLES)
_MOST_GROWTH = {"kernels": 0, "Python's blocks": 3000, "resident bytes": 4 << 20}


def _held():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # free pages, of which the C library keeps up to some 20 MB
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return dict(zip(_MOST_GROWTH, (len(kernel._loaded), sys.getallocatedblocks(), resident), strict=True))


def _call(count, random):
    """Short lengths alone would soon repeat, so the first tensor also gets a stride of its own."""
    for sample in islice(cycle(SAMPLES.values()), count):
        call = sample.make(random.randint(1, 40))
        first = next(iter(inputs_of(call).values()))
        strides = first.stride(0) + random.randrange(1000), *first.stride()[1:]
        first.data = first.new_empty_strided(first.shape, strides).copy_(first)
        sample.run(call)


def soak(calls):
    random = Random(0)
    _call(_CALLS_THAT_FILL_THE_CACHES, random)
    before = _held()
    _call(calls, random)
    growth = {name: amount - before[name] for name, amount in _held().items()}
    print(growth)
    assert all(growth[name] <= most for name, most in _MOST_GROWTH.items()), growth
