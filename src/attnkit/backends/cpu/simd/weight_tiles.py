"""Products of a few tokens by weights that are decoded in registers, from where they lie.

Tokens are rows of *inputs*: numbers in the form that the ISA multiplies by such weights.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.simd.codes import to_int8
from attnkit.backends.cpu.simd.integers import dot_integers, unsigned_offset
from attnkit.backends.cpu.simd.memory import load_mixed, mix, read, store, unmix
from attnkit.backends.cpu.simd.narrow_tiles import Ahead, keep_ahead
from attnkit.backends.cpu.simd.pairs import dot_pairs
from attnkit.backends.cpu.simd.shuffles import lane_sums
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa
from attnkit.problem.element import Element
from attnkit.runtime.instructions import ceil_div, pointer, smaller
from attnkit.runtime.language import instruction
from attnkit.runtime.record import CACHE_LINE
from attnkit.runtime.values import F32, I8, I16, I32, Pointer, counting, each_case, loop, when

BAND = 4 * LANES
"""The columns of weights that `combine_rows` takes."""
_OPERAND_REGISTERS = 4
_WEIGHTS = (Element.INT8, Element.BFLOAT16, Element.FLOAT16, Element.FLOAT32)

Rows = tuple[int, int]
"""The address of the first, and the bytes from one to the next."""


class Tiling(NamedTuple):
    tokens: int
    rows: int
    turn: int
    """The channels that each turn of a tile's loop takes."""
    inputs: Element

    @staticmethod
    def of(target: Isa, weights: Element) -> "Tiling":
        tokens = _most_tokens(target)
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


def _vectors_of_sums(target: Isa) -> int:
    return (target.registers - _OPERAND_REGISTERS) * target.register_lanes // LANES


def _most_tokens(target: Isa) -> int:
    return min(6, _vectors_of_sums(target))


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


def _heights(tokens: int, most: int) -> Iterator[int]:
    """Specialise the body of a `for` loop on a tile's height, which may be above `tokens`."""
    for below, height in pairwise([0, *(height for height in (1, 2, 4) if height < most), most]):
        with when(tokens, ">", below), when(tokens, "<=", height):
            yield height


def _weight_register(row: Pointer[Any], index: int, inputs: Element) -> Vector:
    lanes = isa().register_lanes
    if inputs is Element.FLOAT32:
        chunk, part = divmod(index, LANES // lanes)
        return load_mixed(row + chunk * LANES).registers()[part]
    if inputs is Element.INT16:
        return read(row + index * 2 * lanes, I8, 2 * lanes).converted("sext", I16).bits_as(I32, lanes)
    return read(row.plus_bytes(index * 4 * lanes), I32, lanes)


def _multiplier(inputs: Element) -> Callable[[Vector, Vector, Vector], Vector]:
    return fma if inputs is Element.FLOAT32 else dot_pairs if inputs is Element.BFLOAT16 else dot_integers


@instruction
def dot_rows(
    sums: Rows,
    adding: int,
    inputs: Rows,
    tokens: int,
    weights: Rows,
    rows: int,
    turns: int,
    ahead: Ahead,
    element: Element,
) -> None:
    """sums[token, row] = inputs[token] . weights[row]; += if `adding`. It writes a whole tile, however few `rows`."""
    tiling, lanes = Tiling.of(isa(), element), isa().register_lanes
    lane, multiply_add = I32 if element is Element.INT8 else F32, _multiplier(tiling.inputs)
    starts = [pointer(weights[0] + smaller(row, rows - 1) * weights[1], element) for row in range(tiling.rows)]

    def take_turn(turn: int, totals: list[Vector]) -> list[Vector]:
        keep_ahead(ahead, turn, tiling.rows * tiling.turn // LANES, element)
        for index in range(tiling.turn * tiling.inputs.size // (4 * lanes)):
            right = [_weight_register(start + turn * tiling.turn, index, tiling.inputs) for start in starts]
            for token in range(len(totals) // tiling.rows):
                line = pointer(inputs[0] + token * inputs[1], tiling.inputs) + turn * tiling.turn
                left = read(line.plus_bytes(index * 4 * lanes), lane, lanes)
                for cell, register in enumerate(right, token * tiling.rows):
                    totals[cell] = multiply_add(left, register, totals[cell])
        return totals

    for height in _heights(tokens, tiling.tokens):
        totals = _across_lanes(loop(turns, [filled(0, lane, lanes)] * (height * tiling.rows), take_turn), tiling.rows)
        for comparison in ("==", "!="):
            with when(adding, comparison, 0):
                for token, total in enumerate(totals):
                    cells = pointer(sums[0] + token * sums[1], Element.INT32)
                    cells.write((total if comparison == "==" else total + read(cells, lane, tiling.rows)).ir)


def _across_lanes(registers: list[Vector], together: int) -> list[Vector]:
    """The sum of each register's lanes, `together` of them to a vector."""
    lanes = registers[0].lanes
    sums = [lane_sums(registers[first : first + lanes]) for first in range(0, len(registers), lanes)]
    places = (divmod(first, lanes) for first in range(0, len(registers), together))
    return [sums[group].shuffled(range(lane, lane + together)) for group, lane in places]


@instruction
def combine_rows(
    sums: Rows, factors: Rows, tokens: int, weights: Rows, rows: int, ahead: Ahead, element: Element
) -> None:
    """sums[token] = factors[token] @ weights, for one band of their columns. Sums and factors are float32."""
    for height in _heights(tokens, _most_tokens(isa())):
        breadth = max(chunks for chunks in (1, 2, BAND // LANES) if chunks * height <= _vectors_of_sums(isa()))
        passes = BAND // (breadth * LANES)
        stride = ceil_div(ahead[1], passes)
        for part in counting(passes):
            first, later = part * breadth * LANES, (ahead[0] + part * rows * stride, stride)
            start = weights[0] + first * element.size, weights[1]
            totals = _weighted_rows(factors, height, start, rows, breadth, later, element)
            for (token, chunk), total in zip(product(range(height), range(breadth)), totals, strict=True):
                line = pointer(sums[0] + token * sums[1], Element.FLOAT32)
                store(line + (first + chunk * LANES), unmix(total, element))


def _weighted_rows(
    factors: Rows, height: int, weights: Rows, rows: int, breadth: int, ahead: Ahead, element: Element
) -> list[Vector]:
    def add_row(row: int, totals: list[Vector]) -> list[Vector]:
        keep_ahead(ahead, row, breadth, element)
        chunks = [load_mixed(pointer(weights[0] + row * weights[1], element) + i * LANES) for i in range(breadth)]
        numbers = [filled(pointer(factors[0] + token * factors[1], Element.FLOAT32)[row]) for token in range(height)]
        return [fma(*operands, total) for operands, total in zip(product(numbers, chunks), totals, strict=True)]

    return loop(rows, [filled(0.0)] * (height * breadth), add_row)
