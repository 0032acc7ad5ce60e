"""A kernel with its grid and arguments. They are worked out once for a problem, and each call adds its tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attnkit.backends.triton.gpu import Gpu
from attnkit.problem.view import Operands

_REGISTERS = 1 << 16  # of a processor


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor of the call, at any depth in the arguments."""

    name: str

    def __call__(self, operands: Operands) -> Tensor:
        return operands[self.name]


class Launch:
    def __init__(
        self, gpu: Gpu, kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int, stages: int = 1
    ) -> None:
        self._gpu, self._kernel, self._grid = gpu, kernel, grid
        self._bind = _binder(arguments)
        self._options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        # Told nothing, the assembler spills a few registers to fit one more program on a processor.
        self._options["maxnreg"] = min(_REGISTERS // (32 * warps), 255)

    def __call__(self, operands: Operands) -> None:
        if math.prod(self._grid):
            with self._gpu.selected():
                self._kernel[self._grid](*self._bind(operands), **self._options)


def _binder(record: tuple[Any, ...]) -> Callable[[Operands], Any]:
    """Rebuilds only the records that hold a function of the operands."""
    places = [(i, _binder(x) if isinstance(x, tuple) else x) for i, x in enumerate(record) if _varies(x)]
    kind = type(record)

    def bind(operands: Operands) -> Any:
        fields = list(record)
        for index, field in places:
            fields[index] = field(operands)
        return tuple.__new__(kind, fields)

    return bind


def _varies(field: Any) -> bool:
    return any(map(_varies, field)) if isinstance(field, tuple) else isinstance(field, Operand)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
