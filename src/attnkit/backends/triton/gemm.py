"""The GEMM kernel: out[head] = x[head] @ weight[head].T, with the scales of an int8 GEMM applied in its epilogue.

It reads the weights as they are stored. PyTorch's GEMMs would need a copy of NZ or strided int8 weights, and more than
16 tokens. M counts the tokens, N the channels of the result, and K those of x.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.gpu import Gpu, Launch, ceil_div, power_of_two
from attnkit.backends.triton.numerics import nearest
from attnkit.backends.triton.strided import TensorRef, address, channel_offset, strided
from attnkit.problem.view import View

_LEAST_BLOCK_K = 32  # of an int8 `tl.dot`


class DequantiseParams(NamedTuple):
    """The epilogue of an int8 GEMM: (acc + bias - token_offset * sum(weight)) * token_scale * descale."""

    descale: TensorRef
    bias: TensorRef | None
    token_scale: TensorRef | None
    token_offset: TensorRef | None


class GemmParams(NamedTuple):
    x: TensorRef
    weight: TensorRef
    out: TensorRef
    scales: DequantiseParams | None
    out_scale: TensorRef | None
    """The scale of each head, if the result is int8."""
    M: int
    K: tl.constexpr
    N: tl.constexpr
    transposed: tl.constexpr
    """Whether the weight has a row for each channel of x, rather than of the result."""
    BLOCK_M: tl.constexpr
    BLOCK_K: tl.constexpr
    BLOCK_N: tl.constexpr


def gemm_launch(
    x: View,
    weight: View,
    out: View,
    gpu: Gpu,
    scales: DequantiseParams | None = None,
    out_scale: View | None = None,
    transposed: bool = False,
) -> Launch:
    tokens, rows, channels = x.shape.token, weight.shape.token, weight.channels
    depth, width = (rows, channels) if transposed else (channels, rows)
    tiles = next((tiles for tiles in gpu.tiles.gemms if tokens <= tiles.block_m), gpu.tiles.gemms[-1])
    block_k = max(min(tiles.block_k_bytes // weight.element.size, power_of_two(depth)), _LEAST_BLOCK_K)
    constants = map(tl.constexpr, (depth, width, transposed, tiles.block_m, block_k, tiles.block_n))
    args = GemmParams(strided(x), strided(weight), strided(out), scales, strided(out_scale), tokens, *constants)
    grid = ceil_div(tokens, tiles.block_m) * ceil_div(width, tiles.block_n), weight.shape.head
    return Launch(gpu, gemm_kernel, grid, args, warps=tiles.warps, stages=tiles.stages)


@triton.jit
def gemm_kernel(args: GemmParams) -> None:
    blocks, head = tl.cdiv(args.M, args.BLOCK_M), tl.program_id(1)  # neighbours share their weights
    token = tl.program_id(0) % blocks * args.BLOCK_M + tl.arange(0, args.BLOCK_M)
    column = tl.program_id(0) // blocks * args.BLOCK_N + tl.arange(0, args.BLOCK_N)
    is_token, is_column = token[:, None] < args.M, column[None, :] < args.N

    rows = address(args.x, 0, head, token)[:, None]
    acc = tl.zeros((args.BLOCK_M, args.BLOCK_N), tl.float32 if args.scales is None else tl.int32)
    weight_sums = tl.zeros((1, args.BLOCK_N), tl.int32)
    for start in range(0, args.K, args.BLOCK_K):
        depth = start + tl.arange(0, args.BLOCK_K)
        is_depth = depth < args.K
        a = tl.load(rows + channel_offset(args.x, depth), is_token & is_depth, 0)
        if args.transposed:
            pointers = address(args.weight, 0, head, depth)[:, None] + channel_offset(args.weight, column)
        else:
            pointers = address(args.weight, 0, head, column)[None, :] + channel_offset(args.weight, depth)[:, None]
        w = tl.load(pointers, is_depth[:, None] & is_column, 0)
        if w.dtype == tl.float32:  # summed in two levels: one chain over all of K would lose too much
            acc = tl.fma(tl.dot(a, w, input_precision="ieee"), 1.0, acc)
        else:
            acc = tl.dot(a, w, acc, out_dtype=acc.dtype)
        if args.scales is not None and args.scales.token_offset is not None:
            weight_sums += tl.sum(w.to(tl.int32), 0, keep_dims=True)

    if args.scales is not None:
        acc = _dequantise(args.scales, acc, weight_sums, token, is_token, column, is_column)
    if args.out_scale is not None:
        scale = tl.load(address(args.out_scale, 0, head, 0)).to(tl.float32)
        acc = nearest(acc.to(args.weight.pointer.dtype.element_ty).to(tl.float32) * scale, -128.0, 127.0)
    targets = address(args.out, 0, head, token)[:, None] + channel_offset(args.out, column)
    tl.store(targets, acc, is_token & is_column)


@triton.jit
def _dequantise(
    scales: DequantiseParams,
    acc: tl.tensor,
    weight_sums: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
) -> tl.tensor:
    if scales.bias is not None:
        acc += tl.load(scales.bias.pointer + channel_offset(scales.bias, column)[None, :], is_column).to(tl.int64)
    numbers = acc.to(tl.float32)
    if scales.token_offset is not None:
        numbers -= tl.load(address(scales.token_offset, 0, 0, token)[:, None], is_token) * weight_sums.to(tl.float32)
    if scales.token_scale is not None:
        numbers *= tl.load(address(scales.token_scale, 0, 0, token)[:, None], is_token)
    descale = tl.load(scales.descale.pointer + channel_offset(scales.descale, column)[None, :], is_column)
    if descale.dtype == tl.int64:
        descale = descale.to(tl.int32).to(tl.float32, bitcast=True)
    return numbers * descale
