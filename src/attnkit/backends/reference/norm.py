"""Every norm, and its gradient, by the formulas of `problem.norm`."""

import torch
from torch import Tensor

from attnkit.problem.norm import Grid, NormGradientProblem, NormProblem, QuantisedOutput, Scaling, check_contents
from attnkit.problem.view import Operands


def normalise(problem: NormProblem, operands: Operands, dtype: torch.dtype) -> None:
    check_contents(problem, operands)
    tensors, statistic, epilogue = _NormTensors(problem, operands, dtype), problem.statistic, problem.epilogue
    s = tensors.prologue()
    mean = tensors.mean(s) if statistic.centred else tensors.read(None)
    variance = tensors.mean((s - mean) ** 2)
    rstd = torch.rsqrt(variance + statistic.eps)
    n = (s - mean) * rstd
    if epilogue.round_first:
        n = n.to(problem.prologue.x.element.dtype).to(dtype)
    y = n * tensors.weight() + tensors.read(epilogue.bias)

    results = (problem.prologue.sum, s), (epilogue.normed, y), (statistic.mean, mean), (statistic.variance, variance)
    for grid, values in (*results, (statistic.rstd, rstd)):
        tensors.write(grid, values)
    if epilogue.quantised:
        _quantise(y, epilogue.quantised, tensors)


def differentiate(problem: NormGradientProblem, operands: Operands, dtype: torch.dtype) -> None:
    tensors, statistic, shape = _NormTensors(problem, operands, dtype), problem.statistic, problem.shape
    rstd, dy = tensors.read(statistic.rstd), tensors.read(problem.grad_out).expand(shape.rows + shape.channels)
    n = (tensors.prologue() - tensors.read(statistic.mean)) * rstd
    g = dy * tensors.weight()
    tensors.write(problem.grad_sum, (g - statistic.centred * tensors.mean(g) - n * tensors.mean(g * n)) * rstd)
    operands[problem.grad_weight.name].view(-1).copy_((dy * n).reshape(-1, shape.width).sum(0))
    if problem.grad_bias:
        operands[problem.grad_bias.name].view(-1).copy_(dy.reshape(-1, shape.width).sum(0))


def _quantise(y: Tensor, result: QuantisedOutput, tensors: "_NormTensors") -> None:
    if result.scaling is Scaling.STATIC:
        scale, offset = tensors.read(result.scale), tensors.read(result.offset)
    else:
        scale, offset = spanning_scale(y, tensors.row_axes, result.scaling is Scaling.SYMMETRIC)
        tensors.write(result.scale, scale)
        tensors.write(result.offset, offset)
    tensors.write(result.values, (y / scale + offset).round().clamp(-128, 127).nan_to_num(0))


def spanning_scale(y: Tensor, row_axes: tuple[int, ...], symmetric: bool) -> tuple[Tensor, Tensor]:
    """Return the scale and the offset with which int8 values span each row."""
    high, low = y.amax(row_axes, keepdim=True), y.amin(row_axes, keepdim=True)
    scale = torch.maximum(high, -low) / 127 if symmetric else (high - low) / 255
    scale = scale.masked_fill(scale.float() == 0, 1)
    return scale, y.new_zeros(()) if symmetric else -(high + low) / (2 * scale)


class _NormTensors:
    """A call's operands in `dtype`, shaped so that they broadcast over x."""

    def __init__(self, problem: NormProblem | NormGradientProblem, operands: Operands, dtype: torch.dtype) -> None:
        self.problem, self.operands, self.dtype = problem, operands, dtype
        self.row_axes = tuple(range(-len(problem.shape.channels), 0))

    def read(self, grid: Grid | None, absent: float = 0.0) -> Tensor:
        if grid is None:
            return self.operands[self.problem.prologue.x.name].new_full((), absent, dtype=self.dtype)
        return self.problem.shape.view(grid, self.operands).to(self.dtype, copy=True)

    def write(self, grid: Grid | None, values: Tensor) -> None:
        if grid:
            self.problem.shape.view(grid, self.operands).copy_(values)

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(self.row_axes, keepdim=True)

    def prologue(self) -> Tensor:
        """Return s = x + zoom * residual + input_bias."""
        shape, prologue = self.problem.shape, self.problem.prologue
        if prologue.gather and prologue.residual:
            indices = self.operands[prologue.gather.indices.name]
            residual = self.operands[prologue.residual.name][indices].to(self.dtype)
        else:
            residual = self.read(prologue.residual)
        s = self.read(prologue.x) + prologue.zoom * residual + self.read(prologue.input_bias)
        return s.expand(shape.rows + shape.channels)

    def weight(self) -> Tensor:
        epilogue = self.problem.epilogue
        return self.read(epilogue.weight) + epilogue.weight_plus_one if epilogue.weight else self.read(None, 1.0)
