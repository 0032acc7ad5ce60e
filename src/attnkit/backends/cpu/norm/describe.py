"""Describes a problem to the norm kernels."""

import math
from collections.abc import Sequence

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.norm.records import MAX_GROUP, MAX_SEGMENT, Call, Operand
from attnkit.backends.cpu.norm.walk import decode_line
from attnkit.problem.norm import Grid, NormGradientProblem, NormProblem, Scaling, grids_of
from attnkit.runtime.kernel import load
from attnkit.runtime.strided import Bindings

_LONG_ROW_SEGMENT = 4096  # a row that is read again is cut finer, so that its buffers stay close


def _merged(axes: Sequence[int], sizes: Sequence[int], grids: Sequence[Grid]) -> list[tuple[int, int | None]]:
    """The size of each merged axis, and the axis whose strides it has. There is always one."""
    merged: list[tuple[int, int | None]] = []
    for axis in (axis for axis in axes if sizes[axis] != 1):
        size, before = merged[-1] if merged else (1, None)
        if before is not None and all(grid.strides[before] == grid.strides[axis] * sizes[axis] for grid in grids):
            merged[-1] = size * sizes[axis], axis
        else:
            merged.append((sizes[axis], axis))
    return merged or [(1, None)]


class Describer:
    """Fills in all that calls of one problem share."""

    def __init__(self, call: Call, problem: NormProblem | NormGradientProblem, isa: Isa, group_floats: int) -> None:
        self.bindings, self._call, self._isa = Bindings(), call, isa
        self._order = problem.prologue.x.element
        shape, walk, grids = problem.shape, call.walk, list(grids_of(problem))
        self._sizes, split = shape.rows + shape.channels, len(shape.rows)
        rows, channels = (_merged(axes, self._sizes, grids) for axes in (range(split), range(split, len(self._sizes))))
        self._axes = rows + channels
        for index, (size, _) in enumerate(self._axes):
            walk.sizes[index] = size
        walk.row_axes, walk.axes, walk.rows, walk.width = len(rows), len(self._axes), shape.row_count, shape.width
        length = channels[-1][0]
        walk.segment_width = length if length <= MAX_SEGMENT else _LONG_ROW_SEGMENT
        walk.segments = shape.width // length * math.ceil(length / walk.segment_width)
        walk.group = min(max(group_floats // shape.width, 1), MAX_GROUP) if walk.segments == 1 else 1
        walk.contiguous = True
        self._describe(problem)

    def _describe(self, problem: NormProblem | NormGradientProblem) -> None:
        call, prologue, statistic, epilogue = self._call, problem.prologue, problem.statistic, problem.epilogue
        self.streamed(call.x, prologue.x)
        self.streamed(call.sum, prologue.sum)
        self.streamed(call.normed, epilogue.normed)
        if gather := prologue.gather:
            self._operand(call.indices, gather.indices)
            call.gather_stride = gather.stride * prologue.x.element.size
        self.streamed(call.residual, prologue.residual, (gather.rows - 1) * gather.stride if gather else 0)
        self.decoded(call.input_bias, prologue.input_bias)
        self.decoded(call.weight, epilogue.weight)
        self.decoded(call.bias, epilogue.bias)
        self._operand(call.mean, statistic.mean)
        self._operand(call.variance, statistic.variance)
        self._operand(call.rstd, statistic.rstd)
        if result := epilogue.quantised:
            call.quantised.scaling, call.dynamic = result.scaling, result.scaling is not Scaling.STATIC
            self.streamed(call.quantised.codes, result.values)
            for operand, grid in ((call.quantised.scale, result.scale), (call.quantised.offset, result.offset)):
                (self._operand if call.dynamic else self.decoded)(operand, grid)
        call.zoom, call.eps, call.centred = prologue.zoom, statistic.eps, statistic.centred
        call.round_first, call.weight.plus_one = epilogue.round_first, epilogue.weight_plus_one

    def _operand(self, operand: Operand, grid: Grid | None, further: int = 0) -> None:
        if grid is None:
            return
        size, row_axes = grid.element.size, self._call.walk.row_axes
        strides = [0 if axis is None else grid.strides[axis] * size for _, axis in self._axes]
        for index, stride in enumerate(strides):
            operand.strides[index] = stride
        operand.element, operand.row_stride, operand.channel_stride = grid.element, strides[row_axes - 1], strides[-1]
        reach = 1 + further + sum((count - 1) * stride for count, stride in zip(self._sizes, grid.strides, strict=True))
        self.bindings.watch(grid.name, operand, size, reach)

    def streamed(self, operand: Operand, grid: Grid | None, further: int = 0) -> None:
        self._operand(operand, grid, further)
        if grid and operand.channel_stride != grid.element.size:
            self._call.walk.contiguous = False

    def decoded(self, operand: Operand, grid: Grid | None) -> None:
        self._operand(operand, grid)
        if grid:
            operand.stage = load(decode_line, self._isa, grid.element, self._order).address
