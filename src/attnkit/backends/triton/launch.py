"""A kernel with its grid and arguments. They are worked out once for a problem, and each call adds its tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attnkit.backends.triton.gpu import Gpu
from attnkit.problem.view import Operands

ALIGNMENT = 16  # bytes: of the widest load, and what Triton specialises on
_REGISTERS = 1 << 16  # of a processor


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor of the call, at any depth in the arguments."""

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
    ) -> None:
        """Given no limit, the assembler is `frugal` with registers so that more programs fit, and may spill a few."""
        self._gpu, self._kernel, self._grid = gpu, kernel, (*grid, 1, 1)[:3]
        self._bind, self._names = _binder(arguments), list({operand.name for operand in _operands_in(arguments)})
        registers = None if frugal else min(_REGISTERS // (32 * warps), 255)
        self._options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": True}
        self._compiled: dict[tuple[bool, ...], Callable[..., None]] = {}

    def __call__(self, operands: Operands) -> None:
        """Triton takes long to choose a variant for so many arguments. Here only the tensors' alignment can change."""
        if not math.prod(self._grid):
            return
        aligned = tuple([operands[name].data_ptr() % ALIGNMENT == 0 for name in self._names])
        with self._gpu.selected():
            if launch := self._compiled.get(aligned):
                launch(*self._bind(operands))
            elif compiled := self._kernel[self._grid](*self._bind(operands), **self._options):  # None if interpreted
                self._compiled[aligned] = compiled[self._grid]


def _binder(record: tuple[Any, ...]) -> Callable[[Operands], Any]:
    """Rebuilds only the records that hold an operand."""
    places = [(i, _binder(x) if isinstance(x, tuple) else x) for i, x in enumerate(record) if _operands_in(x)]
    kind = type(record)

    def bind(operands: Operands) -> Any:
        fields = list(record)
        for index, field in places:
            fields[index] = field(operands)
        return tuple.__new__(kind, fields)

    return bind


def _operands_in(field: Any) -> list[Operand]:
    if isinstance(field, tuple):
        return [operand for inner in field for operand in _operands_in(inner)]
    return [field] if isinstance(field, Operand) else []


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
