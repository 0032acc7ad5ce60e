"""What both passes of a norm read: the sum that is normalised, and the weight."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.norm.grids import Grid, Shape, Tile, located, read
from attnkit.backends.triton.strided import wide


class Gather(NamedTuple):
    indices: Grid
    rows: int
    stride: int


class Prologue(NamedTuple):
    x: Grid
    residual: Grid | None
    zoom: float
    input_bias: Grid | None
    gather: Gather | None
    sum: Grid | None


class Statistic(NamedTuple):
    centred: tl.constexpr
    eps: float
    mean: Grid | None
    variance: Grid | None
    rstd: Grid | None


class Weight(NamedTuple):
    grid: Grid
    plus_one: tl.constexpr


@triton.jit
def summed(prologue: Prologue, shape: Shape, tile: Tile) -> tl.tensor:
    s = read(prologue.x, shape, tile)
    if prologue.gather is not None:
        s += _gathered(prologue.residual, prologue.gather, shape, tile)
    elif prologue.residual is not None:
        s += prologue.zoom * read(prologue.residual, shape, tile)
    if prologue.input_bias is not None:
        s += read(prologue.input_bias, shape, tile)
    return tl.broadcast_to(s, (shape.tile_rows, shape.tile_channels))


@triton.jit
def _gathered(table: Grid, gather: Gather, shape: Shape, tile: Tile) -> tl.tensor:
    """An index outside the table reads as zeros."""
    pointers, mask = located(gather.indices, shape, tile)
    index = wide(tl.load(pointers, mask, -1))
    pointers, mask = located(table, shape, tile)
    return tl.load(pointers + index * gather.stride, mask & (index >= 0) & (index < gather.rows), 0).to(tl.float32)


@triton.jit
def weighted(values: tl.tensor, weight: Weight, shape: Shape, tile: Tile) -> tl.tensor:
    if weight is not None:
        factor = read(weight.grid, shape, tile)
        values *= factor + 1 if weight.plus_one else factor
    return values
