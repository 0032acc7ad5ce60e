"""The wide engine's two products. Query rows lie in the lanes, in strips of 16; a few strips make a panel.

A tile is some lines by a panel, and its sums stay in registers. At each step of the depth it loads one vector for
each strip, and multiplies it by one broadcast number for each line. Operands are slabs (see `cpu.slabs`).
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.pairs import dot_pairs
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa
from attnkit.runtime.instructions import ceil_div
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import each_case, loop, when

KEY_STEP = 4
"""The value product takes keys in multiples of this."""
_SQUARE = LANES * LANES


@instruction
def panel_strips() -> int:
    """The most strips in a panel. Smaller powers of two work too."""
    return 4 if isa().register_lanes == LANES else 1


def _tiles(strips: int, lines: int) -> Iterator[tuple[int, int]]:
    """Cut 16 lines evenly into tiles that fit the registers. Yields (first line, height) of those below `lines`."""
    per_line = strips * LANES // isa().register_lanes
    count = -(-LANES // ((isa().registers - 2) // per_line - 1))  # one line's worth for the loads, two for broadcasts
    first = 0
    for remaining in range(count, 0, -1):
        height = -(-(LANES - first) // remaining)
        with when(lines, ">", first):
            yield first, height
        first += height


class _Operand(NamedTuple):
    """Where a tile reads one side of its product, with strides in floats."""

    start: Floats
    per_turn: int
    per_step: int
    per_item: int
    """From one line, or one strip, to the next."""
    items: int

    def at(self, turn: int) -> Callable[[int, int], Floats]:
        base = self.start + turn * self.per_turn
        return lambda step, item: base + (step * self.per_step + item * self.per_item)


def _product(lines: _Operand, strips: _Operand, turns: int, steps: int, paired: bool) -> dict[tuple[int, int], Vector]:
    """The sums of a tile, by (line, strip), over a loop that takes `steps` steps of the depth in each turn."""
    cells = list(product(range(lines.items), range(strips.items)))
    accumulate = dot_pairs if paired else fma

    def take_turn(turn: int, sums: list[Vector]) -> list[Vector]:
        line_at, strip_at = lines.at(turn), strips.at(turn)
        for step in range(steps):
            right = [load(strip_at(step, strip)) for strip in range(strips.items)]
            for cell, (line, strip) in enumerate(cells):
                if strip == 0:
                    left = filled(line_at(step, line)[0])
                sums[cell] = accumulate(left, right[strip], sums[cell])
        return sums

    return dict(zip(cells, loop(turns, [filled(0.0)] * len(cells), take_turn), strict=True))


def _panel_widths() -> list[int]:
    return [strips for strips in (4, 2, 1) if strips <= panel_strips()]


@instruction
def score_keys(
    scores: Floats,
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
    """scores[key, row] = scale * keys[key] . queries[row], for up to 16 keys. The last tile may run past `count`."""
    for width in each_case(strips, _panel_widths()):
        for first, height in _tiles(width, count):
            lines = _Operand(keys + first * LANES, key_pitch, 1, LANES, height)
            rows = _Operand(queries, query_pitch, LANES, _SQUARE, width)
            sums = _product(lines, rows, chunks, LANES, paired)
            for (line, strip), total in sums.items():
                store(scores + ((first + line) * width + strip) * LANES, total * scale)


@instruction
def add_values(
    sums: Floats, rescale: Floats, values: Floats, channels: int, weights: Floats, keys: int, strips: int, paired: bool
) -> None:
    """sums[channel, row] = rescale[row] * sums[channel, row] + values[:, channel] . weights[:, row], for one chunk."""
    steps = KEY_STEP // 2 if paired else KEY_STEP
    for width in each_case(strips, _panel_widths()):
        for first, height in _tiles(width, channels):
            lines = _Operand(values + first, steps * LANES, LANES, 1, height)
            rows = _Operand(weights, steps * width * LANES, width * LANES, LANES, width)
            # Each block is summed from zero: a long sum loses less when it is taken in two levels.
            added = _product(lines, rows, ceil_div(keys, KEY_STEP), steps, paired)
            for (line, strip), total in added.items():
                cell = sums + (strip * _SQUARE + (first + line) * LANES)
                store(cell, fma(load(cell), load(rescale + strip * LANES), total))
