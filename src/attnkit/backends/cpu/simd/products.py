"""The three kinds of product. The narrower its factors, the more steps of a product's depth share a lane."""

from enum import Enum
from functools import reduce
from operator import or_
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.simd.convert import ROUNDER
from attnkit.backends.cpu.simd.integers import dot_integers
from attnkit.backends.cpu.simd.memory import load, read, store
from attnkit.backends.cpu.simd.pairs import dot_pairs, narrowed
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, minimum
from attnkit.problem.view import Element
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I8, I32, Pointer


class Product(Enum):
    FLOAT32 = 1
    BFLOAT16 = 2
    INT8 = 3

    @property
    def is_paired(self) -> bool:
        return self is Product.BFLOAT16

    @property
    def is_integer(self) -> bool:
        return self is Product.INT8

    def factor_on(self, isa: Isa) -> Element:
        """What the instruction multiplies."""
        return Element.INT16 if self.is_integer and not isa.multiplies_bytes else Element[self.name]


@instruction
def steps_per_lane(product: Product) -> int:
    return Element.FLOAT32.size // product.factor_on(isa()).size


@instruction
def as_factors(memory: Floats, product: Product) -> Pointer[Any]:
    return Pointer(memory.ir, product.factor_on(isa()))


@instruction
def store_factors(target: Pointer[Any], value: Vector) -> None:
    """Of numbers that they hold exactly."""
    if target.item is Element.BFLOAT16:
        target.write(narrowed(value).ir)
    else:
        store(target, value)


def multiply_add(a: Vector, b: Vector, total: Vector, product: Product) -> Vector:
    """All travel as float32, whatever their bits mean. For int8, `a` is the unsigned side."""
    if product.is_integer:
        return dot_integers(a, b, total).bits_as(F32)
    return dot_pairs(a, b, total) if product.is_paired else fma(a, b, total)


@instruction
def interleave_rows(target: Pointer[Any], source: Pointer[Any]) -> None:
    """Of as many rows of a chunk as make one line, bring each channel's numbers into one lane."""
    rows = Element.FLOAT32.size // source.item.size
    line = read(source, ir.IntType(8 * source.item.size), rows * LANES)
    target.write(line.shuffled(row * LANES + channel for channel in range(LANES) for row in range(rows)).ir)


@instruction
def make_unsigned(codes: Pointer[Any]) -> None:
    """Add the `unsigned_offset` to a line of bytes."""
    codes.write((read(codes, I8, 4 * LANES) ^ -0x80).ir)


@instruction
def fold_weights(first: Floats, stride: int, factor: Vector, largest: int, product: Product) -> Vector:
    """One line of integers from the next few lines, rounded to nearest, ties to even."""
    steps = steps_per_lane(product)
    bits = I32.width // steps
    lines = (minimum(load(first + step * stride) * factor, filled(largest)) for step in range(steps))
    codes = ((line + ROUNDER).bits_as(I32) & (1 << bits) - 1 for line in lines)
    return reduce(or_, (code << bits * place for place, code in enumerate(codes))).bits_as(F32)
