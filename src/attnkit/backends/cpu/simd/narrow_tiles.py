"""The narrow engine's two products. Channels lie in the lanes, and keys and values are decoded where they lie.

Chunk c of key j is at the address `tokens[j] + base + chunks[c]`. Queries and sums are slabs (see `cpu.slabs`) whose
lanes are in the order of `load_mixed`.
"""

from functools import cache
from itertools import product

from attnkit.backends.cpu.simd.memory import load, load_mixed, store
from attnkit.backends.cpu.simd.shuffles import lane_sums
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa
from attnkit.problem.element import Element
from attnkit.runtime.instructions import on_stack, pointer
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.values import F32, each_case, loop, when

TILE_ROWS = 4
MOST_TILE_KEYS = 8
_HEIGHTS = range(TILE_ROWS, 0, -1)


def _accumulators() -> int:
    return isa().registers // 2


@instruction
def score_tile(
    scores: Floats,
    width: int,
    tokens: Ints,
    base: int,
    chunks: Ints,
    chunk_count: int,
    queries: Floats,
    pitch: int,
    rows: int,
    scale: float,
    element: Element,
) -> int:
    """scores[key, row] = scale * keys[key] . queries[row]. Returns the number of keys, a divisor of 8."""
    done = on_stack(Element.INT64, 1)
    for height in each_case(rows, _HEIGHTS):
        padded = 1 << (height - 1).bit_length()
        done[0] = count = min(_accumulators() // padded, MOST_TILE_KEYS)
        keys = [pointer(tokens[key] + base, element) for key in range(count)]
        sums = _dot_products(keys, chunks, chunk_count, queries, pitch, height)
        together = max(isa().register_lanes // padded, 1)
        for first in range(0, count, together):
            group = sums[first : first + together]
            totals = lane_sums([row[min(i, height - 1)] for row in group for i in range(padded)]) * scale
            for key in range(len(group)):
                (scores + (first + key) * width).write(totals.shuffled(range(key * padded, key * padded + height)).ir)
    return done[0]


def _dot_products(
    keys: list[Floats], chunks: Ints, chunk_count: int, queries: Floats, pitch: int, height: int
) -> list[list[Vector]]:
    """For each key and row, one register whose lanes add up to their dot product."""
    cells = list(product(range(len(keys)), range(height)))

    def add_chunk(chunk: int, sums: list[Vector]) -> list[Vector]:
        offset, rows = chunks[chunk], queries + chunk * pitch
        # Whichever side is smaller stays in registers while the other goes by.
        key_parts = cache(lambda key: load_mixed(keys[key].plus_bytes(offset)).registers())
        row_parts = cache(lambda row: load(rows + row * LANES).registers())
        order = product(range(LANES // isa().register_lanes), enumerate(cells))
        for part, (cell, (key, row)) in order if height > len(keys) else sorted(order, key=lambda at: at[1][1][0]):
            sums[cell] = fma(key_parts(key)[part], row_parts(row)[part], sums[cell])
        return sums

    sums = loop(chunk_count, [filled(0.0, F32, isa().register_lanes)] * len(cells), add_chunk)
    return [sums[first : first + height] for first in range(0, len(sums), height)]


@instruction
def value_tile(
    sums: Floats,
    pitch: int,
    rescale: Floats,
    tokens: Ints,
    base: int,
    count: int,
    chunks: Ints,
    chunk_count: int,
    weights: Floats,
    width: int,
    rows: int,
    element: Element,
) -> int:
    """sums[row] = rescale[row] * sums[row] + weights[:, row] . values, for the first few chunks. Returns how many."""
    done = on_stack(Element.INT64, 1)

    def add(height: int, breadth: int) -> None:
        cells = list(product(range(breadth), range(height)))
        starts = [pointer(base + chunks[chunk], element) for chunk in range(breadth)]

        def add_key(key: int, totals: list[Vector]) -> list[Vector]:
            token, row_weights = tokens[key], weights + key * width
            values = [load_mixed(start.plus_bytes(token)) for start in starts]
            return [fma(values[chunk], row_weights[row], x) for (chunk, row), x in zip(cells, totals, strict=True)]

        for (chunk, row), total in zip(cells, loop(count, [filled(0.0)] * len(cells), add_key), strict=True):
            cell = sums + (chunk * pitch + row * LANES)
            store(cell, fma(load(cell), rescale[row], total))
        done[0] = breadth

    for height in each_case(rows, _HEIGHTS):
        breadth = min(max(_accumulators() * isa().register_lanes // (LANES * height), 1), 4)
        with when(chunk_count, ">=", breadth):
            add(height, breadth)
        if breadth > 1:
            with when(chunk_count, "<", breadth):
                add(height, 1)
    return done[0]
