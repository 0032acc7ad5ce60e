"""The online softmax, and the merge of its partial results."""

import math

import torch

from attnkit.backends.cpu.attention.records import Call, PartialResult, Workspace
from attnkit.backends.cpu.attention.scores import HIDDEN
from attnkit.backends.cpu.panels import clear_rows, pitch_of
from attnkit.backends.cpu.simd.functions import exp, exponentiate, largest_of, shortfall_of
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.products import Product
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, maximum, splat
from attnkit.backends.cpu.simd.wide_tiles import KEY_STEP
from attnkit.runtime.instructions import ceil_div, log, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats

EMPTY_LSE = math.inf
_NO_PEAK = torch.finfo(torch.float32).min  # finite, so that a hidden score less the peak is -inf and never NaN


@step
def reset(state: PartialResult, rows: int, channels: int) -> None:
    for row in range(0, rows, LANES):
        store(state.row_max + row, splat(_NO_PEAK))
        store(state.row_sum + row, splat(0.0))
        store(state.shortfall + row, splat(0.0))
    clear_rows(state.acc, pitch_of(rows), round_up(rows, LANES), channels)


@step
def weigh(
    call: Call,
    state: PartialResult,
    work: Workspace,
    row: int,
    scores: Floats,
    width: int,
    count: int,
    product: Product,
) -> Vector:
    """Turn a strip of scores into weights, in place, and leave in `work.rescale` what the earlier ones are now worth.

    Weights of 0 are added up to a multiple of `KEY_STEP`. In bfloat16, two keys share a line. Returns the largest
    score, less the peak.
    """
    padded = round_up(count, KEY_STEP)
    for key in range(count, padded):
        store(scores + key * width, splat(HIDDEN))
    before, largest = load(state.row_max + row), largest_of(scores, width, padded, _NO_PEAK)
    peak = maximum(largest, before)
    if product.is_paired and call.lse.address:  # apart from the total, so that asking for the lse changes no bit of out
        earlier = load(state.shortfall + row) * exp(before - peak)
        store(state.shortfall + row, earlier + shortfall_of(scores, width, padded, peak))
    total = exponentiate(scores, width, padded, peak, product)
    rescale = exp(before - peak)
    store(work.rescale + row, rescale)
    store(state.row_max + row, peak)
    store(state.row_sum + row, fma(load(state.row_sum + row), rescale, total))
    return largest - peak


@step
def logsumexp(state: PartialResult, row: int) -> float:
    return state.row_max[row] + log(state.row_sum[row] + state.shortfall[row]) if state.row_sum[row] != 0 else EMPTY_LSE


@step
def absorb(state: PartialResult, row: int, peak: Vector, total: Vector) -> tuple[Vector, Vector]:
    """Add another part's peak and total to a strip. Returns the factors for this part's sums and the other's."""
    before = load(state.row_max + row)
    joint = maximum(peak, before)
    own, other = exp(before - joint), exp(peak - joint)
    store(state.row_max + row, joint)
    store(state.row_sum + row, fma(load(state.row_sum + row), own, total * other))
    store(state.shortfall + row, load(state.shortfall + row) * own)
    return own, other


@step
def merge(state: PartialResult, part: PartialResult, rows: int, channels: int, factors: Floats) -> None:
    """Add `part` to `state`. `factors` is room for two vectors."""
    pitch = pitch_of(rows)
    for first in range(0, rows, LANES):
        own, other = absorb(state, first, load(part.row_max + first), load(part.row_sum + first))
        store(state.shortfall + first, fma(load(part.shortfall + first), other, load(state.shortfall + first)))
        store(factors, own)
        store(factors + LANES, other)
        for chunk in range(ceil_div(channels, LANES)):
            for lane in range(min(LANES, rows - first)):
                at = chunk * pitch + (first + lane) * LANES
                store(
                    state.acc + at,
                    fma(load(state.acc + at), factors[lane], load(part.acc + at) * factors[LANES + lane]),
                )
