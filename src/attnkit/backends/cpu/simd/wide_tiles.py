"""The wide engine's two products. Query rows lie in the lanes, in strips of 16; a few strips make a panel.

A tile is some lines by a panel, and its sums stay in registers. At each step of the depth it loads one vector for
each strip, and multiplies it by one broadcast number for each line. Operands are slabs (see `cpu.slabs`).
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.pairs import dot_pairs
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa
from attnkit.runtime.instructions import ceil_div
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import counting, each_case, loop, when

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
    """Where a tile reads one side of its product, with strides in floats."""

    start: Floats
    per_step: int
    per_item: int
    """From one line, or one strip, to the next."""
    items: int

    def moved(self, floats: int) -> "_Operand":
        return self._replace(start=self.start + floats)

    def at(self, step: int, item: int) -> Floats:
        return self.start + (step * self.per_step + item * self.per_item)


def _accumulate(
    sums: list[Vector], lines: _Operand, strips: _Operand, turns: int, steps: int, paired: bool
) -> list[Vector]:
    """Add `turns * steps` steps of the depth to a tile's sums, which are in order of line and then strip."""
    multiply_add = dot_pairs if paired else fma

    def take_turn(turn: int, sums: list[Vector]) -> list[Vector]:
        numbers, vectors = (side.moved(turn * steps * side.per_step) for side in (lines, strips))
        for step in range(steps):
            right = [load(vectors.at(step, strip)) for strip in range(strips.items)]
            for line in range(lines.items):
                left = filled(numbers.at(step, line)[0])
                for cell, vector in enumerate(right, line * strips.items):
                    sums[cell] = multiply_add(left, vector, sums[cell])
        return sums

    return loop(turns, sums, take_turn)


def _dot_products(
    keys: _Operand, key_pitch: int, queries: _Operand, query_pitch: int, chunks: int, paired: bool
) -> list[Vector]:
    def add_chunk(chunk: int, sums: list[Vector]) -> list[Vector]:
        lines, strips = keys.moved(chunk * key_pitch), queries.moved(chunk * query_pitch)
        return _accumulate(sums, lines, strips, LANES // _CHANNEL_STEP, _CHANNEL_STEP, paired)

    return loop(chunks, [filled(0.0)] * (keys.items * queries.items), add_chunk)


def _panel_widths() -> list[int]:
    return [strips for strips in (4, 2, 1) if strips <= panel_strips()]


@instruction
def score_keys(
    scores: Floats,
    adding: int,
    keys: Floats,
    key_pitch: int,
    count: int,
    queries: Floats,
    query_pitch: int,
    strips: int,
    chunks: int,
    scale: float,
    paired: bool,
) -> None:
    """scores[key, row] = scale * keys[key] . queries[row], for up to 16 keys; += if `adding`.

    The last tile may run past `count`.
    """
    for width in each_case(strips, _panel_widths()):
        for first, height in _tiles(width, count):
            lines, rows = _Operand(keys + first * LANES, 1, LANES, height), _Operand(queries, LANES, _SQUARE, width)
            sums = _dot_products(lines, key_pitch, rows, query_pitch, chunks, paired)
            for comparison in ("==", "!="):
                with when(adding, comparison, 0):
                    for cell, total in enumerate(sums):
                        at = scores + first * width * LANES + cell * LANES
                        store(at, total * scale if comparison == "==" else fma(total, scale, load(at)))


@instruction
def add_values(
    sums: Floats, rescale: Floats, values: Floats, channels: int, weights: Floats, keys: int, strips: int, paired: bool
) -> None:
    """sums[channel, row] = rescale[row] * sums[channel, row] + values[:, channel] . weights[:, row], for one chunk."""
    steps = KEY_STEP // 2 if paired else KEY_STEP
    for width in each_case(strips, _panel_widths()):
        for first, height in _tiles(width, channels):
            lines, rows = _Operand(values + first, LANES, 1, height), _Operand(weights, width * LANES, LANES, width)
            # Each block is summed from zero: a long sum loses less when it is taken in two levels.
            added = _accumulate([filled(0.0)] * (height * width), lines, rows, ceil_div(keys, KEY_STEP), steps, paired)
            for (line, strip), total in zip(product(range(height), range(width)), added, strict=True):
                cell = sums + first * LANES + (strip * _SQUARE + line * LANES)
                store(cell, fma(load(cell), load(rescale + strip * LANES), total))
