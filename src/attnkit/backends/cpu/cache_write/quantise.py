"""Stages that turn a slab of one token's heads into number / scale - offset, which a store then rounds to codes."""

from attnkit.backends.cpu.cache_write.records import Call, Place, Transfer
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.simd.convert import exponent_for_float4, power_of_two
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import (
    LANES,
    Vector,
    first_lane,
    larger_size,
    largest_lane,
    maximum,
    select,
    splat,
)
from attnkit.problem.view import Element, Varies
from attnkit.runtime.instructions import ceil_div, floats_at, pointer
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import Strided, row_address
from attnkit.runtime.values import Pointer


@step
def quantise_by_channel(call: Call, transfer: Transfer, place: Place, slab: Floats) -> None:
    """The scales and the offsets are in the next two slabs."""
    scales, offsets, pitch = slab + call.panel_floats, slab + 2 * call.panel_floats, pitch_of(call.heads)
    for chunk in range(ceil_div(transfer.tokens.channels, LANES)):
        for head in range(call.heads):
            at = chunk * pitch + head * LANES
            store(slab + at, _ratio(load(slab + at), load(scales + at)) - load(offsets + at))


@step
def quantise_by_token(call: Call, transfer: Transfer, place: Place, slab: Floats) -> None:
    scales, pitch = transfer.scales, pitch_of(call.heads)
    heads, chunks = transfer.heads_per_scale, transfer.chunks_per_scale
    for head in range(0, call.heads, heads):
        scale_at = _entry(scales.scale, place, head, scales.token_bits)
        for first in range(0, ceil_div(transfer.tokens.channels, LANES), chunks):
            patch = slab + (first * pitch + head * LANES)
            if transfer.computes_scales:
                scale, offset = _fit(transfer, patch, pitch, scale_at, _entry(scales.offset, place, head, 0))
            else:
                scale, offset = splat(floats_at(scale_at)[0]), splat(0.0)
            for chunk in range(chunks):
                for row in range(heads):
                    at = patch + (chunk * pitch + row * LANES)
                    store(at, _ratio(load(at), scale) - offset)
            scale_at += scales.scale.channel_stride


@step
def _entry(view: Strided, place: Place, head: int, token_bits: int) -> int:
    if view.page_size:
        return row_address(view, place.page, head, place.offset)
    return row_address(view, place.sequence, head, place.position >> token_bits)


@step
def _fit(transfer: Transfer, patch: Floats, pitch: int, scale_at: int, offset_at: int) -> tuple[Vector, Vector]:
    """Choose and store a scale and an offset with which the codes span the patch. They span zero, its padding, too."""
    above = below = zero = splat(0.0)
    for chunk in range(transfer.chunks_per_scale):
        for row in range(transfer.heads_per_scale):
            numbers = load(patch + (chunk * pitch + row * LANES))
            above = larger_size(above, maximum(zero, numbers))
            below = larger_size(below, maximum(zero, zero - numbers))
    largest, offset = transfer.largest_code, zero
    if transfer.scales.varies == Varies.BY_GROUP:
        exponent = exponent_for_float4(largest_lane(larger_size(above, below)))
        _exponents_at(scale_at)[0] = exponent
        return power_of_two(exponent), offset
    if transfer.scales.offset.address:
        above, below, steps = largest_lane(above), largest_lane(below), 2 * largest + 1
        scale = above / steps + below / steps  # their sum could overflow
        offset = splat(largest + 1) - _ratio(below, scale)
        floats_at(offset_at)[0] = first_lane(offset)
    else:
        scale = largest_lane(larger_size(above, below)) / largest
    floats_at(scale_at)[0] = first_lane(scale)
    return scale, offset


@instruction
def _exponents_at(address: int) -> Pointer[int]:
    return pointer(address, Element.E8M0)


@instruction
def _ratio(numbers: Vector, scale: Vector) -> Vector:
    """A scale of 0 makes every code read as 0, except NaN."""
    return select(scale.equals(0.0), 0.0, numbers / scale)
