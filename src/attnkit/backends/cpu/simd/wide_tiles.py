"""The wide engine's two products. Query rows lie in the lanes, in strips of 16; a few strips make a panel.

A tile is some lines by a panel, and its sums stay in registers. At each step of the depth it loads one vector for
each strip, and multiplies it by one broadcast number for each line. Operands are slabs (see `cpu.slabs`).
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from attnkit.backends.cpu.simd.integers import unsigned_offset
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.products import Product, multiply_add, steps_per_lane
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, to_floats
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, floor_div, smaller
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import I32, Pointer, counting, each_case, loop, when

KEY_STEP = 4
"""The value product takes keys in multiples of this."""
_CHANNEL_STEP = 4
_SQUARE = LANES * LANES


@instruction
def panel_strips() -> int:
    """The most strips in a panel. Smaller powers of two work too."""
    return 4 if isa().register_lanes == LANES else 1


def _tiles(strips: int, lines: int) -> Iterator[tuple[int, int]]:
    """Cut 16 lines evenly into tiles that fit the registers. Yields (first line, height) of those below `lines`."""
    per_line = strips * LANES // isa().register_lanes
    count = -(-LANES // ((isa().registers - 2) // per_line - 1))  # one line's worth for the loads, two for broadcasts
    low, taller = divmod(LANES, count)
    for start, height, tiles in ((0, low + 1, taller), (taller * (low + 1), low, count - taller)):
        for tile in counting(tiles) if tiles else ():
            with when(lines, ">", start + tile * height):
                yield start + tile * height, height


class _Operand(NamedTuple):
    """Where a tile reads one side of its product, with strides in its own elements."""

    start: Pointer[Any]
    per_step: int
    per_item: int
    """From one line, or one strip, to the next."""
    items: int
    unsigned: bool = False
    """For int8 products, of which one side must be."""

    def moved(self, elements: int) -> "_Operand":
        return self._replace(start=self.start + elements)

    def at(self, step: int, item: int) -> Floats:
        return Pointer((self.start + (step * self.per_step + item * self.per_item)).ir, Element.FLOAT32)


def _accumulate(
    sums: list[Vector], lines: _Operand, strips: _Operand, turns: int, steps: int, product: Product
) -> list[Vector]:
    """Add `turns * steps` steps of the depth to a tile's sums, which are in order of line and then strip."""

    def take_turn(turn: int, sums: list[Vector]) -> list[Vector]:
        numbers, vectors = (side.moved(turn * steps * side.per_step) for side in (lines, strips))
        for step in range(steps):
            right = [load(vectors.at(step, strip)) for strip in range(strips.items)]
            for line in range(lines.items):
                left = filled(numbers.at(step, line)[0])
                for cell, vector in enumerate(right, line * strips.items):
                    first, second = (vector, left) if strips.unsigned else (left, vector)
                    sums[cell] = multiply_add(first, second, sums[cell], product)
        return sums

    return loop(turns, sums, take_turn)


def _dot_products(
    keys: _Operand, key_pitch: int, queries: _Operand, query_pitch: int, channels: int, product: Product
) -> list[Vector]:
    per_lane = steps_per_lane(product)
    depth = LANES // per_lane

    def add_chunk(chunk: int, sums: list[Vector]) -> list[Vector]:
        square = floor_div(chunk, per_lane)  # of the queries, which holds several chunks if the factors are narrow
        strips = queries.moved(square * query_pitch + (chunk - square * per_lane) * depth * LANES)
        turns = ceil_div(smaller(channels - chunk * LANES, LANES), _CHANNEL_STEP * per_lane)
        return _accumulate(sums, keys.moved(chunk * key_pitch), strips, turns, _CHANNEL_STEP, product)

    return loop(ceil_div(channels, LANES), [filled(0.0)] * (keys.items * queries.items), add_chunk)


def _panel_widths() -> list[int]:
    return [strips for strips in (4, 2, 1) if strips <= panel_strips()]


def _less_surplus(total: Vector, surplus: Floats) -> Vector:
    """In integers: with the surplus, a sum may be too large for float32 to hold exactly."""
    exact = total.bits_as(I32)
    return to_floats(exact - load(surplus).converted("fptosi", I32) if unsigned_offset() else exact)


@instruction
def score_keys(
    scores: Floats,
    adding: int,
    keys: Pointer[Any],
    key_pitch: int,
    count: int,
    queries: tuple[Floats, int, Floats],
    strips: int,
    channels: int,
    scale: float,
    product: Product,
) -> None:
    """scores[key, row] = scale * keys[key] . queries[row], for up to 16 keys; += if `adding`.

    `queries` are a slab, its pitch, and what the `unsigned_offset` of int8 keys adds to each row's products. The last
    tile may run past `count`.
    """
    slab, query_pitch, surplus = queries
    for width in each_case(strips, _panel_widths()):
        for first, height in _tiles(width, count):
            lines = _Operand(keys + first * LANES, steps_per_lane(product), LANES, height)
            rows = _Operand(slab, LANES, _SQUARE, width)
            sums = _dot_products(lines, key_pitch, rows, query_pitch, channels, product)
            if product.is_integer:
                sums = [_less_surplus(total, surplus + cell % width * LANES) for cell, total in enumerate(sums)]
            for comparison in ("==", "!="):
                with when(adding, comparison, 0):
                    for cell, total in enumerate(sums):
                        at = scores + first * width * LANES + cell * LANES
                        store(at, total * scale if comparison == "==" else fma(total, scale, load(at)))


@instruction
def add_values(
    sums: Floats,
    rescale: Floats,
    values: Pointer[Any],
    channels: int,
    weights: tuple[Floats, Floats],
    keys: int,
    strips: int,
    product: Product,
) -> None:
    """sums[channel, row] = rescale[row] * sums[channel, row] + values[:, channel] . weights[:, row], for one chunk.

    `weights` are the lines of the keys and, for int8, what a code is worth in each row.
    """
    (codes, worth), per_lane = weights, steps_per_lane(product)
    turns, steps = ceil_div(keys, KEY_STEP), KEY_STEP // per_lane
    for width in each_case(strips, _panel_widths()):
        for first, height in _tiles(width, channels):
            lines = _Operand(values + first * per_lane, LANES * per_lane, per_lane, height)
            rows = _Operand(codes, width * LANES, LANES, width, unsigned=True)
            # Each block is summed from zero: a long sum loses less when it is taken in two levels.
            added = _accumulate([filled(0.0)] * (height * width), lines, rows, turns, steps, product)
            for (line, strip), total in zip(itertools.product(range(height), range(width)), added, strict=True):
                cell = sums + first * LANES + (strip * _SQUARE + line * LANES)
                part = to_floats(total.bits_as(I32)) * load(worth + strip * LANES) if product.is_integer else total
                store(cell, fma(load(cell), load(rescale + strip * LANES), part))
