"""The norm kernel. A program owns some rows, and passes over them a tile at a time.

Rows that fit one tile are read once and held in registers, and the loops vanish. Longer ones are read by every pass.
Nothing is written before the last pass, so a result may take the place of an input.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.norm.grids import Grid, Shape, Tile, read, row_sum, tile_at, write
from attnkit.backends.triton.norm.operands import Prologue, Statistic, Weight, summed, weighted
from attnkit.backends.triton.numbers import INFINITY, divide, larger, largest, nearest


class Quantised(NamedTuple):
    scaling: tl.constexpr
    """The name of a `Scaling`."""
    codes: Grid
    scale: Grid
    offset: Grid | None


class Epilogue(NamedTuple):
    weight: Weight | None
    bias: Grid | None
    round_first: tl.constexpr
    normed: Grid | None
    quantised: tuple[Quantised, ...]
    needs_high: tl.constexpr
    needs_low: tl.constexpr


class Norm(NamedTuple):
    shape: Shape
    prologue: Prologue
    statistic: Statistic
    epilogue: Epilogue
    normalises: tl.constexpr
    """If not, only the prologue and the epilogue are wanted."""


class Moments(NamedTuple):
    mean: tl.tensor
    mean_error: tl.tensor
    """What float32 could not hold of the mean, which matters if that is far above the deviation."""
    variance: tl.tensor
    rstd: tl.tensor


@triton.jit
def norm_kernel(norm: Norm) -> None:
    first = tile_at(norm.shape, tl.program_id(0), 0)
    held = summed(norm.prologue, norm.shape, first)
    moments = _moments(norm, held)
    low, high = _extremes(norm, held, moments)
    for start in range(0, norm.shape.width, norm.shape.tile_channels):
        tile, s = _segment(norm, held, start)
        y = _normed(norm, tile, s, moments)
        write(norm.prologue.sum, norm.shape, tile, s)
        write(norm.epilogue.normed, norm.shape, tile, y)
        for index in tl.static_range(len(norm.epilogue.quantised)):
            _quantise(norm.epilogue.quantised[index], norm.shape, tile, y, low, high)
    write(norm.statistic.mean, norm.shape, first, moments.mean + moments.mean_error)
    write(norm.statistic.variance, norm.shape, first, moments.variance)
    write(norm.statistic.rstd, norm.shape, first, moments.rstd)


@triton.jit
def _segment(norm: Norm, held: tl.tensor, start: tl.tensor) -> tl.tuple:
    tile = tile_at(norm.shape, tl.program_id(0), start)
    return tile, held if norm.shape.width <= norm.shape.tile_channels else summed(norm.prologue, norm.shape, tile)


@triton.jit
def _moments(norm: Norm, held: tl.tensor) -> Moments:
    mean = tl.zeros((norm.shape.tile_rows, 1), tl.float32)
    deviations, squares = mean, mean
    if norm.statistic.centred:
        for start in range(0, norm.shape.width, norm.shape.tile_channels):
            tile, s = _segment(norm, held, start)
            mean += row_sum(s, tile)
        mean = divide(mean, norm.shape.width)
    for start in range(0, norm.shape.width, norm.shape.tile_channels):
        tile, s = _segment(norm, held, start)
        if norm.statistic.centred:
            s -= mean
            deviations += row_sum(s, tile)
        squares += row_sum(s * s, tile)
    error, variance = deviations / norm.shape.width, divide(squares, norm.shape.width)
    if norm.statistic.centred:
        variance = larger(variance - error * error, 0.0)
    return Moments(mean, error, variance, divide(1.0, tl.sqrt_rn(variance + norm.statistic.eps)))


@triton.jit
def _normed(norm: Norm, tile: Tile, s: tl.tensor, moments: Moments) -> tl.tensor:
    n = s - moments.mean - moments.mean_error if norm.statistic.centred else s
    if norm.normalises:
        n *= moments.rstd
    if norm.epilogue.round_first:
        n = n.to(norm.prologue.x.pointer.dtype.element_ty).to(tl.float32)
    y = weighted(n, norm.epilogue.weight, norm.shape, tile)
    if norm.epilogue.bias is not None:
        y += read(norm.epilogue.bias, norm.shape, tile)
    return y


@triton.jit
def _extremes(norm: Norm, held: tl.tensor, moments: Moments) -> tl.tuple:
    """Of y, as far as a dynamic scale needs them. Without `needs_low`, the higher is that of |y|."""
    high = tl.full((norm.shape.tile_rows, 1), -INFINITY, tl.float32)
    depth = high
    if norm.epilogue.needs_high:
        for start in range(0, norm.shape.width, norm.shape.tile_channels):
            tile, s = _segment(norm, held, start)
            y = _normed(norm, tile, s, moments)
            if norm.epilogue.needs_low:
                depth = larger(depth, largest(tl.where(tile.is_channel, -y, -INFINITY), 1))
            else:
                y = tl.abs(y)
            high = larger(high, largest(tl.where(tile.is_channel, y, -INFINITY), 1))
    return -depth, high


@triton.jit
def _quantise(result: Quantised, shape: Shape, tile: Tile, y: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    offset = 0.0
    if result.scaling == "STATIC":
        scale = read(result.scale, shape, tile)
        if result.offset is not None:
            offset = read(result.offset, shape, tile)
    else:
        scale = divide(larger(high, -low), 127.0) if result.offset is None else divide(high - low, 255.0)
        scale = tl.where(scale == 0, 1.0, scale)
        write(result.scale, shape, tile, scale)
        if result.offset is not None:
            offset = divide(-(high + low), 2 * scale)
            write(result.offset, shape, tile, offset)
    codes = divide(y, scale) + offset
    if result.scaling == "ASYMMETRIC":  # the least number is on a tie, which float32 would miss on either side
        codes = tl.where((y == low) & (high - low > scale), -127.5, codes)
    write(result.codes, shape, tile, nearest(codes, -128.0, 127.0))
