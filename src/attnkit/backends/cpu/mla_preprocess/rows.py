"""What is done to one token's row of float32. A row has room to spare after it, which steps may read and overwrite."""

import math

from attnkit.backends.cpu.mla_preprocess.records import Call, RmsNorm, Workspace
from attnkit.backends.cpu.simd.memory import load, staging, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, first_lanes, fma, lane_sum, select, splat
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.view import Element
from attnkit.runtime.instructions import invoke, local, on_stack
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.strided import Strided, channel_offset

_SHORT_SUM = 512  # a long sum loses less when it is taken in two levels


@instruction
def _cell() -> Ints:
    return on_stack(Element.INT64, 1)


@instruction
def _number_room() -> Floats:
    return staging(Element.FLOAT32)


@step
def read_row(view: Strided, address: int, count: int, row: Floats) -> None:
    """A slab of one row, with no gap between its chunks, is a plain row."""
    source = _cell()
    source[0] = address
    for first in range(0, count, MAX_HEAD_SIZE):
        channels = min(count - first, MAX_HEAD_SIZE)
        invoke(view.stage, view, source, 1, channel_offset(view, first), channels, row + first, LANES)


@step
def read_number(view: Strided, address: int) -> float:
    room = _number_room()
    read_row(view, address, 1, room)
    return room[0]


@step
def write_row(view: Strided, address: int, row: Floats) -> None:
    target, part = _cell(), local(Strided)
    part.group_bits, part.group_stride = view.group_bits, view.group_stride
    part.pack_bits, part.channel_stride = view.pack_bits, view.channel_stride
    for first in range(0, view.channels, MAX_HEAD_SIZE):
        target[0], part.channels = address + channel_offset(view, first), min(view.channels - first, MAX_HEAD_SIZE)
        invoke(view.stage, part, target, 1, row + first, LANES)


@instruction
def load_within(row: Floats, channel: int, count: int, beyond: float) -> Vector:
    return select(first_lanes(count - channel), load(row + channel), splat(beyond))


@step
def normalise(call: Call, work: Workspace, norm: RmsNorm, source: Floats) -> None:
    """Into `work.row`, which may be the source."""
    count, squares = norm.weight.channels, splat(0.0)
    for start in range(0, count, _SHORT_SUM):
        part = splat(0.0)
        for channel in range(start, min(start + _SHORT_SUM, count), LANES):
            value = load_within(source, channel, count, 0.0)
            part = fma(value, value, part)
        squares += part
    rstd = splat(1 / math.sqrt(lane_sum(squares) / count + call.eps))
    row, weights, biases, biased = work.row, work.weights, work.biases, norm.bias.address
    read_row(norm.weight, norm.weight.address, count, weights)
    if biased:
        read_row(norm.bias, biased, count, biases)
    for channel in range(0, count, LANES):
        value = load(source + channel) * rstd * load(weights + channel)
        store(row + channel, value + load(biases + channel) if biased else value)


@step
def rotated(call: Call, work: Workspace, token: int, source: Floats) -> Floats:
    if not call.cos.address:
        return source
    half, row, cos = call.cos.channels // 2, work.row, call.angles + 2 * token * call.angle_pitch
    sin = cos + call.angle_pitch
    for first in range(0, 2 * half, half):  # the second half overwrites what the first spills
        partner, sign = (-half, 1.0) if first else (half, -1.0)
        for channel in range(first, first + half, LANES):
            turned = load(source + (channel + partner)) * load(sin + channel) * sign
            store(row + channel, fma(load(source + channel), load(cos + channel), turned))
    return row
