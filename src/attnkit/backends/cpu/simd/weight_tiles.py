"""Products of a few tokens by weights that are decoded in registers, from where they lie."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product
from typing import Any

from attnkit.backends.cpu.simd.integers import dot_integers
from attnkit.backends.cpu.simd.memory import load_mixed, read, store, unmix
from attnkit.backends.cpu.simd.narrow_tiles import Ahead, keep_ahead
from attnkit.backends.cpu.simd.pairs import dot_pairs, interleaver
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, lane_sums
from attnkit.backends.cpu.simd.weight_tiling import Tiling, most_tokens, vectors_of_sums
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, pointer, smaller
from attnkit.runtime.language import instruction
from attnkit.runtime.values import F32, I8, I16, I32, Pointer, counting, loop, when

BAND = 4 * LANES
"""The columns of weights that `combine_rows` takes."""
Rows = tuple[int, int]
"""The address of the first, and the bytes from one to the next."""


def _heights(tokens: int, most: int) -> Iterator[int]:
    """Specialise the body of a `for` loop on a tile's height, which may be above `tokens`."""
    for below, height in pairwise([0, *(height for height in (1, 2, 4) if height < most), most]):
        with when(tokens, ">", below), when(tokens, "<=", height):
            yield height


def _row(rows: Rows, index: int, element: Element) -> Pointer[Any]:
    return pointer(rows[0] + index * rows[1], element)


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
    tiling = Tiling.of(isa(), element)
    starts = [_row(weights, smaller(row, rows - 1), element) for row in range(tiling.rows)]
    for height in _heights(tokens, tiling.tokens):
        totals = _across_lanes(_dot_products(inputs, height, starts, turns, ahead, element), tiling.rows)
        for comparison in ("==", "!="):
            with when(adding, comparison, 0):
                for token, total in enumerate(totals):
                    cells = _row(sums, token, Element.INT32)
                    cells.write((total if comparison == "==" else total + Vector(cells.read(total.ir.type))).ir)


def _dot_products(
    inputs: Rows, height: int, rows: list[Pointer[Any]], turns: int, ahead: Ahead, element: Element
) -> list[Vector]:
    """For each token and then each row, one register whose lanes add up to their dot product."""
    tiling, lanes = Tiling.of(isa(), element), isa().register_lanes
    lane, multiply_add = I32 if element is Element.INT8 else F32, _multiplier(tiling.inputs)

    def take_turn(turn: int, totals: list[Vector]) -> list[Vector]:
        keep_ahead(ahead, turn, range(len(rows) * tiling.turn // LANES), element)
        for index in range(tiling.turn * tiling.inputs.size // (4 * lanes)):
            right = [_weight_register(row + turn * tiling.turn, index, tiling.inputs) for row in rows]
            for token in range(height):
                line = _row(inputs, token, tiling.inputs) + turn * tiling.turn
                left = read(line.plus_bytes(index * 4 * lanes), lane, lanes)
                for cell, register in enumerate(right, token * len(rows)):
                    totals[cell] = multiply_add(left, register, totals[cell])
        return totals

    return loop(turns, [filled(0, lane, lanes)] * (height * len(rows)), take_turn)


def _across_lanes(registers: list[Vector], together: int) -> list[Vector]:
    """The sum of each register's lanes, `together` of them to a vector."""
    lanes = registers[0].lanes
    sums = [lane_sums(registers[first : first + lanes]) for first in range(0, len(registers), lanes)]
    places = (divmod(first, lanes) for first in range(0, len(registers), together))
    return [sums[group].shuffled(range(lane, lane + together)) for group, lane in places]


@instruction
def combine_rows(
    sums: Rows, factors: Rows, tokens: int, weights: Rows, rows: int, ahead: Ahead, element: Element, paired: bool
) -> None:
    """sums[token] = factors[token] @ weights, for one band of their columns. Sums and factors are float32.

    If `paired`, factors and weights are bfloat16 instead, and the rows are even in number.
    """
    for height in _heights(tokens, most_tokens(isa())):
        breadth = max(chunks for chunks in (1, 2, BAND // LANES) if chunks * height <= vectors_of_sums(isa()))
        passes = BAND // (breadth * LANES)
        stride = ceil_div(ahead[1], passes)
        for part in counting(passes):
            first, later = part * breadth * LANES, (ahead[0] + part * rows * stride, stride)
            start = weights[0] + first * element.size, weights[1]
            totals = _weighted_rows(factors, height, start, rows, breadth, later, element, paired)
            for (token, chunk), total in zip(product(range(height), range(breadth)), totals, strict=True):
                store(_row(sums, token, Element.FLOAT32) + (first + chunk * LANES), unmix(total, element))


def _weighted_rows(
    factors: Rows, height: int, weights: Rows, rows: int, breadth: int, ahead: Ahead, element: Element, paired: bool
) -> list[Vector]:
    def add_row(row: int, totals: list[Vector]) -> list[Vector]:
        keep_ahead(ahead, row, range(breadth), element)
        chunks = [load_mixed(_row(weights, row, element) + chunk * LANES) for chunk in range(breadth)]
        numbers = [filled(_row(factors, token, Element.FLOAT32)[row]) for token in range(height)]
        return [fma(*operands, total) for operands, total in zip(product(numbers, chunks), totals, strict=True)]

    def add_pair(interleaved: Callable[..., Vector], turn: int, totals: list[Vector]) -> list[Vector]:
        keep_ahead(ahead, 2 * turn, range(2 * breadth), element)
        low, high = (_row(weights, 2 * turn + row, element) for row in range(2))
        chunks = [interleaved(low + chunk * LANES, high + chunk * LANES) for chunk in range(breadth)]
        numbers = [filled(_row(factors, token, Element.FLOAT32)[turn]) for token in range(height)]
        return [dot_pairs(*operands, total) for operands, total in zip(product(numbers, chunks), totals, strict=True)]

    add = partial(add_pair, interleaver()) if paired else add_row
    return loop(ceil_div(rows, 1 + paired), [filled(0.0)] * (height * breadth), add)
