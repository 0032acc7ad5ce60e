"""The shared tests on a real GPU. They make CPU tensors, so each call runs on copies, which then come back.

The copies keep their strides, alignment and overlaps. Poison surrounds them, and must be intact afterwards.
"""

from functools import partial

import torch

from attnkit.backends import Backend, triton
from attnkit.backends.triton.gpu import Gpu

_DEVICE = torch.device("cuda", 0)
_MARGIN, _ALIGNMENT, _POISON = 4096, 256, 255
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _CheckingGpu(Gpu):
    is_host = True  # so that bad contents raise the errors that the tests expect


def install():
    real, backend_for = Gpu.of, triton.backend_for
    Gpu.of = lambda device: _CheckingGpu(*real(_DEVICE)) if device.type == "cpu" else real(device)

    def mirrored(device, isa_name):
        backend = backend_for(device, isa_name)
        return Backend(*map(_mirroring, backend)) if device.type == "cpu" else backend

    triton.backend_for = mirrored


def _mirroring(prepare):
    return lambda problem: partial(_run_on_copies, prepare(problem))


@torch.inference_mode()
def _run_on_copies(run, operands):
    copies = {name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_DEVICE)
              for name, x in operands.items() if not x.numel()}  # fmt: skip
    memories, pairs = [], []
    for start, end, names in _regions({name: x for name, x in operands.items() if x.numel()}):
        origin = start - start % _ALIGNMENT - _MARGIN
        memories.append(torch.full((-((origin - end) // 8) * 8 + _MARGIN,), _POISON, dtype=torch.uint8, device=_DEVICE))
        for name in names:
            x = operands[name]
            offset = (x.data_ptr() - origin) // x.itemsize
            copies[name] = memories[-1].view(x.dtype).as_strided(x.shape, x.stride(), offset)
            pairs.append((_bits(x), _bits(copies[name])))
    for original, copy in pairs:
        copy.copy_(original)
    run(copies)
    for original, copy in pairs:
        if not torch.equal(original, result := copy.cpu()):
            original.copy_(result)
    for _, copy in pairs:
        copy.fill_(-1)
    assert all(memory.min() == _POISON for memory in memories), "a kernel wrote outside its tensors"


def _regions(tensors):
    """[start, end, names] for each run of memory that overlapping tensors cover."""
    regions = []
    for name, x in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        start, end = x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize
        if regions and start < regions[-1][1]:
            regions[-1][1:] = max(regions[-1][1], end), [*regions[-1][2], name]
        else:
            regions.append([start, end, [name]])
    return regions


def _bits(x):
    """Each element once, and as an integer, so that NaN equals itself."""
    sizes = [size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x.data.as_strided(sizes, x.stride()).view(_WORDS[x.itemsize])
