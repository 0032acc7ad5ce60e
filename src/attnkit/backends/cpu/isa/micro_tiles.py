"""The microkernels that multiply in AMX's tiles. Each keeps four tiles of sums, and loads operands into the others.

                 c, one tile                a                         b
    Q K^T        16 keys by 16 rows         K, [key][channel]         Q, as `micro_prefill` packs it
    P V          16 channels by 16 rows     V, [channel][key]         P, as the softmax leaves it
    the GEMM     16 tokens by 16 outputs    activations, in rows      a strip of weights, as `micro_gemm` packs it

A tile's depth is 16 lanes, which are 32 bfloat16 or 64 bytes, so operands go on with zeros to a multiple of that.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

from attnkit.backends.cpu.isa.avx512bf16 import PairDot
from attnkit.backends.cpu.isa.dot import Dot, IntegerDot
from attnkit.backends.cpu.isa.micro_gemm import STRIP, GemmMicrokernels, RowsAt, row_at
from attnkit.backends.cpu.isa.micro_int8 import PROB_LEVELS, Int8Microkernels, Scaled, Terms
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.isa.tiles import ROW_BYTES, Product, tile_unit
from attnkit.backends.cpu.panels import SQUARE, Matrix
from attnkit.backends.cpu.simd.lanes import transpose
from attnkit.backends.cpu.simd.memory import clear, load, move, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, read, splat, to_floats
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, floats_at, local, on_stack, pointer, round_up, smaller
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats, Record
from attnkit.runtime.values import I32, Pointer, counting, each_case, when

_SUMS, _A, _B = (0, 1, 2, 3), (4, 5), (6, 7)
_FLOAT = Element.FLOAT32.size
_MOST_KEYS = 128  # in a key block
_pack_q, _interleave = PrefillMicrokernels.pack_q, PrefillMicrokernels.pack_v


class _TileDot(Dot):
    @instruction
    def claim(self) -> int:
        return address_of(tile_unit().claim())

    @instruction
    def restore(self, before: int) -> None:
        tile_unit().restore(pointer(before, Element.INT8))

    @instruction
    def run_at_peak(self, memory: Floats, iterations: int) -> int:
        tiles, rounds = tile_unit(), ceil_div(iterations, LANES)
        for tile in (*_SUMS, _A[0], _B[0]):
            tiles.load(tile, memory)
        for _ in counting(rounds):
            for c in _SUMS:
                tiles.multiply(Product.SIGNED if self.is_integer else Product.BFLOAT16, c, _A[0], _B[0])
        for c in _SUMS:
            tiles.store(c, memory + c * SQUARE)
        return rounds * len(_SUMS) * SQUARE * LANES * 2 * self.depth


class TilePairs(_TileDot, PairDot):
    key_step = 2 * LANES


class TileBytes(_TileDot, IntegerDot):
    """Tiles multiply signed bytes, so the keys need no offset."""

    element = Element.INT8
    key_step = 4 * LANES


class _KeyRows(Record):
    lanes: Annotated[Floats, _MOST_KEYS * LANES]


@dataclass(frozen=True)
class TilePrefill(PrefillMicrokernels):
    """A call multiplies one tile of K or V by a whole micro-panel, and then scales the sums in vector registers."""

    @property
    def key_stride(self) -> int:
        return LANES * self.dot.depth

    @staticmethod
    @step
    def pack_q(q: Floats, pitch: int, rows: int, chunks: int, surplus: Floats, dot: Dot) -> None:
        _pack_q(q, pitch, rows, chunks, surplus, dot)
        last, steps = q + chunks // dot.depth * pitch, chunks % dot.depth * LANES // dot.depth
        for row in range(0, rows if steps else 0, LANES):
            for index in range(steps, LANES):
                store(last + (row + index) * LANES, splat(0.0))

    @staticmethod
    @step
    def pack_k(k: Pointer[Any], pitch: int, keys: int, chunks: int, dot: Dot) -> None:
        """Join each `dot.depth` chunks, where they lie, into one whose rows are as long as a tile's."""
        joined = local(_KeyRows).lanes
        for first in range(0, chunks, dot.depth):
            for chunk in range(first, first + dot.depth):
                for key in range(keys):
                    target = dot.packed(joined + key * LANES) + (chunk - first) * LANES
                    if chunk < chunks:
                        move(target, k + (chunk * pitch + key * LANES))
                    else:
                        clear(target)
            for at in range(0, keys * LANES, LANES):
                move(floats_at(address_of(k + first * pitch)) + at, joined + at)

    @staticmethod
    @step
    def pack_v(v: Pointer[Any], room: Pointer[Any], pitch: int, keys: int, chunks: int, dot: Dot) -> Pointer[Any]:
        """Return a copy in `room`, where each `dot.key_step` keys of a chunk are a tile whose rows are channels."""
        _interleave(v, room, pitch, keys, chunks, dot)
        for chunk in range(chunks):
            for key in range(0, keys, dot.key_step):
                transpose(floats_at(address_of(room + (chunk * pitch + key * LANES))))
        return room

    @instruction
    def qk(
        self, s: Matrix, adding: int, q: Matrix, surplus: Floats, k: Matrix, keys: int, channels: int, scale: float
    ) -> None:
        scores, rows = s
        for vectors, sums in self._keys_by_queries(k, q, rows, channels):
            for comparison in ("==", "!="):
                with when(adding, comparison, 0):
                    for key, vector, x in self._lines(sums, vectors):
                        at = scores + (key * vectors + vector) * LANES
                        store(at, x * scale if comparison == "==" else fma(x, scale, load(at)))

    @instruction
    def pv(
        self, acc: Floats, rescale: Floats, p: Matrix, p_steps: Floats, v: Pointer[Any], keys: int, channels: int
    ) -> None:
        for vectors, sums in self._values_by_probs(v, p, keys):
            factors, units = _vectors(rescale, vectors), _vectors(p_steps, vectors if self.dot.is_integer else 0)
            for channel, vector, x in self._lines(sums, vectors):
                cell = acc + (channel * LANES + vector * SQUARE)
                store(cell, fma(load(cell), factors[vector], x * units[vector] if units else x))

    def _keys_by_queries(self, k: Matrix, q: Matrix, rows: int, channels: int) -> Iterator[tuple[int, Floats]]:
        depth, kind = self.dot.depth, Product.SIGNED if self.dot.is_integer else Product.BFLOAT16
        for vectors in _widths(rows):
            steps = ceil_div(channels, depth * LANES)
            yield vectors, _multiply(kind, (k[0], k[1] * depth), q, (SQUARE, ROW_BYTES), vectors, steps)

    def _values_by_probs(self, v: Pointer[Any], p: Matrix, keys: int) -> Iterator[tuple[int, Floats]]:
        (probs, rows), kind = p, Product.BY_UNSIGNED if self.dot.is_integer else Product.BFLOAT16
        for vectors in _widths(rows):
            a, b, steps = (v, self.dot.key_step * LANES), (probs, vectors * SQUARE), ceil_div(keys, self.dot.key_step)
            yield vectors, _multiply(kind, a, b, (LANES, vectors * ROW_BYTES), vectors, steps)

    def _lines(self, sums: Floats, vectors: int) -> Iterator[tuple[int, int, Vector]]:
        """Specialise the body of a `for` loop on each vector of a line, and yield (line, vector, sums as floats)."""
        for line in counting(LANES):
            for vector in range(vectors):
                at = sums + (line * LANES + vector * SQUARE)
                yield line, vector, to_floats(read(at, I32)) if self.dot.is_integer else load(at)


@dataclass(frozen=True)
class TileInt8(TilePrefill, Int8Microkernels):
    @property
    def _prob_levels(self) -> float:
        return PROB_LEVELS

    @property
    def _keys_at_once(self) -> int:
        return self.dot.depth

    @instruction
    def starting_sums(self, q: Matrix, chunks: int) -> Vector:
        return splat(0.0)

    @instruction
    def scaled_qk(self, s: Matrix, terms: Terms, q: Scaled, starts: Floats, k: Scaled, keys: int, chunks: int) -> None:
        (scores, rows), (queries, q_scales), (tokens, k_scales) = s, q, k
        (added, added_stride), key_terms = terms
        for vectors, sums in self._keys_by_queries(tokens, queries, rows, chunks * LANES):
            row_scales = _vectors(q_scales, vectors)
            for key, vector, x in self._lines(sums, vectors):
                term = load(added + (key * added_stride + vector * LANES)) + key_terms[key]
                store(scores + (key * vectors + vector) * LANES, fma(x * k_scales[key], row_scales[vector], term))

    @instruction
    def exponentiate(self, s: Floats, stride: int, keys: int, top: Vector, scales: Floats) -> Vector:
        """The hidden keys that fill up the last tile must become zeros too."""
        return super().exponentiate(s, stride, round_up(keys, self.dot.key_step), top, scales)

    @instruction
    def scaled_pv(
        self, acc: Floats, rescale: Floats, p: Scaled, p_sums: Floats, v: Scaled, means: Floats, channels: int
    ) -> None:
        (probs, p_scales), ((values, keys), v_scales) = p, v
        for vectors, sums in self._values_by_probs(values, probs, keys):
            factors, units, totals = (_vectors(floats, vectors) for floats in (rescale, p_scales, p_sums))
            for channel, vector, x in self._lines(sums, vectors):
                cell = acc + (channel * LANES + vector * SQUARE)
                kept = fma(totals[vector], means[channel], load(cell) * factors[vector])
                store(cell, fma(x * units[vector], v_scales[channel], kept))


def _widths(rows: int) -> Iterator[int]:
    return (width // LANES for width in each_case(rows, (64, 32, 16)))


def _vectors(floats: Floats, count: int) -> list[Vector]:
    return [load(floats + vector * LANES) for vector in range(count)]


def _multiply(kind: Product, a: Matrix, b: Matrix, b_layout: tuple[int, int], vectors: int, steps: int) -> Floats:
    """Multiply a row of tiles by so many columns of them, and return the tiles of sums, one after another.

    `a` and `b` come with the stride from one step to the next. `b_layout` has those of b's columns and a tile's rows.
    """
    tiles, sums, (column_stride, row_bytes) = tile_unit(), _whole_lines(vectors * SQUARE), b_layout
    for c in _SUMS[:vectors]:
        tiles.zero(c)
    for index in counting(steps):
        tiles.load(_A[0], a[0] + index * a[1])
        for column, (c, right) in enumerate(zip(_SUMS[:vectors], (*_B, _A[1], _B[0]), strict=False)):
            tiles.load(right, b[0] + (index * b[1] + column * column_stride), row_bytes)
            tiles.multiply(kind, c, _A[0], right)
    for column, c in enumerate(_SUMS[:vectors]):
        tiles.store(c, sums + column * SQUARE)
    return sums


def _whole_lines(floats: int) -> Floats:
    """Return room on the stack, where no row of a tile crosses a cache line."""
    room = on_stack(Element.FLOAT32, floats)
    room.ir.align = ROW_BYTES
    return room


@dataclass(frozen=True)
class TileGemm(GemmMicrokernels):
    """Only `packed` is its own. A micro-tile is two tiles by two, so that each operand is used twice."""

    @classmethod
    def of_pairs(cls) -> "TileGemm":
        side = 2 * LANES
        return cls(TilePairs(), Element.BFLOAT16, tile_tokens=side, tile_rows=side, unroll=side, segment=side)

    @property
    def strips(self) -> int:
        return len(_B)

    @instruction
    def packed(self, c: RowsAt, adding: int, a: RowsAt, count: int, panel: Floats, steps: int) -> None:
        """It reads and writes whole tiles of tokens, so `a` and `c` must have room for them."""
        for height in each_case(smaller(ceil_div(count, LANES), len(_A)), (1, 2)):
            tiles, cells = tile_unit(), list(zip(_SUMS, product(range(height), range(self.strips)), strict=False))
            places = [(tile, row_at(c, i * LANES, Element.FLOAT32) + j * LANES) for tile, (i, j) in cells]
            with when(adding, "==", 0):
                for tile, _ in places:
                    tiles.zero(tile)
            with when(adding, "!=", 0):
                for tile, at in places:
                    tiles.load(tile, at, c[1])
            for index in counting(ceil_div(steps, LANES)):
                for tile, (i, j) in cells:
                    if j == 0:
                        tiles.load(_A[i], row_at(a, i * LANES, Element.FLOAT32) + index * LANES, a[1])
                    if i == 0:
                        tiles.load(_B[j], panel + (index * SQUARE + j * STRIP))
                    tiles.multiply(Product.BFLOAT16, tile, _A[i], _B[j])
            for tile, at in places:
                tiles.store(tile, at, c[1])
