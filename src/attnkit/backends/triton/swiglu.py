"""Gated activations, and their gradients. A program takes a tile of the results, seen as a matrix:

    out = f(gate) * up              dgate = dout * up * f'(gate)              dup = dout * f(gate)

Each f(x) is x times a function that rises from 0 to 1.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu, Launch, Placeholder, ceil_div, power_of_two
from attnkit.backends.triton.numerics import divide
from attnkit.backends.triton.strided import alignment, int64, times
from attnkit.problem import activation as formulas
from attnkit.problem.norm import Grid
from attnkit.problem.swiglu import SwigluProblem

_TILE = 1024  # elements
_TANH_LINEAR, _TANH_CUBIC = tl.constexpr(formulas.TANH_LINEAR), tl.constexpr(formulas.TANH_CUBIC)
_NORMAL_PEAK, _ROOT_HALF = tl.constexpr(formulas.NORMAL_PEAK), tl.constexpr(math.sqrt(0.5))


class RowsRef(NamedTuple):
    """A tensor's address, its strides on the axes that count rows, innermost first, and its stride along a row."""

    pointer: Any
    strides: tuple[int, ...]
    column: int
    alignment: tl.constexpr


class SwigluParams(NamedTuple):
    sizes: tuple[int, ...]
    """The sizes of the axes that count rows, innermost first."""
    rows: int
    width: int
    column_blocks: int
    activation: tl.constexpr
    """The name of an `Activation`."""
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr


@triton.jit
def swiglu_kernel(inputs: tl.tuple, results: tl.tuple, args: SwigluParams) -> None:
    row = int64(tl.program_id(0) // args.column_blocks) * args.BLOCK_M + tl.arange(0, args.BLOCK_M)[:, None]
    column = int64(tl.program_id(0) % args.column_blocks) * args.BLOCK_N + tl.arange(0, args.BLOCK_N)[None, :]
    exists, at = (row < args.rows) & (column < args.width), row * args.width + column
    gate, up = _load(inputs[0], args, row, column, exists), _load(inputs[1], args, row, column, exists)
    rise, density = _rise_and_density(gate, args.activation)
    if len(inputs) == 2:
        tl.store(results[0] + at, gate * rise * up, exists)
    else:
        dout = _load(inputs[2], args, row, column, exists)
        tl.store(results[0] + at, dout * up * (rise + gate * density), exists)
        tl.store(results[1] + at, dout * (gate * rise), exists)


@triton.jit
def _load(tensor: RowsRef, args: SwigluParams, row: tl.tensor, column: tl.tensor, exists: tl.tensor) -> tl.tensor:
    pointers = tensor.pointer + column * tensor.column
    for axis in tl.static_range(len(args.sizes)):
        index = row if axis == len(args.sizes) - 1 else row % args.sizes[axis]
        pointers += times(index, tensor.strides[axis], tensor.alignment)
        row //= args.sizes[axis]
    return tl.load(pointers, exists, 0.0).to(tl.float32)


@triton.jit
def _rise_and_density(x: tl.tensor, activation: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return f(x) / x, and its derivative."""
    if activation == "GELU":
        rise, density = 0.5 + 0.5 * tl.erf(x * _ROOT_HALF), _NORMAL_PEAK * tl.exp(-0.5 * x * x)
    else:
        u = x if activation == "SILU" else x * (_TANH_LINEAR + _TANH_CUBIC * x * x)
        decay = tl.exp(-tl.abs(u))
        larger = divide(1.0, 1.0 + decay)
        rise, density = tl.where(u > 0, larger, decay * larger), decay * larger * larger
        if activation == "GELU_TANH":
            density *= _TANH_LINEAR + 3 * _TANH_CUBIC * x * x
    return rise, density


def swiglu(problem: SwigluProblem, gpu: Gpu) -> Run:
    *sizes, width = problem.shape
    rows, block_n = math.prod(sizes), min(power_of_two(width), _TILE)
    block_m, column_blocks = _TILE // block_n, ceil_div(width, block_n)
    constants = map(tl.constexpr, (problem.activation.name, block_m, block_n))
    args = SwigluParams(tuple(sizes[::-1]) or (1,), rows, width, column_blocks, *constants)
    inputs = tuple(_rows_ref(grid) for grid in (problem.gate, problem.up, problem.dout) if grid)
    results = tuple(Placeholder(grid.name) for grid in problem.results)
    return Launch(gpu, swiglu_kernel, (ceil_div(rows, block_m) * column_blocks,), inputs, results, args, warps=4)


def _rows_ref(grid: Grid) -> RowsRef:
    strides = grid.strides[-2::-1] or (0,)
    return RowsRef(Placeholder(grid.name), strides, grid.strides[-1], alignment(strides))
