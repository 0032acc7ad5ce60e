"""The GPU, or Triton's interpreter in its place, and how a kernel is launched on it.

A launch's grid and arguments are worked out once for a problem. Each call then adds only its tensors.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from attnkit.backends import Run
from attnkit.backends.triton import tiles
from attnkit.problem.view import Operands, Spec
from attnkit.runtime.process import imported

ALIGNMENT = 16  # bytes: of the widest load, and what Triton specialises on
_REGISTERS = 1 << 16  # of a streaming multiprocessor
_INTERPRETED = triton.knobs.runtime.interpret  # as Triton, whose `jit` looks when a kernel is defined

LIMITS = {
    "host tensors": "CPU tensors, unless `TRITON_INTERPRET=1` was set before Triton was imported",
    "other GPUs": "GPUs other than NVIDIA's with compute capability 8.0 or later",
    "shared memory": "a head size whose smallest tiles exceed the GPU's shared memory",
    "captured host lengths": "capturing, in a CUDA graph, a call whose lengths or tensor lists are held on the host",
    "fused linear layers": "linear layers fused with each other, or with a norm, an activation or a residual",
    "int8 precision": '`precision="int8"` in `flash_attn`',
}
"""All that this backend refuses. The manual repeats the table, and a test holds it to that."""


def unsupported(limit: str) -> NotImplementedError:
    return NotImplementedError(f"the triton backend does not support {LIMITS[limit]}")


class Gpu(NamedTuple):
    device: torch.device
    capability: tuple[int, int]
    processors: int
    """The number of streaming multiprocessors."""
    tiles: tiles.TileTable

    @staticmethod
    def of(device: torch.device) -> "Gpu":
        if device.type == "cpu":
            if not _INTERPRETED:
                raise unsupported("host tensors")
            return Gpu(device, (9, 0), 4, tiles.INTERPRETER)
        properties = torch.cuda.get_device_properties(device)
        capability = properties.major, properties.minor
        if torch.version.hip or capability < (8, 0):
            raise unsupported("other GPUs")
        return Gpu(device, capability, properties.multi_processor_count, tiles.table_for(capability))

    @property
    def converts_float8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_tma(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def is_host(self) -> bool:
        """Whether the contents of tensors can be checked without waiting for a device."""
        return self.device.type == "cpu"

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.device

    def upload(self, words: dict[str, Tensor]) -> dict[str, Tensor]:
        """Send int64 vectors in one asynchronous copy. Each starts on 16 bytes, or Triton would compile anew."""
        if self.device.type == "cpu":
            return words
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise unsupported("captured host lengths")
        padded = [pad(vector, (0, len(vector) % 2)) for vector in words.values()]
        copied = torch.cat(padded).pin_memory().to(self.device, non_blocking=True)
        return dict(zip(words, copied.split(list(map(len, padded))), strict=True))

    def selected(self) -> AbstractContextManager[Any]:
        """Make this device current: Triton launches on the current device's stream, wherever the tensors are."""
        if _INTERPRETED:
            return imported("attnkit.backends.triton.interpreter").corrected()
        return torch.cuda.device(self.device)


@dataclass(frozen=True)
class Placeholder:
    """A stand-in for a tensor of the call, at any depth in a kernel's arguments."""

    name: str

    def __call__(self, operands: Operands) -> Tensor:
        return operands[self.name]


class Launch:
    def __init__(
        self,
        gpu: Gpu,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: Any,
        warps: int,
        stages: int = 1,
        frugal: bool = False,
        fma: bool = True,
    ) -> None:
        """Prepare a launch, whose `arguments` hold a `Placeholder` for each tensor.

        With `frugal`, ptxas gets no register limit. It then saves registers to fit more programs, and may spill.
        Without `fma`, the compiler fuses no product with a sum, so an expression rounds alike in every kernel.
        """
        self._gpu, self._kernel, self._grid = gpu, kernel, (*grid, 1, 1)[:3]
        self._bind, self._names = _binder(arguments), list({operand.name for operand in _operands_in(arguments)})
        registers = None if frugal else min(_REGISTERS // (32 * warps), 255)
        self._options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": fma}
        self._compiled: dict[tuple[bool, ...], Callable[..., None]] = {}

    def __call__(self, operands: Operands) -> None:
        """Launch the kernel. Triton is slow to choose a variant, so we keep one for each alignment of the tensors."""
        if not math.prod(self._grid):
            return
        aligned = tuple([operands[name].data_ptr() % ALIGNMENT == 0 for name in self._names])
        with self._gpu.selected():
            if launch := self._compiled.get(aligned):
                launch(*self._bind(operands))
            elif compiled := self._kernel[self._grid](*self._bind(operands), **self._options):  # None if interpreted
                self._compiled[aligned] = compiled[self._grid]


def _binder(record: tuple[Any, ...]) -> Callable[[Operands], Any]:
    """Return a function that puts a call's tensors in the placeholders, rebuilding only the tuples that hold one."""
    places = [(i, _binder(x) if isinstance(x, tuple) else x) for i, x in enumerate(record) if _operands_in(x)]
    kind = type(record)

    def bind(operands: Operands) -> Any:
        fields = list(record)
        for index, field in places:
            fields[index] = field(operands)
        return tuple.__new__(kind, fields)

    return bind


def _operands_in(field: Any) -> list[Placeholder]:
    if isinstance(field, tuple):
        return [operand for inner in field for operand in _operands_in(inner)]
    return [field] if isinstance(field, Placeholder) else []


class FirstThatFits:
    """Runs the first of some choices whose kernels, once compiled, fit the GPU's shared memory, and keeps to it.

    A choice may be given up at any launch, so its kernels must only overwrite.
    """

    def __init__(self, choices: Callable[[], Iterable[Run]]) -> None:
        self._choices = choices
        self._chosen: Run | None = None

    def __call__(self, operands: Operands) -> None:
        if self._chosen and _fits(self._chosen, operands):
            return
        for run in self._choices():
            if _fits(run, operands):
                self._chosen = run
                return
        raise unsupported("shared memory")


def _fits(run: Run, operands: Operands) -> bool:
    try:
        run(operands)
    except triton.OutOfResources:
        return False
    return True


def allocate(specs: Iterable[Spec]) -> dict[str, Tensor]:
    """Return scratch tensors for one call. They come from PyTorch's allocator, which a CUDA graph can capture."""
    return {spec.name: torch.empty(spec.shape, dtype=spec.dtype, device=spec.device) for spec in specs}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()
