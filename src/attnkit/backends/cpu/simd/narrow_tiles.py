"""The narrow engine's two products. Channels lie in the lanes, and keys and values are decoded where they lie.

Queries and sums are slabs (see `cpu.slabs`) whose lanes are in the order of `load_mixed`.
"""

import itertools
from functools import cache, partial

from attnkit.backends.cpu.simd.memory import load, load_mixed, store
from attnkit.backends.cpu.simd.narrow_pairs import paired_dot_products
from attnkit.backends.cpu.simd.pairs import interleaver
from attnkit.backends.cpu.simd.products import Product, multiply_add, steps_per_lane
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, lane_sums
from attnkit.backends.cpu.simd.wide_tiles import KEY_STEP
from attnkit.problem.view import Element
from attnkit.runtime.instructions import floats_at, on_stack, pointer, prefetch
from attnkit.runtime.language import instruction
from attnkit.runtime.record import CACHE_LINE, Floats, Ints
from attnkit.runtime.values import F32, counting, each_case, loop, when

TILE_ROWS = 4
TILE_KEYS = 8
KEYS_PER_TURN = KEY_STEP
"""The value product's loop is unrolled this much."""
_HEIGHTS = range(TILE_ROWS, 0, -1)

Where = tuple[Ints, int, Ints]
"""(tokens, base, chunks): chunk c of key j is at the address `tokens[j] + base + chunks[c]`."""
Ahead = tuple[int, int]
"""An address to prefetch from, and how far it moves in each turn of the tile's loop."""


def _lanes_per_key(height: int) -> int:
    return 1 << (height - 1).bit_length()


def _sum_registers() -> int:
    """About half of them. A tile of one row takes fewer still, as its keys and values need more."""
    return 16 if isa().registers > 16 else 8


def _keys_together(height: int) -> int:
    """One register for each key and row. The result divides `TILE_KEYS`."""
    return min(_sum_registers() // _lanes_per_key(height), _sum_registers() // 2)


def _tile_chunks(height: int) -> int:
    return min(_sum_registers() * isa().register_lanes // (LANES * height) or 1, _sum_registers() // 4)


@instruction
def chunks_per_tile(rows: int, chunks_left: int) -> int:
    chunks = on_stack(Element.INT64, 1)
    chunks[0] = 1
    for height in each_case(rows, _HEIGHTS):
        with when(chunks_left, ">=", _tile_chunks(height)):
            chunks[0] = _tile_chunks(height)
    return chunks[0]


def keep_ahead(ahead: Ahead, turn: int, chunks_read: range, element: Element) -> None:
    """Prefetch a line for each line's worth of chunks that a turn reads."""
    address, stride = ahead
    for offset in (chunk * LANES * element.size // element.per_item for chunk in chunks_read):
        if offset % CACHE_LINE == 0:
            prefetch(address + turn * stride + offset)


@instruction
def score_tile(
    scores: Floats,
    width: int,
    where: Where,
    chunks: int,
    queries: Floats,
    pitch: int,
    rows: int,
    scale: float,
    ahead: Ahead,
    element: Element,
    product: Product,
) -> None:
    """scores[key, row] = scale * keys[key] . queries[row], for `TILE_KEYS` keys, with a turn for each one's chunks."""
    (tokens, base, offsets), (address, stride) = where, ahead
    if product.is_paired:
        starts = [floats_at(tokens[key] + base) for key in range(TILE_KEYS)]
        fetch = partial(keep_ahead, (address, TILE_KEYS * stride), chunks_read=range(TILE_KEYS), element=element)
        totals = paired_dot_products(starts, offsets, chunks, queries, pitch, fetch)
        _store_paired_totals(scores, width, [total * scale for total in totals], rows)
        return
    for height in each_case(rows, _HEIGHTS):
        keys = _keys_together(height)
        for first in (group * keys for group in counting(TILE_KEYS // keys)):
            group_ahead = address + first * chunks * stride, keys * stride
            sums = _dot_products((tokens + first, base, offsets), chunks, queries, pitch, height, group_ahead, element)
            _store_totals(scores + first * width, width, sums, scale)


def _store_paired_totals(scores: Floats, width: int, totals: list[Vector], rows: int) -> None:
    together = TILE_KEYS // len(totals)
    for height in each_case(rows, _HEIGHTS):
        for key in range(TILE_KEYS):
            lanes = range(key % together, together * height, together)
            (scores + key * width).write(totals[key // together].shuffled(lanes).ir)


def _store_totals(scores: Floats, width: int, sums: list[list[Vector]], scale: float) -> None:
    height = len(sums[0])
    lanes = _lanes_per_key(height)
    together = isa().register_lanes // lanes
    for first in range(0, len(sums), together):
        group = sums[first : first + together]
        totals = lane_sums([key[min(row, height - 1)] for key in group for row in range(lanes)]) * scale
        for key in range(len(group)):
            (scores + (first + key) * width).write(totals.shuffled(range(key * lanes, key * lanes + height)).ir)


def _dot_products(
    where: Where, chunks: int, queries: Floats, pitch: int, height: int, ahead: Ahead, element: Element
) -> list[list[Vector]]:
    """For each key and row, one register whose lanes add up to their dot product."""
    tokens, base, offsets = where
    keys = [pointer(tokens[key] + base, element) for key in range(_keys_together(height))]
    steps = list(itertools.product(range(LANES // isa().register_lanes), range(len(keys)), range(height)))
    if height <= len(keys):  # then the queries stay in registers while the keys go by
        steps.sort(key=lambda step: step[1])

    def add_chunk(chunk: int, sums: list[Vector]) -> list[Vector]:
        keep_ahead(ahead, chunk, range(len(keys)), element)
        offset, rows = offsets[chunk], queries + chunk * pitch
        key_parts = cache(lambda key: load_mixed(keys[key].plus_bytes(offset)).registers())
        row_parts = cache(lambda row: load(rows + row * LANES).registers())
        for part, key, row in steps:
            sums[key * height + row] = fma(key_parts(key)[part], row_parts(row)[part], sums[key * height + row])
        return sums

    sums = loop(chunks, [filled(0.0, F32, isa().register_lanes)] * (len(keys) * height), add_chunk)
    return [sums[first : first + height] for first in range(0, len(sums), height)]


@instruction
def value_tile(
    sums: Floats,
    pitch: int,
    rescale: Floats,
    where: Where,
    chunks: int,
    weights: Floats,
    width: int,
    turns: int,
    rows: int,
    ahead: Ahead,
    element: Element,
    product: Product,
) -> None:
    """sums[row] = rescale[row] * sums[row] + weights[:, row] . values, for as many chunks as `chunks_per_tile` says."""
    for height in each_case(rows, _HEIGHTS):
        for breadth in each_case(chunks, sorted({_tile_chunks(height), 1})):
            added = _weighted_sums(where, breadth, weights, width, turns, height, ahead, element, product)
            for (chunk, row), total in zip(itertools.product(range(breadth), range(height)), added, strict=True):
                cell = sums + (chunk * pitch + row * LANES)
                store(cell, fma(load(cell), rescale[row], total))


def _weighted_sums(
    where: Where,
    breadth: int,
    weights: Floats,
    width: int,
    turns: int,
    height: int,
    ahead: Ahead,
    element: Element,
    product: Product,
) -> list[Vector]:
    tokens, base, offsets = where
    starts = [pointer(base + offsets[chunk], element) for chunk in range(breadth)]

    together = steps_per_lane(product)
    fetch = interleaver() if product.is_paired else load_mixed

    def add_keys(turn: int, sums: list[Vector]) -> list[Vector]:
        for step in range(KEYS_PER_TURN // together):
            line = turn * (KEYS_PER_TURN // together) + step
            keep_ahead(ahead, turn, range(step * together * breadth, (step + 1) * together * breadth), element)
            keys = [tokens[line * together + key] for key in range(together)]
            values = [fetch(*(start.plus_bytes(key) for key in keys)) for start in starts]
            factors = [filled((weights + line * width)[row]) for row in range(height)]
            terms = zip(itertools.product(values, factors), sums, strict=True)
            sums = [multiply_add(*operands, total, product) for operands, total in terms]
        return sums

    return loop(turns, [filled(0.0)] * (breadth * height), add_keys)
