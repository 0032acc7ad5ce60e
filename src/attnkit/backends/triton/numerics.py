"""Numbers in kernels: careful float32 arithmetic, conversion from and to stored elements, and their scales.

A quantised value means (value + offset) * scale. An item of a tensor holds one element, or several of four bits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkit.backends.triton.gpu import Gpu, Placeholder
from attnkit.backends.triton.strided import TensorRef, TokenIndex, address, strided
from attnkit.problem.view import GROUP_CHANNELS as _GROUP_CHANNELS
from attnkit.problem.view import Addressing, Element, Operands, Quantisation, Varies, View

INFINITY = tl.constexpr(float("inf"))
GROUP_CHANNELS = tl.constexpr(_GROUP_CHANNELS)
_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # its last place is 1


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Divide with correct rounding, which `/` lacks on a GPU."""
    x, y = tl.broadcast(tl.cast(x, tl.float32), tl.cast(y, tl.float32))
    return tl.div_rn(x, y)


@triton.jit
def nearest(x: tl.tensor, least: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    """Round to the nearest int32 in that range, with ties to even. NaN gives 0."""
    clamped = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), least), most)
    return (clamped + _ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return the elementwise maximum, or NaN if either is."""
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the maximum along an axis, which is kept, or NaN if there is one. `tl.max` would skip it."""
    return from_sort_key(tl.max(sort_key(x), axis, keep_dims=True))


@triton.jit
def sort_key(x: tl.tensor) -> tl.tensor:
    """Return an int32 that sorts like the float, with NaN above all."""
    return tl.where(x == x, _ordered(x.to(tl.int32, bitcast=True)), _MAGNITUDE)


@triton.jit
def from_sort_key(key: tl.tensor) -> tl.tensor:
    return _ordered(key).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Map a float's bits to an integer that sorts like the float, or back."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)


class Stored(NamedTuple):
    """A tensor of tokens whose elements may be quantised."""

    at: TensorRef
    element: tl.constexpr
    """The name of an `Element`."""
    per_item: tl.constexpr
    channels: tl.constexpr


@dataclass(frozen=True)
class _AsBytes(Placeholder):
    def __call__(self, operands: Operands) -> Tensor:
        return operands[self.name].view(torch.uint8)


def stored(view: View | None, gpu: Gpu) -> Any:
    if view is None:
        return None
    at = strided(view)
    if view.element is Element.FLOAT8_E4M3FN and not gpu.converts_float8:
        at = at._replace(pointer=_AsBytes(view.name))
    return Stored(at, *map(tl.constexpr, (view.element.name, view.element.per_item, view.channels)))


@triton.jit
def from_stored(items: tl.tensor, tensor: Stored) -> tl.tensor:
    """Convert (tokens, items) to (tokens, channels), exactly, in whichever type is the least work."""
    if tensor.element == "INT4":
        nibbles = (items[:, :, None] << (28 - 4 * tl.arange(0, 8))) >> 28
        numbers = tl.reshape(nibbles.to(tl.int8), (items.shape[0], 8 * items.shape[1]))
    elif tensor.element == "FLOAT4":
        numbers = _from_minifloat(tl.interleave(items & 15, items >> 4), 2, 1)
    elif tensor.element == "FLOAT8_E4M3FN":
        if items.dtype == tl.uint8:
            numbers = tl.where(items & 127 == 127, float("nan"), _from_minifloat(items, 4, 3))
        else:
            numbers = items.to(tl.float32)  # from float16, bfloat16 would take a slow instruction
    else:
        numbers = items
    return numbers


@triton.jit
def _from_minifloat(raw: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """Convert to float16, in whose fields the bits are right but for the exponent's bias, subnormals included."""
    size_bits: tl.constexpr = exponent_bits + mantissa_bits
    raw = raw.to(tl.uint16)
    bits = (raw >> size_bits << 15) | ((raw & (2**size_bits - 1)) << (10 - mantissa_bits))
    return bits.to(tl.float16, bitcast=True) * 2.0 ** (16 - 2 ** (exponent_bits - 1))


@triton.jit
def from_e8m0(exponent: tl.tensor) -> tl.tensor:
    """Convert an E8M0 scale to float32. As on the CPU, 0 reads as 0 and 255 as infinity."""
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_stored(numbers: tl.tensor, tensor: Stored) -> tl.tensor:
    """Round float32 (tokens, channels) to items, ties to even. Quantised types saturate; those without NaN store 0."""
    if tensor.element == "INT8":
        items = nearest(numbers, -128.0, 127.0)
    elif tensor.element == "INT4":
        items = _pack_nibbles(nearest(numbers, -8.0, 7.0) & 15, 8)
    elif tensor.element == "FLOAT4":
        items = _pack_nibbles(_to_minifloat(tl.where(numbers == numbers, numbers, 0.0), 2, 1, 6.0), 2)
    elif tensor.element == "FLOAT8_E4M3FN":
        items = tl.where(numbers == numbers, _to_minifloat(numbers, 4, 3, 448.0), 127).to(tl.uint8)
        items = items.to(tensor.at.pointer.dtype.element_ty, bitcast=True)
    else:
        items = numbers
    return items.to(tensor.at.pointer.dtype.element_ty)


@triton.jit
def _to_minifloat(
    numbers: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr, most: tl.constexpr
) -> tl.tensor:
    """Count the magnitude in last places of its binade. A count that rounds up carries into the exponent."""
    least_exponent: tl.constexpr = 127 + 2 - 2 ** (exponent_bits - 1)
    size = tl.minimum(tl.abs(numbers), most)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, least_exponent)
    places = nearest(size * from_e8m0(2 * 127 + mantissa_bits - exponent), 0.0, 2.0 ** (mantissa_bits + 1))
    sign = (numbers.to(tl.int32, bitcast=True) < 0).to(tl.int32)
    return (sign << (exponent_bits + mantissa_bits)) + ((exponent - least_exponent) << mantissa_bits) + places


@triton.jit
def _pack_nibbles(nibbles: tl.tensor, per_item: tl.constexpr) -> tl.tensor:
    by_item = tl.reshape(nibbles, (nibbles.shape[0], nibbles.shape[1] // per_item, per_item))
    return tl.sum(by_item << 4 * tl.arange(0, per_item), 2)


class ScaleParams(NamedTuple):
    """A `Quantisation` as kernels see it."""

    varies: tl.constexpr
    """The name of a `Varies`; or BY_HEAD, if that is BY_CHANNEL but all channels have one scale."""
    scale: TensorRef
    offset: TensorRef | None
    by_slot: tl.constexpr
    tokens_per_scale: tl.constexpr


def scale_params(given: Quantisation | None) -> Any:
    if given is None:
        return None
    constants = map(tl.constexpr, (given.scale.addressing is not Addressing.PADDED, given.tokens_per_scale))
    by_head = given.varies is Varies.BY_CHANNEL and given.scale.strides.channel == 0
    return ScaleParams(
        tl.constexpr("BY_HEAD" if by_head else given.varies.name),
        strided(given.scale),
        strided(given.offset),
        *constants,
    )


@triton.jit
def scale_address(view: TensorRef, scales: ScaleParams, index: TokenIndex, head: tl.tensor) -> tl.tensor:
    """Return the address of each token's scale or offset, whichever `view` is."""
    if scales.by_slot:
        pointers = address(view, index.outer, head, index.token)
    else:
        pointers = address(view, index.sequence, head, index.position // scales.tokens_per_scale)
    return pointers
