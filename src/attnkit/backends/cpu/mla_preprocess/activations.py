"""The steps on either side of a projection: from a row to a product's inputs, and from its sums to a row."""

from attnkit.backends.cpu.mla_preprocess.records import Call, Linear, Workspace
from attnkit.backends.cpu.mla_preprocess.rows import load_within, read_number, read_row
from attnkit.backends.cpu.simd.integers import unsigned_offset
from attnkit.backends.cpu.simd.memory import load, load_integers, rounded_as, store
from attnkit.backends.cpu.simd.vector import (
    LANES,
    Vector,
    first_lane,
    fma,
    lane_maximum,
    larger_size,
    largest_lane,
    maximum,
    splat,
    to_floats,
)
from attnkit.backends.cpu.simd.weight_tiling import store_inputs
from attnkit.problem.mla_preprocess import Activations
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats


@step
def make_inputs(call: Call, linear: Linear, token: int, row: Floats) -> None:
    """Codes are (row - origin) / scale + shift."""
    view, quantised = linear.weight.view, call.activations != Activations.NONE
    count, element, target = view.channels, view.element, linear.inputs + token * linear.input_stride
    origin, scale, shift = 0.0, 1.0, 0.0
    if quantised and not linear.scale.address:
        origin, scale, shift = _span(row, count, call.activations == Activations.PER_TOKEN_SYMM)
    linear.token_scales[token], linear.token_offsets[token] = scale, shift - origin / scale
    if linear.scale.address:  # which the caller's descales and biases undo
        scale = read_number(linear.scale, linear.scale.address)
        shift = read_number(linear.offset, linear.offset.address) if linear.offset.address else 0.0
    for channel in range(0, linear.weight.padded_bytes // view.item_size, LANES):
        value = load_within(row, channel, count, 0.0)
        value = (value - origin) / scale + shift if quantised else rounded_as(value, element)
        store_inputs(target, channel, value, element)


@step
def make_ones(call: Call, linear: Linear) -> None:
    target = linear.inputs + call.tokens * linear.input_stride
    for channel in range(0, linear.weight.padded_bytes, LANES):
        store_inputs(target, channel, splat(1 - unsigned_offset()), linear.weight.view.element)


@step
def _span(row: Floats, count: int, symmetric: bool) -> tuple[float, float, float]:
    """The origin, the scale and the shift. The scale is not finite unless the whole row is."""
    sizes, highs, lows = splat(0.0), splat(row[0]), splat(-row[0])
    for channel in range(0, count, LANES):
        value = load_within(row, channel, count, row[0])
        sizes, highs, lows = larger_size(sizes, value), maximum(highs, value), maximum(lows, value * -1.0)
    size, high, low = first_lane(largest_lane(sizes)), first_lane(lane_maximum(highs)), -first_lane(lane_maximum(lows))
    scale = first_lane(splat(size / 127 if symmetric else high / 255 - low / 255 + 0 * size))
    # The least number falls on a tie. Counting from it keeps that exact.
    return 0.0 if symmetric else low, 1.0 if scale == 0 else scale, 0.0 if symmetric or scale == 0 else -127.5


@step
def descale(call: Call, work: Workspace, linear: Linear, first: int, count: int, target: Floats, pitch: int) -> None:
    """From `work.sums`, which are those of `count` rows from `first` on, to rows of `target`, rounded like x."""
    descales, biases, element = work.weights, work.biases, call.x.element
    quantised, biased, counted = linear.descale.address, linear.bias.address, call.counts_weights
    if quantised:
        read_row(linear.descale, quantised + first * linear.descale.channel_stride, count, descales)
    if biased:
        read_row(linear.bias, biased + first * linear.bias.channel_stride, count, biases)
    totals = work.sums + call.tokens * call.sum_pitch
    for token in range(call.tokens):
        sums, row = work.sums + token * call.sum_pitch, target + token * pitch
        scale, offset = linear.token_scales[token], linear.token_offsets[token]
        for channel in range(0, count, LANES):
            value = load(sums + channel)
            if quantised:
                exact = load_integers(sums + channel)
                total = load_integers(totals + channel) if counted else exact
                if counted:
                    exact = exact - total * unsigned_offset()
                value = _wide_sum(exact, load_integers(biases + channel)) if biased else to_floats(exact)
                if counted:
                    value = fma(to_floats(total), -offset, value)
                value = value * load(descales + channel) * scale
            store(row + channel, rounded_as(value, element))


@instruction
def _wide_sum(a: Vector, b: Vector) -> Vector:
    """Of int32, with one rounding. It may not fit int32, but the sums of their upper and lower halves fit float32."""
    upper = to_floats(a & -0x10000) + to_floats(b & -0x10000)
    return upper + to_floats((a & 0xFFFF) + (b & 0xFFFF))
