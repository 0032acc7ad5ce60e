"""The GEMM's microkernel for int4 weights with a scale for each group, and a few tokens in float32.

Eight words hold 64 weights. Flipping each nibble's top bit makes it the weight plus 8, and masking nibble j then leaves
16**j times that, with no shift. So the activations are packed in the order of the nibbles, divided by 16**j, and are
followed by -8 times their sums. A weight then costs a mask, a conversion and a multiply-add, and all of it is exact.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any

from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.isa.micro_gemm import GemmMicrokernels, RowsAt, row_at
from attnkit.backends.cpu.prefetch import Ahead, prefetch_along
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, joined, read, to_floats
from attnkit.problem.view import Element
from attnkit.runtime.instructions import floor_div
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I32, Pointer, loop

if TYPE_CHECKING:
    from attnkit.backends.cpu.isa.generic import Isa

UNIT = 64
PACKED_UNIT = UNIT + LANES
"""The channels that an iteration takes, and the floats of packed activations that it reads for each token."""
_WORDS, _PER_WORD, _STEPS = 8, 8, UNIT // LANES
_TOP_BITS = 0x88888888 - (1 << 32)


@dataclass(frozen=True)
class Int4Microkernels(GemmMicrokernels):
    group: int = 32

    @classmethod
    def of(cls, target: "Isa", group: int, tokens: int) -> "Int4Microkernels":
        tile = (1, 4) if tokens == 1 else (4, 2 if target.register_lanes == LANES else 1)
        return cls(Dot(), Element.INT4, *tile, unroll=UNIT, segment=1 << 30, group=group)

    def _over_channels(
        self, a: RowsAt, height: int, rows: list[Pointer[Any]], scales: list[Floats], iterations: int, ahead: Ahead
    ) -> list[Vector]:
        lanes = max(isa().register_lanes, _WORDS)

        def iterate(iteration: int, acc: list[Vector]) -> list[Vector]:
            prefetch_along(ahead, iteration, range(len(rows) * _STEPS), self.weights)
            tokens = [row_at(a, token, Element.FLOAT32) + iteration * PACKED_UNIT for token in range(height)]
            for index, (row, row_scales) in enumerate(zip(rows, scales, strict=True)):
                words = read(row + iteration * _WORDS, I32, _WORDS) ^ _TOP_BITS
                nibbles, sums = words.shuffled(range(LANES), words >> 16), [load(token + UNIT) for token in tokens]
                for step in range(_STEPS):
                    weights = to_floats(nibbles & (15 << 4 * step))
                    sums = [fma(weights, load(at + step * LANES), x) for at, x in zip(tokens, sums, strict=True)]
                scale = self._scales(row_scales + floor_div(iteration * UNIT, self.group), lanes)
                for cell, x in zip(range(index, len(acc), len(rows)), sums, strict=True):
                    halves = (x.shuffled(range(first, first + lanes)) for first in range(0, LANES, lanes))
                    acc[cell] = fma(reduce(add, halves), scale, acc[cell])
            return acc

        return loop(iterations, [filled(0.0, F32, lanes)] * (height * len(rows)), iterate)

    def _scales(self, first: Floats, lanes: int) -> Vector:
        """Return the scale of each word."""
        groups = read(first, F32, max(UNIT // self.group, 1))
        return groups.shuffled(lane % _WORDS * _PER_WORD // self.group for lane in range(lanes))


@instruction
def pack_for_int4(target: Floats, channels: Floats) -> None:
    """Pack one `UNIT` of a token's activations."""
    unit = joined([load(channels + step * LANES) for step in range(_STEPS)])
    firsts = [lane % _WORDS * _PER_WORD + lane // _WORDS * _STEPS for lane in range(LANES)]
    steps = [unit.shuffled(first + step for first in firsts) for step in range(_STEPS)]
    for step, x in enumerate(steps):
        store(target + step * LANES, x * 16.0**-step)
    store(target + UNIT, reduce(add, steps) * -8.0)
