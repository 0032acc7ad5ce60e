"""The microkernels of the int8 prefill kernel, which apply scales as the sums leave, and the choice of those scales.

They are built like those of `micro_prefill`. How finely numbers may be quantised depends on the width of the sums, so
the instruction set chooses that too.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add, or_
from typing import Any, ClassVar, cast

from llvmlite import ir

from attnkit.backends.cpu.isa.dot import IntegerDot
from attnkit.backends.cpu.isa.micro_prefill import Operand, PrefillMicrokernels, micro_tiles
from attnkit.backends.cpu.panels import SQUARE, Matrix
from attnkit.backends.cpu.simd.convert import to_integers
from attnkit.backends.cpu.simd.lanes import largest_lane
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import (
    LANES,
    Vector,
    filled,
    fma,
    isa,
    joined,
    larger_size,
    magnitude,
    maximum,
    read,
    square_root,
    to_floats,
)
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, floor_div, smaller
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I8, I16, I32, Pointer, counting, loop

SHORT_SPAN = 64
"""The most products that go into one lane's two sums of 16 bits."""
_LARGEST = 127.0
PROB_LEVELS = 255.0  # where the dot takes unsigned numbers, as probabilities need no sign
_LONGEST = math.sqrt(2**15 - 1) - math.sqrt(SHORT_SPAN / 2) / 2 - 0.1  # less what rounding may add to a norm
_LEAST_SCALE = 2.0**-126  # so that its reciprocal is finite
_UNSIGNED_ROUNDER = 2.0**23  # adding it leaves the nearest integer in the low bits, and zeros up to the top byte

Scaled = tuple[Matrix, Floats]
"""A quantised matrix, and a scale for each of its rows, keys or channels."""
Terms = tuple[Matrix, Floats]
"""What is added to scores: a matrix, as [key][row], and a number for each key."""


@dataclass(frozen=True)
class Int8Microkernels(PrefillMicrokernels):
    """For sums of 32 bits, which nothing can overflow. A scale is the largest magnitude / 127, or NaN if one is."""

    span: ClassVar[int] = MAX_HEAD_SIZE
    """The most channels in a call of `scaled_qk`, and the most keys in one of `scaled_pv`."""
    sum_bits: ClassVar[int] = 32

    @property
    def _prob_levels(self) -> float:
        return _LARGEST if self.dot.element is Element.INT8 and not self.dot.unsigned_offset else PROB_LEVELS

    @property
    def _keys_at_once(self) -> int:
        return self.dot.key_step

    @instruction
    def row_scale(self, row: Floats, pitch: int, chunks: int) -> Vector:
        """Return in every lane the scale of a query or a key."""
        (size,) = loop(chunks, [filled(0.0)], lambda chunk, size: [larger_size(size[0], load(row + chunk * pitch))])
        return _at_least(largest_lane(size) * (1 / _LARGEST))

    @instruction
    def channel_scales(self, v: Floats, keys: int) -> Vector:
        """Return the scales of one chunk of V, over a multiple of 4 keys."""
        return _at_least(_largest_over(v, keys) * (1 / _LARGEST))

    @instruction
    def store_rounded(self, target: Pointer[Any], value: Vector) -> None:
        """Store operands that are known to fit, without the saturation of `store`."""
        target.write(to_integers(value, ir.IntType(8 * target.item.size)).ir)

    @instruction
    def starting_sums(self, q: Matrix, chunks: int) -> Vector:
        """Return, for 16 rows of packed Q, the sums that cancel what the `unsigned_offset` of the keys will add."""
        offsets = filled(-self.dot.unsigned_offset, I8, 4 * LANES).bits_as(F32, LANES)

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            first = q[0] + self._place_in_q(chunk, q[1])
            steps = (load(first + index * LANES) for index in range(LANES // self.dot.depth))
            return [reduce(lambda total, rows: self.dot.multiply_add(offsets, rows, total), steps, acc[0])]

        (surplus,) = loop(chunks, [filled(0.0)], add_chunk)
        sums = surplus.bits_as(ir.IntType(self.sum_bits), LANES * I32.width // self.sum_bits)
        return (sums.like(0) - sums).bits_as(F32, LANES)

    @instruction
    def scaled_qk(self, s: Matrix, terms: Terms, q: Scaled, starts: Floats, k: Scaled, keys: int, chunks: int) -> None:
        """Compute s[key, row] = k[key] . q[row], with both scales, + the terms, for up to 16 keys."""
        (scores, rows), ((queries, q_pitch), q_scales), ((tokens, k_pitch), k_scales) = s, q, k
        (added, added_stride), key_terms = terms
        for vectors, first, height in micro_tiles(rows, keys, self.tile_lines):
            lines = Operand(tokens + first * LANES, self.dot.depth, LANES, height)
            acc = [load(starts + vector * LANES) for vector in range(vectors)] * height
            acc = self._over_chunks(acc, lines, k_pitch, Operand(queries, LANES, SQUARE, vectors), q_pitch, chunks)
            for (line, vector), x in zip(itertools.product(range(height), range(vectors)), acc, strict=True):
                key, lane = first + line, vector * LANES
                term = load(added + (key * added_stride + lane)) + key_terms[key]
                score = fma(self._to_floats(x) * k_scales[key], load(q_scales + lane), term)
                store(scores + (key * vectors * LANES + lane), score)

    @instruction
    def exponentiate(self, s: Floats, stride: int, keys: int, top: Vector, scales: Floats) -> Vector:
        """Replace 16 rows of S by P = exp(S - top), quantised and packed. Store its scales, and return its sums."""
        levels, pack = isa().held(self._prob_levels), self._packer(stride)

        def take(column: Floats, group: int, probs: list[Vector], _: list[Vector]) -> list[Vector]:
            pack(column, group, probs, levels)
            return []

        (total,) = self._over_probs(s, stride, keys, top, 0, take)
        store(scales, filled(1 / self._prob_levels))
        return total

    @instruction
    def scaled_pv(
        self, acc: Floats, rescale: Floats, p: Scaled, p_sums: Floats, v: Scaled, means: Floats, channels: int
    ) -> None:
        """Compute acc = rescale * acc + P V for one chunk, where V is its scaled values plus `means`.

        The stride of `p` is the number of rows in the micro-panel, and `v` comes with its number of keys.
        """
        ((probs, rows), p_scales), ((values, keys), v_scales), depth = p, v, self.dot.depth
        iterations, unroll = ceil_div(keys, self.dot.key_step), self.dot.key_step // depth
        for vectors, first, height in micro_tiles(rows, channels, self.tile_lines):
            lines = self._channels_of(values, first, height)
            panel = Operand(probs, vectors * LANES, LANES, vectors, unsigned=True)
            added = self._accumulate([filled(0.0)] * (height * vectors), lines, panel, iterations, unroll)
            for (line, vector), x in zip(itertools.product(range(height), range(vectors)), added, strict=True):
                cell, lane = acc + first * LANES + (vector * SQUARE + line * LANES), vector * LANES
                kept = fma(load(p_sums + lane), means[first + line], load(cell) * load(rescale + lane))
                store(cell, fma(self._to_floats(x) * load(p_scales + lane), v_scales[first + line], kept))

    def _to_floats(self, sums: Vector) -> Vector:
        return to_floats(cast(IntegerDot, self.dot).total(sums))

    def _place_in_q(self, chunk: int, pitch: int) -> int:
        """A chunk of packed queries holds `depth` chunks of channels."""
        packed = floor_div(chunk, self.dot.depth)
        return packed * pitch + (chunk - packed * self.dot.depth) * (SQUARE // self.dot.depth)

    def _over_chunks(
        self, acc: list[Vector], k: Operand, k_pitch: int, q: Operand, q_pitch: int, chunks: int
    ) -> list[Vector]:
        """Multiply whole chunks, which end in zeros, so that each is straight-line code."""

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            panel = q.moved(self._place_in_q(chunk, q_pitch))
            return self._accumulate(acc, k.moved(chunk * k_pitch), panel, 1, LANES // self.dot.depth)

        return loop(chunks, acc, add_chunk)

    def _over_probs(
        self, s: Floats, stride: int, keys: int, top: Vector, sums: int, take: Callable[..., list[Vector]]
    ) -> list[Vector]:
        """Go down one register's lanes at a time, and hand `take` the P of each group of keys, and `sums` of its own.

        Return the sum of P, and then those sums.
        """
        count, exponential = self._keys_at_once, isa().softmax_exp(True)

        def down(column: Floats, top: Vector) -> list[Vector]:
            def take_keys(group: int, totals: list[Vector]) -> list[Vector]:
                scores = [read(column + (group * count + key) * stride, F32, top.lanes) - top for key in range(count)]
                probs = exponential(joined(scores)).registers()
                total = totals[0] + reduce(add, map(add, probs[::2], probs[1::2]))
                return [total, *take(column, group, probs, totals[1:])]

            return loop(ceil_div(keys, count), [top.like(0.0)] * (1 + sums), take_keys)

        columns = [down(s + index * part.lanes, part) for index, part in enumerate(top.registers())]
        return [joined(list(parts)) for parts in zip(*columns, strict=True)]

    def _packer(self, stride: int) -> Callable[[Floats, int, list[Vector], Vector], None]:
        """Return a function that rounds a group of keys' P * levels, and packs them. Call this outside the loop."""
        depth, rounder = self.dot.depth, isa().held(_UNSIGNED_ROUNDER)

        def pack(column: Floats, group: int, probs: list[Vector], levels: Vector) -> None:
            integers, operands = [fma(p, levels, rounder).bits_as(I32) for p in probs], len(probs) // depth
            for index in range(operands):
                lowest, *others = integers[index * depth : (index + 1) * depth]
                packed = reduce(or_, (p << I32.width // depth * key for key, p in enumerate(others, 1)), lowest & 0xFF)
                (column + (group * operands + index) * stride).write(packed.ir)

        return pack


class ShortSumMicrokernels(Int8Microkernels):
    """For a dot that adds the first two bytes' products in one sum of 16 bits, and the last two's in another.

    Those sums wrap, so only their final values must fit. By Cauchy and Schwarz they do, if on both sides the numbers
    that go into one have a norm of at most 181. The scales see to that, at the cost of less than a bit.
    """

    span = SHORT_SPAN
    sum_bits = I16.width

    @instruction
    def row_scale(self, row: Floats, pitch: int, chunks: int) -> Vector:
        """Neighbours' magnitudes also add up to at most 128, or their products with unsigned bytes would saturate."""
        per_span = self.span // LANES

        def larger_pair(chunk: int, size: list[Vector]) -> list[Vector]:
            return [larger_size(size[0], _plus_lanes(magnitude(load(row + chunk * pitch)), 1))]

        size = _at_least(largest_lane(loop(chunks, [filled(0.0)], larger_pair)[0]))
        factor = filled(1.0) / size  # so that no square overflows or vanishes

        def longer_span(index: int, most: list[Vector]) -> list[Vector]:
            def add_chunk(chunk: int, total: list[Vector]) -> list[Vector]:
                x = load(row + (index * per_span + chunk) * pitch) * factor
                return [fma(x, x, total[0])]

            (squares,) = loop(smaller(chunks - index * per_span, per_span), [filled(0.0)], add_chunk)
            return [maximum(reduce(_plus_lanes, (8, 4, 1), squares), most[0])]

        (squares,) = loop(ceil_div(chunks, per_span), [filled(0.0)], longer_span)
        return _fitting(size, maximum(squares, squares.shuffled(lane ^ 2 for lane in range(LANES))))

    @instruction
    def channel_scales(self, v: Floats, keys: int) -> Vector:
        size = _at_least(_largest_over(v, keys))
        factor = filled(1.0) / size

        def add_keys(group: int, squares: list[Vector]) -> list[Vector]:
            return _add_squares([load(v + (group * 4 + key) * LANES) * factor for key in range(4)], squares)

        return _fitting(size, maximum(*loop(ceil_div(keys, 4), [filled(0.0)] * 2, add_keys)))

    @instruction
    def exponentiate(self, s: Floats, stride: int, keys: int, top: Vector, scales: Floats) -> Vector:
        """P is rounded in a second pass, as its scale depends on its norm."""

        def keep(column: Floats, group: int, probs: list[Vector], squares: list[Vector]) -> list[Vector]:
            for key, p in enumerate(probs):
                (column + (group * 4 + key) * stride).write(p.ir)
            return _add_squares(probs, squares)

        total, *squares = self._over_probs(s, stride, keys, top, 2, keep)
        scale = square_root(maximum(maximum(*squares), filled(1.0))) * (1 / _LONGEST)
        levels, pack = filled(1.0) / scale, self._packer(stride)
        for group in counting(ceil_div(keys, 4)):
            pack(s, group, [load(s + (group * 4 + key) * stride) for key in range(4)], levels)
        store(scales, scale)
        return total


def _at_least(scale: Vector) -> Vector:
    return maximum(filled(_LEAST_SCALE), scale)


def _largest_over(v: Floats, keys: int) -> Vector:
    return loop(keys, [filled(0.0)], lambda key, size: [larger_size(size[0], load(v + key * LANES))])[0]


def _fitting(size: Vector, squares: Vector) -> Vector:
    """Return the scale of numbers whose largest is `size`, given the larger sum of the squares of numbers / size."""
    return _at_least(size * maximum(square_root(squares) * (1 / _LONGEST), filled(1 / _LARGEST)))


def _add_squares(four: list[Vector], squares: list[Vector]) -> list[Vector]:
    return [fma(a, a, b * b) + total for a, b, total in zip(four[::2], four[1::2], squares, strict=True)]


def _plus_lanes(x: Vector, distance: int) -> Vector:
    return x + x.shuffled(lane ^ distance for lane in range(LANES))
