"""The online softmax, and the merge of its partial results. Each lane of a vector is a query row.

For each key block, and then for two results over different keys:

    new_max = max(row_max, max of S)                new_max = max(max_1, max_2)
    P       = exp(S - new_max)                      f_i     = exp(max_i - new_max)
    rescale = exp(row_max - new_max)                row_sum = f_1 * sum_1 + f_2 * sum_2
    row_sum = rescale * row_sum + sum of P          acc     = f_1 * acc_1 + f_2 * acc_2
"""

import math
from functools import reduce
from operator import add
from typing import Annotated

import torch

from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.panels import clear_rows, panel_floats, pitch_of
from attnkit.backends.cpu.planner.blocks import BLOCK_ROWS, LARGE_HEAD, MAX_BLOCK_ROWS, SMALL_HEAD
from attnkit.backends.cpu.simd.exp import exp
from attnkit.backends.cpu.simd.memory import load, staging, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, joined, maximum, read, splat
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, log, round_up
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats, Record
from attnkit.runtime.values import F32, loop, when

HIDDEN = -math.inf
"""The score of a key that a row does not see."""
EMPTY_LSE = math.inf
WIDEST = MAX_HEAD_SIZE + LANES  # a rotary part starts a chunk of its own
ROW_PANEL = max(
    panel_floats(MAX_BLOCK_ROWS, SMALL_HEAD + LANES),
    panel_floats(BLOCK_ROWS, LARGE_HEAD + LANES),
    panel_floats(BLOCK_ROWS // 2, WIDEST),
)
"""The floats in the largest panel of a row block."""
_NO_MAX = torch.finfo(torch.float32).min  # finite, so that a hidden score less row_max is -inf and never NaN


class PartialResult(Record):
    """The attention of a block's rows over some of their keys. A row that saw none has a `row_sum` of 0."""

    row_max: Annotated[Floats, MAX_BLOCK_ROWS]
    row_sum: Annotated[Floats, MAX_BLOCK_ROWS]
    shortfall: Annotated[Floats, MAX_BLOCK_ROWS]
    """What the rough exponential for bfloat16 left out of `row_sum`. It is kept only for the lse."""
    acc: Annotated[Floats, ROW_PANEL]
    """A panel of P V. It comes last, so that the record can be cut to size."""

    @classmethod
    def size_for(cls, rows: int, channels: int) -> int:
        return cls.size - 4 * (ROW_PANEL - panel_floats(rows, channels))


@step
def reset(state: PartialResult, rows: int, channels: int) -> None:
    for row in range(0, rows, LANES):
        store(state.row_max + row, splat(_NO_MAX))
        store(state.row_sum + row, splat(0.0))
        store(state.shortfall + row, splat(0.0))
    clear_rows(state.acc, pitch_of(rows), round_up(rows, LANES), channels)


@step
def online_softmax(
    state: PartialResult,
    row: int,
    rows: int,
    s: Floats,
    stride: int,
    keys: int,
    rescales: Floats,
    wants_lse: int,
    dot: Dot,
) -> Vector:
    """Turn the scores of 16 rows from `row` on into probabilities, in place, and update `row_max` and `row_sum`.

    The caller must multiply `acc` by `rescales[row]`. P is padded with zeros to a multiple of `dot.key_step` keys, and
    packed as `dot` wants it. Return the logarithm of each row's largest probability. Only the first `rows` matter.
    """
    padded = round_up(keys, dot.key_step)
    old_max, block_max = load(state.row_max + row), block_maximum(s, stride, keys, dot)
    new_max = maximum(block_max, old_max)
    if dot.rounds_probs and wants_lse:  # apart from row_sum, so that asking for the lse changes no bit of out
        earlier = load(state.shortfall + row) * exp(old_max - new_max)
        store(state.shortfall + row, earlier + _shortfall(s, stride, padded, new_max))
    block_sum = _exponentiate(s, rows, stride, padded, new_max, dot)
    rescale = exp(old_max - new_max)
    store(rescales + row, rescale)
    store(state.row_max + row, new_max)
    store(state.row_sum + row, fma(load(state.row_sum + row), rescale, block_sum))
    return block_max - new_max


@step
def block_maximum(s: Floats, stride: int, keys: int, dot: Dot) -> Vector:
    """Pad the scores of 16 rows with hidden keys, to a multiple of `dot.key_step`, and return each row's largest."""
    padded = round_up(keys, dot.key_step)
    for key in range(keys, padded):
        store(s + key * stride, splat(HIDDEN))
    return _max_over_keys(s, stride, padded)


@instruction
def _max_over_keys(s: Floats, stride: int, keys: int) -> Vector:
    """Return the largest score of each row, over a multiple of 4 keys. NaN does not count."""

    def take_four(iteration: int, tops: list[Vector]) -> list[Vector]:
        return [maximum(load(s + (iteration * 4 + key) * stride), top) for key, top in enumerate(tops)]

    return reduce(maximum, loop(ceil_div(keys, 4), [filled(_NO_MAX)] * 4, take_four))


@instruction
def _exponentiate(s: Floats, rows: int, stride: int, keys: int, row_max: Vector, dot: Dot) -> Vector:
    """Replace S by P = exp(S - row_max), over a multiple of 4 keys, and return the sum of each row.

    It goes down one register's lanes at a time, so that the constants stay in the other registers.
    """
    unroll, exponential = isa().exp_unroll, isa().softmax_exp(dot.rounds_probs)

    def column(start: Floats, top: Vector) -> Vector:
        def take_keys(iteration: int, total: list[Vector]) -> list[Vector]:
            scores = [read(start + (iteration * unroll + key) * stride, F32, top.lanes) - top for key in range(unroll)]
            probs = exponential(joined(scores)).registers()
            packed = dot.pack_probs(probs)
            for index, p in enumerate(packed):
                (start + (iteration * len(packed) + index) * stride).write(p.ir)
            return [total[0] + reduce(add, map(add, probs[::2], probs[1::2]))]

        return loop(ceil_div(keys, unroll), [top.like(0.0)], take_keys)[0]

    sums = staging(Element.FLOAT32)
    store(sums, splat(0.0))
    for index, top in enumerate(row_max.registers()):
        with when(rows, ">", first := index * top.lanes):
            (sums + first).write(column(s + first, top).ir)
    return load(sums)


@instruction
def _shortfall(s: Floats, stride: int, keys: int, row_max: Vector) -> Vector:
    """Return by how much the sum of the rough exponentials is less than that of the fine ones."""
    fine, rough = isa().softmax_exp(False), isa().softmax_exp(True)

    def take_key(key: int, total: list[Vector]) -> list[Vector]:
        score = load(s + key * stride) - row_max
        return [total[0] + (fine(score) - rough(score))]

    return loop(keys, [filled(0.0)], take_key)[0]


@step
def logsumexp(state: PartialResult, row: int) -> float:
    return state.row_max[row] + log(state.row_sum[row] + state.shortfall[row]) if state.row_sum[row] != 0 else EMPTY_LSE


@step
def merge(state: PartialResult, part: PartialResult, rows: int, channels: int, factors: Floats) -> None:
    """Add the partial result `part` to `state`. `factors` is room for two vectors."""
    pitch = pitch_of(rows)
    for first in range(0, rows, LANES):
        own, other = merge_statistics(state, first, load(part.row_max + first), load(part.row_sum + first))
        store(state.shortfall + first, fma(load(part.shortfall + first), other, load(state.shortfall + first)))
        store(factors, own)
        store(factors + LANES, other)
        for chunk in range(ceil_div(channels, LANES)):
            for lane in range(min(LANES, rows - first)):
                at = chunk * pitch + (first + lane) * LANES
                merged = fma(load(state.acc + at), factors[lane], load(part.acc + at) * factors[LANES + lane])
                store(state.acc + at, merged)


@step
def merge_statistics(state: PartialResult, row: int, row_max: Vector, row_sum: Vector) -> tuple[Vector, Vector]:
    """Merge another result's `row_max` and `row_sum` into 16 rows. Return the factors for this `acc` and the other."""
    old_max = load(state.row_max + row)
    new_max = maximum(row_max, old_max)
    own, other = exp(old_max - new_max), exp(row_max - new_max)
    store(state.row_max + row, new_max)
    store(state.row_sum + row, fma(load(state.row_sum + row), own, row_sum * other))
    store(state.shortfall + row, load(state.shortfall + row) * own)
    return own, other
