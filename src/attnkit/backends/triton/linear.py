"""Linear layers on a GPU. Float weights go to PyTorch's GEMM, and quantised ones to this kernel:

    int8:   out = (x @ weight.T) * scale + bias   a scale for each output
    int4:   out = x @ (weight * scale).T + bias   a scale for each group; the bracket is rounded to x's dtype

It computes out.T, because tensor cores take their left operand from registers, where the weights are converted.
M counts the tokens, N the channels of the result, and K those of x.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu, Launch, ceil_div, power_of_two, unsupported
from attnkit.backends.triton.numerics import Stored, from_stored, stored
from attnkit.backends.triton.strided import TensorRef, address, channel_offset, strided
from attnkit.backends.triton.tiles import LEAST_BLOCK
from attnkit.problem.linear import LinearProblem
from attnkit.problem.view import Element, Operands, View


class LinearParams(NamedTuple):
    x: TensorRef
    weight: Stored
    scale: TensorRef
    bias: TensorRef | None
    out: TensorRef
    M: int
    N: tl.constexpr
    K: tl.constexpr
    GROUP: tl.constexpr
    """The channels that share a scale, or 0 if a whole row does."""
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr


def linear(problem: LinearProblem, gpu: Gpu) -> Run:
    x, layer = problem.x, problem.layers[0]
    if problem != LinearProblem(x, (layer,)):
        raise unsupported("fused linear layers")
    assert layer.out  # only a gate has none
    if layer.scale is None:
        return partial(_multiply_floats, x, layer.weight, layer.bias, layer.out)
    choices = (gpu.tiles.float32_linear,) if x.element is Element.FLOAT32 else gpu.tiles.gemms
    tiles = next((tiles for tiles in choices if problem.tokens <= tiles.block_m), choices[-1])
    block_k = max(min(tiles.block_k_bytes // x.element.size, power_of_two(x.channels)), LEAST_BLOCK)
    group = x.channels // layer.scale.channels if layer.weight.element is Element.INT4 else 0
    tensors = strided(x), stored(layer.weight, gpu), strided(layer.scale), strided(layer.bias), strided(layer.out)
    constants = map(tl.constexpr, (layer.outputs, x.channels, group, tiles.block_m, tiles.block_n, block_k))
    grid = (ceil_div(problem.tokens, tiles.block_m) * ceil_div(layer.outputs, tiles.block_n),)
    args = LinearParams(*tensors, problem.tokens, *constants)
    return Launch(gpu, linear_kernel, grid, args, warps=tiles.warps, stages=tiles.stages)


def _multiply_floats(x: View, weight: View, bias: View | None, out: View, operands: Operands) -> None:
    """Serve `torch.ops.attnkit.linear`, as in a program that was exported on a CPU. `linear` calls PyTorch itself."""
    target = operands[out.name]
    with torch.autocast(target.device.type, enabled=False):
        target.copy_(functional.linear(operands[x.name], operands[weight.name], operands[bias.name] if bias else None))


@triton.jit
def linear_kernel(args: LinearParams) -> None:
    blocks = tl.cdiv(args.M, args.BLOCK_M)  # neighbours share their weights
    token = tl.program_id(0) % blocks * args.BLOCK_M + tl.arange(0, args.BLOCK_M)
    output = tl.program_id(0) // blocks * args.BLOCK_N + tl.arange(0, args.BLOCK_N)
    is_token, is_output = token[None, :] < args.M, output[:, None] < args.N

    acc = tl.zeros((args.BLOCK_N, args.BLOCK_M), tl.float32)
    for block in range(tl.cdiv(args.K, args.BLOCK_K)):
        depth = block * args.BLOCK_K + tl.arange(0, args.BLOCK_K)
        pointers = address(args.x, 0, 0, token)[None, :] + channel_offset(args.x, depth)[:, None]
        x = tl.load(pointers, is_token & (depth[:, None] < args.K), 0)
        w = _load_weights(args, output, is_output, block).to(x.dtype)
        if x.dtype == tl.float32:  # summed in two levels: one chain over all of K would lose too much
            acc = tl.fma(tl.dot(w, x, input_precision="ieee"), 1.0, acc)
        else:
            acc = tl.dot(w, x, acc, out_dtype=acc.dtype)

    if args.GROUP == 0:
        acc *= tl.load(args.scale.pointer + channel_offset(args.scale, output)[:, None], is_output).to(tl.float32)
    if args.bias is not None:
        acc += tl.load(args.bias.pointer + channel_offset(args.bias, output)[:, None], is_output).to(tl.float32)
    targets = address(args.out, 0, 0, token)[None, :] + channel_offset(args.out, output)[:, None]
    tl.store(targets, acc, is_token & is_output)


@triton.jit
def _load_weights(args: LinearParams, output: tl.tensor, is_output: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Return (BLOCK_N, BLOCK_K) weights in float32, times their groups' scales if they have those."""
    items: tl.constexpr = args.BLOCK_K // args.weight.per_item
    item = block * items + tl.arange(0, items)
    pointers = address(args.weight.at, 0, 0, output)[:, None] + channel_offset(args.weight.at, item)
    w = tl.load(pointers, is_output & (item < args.K // args.weight.per_item), 0)
    w = from_stored(w, args.weight).to(tl.float32)
    if args.GROUP > 0:
        groups: tl.constexpr = (args.BLOCK_K + args.GROUP - 1) // args.GROUP
        group = block * args.BLOCK_K // args.GROUP + tl.arange(0, groups)
        scales = address(args.scale, 0, 0, output)[:, None] + channel_offset(args.scale, group)
        scale = tl.load(scales, is_output & (group < args.K // args.GROUP), 0).to(tl.float32)
        w = tl.reshape(tl.reshape(w, (args.BLOCK_N, groups, args.BLOCK_K // groups)) * scale[:, :, None], w.shape)
    return w
