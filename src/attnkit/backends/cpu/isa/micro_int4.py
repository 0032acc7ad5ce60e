"""The GEMM's microkernels for a few tokens by int4 weights, which have a scale for each group.

An iteration takes a unit of 64 weights, which are eight words. Each lane sums the products of one word, and the sum is
then scaled. The activations are packed in the order in which the nibbles come out of the words.

float32    Flipping a nibble's top bit makes it the weight plus 8, and masking nibble j leaves 16**j times that, with
           no shift. So the activations are divided by 16**j, and are followed by -8 times their sums.
16 bits    Each word's eight activations are int16, and share an exponent. That keeps 15 bits of the largest, which is
           far more than the result has, and takes two thirds as many instructions. The nibbles are flipped as above,
           because extending their signs would take twice the shifts.

A single 16-bit token goes by int8 weights in int16 too, in half the instructions that float32 takes.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add
from typing import TYPE_CHECKING, Any, ClassVar

from llvmlite import ir

from attnkit.backends.cpu.isa.dot import Dot, in_register
from attnkit.backends.cpu.isa.micro_gemm import GemmMicrokernels, RowsAt, row_at
from attnkit.backends.cpu.prefetch import Ahead
from attnkit.backends.cpu.simd.convert import from_float16, to_integers
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import (
    LANES,
    Vector,
    filled,
    fma,
    isa,
    joined,
    larger_size,
    maximum,
    read,
    to_floats,
)
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, floor_div, pointer
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I8, I16, I32, Pointer, loop

if TYPE_CHECKING:
    from attnkit.backends.cpu.isa.generic import Isa

UNIT = 64
_WORDS, _PER_WORD, _STEPS = 8, 8, UNIT // LANES
_TOP_BITS = 0x88888888 - (1 << 32)
_EXPONENT, _LEAST_NORMAL = 0x7F800000, 2.0**-126


@dataclass(frozen=True)
class Int4Microkernels(GemmMicrokernels):
    """For activations in float32."""

    group: int = 32
    scales: Element = Element.FLOAT32
    unit: ClassVar[int] = UNIT
    unit_floats: ClassVar[int] = UNIT + LANES
    """The activations that are packed together, and the room that they take."""

    @staticmethod
    def of(target: "Isa", activations: Element, group: int, scales: Element, tokens: int) -> "Int4Microkernels":
        tile = (1, 4) if tokens == 1 else (4, 2 if target.registers > LANES else 1)
        kind, dot = (
            (Int4Microkernels, Dot()) if activations is Element.FLOAT32 else (_InWords, target.dot(Element.INT16))
        )
        return kind(dot, Element.INT4, *tile, unroll=UNIT, segment=1 << 30, group=group, scales=scales)

    @property
    def _lanes(self) -> int:
        return max(isa().register_lanes, _WORDS)

    @instruction
    def pack_unit(self, target: Floats, channels: Floats) -> None:
        unit = joined([load(channels + index * LANES) for index in range(_STEPS)])
        firsts = [lane % _WORDS * _PER_WORD + lane // _WORDS * _STEPS for lane in range(LANES)]
        steps = [unit.shuffled(first + index for first in firsts) for index in range(_STEPS)]
        for index, x in enumerate(steps):
            store(target + index * LANES, x * 16.0**-index)
        store(target + UNIT, reduce(add, steps) * -8.0)

    def _over_channels(
        self, a: RowsAt, height: int, rows: list[Pointer[Any]], scales: list[int], iterations: int, ahead: Ahead
    ) -> list[Vector]:
        def iterate(iteration: int, acc: list[Vector]) -> list[Vector]:
            self._prefetch(rows, iteration, ahead)
            tokens = [row_at(a, token, Element.FLOAT32) + iteration * self.unit_floats for token in range(height)]
            sums = self._word_sums(tokens, [read(row + iteration * _WORDS, I32, _WORDS) for row in rows])
            group = floor_div(iteration * UNIT, self.group)
            factors = [self._word_scales(pointer(row, self.scales) + group) for row in scales]
            return [fma(*terms) for terms in zip(sums, factors * height, acc, strict=True)]

        return loop(iterations, [filled(0.0, F32, self._lanes)] * (height * len(rows)), iterate)

    def _word_sums(self, tokens: list[Floats], rows: list[Vector]) -> list[Vector]:
        """Return the words' products, for each token and then each row."""
        lanes, words = self._lanes, [row ^ _TOP_BITS for row in rows]
        parts = range(0, LANES, lanes)
        sums = [reduce(add, (read(at + UNIT + part, F32, lanes) for part in parts)) for at in tokens for _ in rows]
        for part in parts:
            nibbles = [x.shuffled(range(part, part + lanes), x >> 16) for x in words]
            for index in range(_STEPS):
                weights = [to_floats(x & (15 << 4 * index)) for x in nibbles]
                numbers = [read(at + index * LANES + part, F32, lanes) for at in tokens]
                sums = [fma(*pair, x) for pair, x in zip(product(numbers, weights), sums, strict=True)]
        return sums

    def _word_scales(self, first: Pointer[Any], unit_words: int = _WORDS) -> Vector:
        count = max(min(self._lanes, unit_words) * _PER_WORD // self.group, 1)
        groups = read(first, ir.IntType(8 * self.scales.size), count)
        words = [lane % unit_words * _PER_WORD // self.group for lane in range(self._lanes)]
        if self.scales is Element.BFLOAT16:  # one shuffle both spreads and widens them
            if isa().register_lanes >= _WORDS:  # the load broadcasts, so that the shuffle stays within 128 bits
                groups = in_register(groups.shuffled(half % count for half in range(2 * self._lanes)))
                words = [lane // 4 * 8 + word for lane, word in enumerate(words)]
            halves = (half for word in words for half in (groups.lanes, word))
            return groups.shuffled(halves, groups.like(0)).bits_as(F32, self._lanes)
        return (from_float16(groups) if self.scales is Element.FLOAT16 else groups.bits_as(F32)).shuffled(words)


class _InWords(Int4Microkernels):
    """For activations in float16 or bfloat16."""

    unit_floats = (_STEPS + 2) * _WORDS
    _lanes = _WORDS

    def _channels(self, index: int) -> range:
        """Return the channels of a unit that one of its steps multiplies, two in each lane."""
        return range(index, UNIT, _STEPS)

    @instruction
    def pack_unit(self, target: Floats, channels: Floats) -> None:
        unit = joined([load(channels + index * LANES) for index in range(_STEPS)])
        steps = [unit.shuffled(self._channels(index)) for index in range(_STEPS)]
        largest = reduce(larger_size, _halves(steps), filled(0.0, F32, _WORDS))
        step = maximum((largest.bits_as(I32) & _EXPONENT).bits_as(F32) * 2.0**-14, largest.like(_LEAST_NORMAL))
        inverse = (step.like(1.0) / step).shuffled(lane // 2 for lane in range(LANES))
        numbers = [to_integers(x * inverse, I16) for x in steps]
        for index, x in enumerate(numbers):
            (target + index * _WORDS).write(x.ir)
        (target + _STEPS * _WORDS).write(fma(largest, 0.0, step).ir)  # NaN unless all eight are finite
        offsets = reduce(add, _halves([x.converted("sext", I32) for x in numbers])) * -8
        (target + (_STEPS + 1) * _WORDS).write(offsets.ir)

    def _word_sums(self, tokens: list[Floats], rows: list[Vector]) -> list[Vector]:
        """The rows take turns at each step: one row's chain of instructions would fill Zen 2's scheduler."""
        flipped = [(words ^ _TOP_BITS).bits_as(I16, LANES) for words in rows]
        cells = [read(at + (_STEPS + 1) * _WORDS, I32, _WORDS) for at in tokens for _ in rows]
        for index in range(_STEPS):
            weights = [((x >> 4 * index) & 15).bits_as(I32, _WORDS) for x in flipped]
            pairs = product([read(at + index * _WORDS, I32, _WORDS) for at in tokens], weights)
            cells = [self.dot.multiply_add(*pair, cell) for pair, cell in zip(pairs, cells, strict=True)]
        steps = [read(at + _STEPS * _WORDS, F32, _WORDS) for at in tokens for _ in rows]
        return [to_floats(cell.bits_as(I32)) * step for cell, step in zip(cells, steps, strict=True)]


class OneTokenMicrokernels(_InWords):
    """For one token in float16 or bfloat16, by int8 weights."""

    @classmethod
    def by_int8(cls, target: "Isa") -> "OneTokenMicrokernels":
        return cls(target.dot(Element.INT16), Element.INT8, 1, 4, unroll=UNIT, segment=1 << 30)

    def _channels(self, index: int) -> range:
        return range(index * LANES, (index + 1) * LANES)

    def _over_channels(
        self, a: RowsAt, height: int, rows: list[Pointer[Any]], scales: list[int], iterations: int, ahead: Ahead
    ) -> list[Vector]:
        def iterate(iteration: int, acc: list[Vector]) -> list[Vector]:
            self._prefetch(rows, iteration, ahead)
            at = row_at(a, 0, Element.FLOAT32) + iteration * self.unit_floats
            step = read(at + _STEPS * _WORDS, F32, _WORDS)
            return [fma(self._sums(at, row + iteration * UNIT), step, x) for row, x in zip(rows, acc, strict=True)]

        return loop(iterations, [filled(0.0, F32, _WORDS)] * len(rows), iterate)

    def _sums(self, token: Floats, row: Pointer[Any]) -> Vector:
        cell = filled(0, I32, _WORDS)
        for index in range(_STEPS):
            weights = read(row + index * LANES, I8, LANES).converted("sext", I16).bits_as(I32, _WORDS)
            cell = self.dot.multiply_add(read(token + index * _WORDS, I32, _WORDS), weights, cell)
        return to_floats(cell.bits_as(I32))


def _halves(steps: list[Vector]) -> list[Vector]:
    """Return the first and the second number of each lane's pair, for each step."""
    return [x.shuffled(range(half, LANES, 2)) for x in steps for half in range(2)]


@step
def pack_token(target: Floats, row: Floats, channels: int, micro: Int4Microkernels) -> None:
    for unit in range(ceil_div(channels, micro.unit)):
        micro.pack_unit(target + unit * micro.unit_floats, row + unit * micro.unit)
