"""Gated activations: out = activation(gate) * up, and the gradients of gate and up."""

import torch
from torch import Tensor

from attnkit.problem.norm import Grid
from attnkit.problem.swiglu import SwigluProblem
from attnkit.problem.view import Operands


def apply_gate(problem: SwigluProblem, operands: Operands, dtype: torch.dtype) -> None:
    def view(grid: Grid) -> Tensor:
        return operands[grid.name].as_strided(problem.shape, grid.strides)

    gate, up = view(problem.gate).to(dtype), view(problem.up).to(dtype)
    if problem.dout:
        dout, slope = view(problem.dout).to(dtype), problem.activation.derivatives(gate)[0]
        results = [dout * up * slope, dout * problem.activation.of(gate)]
    else:
        results = [problem.activation.of(gate) * up]
    for grid, result in zip(problem.results, results, strict=True):
        view(grid).copy_(result)
