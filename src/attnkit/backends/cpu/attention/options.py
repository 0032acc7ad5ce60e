"""The score options, as two stages that a call without any never compiles."""

from attnkit.backends.cpu.attention.records import Call, Options, Workspace
from attnkit.backends.cpu.attention.rows import row_count
from attnkit.backends.cpu.attention.scores import HIDDEN
from attnkit.backends.cpu.attention.weights import of_head
from attnkit.backends.cpu.simd.functions import soft_cap
from attnkit.backends.cpu.simd.memory import load, load_integers, store
from attnkit.backends.cpu.simd.vector import (
    LANES,
    fma,
    magnitude,
    maximum,
    minimum,
    nonzero,
    select,
    splat,
    square_root,
    to_floats,
)
from attnkit.backends.cpu.slabs import transpose_strips
from attnkit.planner.records import Block, Sequence
from attnkit.planner.visibility import diagonal, sequence_of
from attnkit.problem.view import Addressing
from attnkit.runtime.instructions import ceil_div, floats_at, invoke, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.strided import Strided, row_address

_SQUARE = LANES * LANES


@step
def describe_options(call: Call, block: Block, work: Workspace) -> None:
    """Look up, once for a piece, what the options need of each row."""
    options, rows, count = call.options, work.rows, round_up(row_count(block), LANES)
    for row in range(count):
        head, position = rows.head[row], rows.position[row]
        sequence = sequence_of(call.job, rows.sequence[row], head // call.job.group)
        rows.diagonal[row] = diagonal(sequence, position)
        rows.factor[row] = of_head(options.score_scales, head)
        rows.codes_per_weight[row] = 1 / abs(of_head(options.weight_steps, head))
        if options.alibi_slopes.address:
            slope = floats_at(row_address(options.alibi_slopes, sequence.index, head, 0))[0]
            rows.slope[row] = options.alibi_sign * slope
        rows.distance_bias[row] = row_address(options.distance_bias, sequence.index, head, rows.diagonal[row])
        rows.bias[row] = _row_of(options.bias, sequence, head, position)
        rows.hidden[row] = _row_of(options.hidden, sequence, head, position)
        work.addresses[row] = _row_of(options.factors, sequence, head, position)
    if options.factors.address:
        invoke(options.factors.stage, options.factors, work.addresses, count, 0, 1, work.scores, 0)
        for row in range(count):
            rows.factor[row] *= work.scores[row * LANES]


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
    rows = work.rows
    if options.factors.address or options.score_scales.address:
        factor = load(rows.factor + row)
        for key in range(count):
            store(scores + key * width, load(scores + key * width) * factor)
    if options.clamps:
        least, most = splat(options.least), splat(options.most)
        for key in range(count):
            store(scores + key * width, minimum(most, maximum(least, load(scores + key * width))))
    if options.softcap > 0:
        cap = splat(options.softcap)
        for key in range(count):
            store(scores + key * width, soft_cap(load(scores + key * width), cap))
    if options.alibi_slopes.address:
        slope, diagonals, root = load(rows.slope + row), load_integers(rows.diagonal + row), options.alibi_root
        for key in range(count):
            at, distance = scores + key * width, magnitude(to_floats(diagonals - (start + key)))
            store(at, fma(square_root(distance) if root else distance, slope, load(at)))
    if options.distance_bias.address:
        _fetch_by_distance(options.distance_bias, work, row, start, count)
        _add_bias(scores, width, count, work.dense)
    if options.bias.address:
        _fetch_dense(options.bias, rows.bias + row, start, count, work.dense)
        _add_bias(scores, width, count, work.dense)
    if options.hidden.address:
        _fetch_dense(options.hidden, rows.hidden + row, start, count, work.dense)
        for key in range(count):
            at = scores + key * width
            store(at, select(nonzero(load(work.dense + key * LANES)), HIDDEN, load(at)))


@step
def _add_bias(scores: Floats, width: int, count: int, lines: Floats) -> None:
    for key in range(count):
        at, bias = scores + key * width, load(lines + key * LANES)
        store(at, select(bias <= HIDDEN, bias, load(at) + bias))


@step
def _fetch_dense(view: Strided, rows: Ints, start: int, count: int, lines: Floats) -> None:
    """One line for each key, with the strip's rows in the lanes."""
    invoke(view.stage, view, rows, LANES, start * view.channel_stride, count, lines, _SQUARE)
    transpose_strips(lines, _SQUARE, LANES, ceil_div(count, LANES))


@step
def _fetch_by_distance(view: Strided, work: Workspace, row: int, start: int, count: int) -> None:
    """The same, but the table ends at each row's diagonal. Lanes after it keep what they held, and will be hidden."""
    for lane in range(LANES):
        keys, lines = min(work.rows.diagonal[row + lane] + 1 - start, count), work.dense + lane * LANES
        if keys > 0:
            source = work.rows.distance_bias + (row + lane)
            invoke(view.stage, view, source, 1, start * view.channel_stride, keys, lines, _SQUARE)
    transpose_strips(work.dense, _SQUARE, LANES, ceil_div(count, LANES))
