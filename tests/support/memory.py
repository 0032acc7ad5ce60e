"""The same numbers, placed awkwardly in memory."""

import ctypes
import math
import mmap
import sys

import numpy as np
import torch

_PROT_NONE, _PAGE_NOACCESS = 0, 1


def _poisoned(like, *shape):
    """Memory that spoils a result if it is read."""
    poison = math.nan if like.is_floating_point() else 1 if like.dtype == torch.bool else torch.iinfo(like.dtype).max
    return like.new_full(shape, poison)


def _stored_in_order(x, order):
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


STRIDES = {
    "contiguous": lambda x: x.contiguous(),
    "outer axes reversed": lambda x: _stored_in_order(x, [*reversed(range(x.ndim - 1)), x.ndim - 1]),
    "all axes reversed": lambda x: _stored_in_order(x, [*reversed(range(x.ndim))]),
    "every other element": lambda x: _poisoned(x, *x.shape, 2)[..., 0].copy_(x),
    "gaps between rows": lambda x: _poisoned(x, *x.shape[:-1], x.shape[-1] + 3)[..., :-3].copy_(x),
    "starts at element 1": lambda x: _poisoned(x, x.numel() + 1)[1:].view(x.shape).copy_(x),
}


def map_tensors(function, call):
    """To the tensors in lists too."""

    def mapped(x):
        return [mapped(item) for item in x] if isinstance(x, list) else function(x) if torch.is_tensor(x) else x

    return {name: mapped(x) for name, x in call.items()}


def guarded_bytes(room):
    """An array of whole pages, between two that kill the process on access."""
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), dtype=np.uint8)
    for guard in (memory.ctypes.data, memory.ctypes.data + mmap.PAGESIZE + room):
        page = ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(*page, _PAGE_NOACCESS, ctypes.byref(ctypes.c_uint32()))
        else:
            assert ctypes.CDLL(None).mprotect(*page, _PROT_NONE) == 0
    return memory[mmap.PAGESIZE : mmap.PAGESIZE + room]


def guarded(x, side):
    """A copy, with the same strides, whose "start" or "end" touches a guard page."""
    if x.numel() == 0:
        return x.clone()
    size = x.itemsize * (1 + sum((count - 1) * stride for count, stride in zip(x.shape, x.stride(), strict=True)))
    memory = guarded_bytes(math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE)
    memory = {"start": memory[:size], "end": memory[-size:]}[side]
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride()).copy_(x)


def among_nans(x):
    """A copy of a contiguous tensor with the same alignment, on which a GPU's order of summing depends."""
    memory = torch.full((x.nbytes + 128,), 255, dtype=torch.uint8)
    start = 64 + (x.data_ptr() - memory.data_ptr()) % 64
    return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)


def spread(like, length, stride):
    """An unwritten tensor of `length` entries like those of `like`, `stride` elements apart. It costs no memory."""
    memory = torch.frombuffer(mmap.mmap(-1, length * stride * like.element_size()), dtype=like.dtype)
    return memory.as_strided((length, *like.shape[1:]), (stride, *like.stride()[1:]))
