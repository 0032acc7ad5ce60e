"""Rotary embedding. A program takes some heads of q, k or v, and reads each channel's partner by a second load:

    out[d] = x[d] * cos[d] -+ x[partner of d] * sin[d]

`problem.rope` has the formulas in full. Positions are clamped to the tables, because only the GPU sees them.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu, Launch, ceil_div, power_of_two
from attnkit.backends.triton.numerics import divide
from attnkit.backends.triton.strided import TensorRef, address, channel_offset, int64, load_clamped, strided
from attnkit.problem.rope import Heads, RopeProblem, check_positions
from attnkit.problem.view import Operands

_TILE = 2048  # elements. Four tiles are live at once


class HeadsParams(NamedTuple):
    x: TensorRef
    out: TensorRef
    norm_weight: TensorRef | None
    heads: int
    first_program: int
    programs: int
    channels: tl.constexpr
    rotary: tl.constexpr
    BLOCK_M: tl.constexpr
    BLOCK_D: tl.constexpr


class RopeParams(NamedTuple):
    cos: TensorRef
    sin: TensorRef
    positions: TensorRef | None
    table_rows: int
    sequences: int
    tokens: int
    eps: float
    weight_plus_one: tl.constexpr
    round_first: tl.constexpr
    interleaved: tl.constexpr
    half_tables: tl.constexpr
    transposed: tl.constexpr


@triton.jit
def rope_kernel(parts: tl.tuple, args: RopeParams) -> None:
    for index in tl.static_range(len(parts)):
        block = tl.program_id(0) - parts[index].first_program
        if (block >= 0) & (block < parts[index].programs):
            _rotate_block(parts[index], args, block)


@triton.jit
def _rotate_block(part: HeadsParams, args: RopeParams, block: tl.tensor) -> None:
    row = int64(block) * part.BLOCK_M + tl.arange(0, part.BLOCK_M)
    head, token, sequence = row % part.heads, row // part.heads % args.tokens, row // part.heads // args.tokens
    is_row, channel = (sequence < args.sequences)[:, None], tl.arange(0, part.BLOCK_D)
    sequence = tl.minimum(sequence, args.sequences - 1)
    exists, rotates = is_row & (channel < part.channels), is_row & (channel < part.rotary)

    heads = address(part.x, sequence, head, token)[:, None]
    x, rstd = _load(heads, part.x, channel, exists), 1.0
    if part.norm_weight is not None:
        rstd = divide(1.0, tl.sqrt_rn(divide(tl.sum(x * x, 1, keep_dims=True), part.channels) + args.eps))
        x = _weighted(x * rstd, part.norm_weight, part, args, channel)

    if part.rotary > 0:
        half: tl.constexpr = part.rotary // 2
        if args.interleaved:
            is_first, partner, pair = channel % 2 == 0, channel ^ 1, channel // 2
        else:
            is_first, partner, pair = channel < half, (channel + half) % part.rotary, channel % half
        other = _load(heads, part.x, partner, rotates)
        if part.norm_weight is not None:
            other = _weighted(other * rstd, part.norm_weight, part, args, partner)
        table_row = token
        if args.positions is not None:
            table_row = load_clamped(address(args.positions, sequence, 0, token), 0, args.table_rows - 1)
        cos_entry = pair if args.half_tables else channel
        sin_entry = partner if args.transposed and not args.half_tables else cos_entry
        cos = _load(address(args.cos, sequence, head, table_row)[:, None], args.cos, cos_entry, rotates)
        sin = _load(address(args.sin, sequence, head, table_row)[:, None], args.sin, sin_entry, rotates)
        negated = ~is_first if args.transposed else is_first
        x = tl.where(rotates, x * cos + other * tl.where(negated, -sin, sin), x)
    tl.store(address(part.out, sequence, head, token)[:, None] + channel_offset(part.out, channel), x, exists)


@triton.jit
def _load(rows: tl.tensor, view: TensorRef, channel: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(rows + channel_offset(view, channel), exists, 0.0).to(tl.float32)


@triton.jit
def _weighted(n: tl.tensor, view: TensorRef, part: HeadsParams, args: RopeParams, channel: tl.tensor) -> tl.tensor:
    """Finish RMSNorm, with its roundings."""
    weight = _load(view.pointer, view, channel, channel < part.channels)
    if args.round_first:
        n = n.to(part.x.pointer.dtype.element_ty).to(tl.float32)
    if args.weight_plus_one:
        weight += 1.0
    return (n * weight).to(part.x.pointer.dtype.element_ty).to(tl.float32)


def rope(problem: RopeProblem, gpu: Gpu) -> Run:
    parts, programs = [], 0
    for part in problem.parts:
        parts.append(_heads_params(part, programs))
        programs += parts[-1].programs
    tables, shape = (strided(problem.cos), strided(problem.sin), strided(problem.positions)), problem.parts[0].x.shape
    flags = map(tl.constexpr, (*problem.norm[1:], *problem.pairing))
    args = RopeParams(*tables, problem.cos.shape.token, shape.outer, shape.token, problem.norm.eps, *flags)
    launch = Launch(gpu, rope_kernel, (programs,), tuple(parts), args, warps=4)

    def run_checked(operands: Operands) -> None:
        check_positions(problem, operands)
        launch(operands)

    return run_checked if gpu.is_host else launch


def _heads_params(part: Heads, first_program: int) -> HeadsParams:
    block_d = power_of_two(part.x.channels)
    block_m = max(_TILE // block_d, 1)
    views = strided(part.x), strided(part.out), strided(part.norm_weight)
    programs = ceil_div(math.prod(part.x.shape[:3]), block_m)
    constants = map(tl.constexpr, (part.x.channels, part.rotary, block_m, block_d))
    return HeadsParams(*views, part.x.shape.head, first_program, programs, *constants)
