"""Stages that apply scales and offsets. The products run on the bare codes.

(code + offset) * scale is linear, so a scale moves to wherever there are fewest numbers to multiply: one that varies
by channel goes to the queries or the sums, and one that varies by token goes to the scores or the weights.
"""

from attnkit.backends.cpu.attention.records import Call, PartialResult, QuantisationRecord, Workspace
from attnkit.backends.cpu.attention.tokens import locate_tokens
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.simd.convert import power_of_two
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, fma, lane_sum, repeat_in_lanes, splat
from attnkit.problem.view import GROUP_CHANNELS, Varies
from attnkit.runtime.instructions import ceil_div, invoke
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import Strided, integer_at, row_address


@step
def scale_queries(call: Call, block: Block, work: Workspace, count: int, pitch: int) -> None:
    """Also leaves in `work.offset_terms` what k's offset adds to a row's scores: as is, or for an offset of 1."""
    own, keys, rows, channels = call.q_scales, call.k_scales, work.rows, call.q.channels
    held = -1
    for row in range(count):
        factor = splat(1.0)
        if own.scale.address:
            sequence = call.job.sequences[rows.sequence[row]]
            token = (sequence.queries.start + rows.position[row]) >> own.token_bits
            _read_line(own.scale, row_address(own.scale, sequence.index, rows.head[row], token), 1, work, work.factors)
            factor = splat(work.factors[0])
        if keys.varies == Varies.BY_CHANNEL and held != rows.head[row] // call.job.group:
            held = rows.head[row] // call.job.group
            _read_channels(keys, held, channels, work)
        term = splat(0.0)
        for chunk in range(ceil_div(channels, LANES)):
            at = work.queries + (chunk * pitch + row * LANES)
            query, offset = load(at) * factor, splat(1.0)
            if keys.varies == Varies.BY_CHANNEL:
                query, offset = query * load(work.scales + chunk * LANES), load(work.offsets + chunk * LANES)
            term = fma(query, offset, term)
            store(at, query)
        work.offset_terms[row], work.offset_sums[row] = lane_sum(term) * call.scale, 0.0


@step
def scale_scores(call: Call, block: Block, work: Workspace, row: int, width: int, start: int, count: int) -> None:
    """`work.scores` holds `width` rows from `row` on, for `count` keys from `start` on."""
    keys = call.k_scales
    if keys.varies == Varies.BY_TOKEN:
        _spread_tokens(call, keys, block, work, width, start, count)
    for lane in range(0, width if keys.offset.address else 0, LANES):
        term, by_token = load(work.offset_terms + (row + lane)), keys.varies == Varies.BY_TOKEN
        for key in range(count):
            at = key * width + lane
            store(work.scores + at, load(work.scores + at) + (term * load(work.offsets + at) if by_token else term))
    if keys.varies == Varies.BY_TOKEN:
        _multiply(work.scores, work.scales, count * width)


@step
def scale_weights(call: Call, block: Block, work: Workspace, row: int, width: int, start: int, count: int) -> None:
    """The same for weights. What v's offsets add to every channel of a row gathers in `work.offset_sums`."""
    _spread_tokens(call, call.v_scales, block, work, width, start, count)
    _multiply(work.scores, work.scales, count * width)
    for lane in range(0, width if call.v_scales.offset.address else 0, LANES):
        added = splat(0.0)
        for key in range(count):
            added = fma(load(work.scores + (key * width + lane)), load(work.offsets + (key * width + lane)), added)
        total = work.offset_sums + (row + lane)
        store(total, fma(load(total), load(work.rescale + (row + lane)), added))


@step
def scale_sums(call: Call, block: Block, work: Workspace, state: PartialResult) -> None:
    values, rows, held = call.v_scales, row_count(block), -1
    for row in range(rows):
        if values.varies == Varies.BY_CHANNEL and held != work.rows.head[row] // call.job.group:
            held = work.rows.head[row] // call.job.group
            _read_channels(values, held, call.v.channels, work)
        for chunk in range(ceil_div(call.v.channels, LANES)):
            at, line = state.acc + (chunk * pitch_of(rows) + row * LANES), chunk * LANES
            if values.varies == Varies.BY_CHANNEL:
                store(at, fma(load(work.offsets + line), state.row_sum[row], load(at)) * load(work.scales + line))
            else:
                store(at, load(at) + work.offset_sums[row])


@step
def scale_groups(
    scales: QuantisationRecord, sequence: int, head: int, start: int, count: int, slab: Floats, pitch: int
) -> None:
    """Scales that vary both ways can go nowhere but into the decoded keys or values."""
    view = scales.scale
    for key in range(count):
        exponents = row_address(view, sequence, head, start + key)
        for group in range(view.channels):
            factor = power_of_two(integer_at(view, exponents + group * view.channel_stride))
            for chunk in range(group * GROUP_CHANNELS // LANES, (group + 1) * GROUP_CHANNELS // LANES):
                at = slab + (chunk * pitch + key * LANES)
                store(at, load(at) * factor)


@step
def _multiply(target: Floats, factors: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, load(target + at) * load(factors + at))


@step
def _read_line(view: Strided, address: int, channels: int, work: Workspace, line: Floats) -> None:
    work.scale_addresses[0] = address
    invoke(view.stage, view, work.scale_addresses, 1, 0, channels, line, LANES)


@step
def _read_channels(scales: QuantisationRecord, head: int, channels: int, work: Workspace) -> None:
    """One head's scales and offsets, into `work.scales` and `work.offsets`."""
    _read_line(scales.scale, row_address(scales.scale, 0, head, 0), channels, work, work.scales)
    if scales.offset.address:
        _read_line(scales.offset, row_address(scales.offset, 0, head, 0), channels, work, work.offsets)
    else:
        for channel in range(0, channels, LANES):
            store(work.offsets + channel, splat(0.0))


@step
def _spread_tokens(
    call: Call, scales: QuantisationRecord, block: Block, work: Workspace, width: int, start: int, count: int
) -> None:
    """Lay the keys' scales and offsets out like their scores, in `work.scales` and `work.offsets`."""
    addresses = work.scale_addresses
    per_head = block.row_stop - block.row_start if block.heads > 1 else width
    for view, target in ((scales.scale, work.scales), (scales.offset, work.offsets)):
        if not view.address:
            break
        if scales.token_bits:
            for key in range(count):
                addresses[key] = row_address(view, block.sequence, block.head, (start + key) >> scales.token_bits)
        else:
            locate_tokens(call, view, block, start, start + count, addresses)
        for head in range(block.heads):
            offset, lane = head * view.head_stride, head * per_head
            while lane < (head + 1) * per_head:
                lane += repeat_in_lanes(target + lane, width, addresses, offset, count, (head + 1) * per_head - lane)
