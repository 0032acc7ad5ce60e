"""The score options and their derivatives, as stages that a call without any never compiles.

`apply_score_options` follows the order that `problem.attention.Scores` states, and `differentiate_score_options` goes
back through it. The rest of the backend knows no option by name: `describe_scores` runs once for a problem,
`look_up_rows` once for a work tile, and the other two for each 16 rows of each key block.
"""

from typing import Annotated

from attnkit.backends.cpu.attention.block_map import MapRows, look_up_tiles
from attnkit.backends.cpu.attention.dense_masks import flag_element, hide_pairs
from attnkit.backends.cpu.attention.programs import (
    CapturedSums,
    ModRecord,
    Positions,
    Typed,
    describe_mod,
    look_up_positions,
    run_program,
)
from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS, RowTable
from attnkit.backends.cpu.attention.slopes import SUMS, add_to_slopes
from attnkit.backends.cpu.attention.softmax import HIDDEN
from attnkit.backends.cpu.panels import SQUARE, RowBindings, transpose_blocks
from attnkit.backends.cpu.planner.blocks import MAX_BLOCK_ROWS
from attnkit.backends.cpu.planner.key_lists import position_of
from attnkit.backends.cpu.planner.records import PlannerArgs, SequenceRecord
from attnkit.backends.cpu.planner.sequences import diagonal, row_in, sequence_of
from attnkit.backends.cpu.simd import vector
from attnkit.backends.cpu.simd.exp import soft_cap
from attnkit.backends.cpu.simd.memory import add_first, keep_lanes, load, load_integers, store
from attnkit.backends.cpu.simd.vector import LANES, fma, maximum, minimum, select, splat
from attnkit.problem.attention import AttentionGradientProblem, AttentionProblem, Scores
from attnkit.problem.program import changes_dscore
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, floats_at, invoke, pointer, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Int32s, Ints, Record
from attnkit.runtime.strided import Strided, row_address

_LEAST_CAP = 2.0**-126  # workers take anything smaller for 0, and they divide by the cap


class ScoresRecord(Record):
    """The `Scores` beyond their scale and sinks, and the scales of `Int8Gemms`. An absent option is all zeros."""

    look_up: int
    apply: int
    """The addresses of the two stages, or 0 if there is nothing for them to do."""
    mask: int
    """That of the stage that `apply` ends with, or 0. With a block map it runs on edge tiles alone."""
    factors: Strided
    score_mod: ModRecord
    mask_mod: ModRecord
    modify: int
    """The address of the stage that runs `score_mod`, or 0."""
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
    score_scales: Strided
    value_scales: Strided
    prob_steps: Strided
    differentiate: int
    """The address of that stage, in a backward pass that needs it."""
    keeps_plane: int
    """Whether that stage needs the softcap's derivative, or the scores that `score_mod` was given."""
    derivative_at: int
    """If not 0, those are kept so many floats after S, and so many before dS."""
    dbias: Strided
    """The sums of the bias's gradient. The outer axis goes over parts: what one KV head of a sequence adds to."""
    parts_per_sequence: int
    parts_per_head: int
    bias_parts: int
    """How many parts there are, if each share has one more of its own. Otherwise 0."""


class ScoresWorkspace(Record):
    """What is looked up once for each row of a block."""

    map: MapRows
    positions: Positions
    diagonal: Annotated[Int32s, MAX_BLOCK_ROWS]
    factor: Annotated[Floats, MAX_BLOCK_ROWS]
    prob_factor: Annotated[Floats, MAX_BLOCK_ROWS]
    slope: Annotated[Floats, MAX_BLOCK_ROWS]
    factors: Annotated[Ints, MAX_BLOCK_ROWS]
    distance_bias: Annotated[Ints, MAX_BLOCK_ROWS]
    bias: Annotated[Ints, MAX_BLOCK_ROWS]
    hidden: Annotated[Ints, MAX_BLOCK_ROWS]
    """The addresses of the row's entries in those four tensors."""
    slope_sums: Annotated[Ints, SUMS * MAX_BLOCK_ROWS]
    dbias_rows: Annotated[Ints, MAX_BLOCK_ROWS]
    """How far into a part each row's gradients are."""
    dbias: Annotated[Ints, 8]
    """The address of the part in hand comes first."""
    listed: Annotated[Ints, 8]
    """The block's `listed` comes first."""
    key_offsets: Annotated[Ints, MAX_BLOCK_KEYS]
    """Room for where each key of a key block is: in its sequence, or in a row of a dense mask."""
    dense: Annotated[Floats, MAX_BLOCK_ROWS * LANES]
    """Room for a vector for each row, or for each key of a key block, which has fewer."""


def describe_scores(options: ScoresRecord, problem: AttentionProblem, bindings: RowBindings) -> None:
    scores, integers = problem.scores, problem.integers
    if not (integers or problem.visibility.block_map) and scores == Scores(scores.scale, sinks=scores.sinks):
        return
    options.look_up, options.apply = bindings.stage(look_up_rows), bindings.stage(apply_score_options)
    if scores.bias or scores.hidden:
        options.mask = bindings.stage(apply_dense_masks, flag_element(scores.hidden))
    if scores.score_mod:
        describe_mod(options.score_mod, scores.score_mod, bindings)
        options.modify = bindings.stage(apply_score_mod, Typed.of(scores.score_mod))
    if scores.mask_mod:
        describe_mod(options.mask_mod, scores.mask_mod, bindings)
        options.mask = bindings.stage(apply_mask_mod, Typed.of(scores.mask_mod))
    for name in ("factors", "distance_bias", "bias", "hidden"):
        bindings.reads(getattr(options, name), getattr(scores, name))
    options.distance_bias.channel_stride = -options.distance_bias.token_stride
    options.softcap = scores.softcap and min(max(scores.softcap, _LEAST_CAP), 1 / _LEAST_CAP)
    if scores.clamp:
        options.clamps, options.least, options.most = True, *scores.clamp
    if scores.alibi:
        bindings.describe(options.alibi_slopes, scores.alibi.slopes)
        options.alibi_sign, options.alibi_root = scores.alibi.sign, scores.alibi.root
    for name, view in integers._asdict().items() if integers else ():
        bindings.describe(getattr(options, name), view)


def describe_gradients(options: ScoresRecord, problem: AttentionGradientProblem, bindings: RowBindings) -> None:
    dbias, summed = problem.dbias, Element.FLOAT32
    if dbias:
        _, heads, rows, _, keys = dbias.shape
        q = problem.forward.storage.q
        if dbias.shape.outer < problem.forward.batch or heads < q.shape.head or rows == 1:
            summed = Element.FLOAT64  # long sums
        options.dbias.element, options.dbias.channel_stride = summed, summed.size
        options.dbias.token_stride = keys * summed.size if rows > 1 else 0
        options.dbias.head_stride = rows * keys * summed.size if heads > 1 else 0
        options.dbias.outer_stride = min(problem.forward.group, heads) * rows * keys * summed.size
    if dbias or problem.dslopes or options.softcap:
        options.differentiate = bindings.stage(differentiate_score_options, summed)
    options.keeps_plane = options.softcap > 0


def describe_score_mod(options: ScoresRecord, problem: AttentionGradientProblem, bindings: RowBindings) -> CapturedSums:
    """Load the derivative of any `score_mod`, unless it would do nothing."""
    sums = CapturedSums(options.score_mod, problem)
    if sums.typed and (any(problem.dcaptured) or changes_dscore(sums.typed.program)):
        options.differentiate = bindings.stage(differentiate_score_mod, sums.typed)
        options.keeps_plane = sums.typed.program.reads("score")
    return sums


@step
def look_up_rows(options: ScoresRecord, work: ScoresWorkspace, plan: PlannerArgs, rows: RowTable, count: int) -> None:
    """Look up what the options need of each of a block's rows."""
    look_up_positions(work.positions, rows, count)
    count, work.listed[0] = round_up(count, LANES), rows.listed[0]
    look_up_tiles(plan, work.map, rows, count)
    for row in range(count):
        head, position = rows.head[row], rows.position[row]
        sequence = sequence_of(plan, rows.sequence[row], head // plan.group if plan.head_step else 0)
        work.diagonal[row] = diagonal(sequence, position)
        work.factor[row] = of_head(options.score_scales, head)
        work.prob_factor[row] = 1 / abs(of_head(options.prob_steps, head))
        if options.alibi_slopes.address:
            slope = floats_at(row_address(options.alibi_slopes, sequence.index, head, 0))[0]
            work.slope[row] = options.alibi_sign * slope
        if options.distance_bias.address:
            work.distance_bias[row] = row_address(options.distance_bias, sequence.index, head, work.diagonal[row])
        if options.bias.address:
            work.bias[row] = _row_of(options.bias, sequence, head, position)
        if options.hidden.address:
            work.hidden[row] = _row_of(options.hidden, sequence, head, position)
        if options.factors.address:
            work.factors[row] = _row_of(options.factors, sequence, head, position)
        if options.dbias.address:
            work.dbias_rows[row] = head % plan.group * options.dbias.head_stride + position * options.dbias.token_stride
    if options.factors.address:
        invoke(options.factors.stage, options.factors, work.factors, count, 0, 1, work.dense, 0)
        for row in range(count):
            work.factor[row] *= work.dense[row * LANES]


@step
def of_head(view: Strided, head: int) -> float:
    """Return a head's entry in a float32 tensor, or 1 if the tensor is absent."""
    return floats_at(row_address(view, 0, head, 0))[0] if view.address else 1.0


@step
def _row_of(view: Strided, sequence: SequenceRecord, head: int, position: int) -> int:
    return row_address(view, sequence.index, head, row_in(view, sequence, position))


@step
def apply_score_options(
    options: ScoresRecord, work: ScoresWorkspace, row: int, s: Floats, stride: int, start: int, count: int
) -> None:
    """Modify the scores of 16 rows from `row` on, for `count` keys from `start` on, which lie `stride` apart."""
    if options.factors.address or options.score_scales.address:
        factor = load(work.factor + row)
        for key in range(count):
            store(s + key * stride, load(s + key * stride) * factor)
    if options.modify:
        for key in range(count if options.derivative_at else 0):
            store(s + (options.derivative_at + key * stride), load(s + key * stride))
        invoke(options.modify, options, work, row, s, stride, start, count)
    if options.clamps:
        least, most = splat(options.least), splat(options.most)
        for key in range(count):
            store(s + key * stride, minimum(most, maximum(least, load(s + key * stride))))
    if options.softcap > 0:
        cap = splat(options.softcap)
        for key in range(count):
            store(s + key * stride, soft_cap(load(s + key * stride), cap))
        for key in range(count if options.derivative_at else 0):
            tanh = load(s + key * stride) / cap  # a NaN is either hidden, or in P already
            store(s + (options.derivative_at + key * stride), maximum(fma(tanh, tanh * -1.0, 1.0), splat(0.0)))
    if options.alibi_slopes.address:
        slope, diagonals, root = load(work.slope + row), load_integers(work.diagonal + row), options.alibi_root
        listed = work.listed[0]
        for key in range(count):
            at, position = s + key * stride, position_of(listed, start + key)
            distance = vector.magnitude(vector.to_floats(diagonals - position))
            store(at, fma(vector.square_root(distance) if root else distance, slope, load(at)))
    if options.distance_bias.address:
        _fetch_by_distance(options.distance_bias, work, row, start, count)
        _add_bias(s, stride, count, work.dense)
    if work.map.apply:
        invoke(work.map.apply, work.map, options.mask, options, work, row, s, stride, start, count)
    elif options.mask:
        invoke(options.mask, options, work, row, s, stride, start, count)


@step
def apply_dense_masks(
    options: ScoresRecord,
    work: ScoresWorkspace,
    row: int,
    s: Floats,
    stride: int,
    start: int,
    count: int,
    flags: Element,
) -> None:
    """Apply the last two options: `bias`, and `hidden`, which is read as `flags`."""
    if options.bias.address:
        _fetch_dense(options.bias, work.bias + row, start, count, work)
        _add_bias(s, stride, count, work.dense)
    if options.hidden.address and work.listed[0]:
        _gather_dense(options.hidden, work.hidden + row, start, count, work)
        for key in range(count):
            keep_lanes(s + key * stride, vector.is_zero(load(work.dense + key * LANES)), HIDDEN)
    elif options.hidden.address:
        hide_pairs(options.hidden, work.hidden + row, s, stride, start, count, flags)


@step
def apply_score_mod(
    options: ScoresRecord, work: ScoresWorkspace, row: int, s: Floats, stride: int, start: int, count: int, typed: Typed
) -> None:
    run_program(options.score_mod, work.positions, row, s, s, stride, start, count, work.dense, typed)


@step
def apply_mask_mod(
    options: ScoresRecord, work: ScoresWorkspace, row: int, s: Floats, stride: int, start: int, count: int, typed: Typed
) -> None:
    run_program(options.mask_mod, work.positions, row, s, s, stride, start, count, work.dense, typed)


@step
def differentiate_score_mod(
    options: ScoresRecord,
    work: ScoresWorkspace,
    row: int,
    rows: int,
    ds: Floats,
    stride: int,
    start: int,
    count: int,
    typed: Typed,
) -> None:
    """Take dS back through `score_mod`, and add to the gradients of its tensors."""
    scores = ds + -options.derivative_at
    run_program(options.score_mod, work.positions, row, ds, scores, stride, start, count, work.dense, typed)


@step
def differentiate_score_options(
    options: ScoresRecord,
    work: ScoresWorkspace,
    row: int,
    rows: int,
    ds: Floats,
    stride: int,
    start: int,
    count: int,
    summed: Element,
) -> None:
    """Add dS to the gradients of the bias and the slopes, and take it back through the softcap. `rows` are real."""
    listed = work.listed[0]
    if options.dbias.address and listed:
        for lane in range(rows):
            sums = pointer(work.dbias[0] + work.dbias_rows[row + lane], summed)
            for key in range(count):
                add_first(sums + position_of(listed, start + key), splat(ds[key * stride + lane]), 1)
    elif options.dbias.address:
        for key in range(count):
            store(work.dense + key * LANES, load(ds + key * stride))
        transpose_blocks(work.dense, SQUARE, LANES, ceil_div(count, LANES))
        for lane in range(rows):
            sums = pointer(work.dbias[0] + work.dbias_rows[row + lane], summed) + start
            for key in range(0, count, LANES):
                add_first(sums + key, load(work.dense + (key + lane) * LANES), count - key)
    if options.alibi_slopes.address:
        for key in range(count):
            work.key_offsets[key] = position_of(listed, start + key)
        diagonals = load_integers(work.diagonal + row)
        add_to_slopes(work.slope_sums + row * SUMS, ds, stride, diagonals, work.key_offsets, count)
    for key in range(count if options.derivative_at else 0):
        store(ds + key * stride, load(ds + key * stride) * load(ds + (key * stride - options.derivative_at)))


@step
def _add_bias(s: Floats, stride: int, count: int, dense: Floats) -> None:
    for key in range(count):
        at, bias = s + key * stride, load(dense + key * LANES)
        store(at, select(bias <= HIDDEN, bias, load(at) + bias))


@step
def _fetch_dense(view: Strided, rows: Ints, start: int, count: int, work: ScoresWorkspace) -> None:
    """Read a bias or a mask into `work.dense` as the scores are laid out: a vector for each key, rows in the lanes."""
    if work.listed[0]:
        _gather_dense(view, rows, start, count, work)
        return
    invoke(view.stage, view, rows, LANES, start * view.channel_stride, count, work.dense, SQUARE)
    transpose_blocks(work.dense, SQUARE, LANES, ceil_div(count, LANES))


@step
def _gather_dense(view: Strided, rows: Ints, start: int, count: int, work: ScoresWorkspace) -> None:
    """Read the entries of listed keys, each as a row of one channel. The heads of a query often share theirs."""
    dense, entries = work.dense, work.dense + MAX_BLOCK_KEYS * LANES
    for key in range(count):
        work.key_offsets[key] = position_of(work.listed[0], start + key) * view.channel_stride
    invoke(view.stage, view, work.key_offsets, count, rows[0], 1, entries, 0)
    for key in range(count):
        store(dense + key * LANES, splat(entries[key * LANES]))
    for lane in range(1, LANES if view.head_stride else 1):
        invoke(view.stage, view, work.key_offsets, count, rows[lane], 1, entries, 0)
        for key in range(count):
            dense[key * LANES + lane] = entries[key * LANES]


@step
def _fetch_by_distance(view: Strided, work: ScoresWorkspace, row: int, start: int, count: int) -> None:
    """Read likewise from a table that ends at each row's diagonal. Later keys get anything, and will be hidden."""
    for lane in range(LANES):
        keys, dense = min(work.diagonal[row + lane] + 1 - start, count), work.dense + lane * LANES
        if keys > 0:
            source = work.distance_bias + (row + lane)
            invoke(view.stage, view, source, 1, start * view.channel_stride, keys, dense, SQUARE)
    transpose_blocks(work.dense, SQUARE, LANES, ceil_div(count, LANES))
