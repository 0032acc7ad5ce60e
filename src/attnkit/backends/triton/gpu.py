"""What runs the kernels: a GPU, or Triton's interpreter in its place."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from attnkit.backends.triton import tiles
from attnkit.backends.triton.limits import lacks
from attnkit.runtime.process import imported

_INTERPRETED = triton.knobs.runtime.interpret  # as Triton, whose `jit` looks when a kernel is defined


class Gpu(NamedTuple):
    device: torch.device
    capability: tuple[int, int]
    processors: int
    tiles: tiles.Table

    @staticmethod
    def of(device: torch.device) -> "Gpu":
        if device.type == "cpu":
            if not _INTERPRETED:
                raise lacks("host tensors")
            return Gpu(device, (9, 0), 4, tiles.INTERPRETER)
        properties = torch.cuda.get_device_properties(device)
        capability = properties.major, properties.minor
        if torch.version.hip or capability < (8, 0):
            raise lacks("other GPUs")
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
        """Vectors of int64, in one copy that does not wait. Each starts on 16 bytes, or Triton would compile anew."""
        if self.device.type == "cpu":
            return words
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise lacks("captured host lengths")
        padded = [pad(vector, (0, len(vector) % 2)) for vector in words.values()]
        copied = torch.cat(padded).pin_memory().to(self.device, non_blocking=True)
        return dict(zip(words, copied.split(list(map(len, padded))), strict=True))

    def selected(self) -> AbstractContextManager[Any]:
        """Triton launches on the current stream of the current device, wherever the tensors are."""
        if _INTERPRETED:
            return imported("attnkit.backends.triton.interpreter").corrected()
        return torch.cuda.device(self.device)
