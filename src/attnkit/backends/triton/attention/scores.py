"""The score options: what happens to q.k before the softmax. No other file of the backend applies one.

`apply_options` follows the order that `Scores` in problem/attention.py states. Sinks wait for the kernel's epilogue.
The derivatives follow it. In them, `dscores` is the gradient of its result, and so also that of the bias.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.triton.attention.row_block import BatchParams, PerRow, ProgramRows, per_head, per_row, row_address
from attnkit.backends.triton.numerics import INFINITY
from attnkit.backends.triton.strided import TensorRef, TokenIndex, address, channel_offset, int64, strided
from attnkit.problem.attention import AttentionProblem


class ScoreParams(NamedTuple):
    """A problem's `Scores`, with None for each option that is off."""

    scale: float
    head_factors: TensorRef | None
    """The scales of int8 scores, one for each head."""
    factors: PerRow | None
    clamp: tuple[float, float] | None
    softcap: tuple[float, float] | None
    """The cap and its inverse."""
    alibi_slopes: TensorRef | None
    alibi_sign: float | None
    alibi_root: tl.constexpr
    distance_bias: TensorRef | None
    bias: PerRow | None
    hidden: PerRow | None


def score_params(problem: AttentionProblem) -> ScoreParams:
    scores, alibi = problem.scores, problem.scores.alibi
    return ScoreParams(
        scale=scores.scale,
        head_factors=strided(problem.integers.score_scales) if problem.integers else None,
        factors=per_row(scores.factors),
        clamp=scores.clamp,
        softcap=(scores.softcap, min(1 / scores.softcap, torch.finfo(torch.float32).max)) if scores.softcap else None,
        alibi_slopes=strided(alibi.slopes) if alibi else None,
        alibi_sign=float(alibi.sign) if alibi else None,
        alibi_root=tl.constexpr(alibi.root if alibi else False),
        distance_bias=strided(scores.distance_bias),
        bias=per_row(scores.bias),
        hidden=per_row(scores.hidden),
    )


class LoadedOptions(NamedTuple):
    """What is looked up once for each row, before the loop. A field whose option is off holds anything."""

    scale: tl.tensor
    slope: tl.tensor
    bias_pointer: tl.tensor
    hidden_pointer: tl.tensor


@triton.jit
def load_row_options(options: ScoreParams, batch: BatchParams, rows: ProgramRows) -> LoadedOptions:
    scale, slope, bias, hidden = 1.0, 0.0, 0, 0
    if options is not None:
        scale = tl.full((batch.BLOCK_M, 1), options.scale, tl.float32)
        if options.head_factors is not None:
            scale *= per_head(options.head_factors, rows)[:, None]
        if options.factors is not None:
            scale *= tl.load(row_address(options.factors, batch, rows), rows.used, 0).to(tl.float32)[:, None]
        if options.alibi_slopes is not None:
            slope = options.alibi_sign * per_head(options.alibi_slopes, rows)[:, None]
        if options.bias is not None:
            bias = row_address(options.bias, batch, rows)[:, None]
        if options.hidden is not None:
            hidden = row_address(options.hidden, batch, rows)[:, None]
    return LoadedOptions(scale, slope, bias, hidden)


@triton.jit
def apply_options(
    scores: tl.tensor,
    options: ScoreParams,
    row: LoadedOptions,
    rows: ProgramRows,
    keys: TokenIndex,
    dense: tl.constexpr,
) -> tl.tensor:
    """Apply the options. `dense` is false for a tile that the dense mask and the bias are known to leave untouched."""
    scores *= row.scale
    if options.clamp is not None:
        scores = tl.where(scores < options.clamp[0], options.clamp[0], scores)  # unlike tl.maximum, this keeps NaN
        scores = tl.where(scores > options.clamp[1], options.clamp[1], scores)
    if options.softcap is not None:
        scores = _softcap(scores, options.softcap[0], options.softcap[1])
    distance, exists = rows.diagonal[:, None] - keys.position, rows.used[:, None] & keys.exists
    if options.alibi_slopes is not None:
        reach = tl.abs(distance).to(tl.float32)
        scores += row.slope * (tl.sqrt_rn(reach) if options.alibi_root else reach)
    if options.distance_bias is not None:
        table = address(options.distance_bias, rows.sequence, rows.head, 0)[:, None]
        bias = tl.load(table + int64(distance) * options.distance_bias.token, exists & (distance >= 0), 0)
        scores = _add_bias(scores, bias)
    if dense:
        scores = apply_dense(scores, options, row, rows, keys)
    return scores


@triton.jit
def apply_dense(
    scores: tl.tensor, options: ScoreParams, row: LoadedOptions, rows: ProgramRows, keys: TokenIndex
) -> tl.tensor:
    """Apply the options that have an entry for each pair of a query and a key."""
    exists = rows.used[:, None] & keys.exists
    if options.bias is not None:
        bias = tl.load(row.bias_pointer + channel_offset(options.bias.at, keys.position), exists, 0)
        scores = _add_bias(scores, bias)
    if options.hidden is not None:
        flags = tl.load(row.hidden_pointer + channel_offset(options.hidden.at, keys.position), exists, 0)
        scores = tl.where((flags.to(tl.float32) if flags.dtype.is_floating() else flags) != 0, -INFINITY, scores)
    return scores


@triton.jit
def through_softcap(dscores: tl.tensor, products: tl.tensor, options: ScoreParams) -> tl.tensor:
    """Return the gradient of the scaled `products`. The caller multiplies by the scale, once it has summed."""
    if options.softcap is not None:  # 1 - tanh^2, in a form that does not cancel
        tail = tl.exp(-2 * tl.abs(products * options.scale * options.softcap[1]))
        slope = 4 * tail / ((1 + tail) * (1 + tail))
        dscores = tl.where(dscores == 0, 0.0, dscores * slope)  # a hidden NaN stays out
    return dscores


@triton.jit
def slope_gradient(dscores: tl.tensor, options: ScoreParams, rows: ProgramRows, keys: TokenIndex) -> tl.tensor:
    """Return what these keys add to each row's term of the gradient of its ALiBi slope."""
    return options.alibi_sign * tl.sum(dscores * tl.abs(rows.diagonal[:, None] - keys.position).to(tl.float32), 1)


@triton.jit
def _softcap(x: tl.tensor, cap: tl.tensor, inverse_cap: tl.tensor) -> tl.tensor:
    """Return cap * tanh(x / cap), as x or the cap less a correction. The GPU's own tanh has only 11 good bits."""
    size = tl.abs(x * inverse_cap)
    square, tail = size * size, tl.exp(-2 * size)
    near = size < 0.75  # the exponential would cancel there, and a Padé approximant is exact
    lead = tl.where(near, x, tl.where(x < 0, -cap, cap))
    above = tl.where(near, square * (315 + 14 * square), 2 * tail)
    below = tl.where(near, 945 + square * (420 + 15 * square), 1 + tail)
    return lead - lead * (above / below)


@triton.jit
def _add_bias(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """Add a bias, in which -inf hides even a NaN."""
    bias = bias.to(tl.float32)
    return tl.where(bias == -INFINITY, -INFINITY, scores + bias)
