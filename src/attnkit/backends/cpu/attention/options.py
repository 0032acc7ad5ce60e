"""The score options, as two stages that a call without any never compiles.

The rest of the backend knows no option by name: `fill_settings` runs once for a problem, `describe_options` once for a
piece, and `apply_options` for each strip of scores.
"""

from collections.abc import Callable
from typing import Annotated

from attnkit.backends.cpu.attention.records import MAX_ROWS, Call, Options, Rows, Workspace
from attnkit.backends.cpu.attention.scores import HIDDEN
from attnkit.backends.cpu.attention.weights import of_head
from attnkit.backends.cpu.panels import transpose_blocks
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import Block, Sequence
from attnkit.backends.cpu.planner.visibility import diagonal, sequence_of
from attnkit.backends.cpu.simd.functions import soft_cap
from attnkit.backends.cpu.simd.memory import keep_lanes, load, load_integers, store
from attnkit.backends.cpu.simd.vector import (
    LANES,
    fma,
    is_zero,
    magnitude,
    maximum,
    minimum,
    select,
    splat,
    square_root,
    to_floats,
)
from attnkit.problem.attention import Scores
from attnkit.problem.view import Addressing, View
from attnkit.runtime.instructions import address_of, ceil_div, floats_at, invoke, record_at, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Int32s, Ints, Record, record
from attnkit.runtime.strided import Bindings, Strided, row_address

_SQUARE = LANES * LANES
_LEAST_CAP = 2.0**-126  # workers take anything smaller for 0, and they divide by the cap


@record
class Settings(Record):
    """The `Scores` beyond their scale and sinks. An absent option is all zeros."""

    factors: Strided
    clamps: int
    least: float
    most: float
    softcap: float
    alibi_slopes: Strided
    alibi_sign: float
    alibi_root: int
    distance_bias: Strided
    """Its channels are the keys, so their stride is the opposite of that of its tokens."""
    bias: Strided
    hidden: Strided


@record
class RowOptions(Record):
    """What is looked up once for each row of a block."""

    diagonal: Annotated[Int32s, MAX_ROWS]
    factor: Annotated[Floats, MAX_ROWS]
    slope: Annotated[Floats, MAX_ROWS]
    distance_bias: Annotated[Ints, MAX_ROWS]
    bias: Annotated[Ints, MAX_ROWS]
    hidden: Annotated[Ints, MAX_ROWS]
    """The addresses of the row's biases and explicit mask."""


assert RowOptions.size <= Rows.options.size  # type: ignore[attr-defined]


def fill_settings(
    options: Options, scores: Scores, bindings: Bindings, describe_decoded: Callable[[Strided, View | None], None]
) -> None:
    """`describe_decoded` is for a tensor of any dtype, whose rows the kernel turns into float32."""
    settings = Settings.from_buffer(options.settings)  # type: ignore[arg-type]
    for name in ("factors", "distance_bias", "bias", "hidden"):
        describe_decoded(getattr(settings, name), getattr(scores, name))
    settings.distance_bias.channel_stride = -settings.distance_bias.token_stride
    settings.softcap = scores.softcap and min(max(scores.softcap, _LEAST_CAP), 1 / _LEAST_CAP)
    if scores.clamp:
        settings.clamps, settings.least, settings.most = True, *scores.clamp
    if scores.alibi:
        bindings.describe(settings.alibi_slopes, scores.alibi.slopes)
        settings.alibi_sign, settings.alibi_root = scores.alibi.sign, scores.alibi.root


@step
def _settings(options: Options) -> Settings:
    return record_at(address_of(options.settings), Settings)


@step
def _row_options(work: Workspace) -> RowOptions:
    return record_at(address_of(work.rows.options), RowOptions)


@step
def describe_options(call: Call, block: Block, work: Workspace) -> None:
    """Look up, once for a piece, what the options need of each row."""
    options, rows, count = call.options, work.rows, round_up(row_count(block), LANES)
    settings, of_row = _settings(options), _row_options(work)
    for row in range(count):
        head, position = rows.head[row], rows.position[row]
        sequence = sequence_of(call.job, rows.sequence[row], head // call.job.group)
        of_row.diagonal[row] = diagonal(sequence, position)
        of_row.factor[row] = of_head(options.score_scales, head)
        rows.codes_per_weight[row] = 1 / abs(of_head(options.prob_steps, head))
        if settings.alibi_slopes.address:
            slope = floats_at(row_address(settings.alibi_slopes, sequence.index, head, 0))[0]
            of_row.slope[row] = settings.alibi_sign * slope
        of_row.distance_bias[row] = row_address(settings.distance_bias, sequence.index, head, of_row.diagonal[row])
        of_row.bias[row] = _row_of(settings.bias, sequence, head, position)
        of_row.hidden[row] = _row_of(settings.hidden, sequence, head, position)
        work.addresses[row] = _row_of(settings.factors, sequence, head, position)
    if settings.factors.address:
        invoke(settings.factors.stage, settings.factors, work.addresses, count, 0, 1, work.scores, 0)
        for row in range(count):
            of_row.factor[row] *= work.scores[row * LANES]


@step
def _row_of(view: Strided, sequence: Sequence, head: int, position: int) -> int:
    if view.addressing == Addressing.PACKED:
        position += sequence.queries_before
    elif view.addressing == Addressing.DIAGONAL:
        position = max(diagonal(sequence, position), 0)  # a head without keys has rows all the same
    return row_address(view, sequence.index, head, position)


@step
def apply_options(
    options: Options, work: Workspace, row: int, scores: Floats, width: int, start: int, count: int
) -> None:
    """To a strip of scores, as `modify_scores` gets it."""
    settings, of_row = _settings(options), _row_options(work)
    if settings.factors.address or options.score_scales.address:
        factor = load(of_row.factor + row)
        for key in range(count):
            store(scores + key * width, load(scores + key * width) * factor)
    if settings.clamps:
        least, most = splat(settings.least), splat(settings.most)
        for key in range(count):
            store(scores + key * width, minimum(most, maximum(least, load(scores + key * width))))
    if settings.softcap > 0:
        cap = splat(settings.softcap)
        for key in range(count):
            store(scores + key * width, soft_cap(load(scores + key * width), cap))
    if settings.alibi_slopes.address:
        slope, diagonals, root = load(of_row.slope + row), load_integers(of_row.diagonal + row), settings.alibi_root
        for key in range(count):
            at, distance = scores + key * width, magnitude(to_floats(diagonals - (start + key)))
            store(at, fma(square_root(distance) if root else distance, slope, load(at)))
    if settings.distance_bias.address:
        _fetch_by_distance(settings.distance_bias, work, row, start, count)
        _add_bias(scores, width, count, work.dense)
    if settings.bias.address:
        _fetch_dense(settings.bias, of_row.bias + row, start, count, work.dense)
        _add_bias(scores, width, count, work.dense)
    if settings.hidden.address:
        _fetch_dense(settings.hidden, of_row.hidden + row, start, count, work.dense)
        for key in range(count):
            keep_lanes(scores + key * width, is_zero(load(work.dense + key * LANES)), HIDDEN)


@step
def _add_bias(scores: Floats, width: int, count: int, lines: Floats) -> None:
    for key in range(count):
        at, bias = scores + key * width, load(lines + key * LANES)
        store(at, select(bias <= HIDDEN, bias, load(at) + bias))


@step
def _fetch_dense(view: Strided, rows: Ints, start: int, count: int, lines: Floats) -> None:
    """One line for each key, with the strip's rows in the lanes."""
    invoke(view.stage, view, rows, LANES, start * view.channel_stride, count, lines, _SQUARE)
    transpose_blocks(lines, _SQUARE, LANES, ceil_div(count, LANES))


@step
def _fetch_by_distance(view: Strided, work: Workspace, row: int, start: int, count: int) -> None:
    """The same, but the table ends at each row's diagonal. Lanes after it keep what they held, and will be hidden."""
    of_row = _row_options(work)
    for lane in range(LANES):
        keys, lines = min(of_row.diagonal[row + lane] + 1 - start, count), work.dense + lane * LANES
        if keys > 0:
            source = of_row.distance_bias + (row + lane)
            invoke(view.stage, view, source, 1, start * view.channel_stride, keys, lines, _SQUARE)
    transpose_blocks(work.dense, _SQUARE, LANES, ceil_div(count, LANES))
