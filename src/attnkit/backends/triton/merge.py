"""Merging attention states, each an `out` and an `lse` over some of the keys, into the state over all of them.

    lse = log(sum(exp(lse_i)))
    out = sum(exp(lse_i - lse) * out_i)

That is an online softmax whose scores are the lse_i. It serves `merge_attention_states`, and attention's KV splits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu, Launch, allocate, ceil_div, power_of_two
from attnkit.backends.triton.numerics import INFINITY, larger, largest
from attnkit.backends.triton.strided import TensorRef, address, channel_offset, int64, strided
from attnkit.problem.attention import AttentionState, MergeProblem
from attnkit.problem.view import Operands, Spec, View

_STATES_AT_ONCE = 16  # a kernel's arguments must fit in 4 KB
_SPLITS_AT_ONCE = 16


class StateParams(NamedTuple):
    """An attention state. With split-KV, the splits lie one after another on the outer axis."""

    out: TensorRef
    lse: TensorRef | None
    max_and_sum: tl.constexpr
    """Whether `lse` holds `row_max` and then `row_sum`. One float32 would round the sum away beside a large maximum."""


def state_params(out: View, lse: View | None) -> StateParams:
    return StateParams(strided(out), strided(lse), tl.constexpr(lse is not None and lse.channels == 2))


class MergeParams(NamedTuple):
    outer: int
    heads: int
    tokens: int
    splits: int
    channels: tl.constexpr
    BLOCK_SPLITS: tl.constexpr
    BLOCK_M: tl.constexpr
    BLOCK_D: tl.constexpr


@triton.jit
def merge_kernel(states: tl.tuple, result: StateParams, args: MergeParams) -> None:
    """Merge BLOCK_M rows of every split of every state. A tile is (splits, rows, channels)."""
    row = int64(tl.program_id(0)) * args.BLOCK_M + tl.arange(0, args.BLOCK_M)
    head, token, outer = row % args.heads, row // args.heads % args.tokens, row // args.heads // args.tokens
    channel = tl.arange(0, args.BLOCK_D)
    is_row, is_channel = outer < args.outer, channel < args.channels

    row_max = tl.full((1, args.BLOCK_M, 1), -INFINITY, tl.float32)
    row_sum = tl.zeros((1, args.BLOCK_M, 1), tl.float32)
    acc = tl.zeros((1, args.BLOCK_M, args.BLOCK_D), tl.float32)
    for index in tl.static_range(len(states)):
        lses = address(states[index].lse, outer, head, token)[:, None]
        outs = address(states[index].out, outer, head, token)[:, None] + channel_offset(states[index].out, channel)
        for first in range(0, args.splits, args.BLOCK_SPLITS):
            split = int64(first + tl.arange(0, args.BLOCK_SPLITS))[:, None, None]
            exists = (split < args.splits) & is_row[:, None]
            split_lses = lses + split * args.outer * states[index].lse.outer
            lse = tl.load(split_lses, exists, INFINITY)
            out = tl.load(outs + split * args.outer * states[index].out.outer, exists & is_channel)
            empty = tl.abs(lse) == INFINITY
            new_max = larger(row_max, largest(tl.where(empty, -INFINITY, lse), 0))
            rescale = tl.where(row_max == -INFINITY, 0.0, tl.exp(row_max - new_max))
            p = tl.where(empty, 0.0, tl.exp(lse - new_max))
            if states[index].max_and_sum:
                p *= tl.load(split_lses + 1, exists, 0.0)
            row_sum = row_sum * rescale + tl.sum(p, 0, keep_dims=True)
            acc = acc * rescale + tl.sum(tl.where(empty, 0.0, p * out.to(tl.float32)), 0, keep_dims=True)
            row_max = new_max

    outs = address(result.out, outer, head, token)[None, :, None] + channel_offset(result.out, channel)
    tl.store(outs, tl.where(row_sum == 0, 0.0, acc / row_sum), is_row[None, :, None] & is_channel)
    if result.lse is not None:
        lses = address(result.lse, outer, head, token)[None, :, None]
        if result.max_and_sum:
            tl.store(lses, row_max, is_row[None, :, None])
            tl.store(lses + 1, row_sum, is_row[None, :, None])
        else:
            tl.store(lses, tl.where(row_sum == 0, INFINITY, row_max + tl.log(row_sum)), is_row[None, :, None])


def merge(problem: MergeProblem, gpu: Gpu) -> Run:
    states, result = list(problem.partials), problem.result
    if len(states) <= _STATES_AT_ONCE:
        return merge_launch(states, 1, *result, gpu)
    buffers = StateBuffers(f"first of {len(states)}", result.out, 1, gpu)
    first = merge_launch(states[:_STATES_AT_ONCE], 1, *buffers.state, gpu)
    rest = merge(MergeProblem((*states[_STATES_AT_ONCE:], buffers.state), result), gpu)

    def run(operands: Operands) -> None:
        operands = {**operands, **buffers.allocate()}
        first(operands)
        rest(operands)

    return run


def merge_launch(states: list[AttentionState], splits: int, out: View, lse: View | None, gpu: Gpu) -> Launch:
    block_d, rows = power_of_two(out.channels), math.prod(out.shape[:3])
    block_splits = min(power_of_two(splits), _SPLITS_AT_ONCE)
    block_m = max(gpu.tiles.elements // (block_splits * block_d), 1)
    args = MergeParams(*out.shape[:3], splits, *map(tl.constexpr, (out.channels, block_splits, block_m, block_d)))
    inputs, result = tuple(state_params(*state) for state in states), state_params(out, lse)
    return Launch(gpu, merge_kernel, (ceil_div(rows, block_m),), inputs, result, args, warps=4)


class StateBuffers:
    """The shapes of temporary float32 states like `out`, one for each split. Each call allocates its own."""

    def __init__(self, name: str, out: View, splits: int, gpu: Gpu) -> None:
        rows = (splits * out.shape.outer, out.shape.token, out.shape.head)
        self._specs = [
            Spec.dense(f"{name} {field}", torch.float32, (*rows, channels), gpu.device)
            for field, channels in (("out", out.channels), ("lse", 2 if splits > 1 else 1))
        ]
        self.state = AttentionState(*(View.of(spec, "BSND") for spec in self._specs))

    def allocate(self) -> Operands:
        return allocate(self._specs)
