"""The tensors of a norm, read and written a tile at a time. A tile is (rows, channels)."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.launch import Operand
from attnkit.backends.triton.strided import alignment, times, wide
from attnkit.problem import norm


class Shape(NamedTuple):
    row_count: int
    rows: tuple[int, ...]
    """The size of each axis, innermost first."""
    channels: tuple[tl.constexpr, ...]
    width: tl.constexpr
    tile_rows: tl.constexpr
    tile_channels: tl.constexpr


class Grid(NamedTuple):
    pointer: Any
    rows: tuple[int, ...] | None
    """A stride for each axis, or None if the tensor is the same in every row."""
    channels: tuple[int, ...] | None
    alignment: tl.constexpr


class Tile(NamedTuple):
    row: tl.tensor
    channel: tl.tensor
    is_row: tl.tensor
    is_channel: tl.tensor


class Axes:
    """A problem's axes, with neighbours joined wherever all its tensors allow: each one left costs a division."""

    def __init__(self, problem: norm.NormProblem | norm.NormGradientProblem) -> None:
        self._shape, self._grids = problem.shape, list(norm.grids_of(problem))
        self._rows = self._joined(problem.shape.rows, 0)
        self._channels = self._joined(problem.shape.channels, len(problem.shape.rows))

    def _joined(self, sizes: tuple[int, ...], first: int) -> dict[int, int]:
        """The sizes of the joined axes, by the innermost axis of each."""
        joined: dict[int, int] = {}
        for axis, size in reversed(list(enumerate(sizes, first))):
            inner = min(joined, default=None)
            if inner is not None and all(g.strides[axis] == g.strides[inner] * joined[inner] for g in self._grids):
                joined[inner] *= size
            elif size != 1:
                joined[axis] = size
        return joined

    def shape(self, tile_rows: int, tile_channels: int) -> Shape:
        rows, channels = (tuple(axes.values()) or (1,) for axes in (self._rows, self._channels))
        constants = map(tl.constexpr, (self._shape.width, tile_rows, tile_channels))
        return Shape(math.prod(rows), rows, tuple(map(tl.constexpr, channels)), *constants)

    def grid(self, grid: norm.Grid | None) -> Any:
        if grid is None:
            return None
        rows, channels = (tuple(grid.strides[axis] for axis in axes) for axes in (self._rows, self._channels))
        return Grid(
            Operand(grid.name), rows if any(rows) else None, channels if any(channels) else None, alignment(rows)
        )


@triton.jit
def tile_at(shape: Shape, block: tl.tensor, first_channel: tl.tensor) -> Tile:
    row = wide(block) * shape.tile_rows + tl.arange(0, shape.tile_rows)
    channel = first_channel + tl.arange(0, shape.tile_channels)
    return Tile(row, channel, row[:, None] < shape.row_count, channel[None, :] < shape.width)


@triton.jit
def _offset(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, alignment: tl.constexpr) -> tl.tensor:
    offset = wide(0)
    for axis in tl.static_range(len(sizes) - 1):
        offset += times(index % sizes[axis], strides[axis], alignment)
        index //= sizes[axis]
    return offset + times(index, strides[len(sizes) - 1], alignment)


@triton.jit
def located(grid: Grid, shape: Shape, tile: Tile) -> tl.tuple:
    """Addresses and their mask. Along an axis on which the tensor is broadcast, they have a size of 1."""
    pointers, mask = grid.pointer + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    if grid.rows is not None:
        pointers += _offset(tile.row, shape.rows, grid.rows, grid.alignment)[:, None]
        mask &= tile.is_row
    if grid.channels is not None:
        pointers += _offset(tile.channel, shape.channels, grid.channels, 1)[None, :]
        mask &= tile.is_channel
    return pointers, mask


@triton.jit
def read(grid: Grid, shape: Shape, tile: Tile) -> tl.tensor:
    pointers, mask = located(grid, shape, tile)
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def write(grid: Grid, shape: Shape, tile: Tile, values: tl.tensor) -> None:
    if grid is not None:
        pointers, _ = located(grid, shape, tile)
        pointers, values = tl.broadcast(pointers, values)
        tl.store(pointers, values, tile.is_row & tile.is_channel if values.shape[1] > 1 else tile.is_row)


@triton.jit
def row_sum(values: tl.tensor, tile: Tile) -> tl.tensor:
    return tl.sum(tl.where(tile.is_channel, values, 0.0), 1, keep_dims=True)
