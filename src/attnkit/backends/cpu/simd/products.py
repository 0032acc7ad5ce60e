"""The three kinds of product. The narrower its numbers, the more steps of a product's depth share a lane."""

from enum import Enum
from functools import reduce
from operator import or_
from typing import Any

from attnkit.backends.cpu.simd.codes import ROUNDER
from attnkit.backends.cpu.simd.integers import dot_integers, integers_per_lane
from attnkit.backends.cpu.simd.memory import load
from attnkit.backends.cpu.simd.pairs import dot_pairs, pair
from attnkit.backends.cpu.simd.vector import Vector, filled, fma, minimum, select
from attnkit.runtime.instructions import smaller
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I32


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


@instruction
def steps_per_lane(product: Product) -> int:
    return integers_per_lane() if product.is_integer else 2 if product.is_paired else 1


def multiply_add(a: Vector, b: Vector, total: Vector, product: Product) -> Vector:
    """All travel as float32, whatever their bits mean. For int8, `a` is the unsigned side."""
    if product.is_integer:
        return dot_integers(a, b, total).bits_as(F32)
    return dot_pairs(a, b, total) if product.is_paired else fma(a, b, total)


def _folded(steps: list[Vector], product: Product, offset: Any = 0) -> Vector:
    """Integers are rounded to nearest, ties to even, and must fit."""
    if not product.is_integer:
        return pair(*steps) if product.is_paired else steps[0]
    bits = I32.width // len(steps)
    rounded = ((step + (filled(offset) + ROUNDER)).bits_as(I32) for step in steps)
    return reduce(or_, ((code & (1 << bits) - 1) << bits * place for place, code in enumerate(rounded))).bits_as(F32)


@instruction
def fold(first: Floats, stride: int, count: int, offset: int, product: Product) -> Vector:
    """One operand from the next lines, of which `count` exist. `offset` is added to integers."""
    lines = (load(first + smaller(step, count - 1) * stride) for step in range(steps_per_lane(product)))
    return _folded([select(filled(count, I32) <= step, 0.0, x) for step, x in enumerate(lines)], product, offset)


@instruction
def fold_weights(first: Floats, stride: int, factor: Vector, largest: int, product: Product) -> Vector:
    lines = (load(first + step * stride) * factor for step in range(steps_per_lane(product)))
    return _folded([minimum(line, filled(largest)) for line in lines], product)
