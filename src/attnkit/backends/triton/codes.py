"""Between stored items and numbers. An item holds one element, or several of four bits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Operand
from attnkit.backends.triton.numbers import nearest
from attnkit.backends.triton.strided import Strided, strided
from attnkit.problem.view import Element, Operands, View


class Coded(NamedTuple):
    """A tensor of tokens."""

    at: Strided
    element: tl.constexpr
    """The name of an `Element`."""
    per_item: tl.constexpr
    channels: tl.constexpr


@dataclass(frozen=True)
class _Bytes(Operand):
    def __call__(self, operands: Operands) -> Tensor:
        return operands[self.name].view(torch.uint8)


def coded(view: View | None, gpu: Gpu) -> Any:
    if view is None:
        return None
    at = strided(view)
    if view.element is Element.FLOAT8_E4M3FN and not gpu.converts_float8:
        at = at._replace(pointer=_Bytes(view.name))
    return Coded(at, *map(tl.constexpr, (view.element.name, view.element.per_item, view.channels)))


@triton.jit
def decoded(items: tl.tensor, tensor: Coded) -> tl.tensor:
    """(tokens, items) to (tokens, channels), exactly, in whichever type is the least work."""
    if tensor.element == "INT4":
        nibbles = (items[:, :, None] << (28 - 4 * tl.arange(0, 8))) >> 28
        numbers = tl.reshape(nibbles.to(tl.int8), (items.shape[0], 8 * items.shape[1]))
    elif tensor.element == "FLOAT4":
        numbers = _small_float(tl.interleave(items & 15, items >> 4), 2, 1)
    elif tensor.element == "FLOAT8_E4M3FN":
        if items.dtype == tl.uint8:
            numbers = tl.where(items & 127 == 127, float("nan"), _small_float(items, 4, 3))
        else:
            numbers = items.to(tl.float32)  # from float16, bfloat16 would take a slow instruction
    else:
        numbers = items
    return numbers


@triton.jit
def _small_float(codes: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """In float16's fields, a code is right but for the exponent's bias, subnormals included."""
    size_bits: tl.constexpr = exponent_bits + mantissa_bits
    codes = codes.to(tl.uint16)
    bits = (codes >> size_bits << 15) | ((codes & (2**size_bits - 1)) << (10 - mantissa_bits))
    return bits.to(tl.float16, bitcast=True) * 2.0 ** (16 - 2 ** (exponent_bits - 1))


@triton.jit
def power_of_byte(exponent: tl.tensor) -> tl.tensor:
    """An E8M0 scale. As on the CPU, 0 reads as 0 and 255 as infinity."""
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def encoded(numbers: tl.tensor, tensor: Coded) -> tl.tensor:
    """Float32 (tokens, channels) to the nearest items, ties to even. Codes saturate; those without NaN store 0."""
    if tensor.element == "INT8":
        items = nearest(numbers, -128.0, 127.0)
    elif tensor.element == "INT4":
        items = _packed(nearest(numbers, -8.0, 7.0) & 15, 8)
    elif tensor.element == "FLOAT4":
        items = _packed(_small_code(tl.where(numbers == numbers, numbers, 0.0), 2, 1, 6.0), 2)
    elif tensor.element == "FLOAT8_E4M3FN":
        items = tl.where(numbers == numbers, _small_code(numbers, 4, 3, 448.0), 127).to(tl.uint8)
        items = items.to(tensor.at.pointer.dtype.element_ty, bitcast=True)
    else:
        items = numbers
    return items.to(tensor.at.pointer.dtype.element_ty)


@triton.jit
def _small_code(
    numbers: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr, most: tl.constexpr
) -> tl.tensor:
    """Counts a size in the last places of its binade. A count that rounds up carries into the exponent."""
    least_exponent: tl.constexpr = 127 + 2 - 2 ** (exponent_bits - 1)
    size = tl.minimum(tl.abs(numbers), most)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, least_exponent)
    places = nearest(size * power_of_byte(2 * 127 + mantissa_bits - exponent), 0.0, 2.0 ** (mantissa_bits + 1))
    sign = (numbers.to(tl.int32, bitcast=True) < 0).to(tl.int32)
    return (sign << (exponent_bits + mantissa_bits)) + ((exponent - least_exponent) << mantissa_bits) + places


@triton.jit
def _packed(nibbles: tl.tensor, per_item: tl.constexpr) -> tl.tensor:
    by_item = tl.reshape(nibbles, (nibbles.shape[0], nibbles.shape[1] // per_item, per_item))
    return tl.sum(by_item << 4 * tl.arange(0, per_item), 2)
