"""The int8 codes of y, and the scale and offset that they are taken with."""

from attnkit.backends.cpu.norm.epilogue import second_stream
from attnkit.backends.cpu.norm.prologue import distance_ahead
from attnkit.backends.cpu.norm.records import Call, Workspace
from attnkit.backends.cpu.norm.walk import Place, address_in, stream_in, whole_vectors
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, load, only_first, put, store
from attnkit.backends.cpu.simd.vector import LANES, first_lane, lane_maximum, maximum, select, splat
from attnkit.problem.norm import Scaling
from attnkit.problem.view import Element
from attnkit.runtime.instructions import floats_at, invoke, prefetch
from attnkit.runtime.language import constant, step
from attnkit.runtime.record import Floats

_CODE, _BYTE = constant(Element.INT8), constant(Element.UINT8)
_LEAST_NORMAL = 2.0**-126


@step
def read_static_scale(call: Call, work: Workspace) -> None:
    result = call.quantised
    store(work.offset, splat(0.0))
    if result.scaling == Scaling.STATIC:
        invoke(result.scale.stage, result.scale.address, 0, LANES, work.scale)
        if result.offset.address:
            invoke(result.offset.stage, result.offset.address, 0, LANES, work.offset)


@step
def extremes(y: Floats, count: int, order: Element) -> tuple[float, float]:
    """The largest y and the largest -y."""
    high = low = splat(y[0])
    for channel in range(0, count, LANES):
        value = load(y + channel)
        if channel + LANES > count:
            value = only_first(count - channel, value, high, order)
        high, low = maximum(high, value), select(low < value, low, value)
    return first_lane(lane_maximum(high)), first_lane(lane_maximum(low * -1.0))


@step
def choose_scale(call: Call, work: Workspace, place: Place, size: float, high: float, low: float) -> None:
    """`size` is the largest magnitude, or NaN if there is one. `high` and `low` are the `extremes`."""
    result = call.quantised
    scale = floats_at(address_in(call.walk, result.scale, place))
    scale[0] = size / 127 if result.scaling == Scaling.SYMMETRIC or size != size else (0.0 + high + low) / 255
    if scale[0] == 0:
        scale[0] = 1.0
    store(work.scale, splat(scale[0]))
    if result.offset.address:
        offset = floats_at(address_in(call.walk, result.offset, place))
        offset[0] = (0.0 + low - high) / (2 * scale[0])
        store(work.offset, splat(offset[0]))


@step
def quantise(call: Call, work: Workspace, place: Place, count: int, y: Floats, order: Element) -> None:
    walk, result, scale, offset = call.walk, call.quantised, load(work.scale), load(work.offset)
    codes, whole = stream_in(walk, result.codes, place), whole_vectors(walk, count)
    ahead = address_in(walk, second_stream(call), place) + distance_ahead(call, second_stream(call))
    # Symmetric codes cannot leave their range, unless the scale is NaN or has lost bits.
    unsaturated = whole if result.scaling == Scaling.SYMMETRIC and work.scale[0] > _LEAST_NORMAL else 0
    for channel in range(0, unsaturated, LANES):
        prefetch(ahead + channel * order.size)
        put(codes, channel, count, load(y + channel) / scale, _BYTE, order, WHOLE)
    for channel in range(unsaturated, whole, LANES):
        prefetch(ahead + channel * order.size)
        put(codes, channel, count, load(y + channel) / scale + offset, _CODE, order, WHOLE)
    for channel in range(whole, count, LANES):
        put(codes, channel, count, load(y + channel) / scale + offset, _CODE, order, PIECEMEAL)
