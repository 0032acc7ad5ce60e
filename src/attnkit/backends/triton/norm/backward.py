"""The gradient of a norm. Programs take blocks of rows in turn, and each sums a weight's gradient of its own."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.norm.grids import Grid, Shape, Tile, read, row_sum, tile_at, write
from attnkit.backends.triton.norm.operands import Prologue, Statistic, Weight, summed, weighted
from attnkit.backends.triton.strided import wide


class Gradient(NamedTuple):
    shape: Shape
    prologue: Prologue
    statistic: Statistic
    weight: Weight | None
    grad_out: Grid
    grad_sum: Grid
    grad_weights: Any
    """(programs, width), and zeros if a row takes several tiles."""


class Terms(NamedTuple):
    n: tl.tensor
    grad_out: tl.tensor
    g: tl.tensor


@triton.jit
def gradient_kernel(gradient: Gradient) -> None:
    one_tile: tl.constexpr = gradient.shape.width <= gradient.shape.tile_channels
    grad_weight = gradient.grad_weights + wide(tl.program_id(0)) * gradient.shape.width
    kept = tl.zeros((gradient.shape.tile_rows, gradient.shape.tile_channels), tl.float32)
    blocks = tl.cdiv(gradient.shape.row_count, gradient.shape.tile_rows)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        first = tile_at(gradient.shape, block, 0)
        held, rstd = _terms(gradient, first), read(gradient.statistic.rstd, gradient.shape, first)

        along_n, along_ones = row_sum(held.g * held.n, first), row_sum(held.g, first)
        for start in range(gradient.shape.tile_channels, gradient.shape.width, gradient.shape.tile_channels):
            tile = tile_at(gradient.shape, block, start)
            terms = _terms(gradient, tile)
            along_n += row_sum(terms.g * terms.n, tile)
            along_ones += row_sum(terms.g, tile)

        for start in range(0, gradient.shape.width, gradient.shape.tile_channels):
            tile = tile_at(gradient.shape, block, start)
            terms = held if one_tile else _terms(gradient, tile)
            g = terms.g - along_ones / gradient.shape.width if gradient.statistic.centred else terms.g
            write(gradient.grad_sum, gradient.shape, tile, (g - terms.n * (along_n / gradient.shape.width)) * rstd)
            products = tl.where(tile.is_row, terms.grad_out * terms.n, 0.0)
            if one_tile:
                kept += products
            else:  # no other program adds here, so the order is fixed
                products = tl.sum(products, 0, keep_dims=True)
                tl.atomic_add(grad_weight + tile.channel[None, :], products, tile.is_channel, sem="relaxed")
    if one_tile:
        channel = tl.arange(0, gradient.shape.tile_channels)
        tl.store(grad_weight + channel, tl.sum(kept, 0), channel < gradient.shape.width)


@triton.jit
def _terms(gradient: Gradient, tile: Tile) -> Terms:
    s = summed(gradient.prologue, gradient.shape, tile)
    if gradient.statistic.mean is not None:
        s -= read(gradient.statistic.mean, gradient.shape, tile)
    grad_out = tl.broadcast_to(read(gradient.grad_out, gradient.shape, tile), s.shape)
    n = s * read(gradient.statistic.rstd, gradient.shape, tile)
    return Terms(n, grad_out, weighted(grad_out, gradient.weight, gradient.shape, tile))
