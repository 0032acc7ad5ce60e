"""Activations times weights, for each head, with the scales of int8 products applied on the way out.

PyTorch's products would need a copy of NZ or strided int8 weights, and more than 16 tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Launch, ceil_div, power_of_two
from attnkit.backends.triton.numbers import nearest
from attnkit.backends.triton.strided import Strided, address, channel_offset, strided
from attnkit.problem.view import View

_LEAST_DEPTH = 32  # of an int8 product


class Dequantisation(NamedTuple):
    descale: Strided
    bias: Strided | None
    token_scale: Strided | None
    token_offset: Strided | None


class Linear(NamedTuple):
    activations: Strided
    weight: Strided
    out: Strided
    dequantisation: Dequantisation | None
    out_scale: Strided | None
    """For each head, if the result is int8."""
    tokens: int
    depth: tl.constexpr
    width: tl.constexpr
    depth_in_rows: tl.constexpr
    """Whether the weight has a row for each channel of the activations, rather than of the result."""
    tile_tokens: tl.constexpr
    tile_depth: tl.constexpr
    tile_width: tl.constexpr


@triton.jit
def linear_kernel(linear: Linear) -> None:
    blocks, head = tl.cdiv(linear.tokens, linear.tile_tokens), tl.program_id(1)  # neighbours share their weights
    token = tl.program_id(0) % blocks * linear.tile_tokens + tl.arange(0, linear.tile_tokens)
    column = tl.program_id(0) // blocks * linear.tile_width + tl.arange(0, linear.tile_width)
    is_token, is_column = token[:, None] < linear.tokens, column[None, :] < linear.width

    rows = address(linear.activations, 0, head, token)[:, None]
    sums = tl.zeros((linear.tile_tokens, linear.tile_width), tl.float32 if linear.dequantisation is None else tl.int32)
    weight_sums = tl.zeros((1, linear.tile_width), tl.int32)
    for start in range(0, linear.depth, linear.tile_depth):
        depth = start + tl.arange(0, linear.tile_depth)
        is_depth = depth < linear.depth
        a = tl.load(rows + channel_offset(linear.activations, depth), is_token & is_depth, 0)
        if linear.depth_in_rows:
            pointers = address(linear.weight, 0, head, depth)[:, None] + channel_offset(linear.weight, column)
        else:
            pointers = address(linear.weight, 0, head, column)[None, :] + channel_offset(linear.weight, depth)[:, None]
        w = tl.load(pointers, is_depth[:, None] & is_column, 0)
        if w.dtype == tl.float32:  # in two levels: one chain over the whole depth would lose too much
            sums = tl.fma(tl.dot(a, w, input_precision="ieee"), 1.0, sums)
        else:
            sums = tl.dot(a, w, sums, out_dtype=sums.dtype)
        if linear.dequantisation is not None and linear.dequantisation.token_offset is not None:
            weight_sums += tl.sum(w.to(tl.int32), 0, keep_dims=True)

    if linear.dequantisation is not None:
        sums = _dequantised(linear.dequantisation, sums, weight_sums, token, is_token, column, is_column)
    if linear.out_scale is not None:
        scale = tl.load(address(linear.out_scale, 0, head, 0)).to(tl.float32)
        sums = nearest(sums.to(linear.weight.pointer.dtype.element_ty).to(tl.float32) * scale, -128.0, 127.0)
    tl.store(
        address(linear.out, 0, head, token)[:, None] + channel_offset(linear.out, column), sums, is_token & is_column
    )


@triton.jit
def _dequantised(
    scales: Dequantisation,
    sums: tl.tensor,
    weight_sums: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
) -> tl.tensor:
    if scales.bias is not None:
        sums += tl.load(scales.bias.pointer + channel_offset(scales.bias, column)[None, :], is_column).to(tl.int64)
    numbers = sums.to(tl.float32)
    if scales.token_offset is not None:
        numbers -= tl.load(address(scales.token_offset, 0, 0, token)[:, None], is_token) * weight_sums.to(tl.float32)
    if scales.token_scale is not None:
        numbers *= tl.load(address(scales.token_scale, 0, 0, token)[:, None], is_token)
    descale = tl.load(scales.descale.pointer + channel_offset(scales.descale, column)[None, :], is_column)
    if descale.dtype == tl.int64:
        descale = descale.to(tl.int32).to(tl.float32, bitcast=True)
    return numbers * descale


def product(
    x: View,
    weight: View,
    out: View,
    gpu: Gpu,
    scales: Dequantisation | None = None,
    out_scale: View | None = None,
    depth_in_rows: bool = False,
) -> Launch:
    tokens, rows, channels = x.shape.token, weight.shape.token, weight.channels
    depth, width = (rows, channels) if depth_in_rows else (channels, rows)
    tiles = next((tiles for tiles in gpu.tiles.products if tokens <= tiles.tokens), gpu.tiles.products[-1])
    tile_depth = max(min(tiles.depth_bytes // weight.element.size, power_of_two(depth)), _LEAST_DEPTH)
    constants = map(tl.constexpr, (depth, width, depth_in_rows, tiles.tokens, tile_depth, tiles.width))
    linear = Linear(strided(x), strided(weight), strided(out), scales, strided(out_scale), tokens, *constants)
    grid = ceil_div(tokens, tiles.tokens) * ceil_div(width, tiles.width), weight.shape.head
    return Launch(gpu, linear_kernel, grid, linear, warps=tiles.warps, stages=tiles.stages)
