"""The narrow engine's score product in bfloat16. A vector holds a *piece*, 8 channels, of each of 4 rows.

A key's piece is broadcast to all four, so a row's sum is left in 4 lanes rather than 16, and costs little to gather.
"""

from collections.abc import Callable

from attnkit.backends.cpu.simd.memory import load, read
from attnkit.backends.cpu.simd.pairs import dot_pairs, narrowed
from attnkit.backends.cpu.simd.products import Product
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, lane_sums
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.values import F32, loop

_PIECE = 4  # lanes
_PIECES = range(LANES // (2 * _PIECE))


def _pieces(chunk: Floats, pitch: int, piece: int) -> Floats:
    """Each row's first piece takes the place of earlier rows, and its second goes to the chunk's spare strip."""
    return chunk + piece * (pitch - LANES * LANES)


@instruction
def cut_query(chunk: Floats, pitch: int, row: int) -> None:
    """Turn a row of a slab's chunk into pieces. Rows must come in order, and be at most 64."""
    pairs = narrowed(load(chunk + row * LANES)).bits_as(F32, LANES // 2)
    for piece in _PIECES:
        (_pieces(chunk, pitch, piece) + row * _PIECE).write(pairs.shuffled(range(piece * _PIECE, LANES)[:_PIECE]).ir)


@instruction
def query_row(queries: Floats, row: int, product: Product) -> Floats:
    return queries + row * (_PIECE if product.is_paired else LANES)


def paired_dot_products(
    keys: list[Floats], offsets: Ints, chunks: int, queries: Floats, pitch: int, each_turn: Callable[[int], None]
) -> list[Vector]:
    """For each 4 keys, a vector with lane `4 * row + key`. Rows that do not exist hold anything."""

    def add_chunk(chunk: int, sums: list[Vector]) -> list[Vector]:
        each_turn(chunk)
        for piece in _PIECES:
            rows = load(_pieces(queries + chunk * pitch, pitch, piece))
            starts = (key.plus_bytes(offsets[chunk]) + piece * _PIECE for key in keys)
            spread = (read(start, F32, _PIECE).shuffled(lane % _PIECE for lane in range(LANES)) for start in starts)
            sums = [dot_pairs(key, rows, total) for key, total in zip(spread, sums, strict=True)]
        return sums

    sums = loop(chunks, [filled(0.0)] * len(keys), add_chunk)
    return [lane_sums(sums[first : first + _PIECE], _PIECE) for first in range(0, len(keys), _PIECE)]
