"""Stages that apply a quantised cache's scales and offsets, and those that quantise probabilities for int8 GEMMs.

The GEMMs run on the bare quantised values. (value + offset) * scale is linear, so a scale moves to wherever there are
fewest numbers to multiply:

    a scale that varies     of K goes to       of V goes to
    by channel              the queries        acc
    by token                the scores         the probabilities
    by group                the packed keys    the packed values
"""

from typing import Any

from attnkit.backends.cpu.attention.operands import locate_tokens
from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace, QuantisationRecord
from attnkit.backends.cpu.attention.softmax import PartialResult
from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.key_lists import position_of
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.simd.convert import ROUNDER, power_of_two
from attnkit.backends.cpu.simd.exp import exp
from attnkit.backends.cpu.simd.lanes import lane_sum, repeat_in_lanes
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, isa, maximum, minimum, splat
from attnkit.problem.attention import LARGEST_PROB
from attnkit.problem.view import GROUP_CHANNELS, Quantisation, Varies
from attnkit.runtime.instructions import ceil_div, invoke, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import Strided, integer_at, row_address

_LEAST_STEP = 1e-30  # so that its reciprocal is finite


def stages_for(keys: Quantisation, values: Quantisation) -> dict[str, Any]:
    """Return the stages that such a cache needs, by their fields in `DequantiseStages`."""
    if keys.varies is Varies.BY_GROUP:
        return {"groups": scale_groups}
    stages: dict[str, Any] = {"queries": scale_queries}
    if keys.varies is Varies.BY_TOKEN or keys.offset is not None:
        stages["scores"] = scale_scores
    if values.varies is Varies.BY_TOKEN:
        stages["probs"] = scale_probs
    if values.varies is Varies.BY_CHANNEL or values.offset is not None:
        stages["acc"] = scale_acc
    return stages


@step
def scale_queries(args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, count: int, pitch: int) -> None:
    """Scale the packed queries, and leave in `work.offset_terms` what K's offset adds to a row's scores.

    If the offset varies by token, that is what an offset of 1 adds.
    """
    own, keys, rows, channels = args.q_scales, args.k_scales, work.rows, args.q.channels
    held = -1
    for row in range(count):
        factor = splat(_query_scale(args, work, row) if own.scale.address else 1.0)
        if keys.varies == Varies.BY_CHANNEL and held != rows.head[row] // args.plan.group:
            held = rows.head[row] // args.plan.group
            _read_channels(keys, held, channels, work)
        term = splat(0.0)
        for chunk in range(ceil_div(channels, LANES)):
            at = work.q + (chunk * pitch + row * LANES)
            query, offset = load(at) * factor, splat(1.0)
            if keys.varies == Varies.BY_CHANNEL:
                query, offset = query * load(work.scales + chunk * LANES), load(work.offsets + chunk * LANES)
            term = fma(query, offset, term)
            store(at, query)
        work.offset_terms[row], work.offset_sums[row] = lane_sum(term) * args.scale, 0.0


@step
def _query_scale(args: AttentionArgs, work: AttentionWorkspace, row: int) -> float:
    own, rows = args.q_scales, work.rows
    sequence = args.plan.sequences[rows.sequence[row]]
    token = (sequence.queries.start + rows.position[row]) >> own.token_bits
    _read_row(own.scale, row_address(own.scale, sequence.index, rows.head[row], token), 1, work, work.factors)
    return work.factors[0]


@step
def stored_score_scale(args: AttentionArgs, work: AttentionWorkspace, row: int) -> float:
    """Return the product of a quantised query's scale and the one scale of the keys."""
    _read_row(args.k_scales.scale, args.k_scales.scale.address, 1, work, work.scales)
    return work.scales[0] * _query_scale(args, work, row)


@step
def scale_scores(
    args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, row: int, stride: int, start: int, count: int
) -> None:
    """Scale `work.s`, which holds `stride` rows from `row` on, for `count` keys from `start` on."""
    keys = args.k_scales
    if keys.varies == Varies.BY_TOKEN:
        _spread_tokens(args, keys, block, work, stride, start, count)
    for lane in range(0, stride if keys.offset.address else 0, LANES):
        term, by_token = load(work.offset_terms + (row + lane)), keys.varies == Varies.BY_TOKEN
        for key in range(count):
            at = key * stride + lane
            store(work.s + at, load(work.s + at) + (term * load(work.offsets + at) if by_token else term))
    if keys.varies == Varies.BY_TOKEN:
        _multiply(work.s, work.scales, count * stride)


@step
def scale_probs(
    args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, row: int, stride: int, start: int, count: int
) -> None:
    """Scale the probabilities likewise, and gather in `work.offset_sums` what V's offsets add to a row's channels."""
    _spread_tokens(args, args.v_scales, block, work, stride, start, count)
    _multiply(work.s, work.scales, count * stride)
    for lane in range(0, stride if args.v_scales.offset.address else 0, LANES):
        added = splat(0.0)
        for key in range(count):
            added = fma(load(work.s + (key * stride + lane)), load(work.offsets + (key * stride + lane)), added)
        total = work.offset_sums + (row + lane)
        store(total, fma(load(total), load(work.rescale + (row + lane)), added))


@step
def scale_acc(args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, state: PartialResult) -> None:
    values, rows, held = args.v_scales, row_count(block), -1
    for row in range(rows):
        if values.varies == Varies.BY_CHANNEL and held != work.rows.head[row] // args.plan.group:
            held = work.rows.head[row] // args.plan.group
            _read_channels(values, held, args.v.channels, work)
        for chunk in range(ceil_div(args.v.channels, LANES)):
            at, line = state.acc + (chunk * pitch_of(rows) + row * LANES), chunk * LANES
            if values.varies == Varies.BY_CHANNEL:
                store(at, fma(load(work.offsets + line), state.row_sum[row], load(at)) * load(work.scales + line))
            else:
                store(at, load(at) + work.offset_sums[row])


@step
def scale_groups(
    scales: QuantisationRecord, block: RowBlock, head: int, start: int, count: int, panel: Floats, pitch: int
) -> None:
    """Scale a panel of keys or values, by scales that vary with both the token and the channel."""
    view = scales.scale
    for key in range(count):
        exponents = row_address(view, block.sequence, block.head + head, position_of(block.listed, start + key))
        for group in range(view.channels):
            factor = power_of_two(integer_at(view, exponents + group * view.channel_stride))
            for chunk in range(group * GROUP_CHANNELS // LANES, (group + 1) * GROUP_CHANNELS // LANES):
                at = panel + (chunk * pitch + key * LANES)
                store(at, load(at) * factor)


@step
def _multiply(target: Floats, factors: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, load(target + at) * load(factors + at))


@step
def _read_row(view: Strided, address: int, channels: int, work: AttentionWorkspace, line: Floats) -> None:
    work.scale_addresses[0] = address
    invoke(view.stage, view, work.scale_addresses, 1, 0, channels, line, LANES)


@step
def _read_channels(scales: QuantisationRecord, head: int, channels: int, work: AttentionWorkspace) -> None:
    """Read one head's scales and offsets into `work.scales` and `work.offsets`."""
    _read_row(scales.scale, row_address(scales.scale, 0, head, 0), channels, work, work.scales)
    if scales.offset.address:
        _read_row(scales.offset, row_address(scales.offset, 0, head, 0), channels, work, work.offsets)
    else:
        for channel in range(0, channels, LANES):
            store(work.offsets + channel, splat(0.0))


@step
def _spread_tokens(
    args: AttentionArgs,
    scales: QuantisationRecord,
    block: RowBlock,
    work: AttentionWorkspace,
    stride: int,
    start: int,
    count: int,
) -> None:
    """Lay the keys' scales and offsets out like their scores, in `work.scales` and `work.offsets`."""
    addresses = work.scale_addresses
    per_head = block.row_stop - block.row_start if block.heads > 1 else stride
    for view, target in ((scales.scale, work.scales), (scales.offset, work.offsets)):
        if not view.address:
            break
        if scales.token_bits:
            for key in range(count):
                addresses[key] = row_address(view, block.sequence, block.head, (start + key) >> scales.token_bits)
        else:
            locate_tokens(args, view, block, start, start + count, addresses)
        for head in range(block.heads):
            offset, lane = head * view.head_stride, head * per_head
            while lane < (head + 1) * per_head:
                lane += repeat_in_lanes(target + lane, stride, addresses, offset, count, (head + 1) * per_head - lane)


# Probabilities as int8, for `Int8Gemms`. A step that the caller gives is applied once, by the epilogue.


@step
def quantise_probs(
    args: AttentionArgs,
    work: AttentionWorkspace,
    row: int,
    p: Floats,
    stride: int,
    keys: int,
    largest: Vector,
    dot: Dot,
) -> None:
    """Quantise and pack 16 rows of P for the prefill kernel. `largest` is the logarithm of each row's largest."""
    prob_step, factor = splat(1.0), load(work.scores.prob_factor + row)
    if not args.scores.prob_steps.address:
        prob_step = maximum(exp(largest) / LARGEST_PROB, splat(_LEAST_STEP))
        factor = splat(1.0) / prob_step
    store(work.prob_steps + row, prob_step)
    most, rounder = isa().held(LARGEST_PROB), isa().held(ROUNDER)
    for index in range(round_up(keys, dot.key_step) // dot.depth):
        packed = dot.quantise_probs(p + index * dot.depth * stride, stride, factor, most, rounder)
        store(p + index * stride, packed)


@step
def round_probs(
    args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, row: int, stride: int, start: int, count: int
) -> None:
    """Round P to integers for the decode kernel, whose sums of so few and such small ones are exact in float32."""
    for lane in range(0, stride, LANES):
        factor = load(work.scores.prob_factor + (row + lane))
        for key in range(count):
            at = work.s + (key * stride + lane)
            store(at, minimum(load(at) * factor, splat(LARGEST_PROB)) + ROUNDER - ROUNDER)
