"""The one normalisation that every norm operator lowers to, and its gradient.

s = x + zoom * residual + input_bias                   the prologue
n = (s - mean) / sqrt(variance + eps)                  the statistic; for RMS, the mean is taken as 0
y = n * weight + bias, perhaps quantised               the epilogue
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from attnkit.problem.view import Element, Operands, Spec

_LEAST_FLOAT32, _MOST_FLOAT32 = 2.0**-149, torch.finfo(torch.float32).max


class Grid(NamedTuple):
    """A tensor with a stride for each axis of a problem. Where it is broadcast, that stride is 0."""

    name: str
    element: Element
    strides: tuple[int, ...]

    @staticmethod
    def of(spec: Spec, axes: int) -> "Grid":
        """Broadcast a tensor to `axes` axes, as PyTorch would. Any further leading dimensions have size 1."""
        strides = [0 if size == 1 else stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
        return Grid(spec.name, Element.of(spec.dtype), tuple(([0] * axes + strides)[len(strides) :]))


def merge_axes(axes: Sequence[int], sizes: Sequence[int], grids: Sequence[Grid]) -> list[tuple[int, int | None]]:
    """Merge the axes that every grid allows. Return at least one, as its size and the axis whose strides it has."""
    merged: list[tuple[int, int | None]] = []
    for axis in (axis for axis in axes if sizes[axis] != 1):
        size, before = merged[-1] if merged else (1, None)
        if before is not None and all(grid.strides[before] == grid.strides[axis] * sizes[axis] for grid in grids):
            merged[-1] = size * sizes[axis], axis
        else:
            merged.append((sizes[axis], axis))
    return merged or [(1, None)]


@dataclass(frozen=True)
class NormShape:
    """The axes of x: those that count the rows, and then those of one row."""

    rows: tuple[int, ...]
    channels: tuple[int, ...]

    @property
    def row_count(self) -> int:
        return math.prod(self.rows)

    @property
    def width(self) -> int:
        return math.prod(self.channels)

    def view(self, grid: Grid, operands: Operands) -> torch.Tensor:
        """Return the operand in this shape, but for a size of 1 where it is broadcast."""
        sizes = [
            size if stride else min(size, 1)
            for size, stride in zip(self.rows + self.channels, grid.strides, strict=True)
        ]
        return operands[grid.name].as_strided(sizes, grid.strides)


@dataclass(frozen=True)
class Gather:
    """Row i of the residual is row `indices[i]` of a table."""

    indices: Grid
    rows: int
    stride: int


@dataclass(frozen=True)
class Prologue:
    x: Grid
    residual: Grid | None = None
    zoom: float = 1.0
    input_bias: Grid | None = None
    gather: Gather | None = None
    sum: Grid | None = None
    """A result: s, rounded."""


@dataclass(frozen=True)
class Statistic:
    centred: bool
    eps: float = 0.0
    mean: Grid | None = None
    variance: Grid | None = None
    rstd: Grid | None = None
    """One float32 for each row. The forward pass writes them, and the backward pass reads them."""


class Scaling(IntEnum):
    STATIC = 1
    SYMMETRIC = 2
    ASYMMETRIC = 3


@dataclass(frozen=True)
class QuantisedOutput:
    """values = int8(y / scale + offset). A static scale is one given number. The others are results, one a row."""

    scaling: Scaling
    values: Grid
    scale: Grid
    offset: Grid | None = None


@dataclass(frozen=True)
class Epilogue:
    weight: Grid | None = None
    weight_plus_one: bool = False
    bias: Grid | None = None
    round_first: bool = False
    """Round n to x's dtype before the weight."""
    normed: Grid | None = None
    """A result: y, rounded."""
    quantised: QuantisedOutput | None = None


@dataclass(frozen=True)
class NormProblem:
    shape: NormShape
    prologue: Prologue
    statistic: Statistic
    epilogue: Epilogue


@dataclass(frozen=True)
class NormGradientProblem:
    """With g = grad_out * weight: grad_sum = (g - mean(g) - n * mean(g * n)) * rstd, without mean(g) for RMS."""

    shape: NormShape
    prologue: Prologue
    statistic: Statistic
    epilogue: Epilogue
    """Only its weight is read."""
    grad_out: Grid
    grad_sum: Grid
    grad_weight: Grid
    """Contiguous float32, one row wide: grad_out * n, summed over the rows."""
    grad_bias: Grid | None = None
    """Like `grad_weight`: grad_out, summed over the rows."""


def grids_of(part: Any) -> Iterator[Grid]:
    """Yield all the operands of a problem, or of a part of one."""
    if isinstance(part, Grid):
        yield part
    elif is_dataclass(part):
        for field in fields(part):
            yield from grids_of(getattr(part, field.name))


def reads_contents(problem: NormProblem) -> bool:
    """Whether `check_contents` has anything to check."""
    return bool(problem.prologue.gather or _static_scale(problem))


def check_contents(problem: NormProblem, operands: Operands) -> None:
    """Check the indices of a gather, and a static scale."""
    if (gather := problem.prologue.gather) and problem.shape.row_count:
        name, indices = gather.indices.name, operands[gather.indices.name]
        for index in torch.aminmax(indices):
            if not 0 <= int(index) < gather.rows:
                place = int(indices.eq(index).nonzero()[0])
                raise ValueError(f"{name}[{place}] is {int(index)}, but the residual has {gather.rows} rows")
    if scale := _static_scale(problem):
        check_static_scale(scale, operands)


def check_static_scale(name: str, operands: Operands) -> None:
    if not _LEAST_FLOAT32 <= abs(scale := operands[name].item()) <= _MOST_FLOAT32:
        raise ValueError(f"{name} is {scale}, but must be finite and not 0 in float32")


def _static_scale(problem: NormProblem) -> str | None:
    result = problem.epilogue.quantised
    return result.scale.name if result and result.scaling is Scaling.STATIC else None
