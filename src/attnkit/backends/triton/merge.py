"""Joining partial results by the softmax of their `lse`: the caller's parts, and attention's own splits."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Launch, ceil_div, power_of_two
from attnkit.backends.triton.numbers import INFINITY, larger, largest
from attnkit.backends.triton.strided import Strided, address, channel_offset, strided, wide
from attnkit.problem.attention import AttentionState, MergeProblem
from attnkit.problem.view import Operands, Spec, View

_PARTS_AT_ONCE = 16  # a kernel's arguments must fit in 4 KB
_LAYERS_AT_ONCE = 16


class Stack(NamedTuple):
    """Partial results, with the layers one after another on the outer axis."""

    out: Strided
    lse: Strided | None
    in_two: tl.constexpr
    """Whether `lse` holds a peak and then a total. One float32 would round the total away beside a large peak."""


def stack_of(out: View, lse: View | None) -> Stack:
    return Stack(strided(out), strided(lse), tl.constexpr(lse is not None and lse.channels == 2))


class Sizes(NamedTuple):
    outer: int
    heads: int
    tokens: int
    layers: int
    channels: tl.constexpr
    tile_layers: tl.constexpr
    tile_rows: tl.constexpr
    tile_channels: tl.constexpr


@triton.jit
def merge_kernel(parts: tl.tuple, result: Stack, sizes: Sizes) -> None:
    """A tile is (layers, rows, channels)."""
    row = wide(tl.program_id(0)) * sizes.tile_rows + tl.arange(0, sizes.tile_rows)
    head, token, outer = row % sizes.heads, row // sizes.heads % sizes.tokens, row // sizes.heads // sizes.tokens
    channel = tl.arange(0, sizes.tile_channels)
    is_row, is_channel = outer < sizes.outer, channel < sizes.channels

    peak = tl.full((1, sizes.tile_rows, 1), -INFINITY, tl.float32)
    total = tl.zeros((1, sizes.tile_rows, 1), tl.float32)
    sums = tl.zeros((1, sizes.tile_rows, sizes.tile_channels), tl.float32)
    for index in tl.static_range(len(parts)):
        lses = address(parts[index].lse, outer, head, token)[:, None]
        outs = address(parts[index].out, outer, head, token)[:, None] + channel_offset(parts[index].out, channel)
        for first in range(0, sizes.layers, sizes.tile_layers):
            layer = wide(first + tl.arange(0, sizes.tile_layers))[:, None, None]
            exists = (layer < sizes.layers) & is_row[:, None]
            layer_lses = lses + layer * sizes.outer * parts[index].lse.outer
            lse = tl.load(layer_lses, exists, INFINITY)
            out = tl.load(outs + layer * sizes.outer * parts[index].out.outer, exists & is_channel)
            empty = tl.abs(lse) == INFINITY
            new_peak = larger(peak, largest(tl.where(empty, -INFINITY, lse), 0))
            decay = tl.where(peak == -INFINITY, 0.0, tl.exp(peak - new_peak))
            weight = tl.where(empty, 0.0, tl.exp(lse - new_peak))
            if parts[index].in_two:
                weight *= tl.load(layer_lses + 1, exists, 0.0)
            total = total * decay + tl.sum(weight, 0, keep_dims=True)
            sums = sums * decay + tl.sum(tl.where(empty, 0.0, weight * out.to(tl.float32)), 0, keep_dims=True)
            peak = new_peak

    outs = address(result.out, outer, head, token)[None, :, None] + channel_offset(result.out, channel)
    tl.store(outs, tl.where(total == 0, 0.0, sums / total), is_row[None, :, None] & is_channel)
    if result.lse is not None:
        lses = address(result.lse, outer, head, token)[None, :, None]
        tl.store(lses, tl.where(total == 0, INFINITY, peak + tl.log(total)), is_row[None, :, None])


def merging(parts: list[AttentionState], layers: int, out: View, lse: View | None, gpu: Gpu) -> Launch:
    tile_channels, rows = power_of_two(out.channels), math.prod(out.shape[:3])
    tile_layers = min(power_of_two(layers), _LAYERS_AT_ONCE)
    tile_rows = max(gpu.tiles.elements // (tile_layers * tile_channels), 1)
    sizes = Sizes(*out.shape[:3], layers, *map(tl.constexpr, (out.channels, tile_layers, tile_rows, tile_channels)))
    stacks, result = tuple(stack_of(*part) for part in parts), stack_of(out, lse)
    return Launch(gpu, merge_kernel, (ceil_div(rows, tile_rows),), stacks, result, sizes, warps=4)


class Workspace:
    """Room for layers of float32 partial results like `out`."""

    def __init__(self, name: str, out: View, layers: int, gpu: Gpu) -> None:
        rows = (layers * out.shape.outer, out.shape.token, out.shape.head)
        self._specs = [
            Spec.dense(f"{name} {field}", torch.float32, (*rows, channels), gpu.device)
            for field, channels in (("out", out.channels), ("lse", 2 if layers > 1 else 1))
        ]
        self.state = AttentionState(*(View.of(spec, "BSND") for spec in self._specs))

    def allocate(self) -> Operands:
        return {spec.name: torch.empty(spec.shape, dtype=spec.dtype, device=spec.device) for spec in self._specs}


def merge(problem: MergeProblem, gpu: Gpu) -> Run:
    parts, result = list(problem.partials), problem.result
    if len(parts) <= _PARTS_AT_ONCE:
        return merging(parts, 1, *result, gpu)
    workspace = Workspace(f"first of {len(parts)}", result.out, 1, gpu)
    first = merging(parts[:_PARTS_AT_ONCE], 1, *workspace.state, gpu)
    rest = merge(MergeProblem((*parts[_PARTS_AT_ONCE:], workspace.state), result), gpu)

    def run(operands: Operands) -> None:
        operands = {**operands, **workspace.allocate()}
        first(operands)
        rest(operands)

    return run
