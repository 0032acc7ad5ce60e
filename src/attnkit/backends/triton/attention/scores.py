"""What happens to q.k before the softmax. The rest of the backend knows no option by name."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.triton.attention.rows import Batch, PerRow, Rows, per_head, per_row, row_address
from attnkit.backends.triton.numbers import INFINITY, soft_capped
from attnkit.backends.triton.scales import Place
from attnkit.backends.triton.strided import Strided, address, channel_offset, strided, wide
from attnkit.problem.attention import AttentionProblem


class Alibi(NamedTuple):
    slopes: Strided
    sign: float
    root: tl.constexpr


class Options(NamedTuple):
    scale: float
    head_factors: Strided | None
    factors: PerRow | None
    clamp: tuple[float, float] | None
    softcap: tuple[float, float] | None
    """The cap and its inverse."""
    alibi: Alibi | None
    distance_bias: Strided | None
    bias: PerRow | None
    hidden: PerRow | None


def options_of(problem: AttentionProblem) -> Options:
    scores, alibi = problem.scores, problem.scores.alibi
    return Options(
        scores.scale,
        strided(problem.integers.score_scales) if problem.integers else None,
        per_row(scores.factors),
        scores.clamp,
        (scores.softcap, min(1 / scores.softcap, torch.finfo(torch.float32).max)) if scores.softcap else None,
        Alibi(strided(alibi.slopes), float(alibi.sign), tl.constexpr(alibi.root)) if alibi else None,
        strided(scores.distance_bias),
        per_row(scores.bias),
        per_row(scores.hidden),
    )


class RowOptions(NamedTuple):
    """What is looked up once for each row. Fields that the options do not need hold anything."""

    scale: tl.tensor
    slope: tl.tensor
    bias: tl.tensor
    hidden: tl.tensor


@triton.jit
def row_options(options: Options, batch: Batch, rows: Rows) -> RowOptions:
    scale, slope, bias, hidden = 1.0, 0.0, 0, 0
    if options is not None:
        scale = tl.full((batch.tile_rows, 1), options.scale, tl.float32)
        if options.head_factors is not None:
            scale *= per_head(options.head_factors, rows)[:, None]
        if options.factors is not None:
            scale *= tl.load(row_address(options.factors, batch, rows), rows.used, 0).to(tl.float32)[:, None]
        if options.alibi is not None:
            slope = options.alibi.sign * per_head(options.alibi.slopes, rows)[:, None]
        if options.bias is not None:
            bias = row_address(options.bias, batch, rows)[:, None]
        if options.hidden is not None:
            hidden = row_address(options.hidden, batch, rows)[:, None]
    return RowOptions(scale, slope, bias, hidden)


@triton.jit
def modified(scores: tl.tensor, options: Options, of_row: RowOptions, rows: Rows, place: Place) -> tl.tensor:
    scores *= of_row.scale
    if options.clamp is not None:
        scores = tl.where(scores < options.clamp[0], options.clamp[0], scores)  # which keeps NaN
        scores = tl.where(scores > options.clamp[1], options.clamp[1], scores)
    if options.softcap is not None:
        scores = soft_capped(scores, options.softcap[0], options.softcap[1])
    distance, exists = rows.diagonal[:, None] - place.position, rows.used[:, None] & place.exists
    if options.alibi is not None:
        reach = tl.abs(distance).to(tl.float32)
        scores += of_row.slope * (tl.sqrt_rn(reach) if options.alibi.root else reach)
    if options.distance_bias is not None:
        table = address(options.distance_bias, rows.sequence, rows.head, 0)[:, None]
        scores = _biased(
            scores, tl.load(table + wide(distance) * options.distance_bias.token, exists & (distance >= 0), 0)
        )
    if options.bias is not None:
        scores = _biased(scores, tl.load(of_row.bias + channel_offset(options.bias.at, place.position), exists, 0))
    if options.hidden is not None:
        flags = tl.load(of_row.hidden + channel_offset(options.hidden.at, place.position), exists, 0)
        scores = tl.where((flags.to(tl.float32) if flags.dtype.is_floating() else flags) != 0, -INFINITY, scores)
    return scores


@triton.jit
def _biased(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """A bias of -inf hides even a NaN."""
    bias = bias.to(tl.float32)
    return tl.where(bias == -INFINITY, -INFINITY, scores + bias)
