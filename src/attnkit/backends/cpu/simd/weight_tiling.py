"""The shapes of the tiles that multiply tokens by weights, and the form in which each ISA wants those tokens."""

from typing import NamedTuple

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.simd.convert import to_int8
from attnkit.backends.cpu.simd.integers import unsigned_offset
from attnkit.backends.cpu.simd.memory import mix, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, isa
from attnkit.problem.view import Element
from attnkit.runtime.instructions import pointer
from attnkit.runtime.language import instruction
from attnkit.runtime.record import CACHE_LINE
from attnkit.runtime.values import I16, each_case

_OPERAND_REGISTERS = 4
_WEIGHTS = (Element.INT8, Element.BFLOAT16, Element.FLOAT16, Element.FLOAT32)


class Tiling(NamedTuple):
    tokens: int
    rows: int
    turn: int
    """The channels that each turn of a tile's loop takes."""
    inputs: Element
    """What `store_inputs` makes of a token."""

    @staticmethod
    def of(target: Isa, weights: Element) -> "Tiling":
        tokens = most_tokens(target)
        rows = (target.registers - _OPERAND_REGISTERS) // tokens
        if weights is Element.INT8 and target.multiplies_bytes:
            return Tiling(tokens, rows, 4 * target.register_lanes, Element.UINT8)
        if weights is Element.INT8:
            return Tiling(tokens, rows, 2 * LANES, Element.INT16)
        if weights is Element.BFLOAT16 and target.multiplies_pairs:
            return Tiling(tokens, rows, 2 * LANES, weights)
        if weights is Element.BFLOAT16 and target.register_lanes < LANES:
            tokens = min(tokens, 4)  # splitting their pairs takes further registers
        return Tiling(tokens, rows, CACHE_LINE // weights.size, Element.FLOAT32)


def vectors_of_sums(target: Isa) -> int:
    return (target.registers - _OPERAND_REGISTERS) * target.register_lanes // LANES


def most_tokens(target: Isa) -> int:
    return min(6, vectors_of_sums(target))


@instruction
def store_inputs(row: int, channel: int, value: Vector, weights: int) -> None:
    """For int8 weights, they are rounded and saturated. Others must be numbers that the weights' element holds."""
    for element in map(Element, each_case(weights, _WEIGHTS)):
        target = pointer(row, Tiling.of(isa(), element).inputs) + channel
        if target.item is Element.UINT8:
            target.write((to_int8(value) ^ -unsigned_offset()).ir)
        elif target.item is Element.INT16:
            target.write(to_int8(value).converted("sext", I16).ir)
        else:
            store(target, value if target.item is element else mix(value, element))
