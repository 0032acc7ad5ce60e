"""The GEMM's microkernels for a few 16-bit tokens by int4 or int8 weights, where four signed bytes multiply in a lane.

They take the weights in runs of 32, as two registers of bytes. So each of the four lanes meets eight channels. As in
`micro_int4`, those eight activations become int16 under one exponent, the step. Each is then split into two bytes:

    sum of x * w = step * (256 * sum of high * w + sum of low * w)

A run's activations are packed as five registers: the high bytes for each register of weights, the low bytes likewise,
and the steps.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from attnkit.backends.cpu.isa.micro_gemm import RowsAt, row_at
from attnkit.backends.cpu.isa.micro_int4 import UNIT, Int4Microkernels
from attnkit.backends.cpu.prefetch import Ahead
from attnkit.backends.cpu.simd.convert import ROUNDER
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, larger_size, maximum, read, to_floats
from attnkit.problem.view import Element
from attnkit.runtime.instructions import floor_div, pointer
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I8, I16, I32, Pointer, loop

_WIDTH, _RUN = 4, 32
_RUN_FLOATS = 5 * _WIDTH
_EXPONENT, _LEAST_STEP, _HIGH_NIBBLES = 0x7F800000, 2.0**-122, -0x10


@dataclass(frozen=True)
class ByteMicrokernels(Int4Microkernels):
    unit_floats = UNIT // _RUN * _RUN_FLOATS
    _lanes = _WIDTH

    @property
    def _is_int4(self) -> bool:
        return self.weights is Element.INT4

    def _bytes_of(self, row: Pointer[Any], run: int) -> list[Vector]:
        """Return a run of weights. A shift and a mask leave 16 times each int4: the even channels, and the odd ones."""
        if self._is_int4:
            nibbles = read(row.plus_bytes(run * LANES), I8, LANES)
            return [x.bits_as(I32, _WIDTH) for x in (nibbles << 4, nibbles & _HIGH_NIBBLES)]
        return [read(row.plus_bytes(run * _RUN + first), I32, _WIDTH) for first in (0, LANES)]

    @instruction
    def pack_unit(self, target: Floats, channels: Floats) -> None:
        orders = [range(0, _RUN, 2), range(1, _RUN, 2)] if self._is_int4 else [range(LANES), range(LANES, _RUN)]
        for run in range(UNIT // _RUN):
            halves = [read(channels + run * _RUN, F32, _RUN).shuffled(order) for order in orders]
            by_lane = (half.shuffled(range(byte, LANES, _WIDTH)) for half in halves for byte in range(_WIDTH))
            largest = reduce(larger_size, by_lane, filled(0.0, F32, _WIDTH))
            # Two signed bytes reach only 2**15 - 129, so the last numbers below a power of two count as that power.
            power = ((largest * (2.0**-14 + 2.0**-21)).bits_as(I32) & _EXPONENT).bits_as(F32)
            step = maximum(power, largest.like(_LEAST_STEP))
            inverse = (step.like(1.0) / step).shuffled(lane // _WIDTH for lane in range(LANES))
            words = [fma(half, inverse, ROUNDER).bits_as(I32) for half in halves]
            registers = [part.converted("trunc", I8) for part in (*((word + 128) >> 8 for word in words), *words)]
            registers.append(fma(largest, 0.0, step * (1 / 16 if self._is_int4 else 1)))  # NaN unless all are finite
            for index, register in enumerate(registers):
                (target + (run * _RUN_FLOATS + index * _WIDTH)).write(register.ir)

    def _over_channels(
        self, a: RowsAt, height: int, rows: list[Pointer[Any]], scales: list[int], iterations: int, ahead: Ahead
    ) -> list[Vector]:
        def iterate(iteration: int, acc: list[Vector]) -> list[Vector]:
            self._prefetch(rows, iteration, ahead)
            for run in (iteration * (UNIT // _RUN) + index for index in range(UNIT // _RUN)):
                weights, group = [self._bytes_of(row, run) for row in rows], floor_div(run * _RUN, self.group)
                factors = [self._word_scales(pointer(row, self.scales) + group) for row in scales if self._is_int4]
                for token in range(height):
                    packed = row_at(a, token, Element.FLOAT32) + run * _RUN_FLOATS
                    *numbers, step = (read(packed + at, I32, _WIDTH) for at in range(0, _RUN_FLOATS, _WIDTH))
                    for row, both in enumerate(weights):
                        high = self._add_bytes(both, numbers[:2], step.like(0))
                        sums, cell = to_floats(self._add_bytes(both, numbers[2:], high << 8)), token * len(rows) + row
                        terms = (sums * step.bits_as(F32), factors[row]) if factors else (sums, step.bits_as(F32))
                        acc[cell] = isa().dot(Element.FLOAT32).multiply_add(*terms, acc[cell])
            return acc

        return loop(iterations, [filled(0.0, F32, _WIDTH)] * (height * len(rows)), iterate)

    def _word_scales(self, first: Pointer[Any], unit_words: int = _WIDTH) -> Vector:
        if self.scales is not Element.BFLOAT16:
            return super()._word_scales(first, unit_words)
        # The shuffle that suits x86 would insert one half at a time.
        widened = read(first, I16, max(_RUN // self.group, 1)).converted("zext", I32) << 16
        return widened.bits_as(F32).shuffled(lane * _RUN // _WIDTH // self.group for lane in range(_WIDTH))

    def _add_bytes(self, weights: list[Vector], numbers: list[Vector], acc: Vector) -> Vector:
        for pair in zip(weights, numbers, strict=True):
            acc = self.dot.multiply_add(*pair, acc)
        return acc
