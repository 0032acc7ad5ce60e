"""The microkernels of prefill and of the backward pass, and the last step of packing their operands.

Query rows lie in the lanes, and a micro-panel is one, two or four vectors of them. A micro-tile is a micro-panel by a
few lines, which are keys in Q K^T and channels in P V. It stays in registers, and is a sum of outer products:

    for each step of the depth:
        for each line:
            acc[line, :] += broadcast(lines[line, step]) * micro_panel[step, :]
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from llvmlite import ir

from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.panels import SQUARE, Matrix, transpose_blocks
from attnkit.backends.cpu.simd.lanes import lane_sum
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, read, splat, to_floats
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, floor_div, smaller
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats
from attnkit.runtime.values import I8, I32, Pointer, counting, each_case, loop, when

_CHANNEL_STEP = 4
"""The loop of Q K^T is unrolled this much."""


@dataclass(frozen=True)
class PrefillMicrokernels:
    """The kernel copies q, k and v into panels (see `cpu.panels`), and these methods rearrange and multiply them."""

    dot: Dot
    tile_lines: ClassVar[int] = LANES
    """The most lines in a micro-tile, however many the registers would hold."""

    @property
    def key_stride(self) -> int:
        """The elements from one key to the next, after `pack_k`."""
        return LANES

    @staticmethod
    @step
    def pack_q(q: Floats, pitch: int, rows: int, chunks: int, surplus: Floats, dot: Dot) -> None:
        """Transpose a float32 panel in place, so that each lane holds `dot.depth` neighbouring channels of one row.

        Leave in `surplus` what the `unsigned_offset` of the keys will add to each row's scores.
        """
        for row in range(rows if dot.unsigned_offset else 0):
            total = splat(0.0)
            for chunk in range(chunks):
                total += load(q + (chunk * pitch + row * LANES))
            surplus[row] = lane_sum(total) * dot.unsigned_offset
        for chunk in range(chunks if dot.depth > 1 else 0):
            for row in range(rows):
                target = dot.packed(q + (chunk // dot.depth * pitch + row * LANES))
                dot.store(target + chunk % dot.depth * LANES, load(q + (chunk * pitch + row * LANES)))
        transpose_blocks(q, pitch, rows, ceil_div(chunks, dot.depth))

    @staticmethod
    @step
    def pack_k(k: Pointer[Any], pitch: int, keys: int, chunks: int, dot: Dot) -> None:
        """Rearrange a panel of keys in place. Here they only become unsigned, if they must."""
        for chunk in range(chunks if dot.unsigned_offset else 0):
            for at in range(chunk * pitch, chunk * pitch + keys * LANES, dot.depth * LANES):
                _make_unsigned(k + at)

    @staticmethod
    @step
    def pack_v(v: Pointer[Any], room: Pointer[Any], pitch: int, keys: int, chunks: int, dot: Dot) -> Pointer[Any]:
        """Return a panel whose lanes each hold one channel of `dot.depth` keys: `v` itself, or a copy in `room`."""
        if dot.depth == 1:
            return v
        for chunk in range(chunks):
            for at in range(chunk * pitch, chunk * pitch + keys * LANES, dot.depth * LANES):
                _interleave_rows(room + at, v + at)
        return room

    @instruction
    def pack_p(self, p: Matrix, keys: int) -> None:
        """Rearrange a micro-panel of P or dS in place, if `pv` needs that."""

    @instruction
    def qk(
        self, s: Matrix, adding: int, q: Matrix, surplus: Floats, k: Matrix, keys: int, channels: int, scale: float
    ) -> None:
        """Compute s[key, row] = scale * k[key] . q[row] for up to 16 keys, or add that to `s` if `adding`.

        The stride of `s` is the number of rows in the micro-panel. The last micro-tile may run past `keys`.
        """
        scores, rows = s
        for vectors, first, height in micro_tiles(rows, keys, self.tile_lines):
            lines = Operand(k[0] + first * LANES, self.dot.depth, LANES, height)
            acc = self._over_channels(lines, k[1], Operand(q[0], LANES, SQUARE, vectors), q[1], channels)
            if self.dot.is_integer:
                acc = [self._less_surplus(x, surplus + cell % vectors * LANES) for cell, x in enumerate(acc)]
            for comparison in ("==", "!="):
                with when(adding, comparison, 0):
                    for cell, x in enumerate(acc):
                        at = scores + first * vectors * LANES + cell * LANES
                        store(at, x * scale if comparison == "==" else fma(x, scale, load(at)))

    @instruction
    def pv(
        self, acc: Floats, rescale: Floats, p: Matrix, p_steps: Floats, v: Pointer[Any], keys: int, channels: int
    ) -> None:
        """Compute acc[channel, row] = rescale[row] * acc[channel, row] + v[:, channel] . p[:, row] for one chunk.

        The stride of `p` is the number of rows in the micro-panel. If it is int8, 1 stands for `p_steps[row]`.
        """
        (probs, rows), depth = p, self.dot.depth
        iterations, unroll = ceil_div(keys, self.dot.key_step), self.dot.key_step // depth
        for vectors, first, height in micro_tiles(rows, channels, self.tile_lines):
            lines = self._channels_of(v, first, height)
            panel = Operand(probs, vectors * LANES, LANES, vectors, unsigned=True)
            # Each key block is summed from zero: a long sum loses less when it is taken in two levels.
            added = self._accumulate([filled(0.0)] * (height * vectors), lines, panel, iterations, unroll)
            for (line, vector), x in zip(itertools.product(range(height), range(vectors)), added, strict=True):
                cell = acc + first * LANES + (vector * SQUARE + line * LANES)
                term = to_floats(x.bits_as(I32)) * load(p_steps + vector * LANES) if self.dot.is_integer else x
                store(cell, fma(load(cell), load(rescale + vector * LANES), term))

    @instruction
    def ptx(self, acc: Matrix, p: tuple[Pointer[Any], int], x: Matrix, keys: int, rows: int, width: int) -> None:
        """Compute acc[key, channel] += p[key, :] . x[:, channel], for up to 16 keys and `width` channels.

        Here the channels lie in the lanes, and the depth is the rows: `x` is packed as `pack_v` leaves V. Both operands
        must go on with zeros, to 16 keys and to a multiple of 16 rows.
        """
        depth = self.dot.depth
        for vectors, first, height in micro_tiles(width, keys, self.tile_lines):
            lines, panel = (
                Operand(p[0] + first * p[1], depth, p[1], height),
                Operand(x[0], LANES * depth, x[1], vectors),
            )
            zeros, iterations = [filled(0.0)] * (height * vectors), ceil_div(rows, _CHANNEL_STEP * depth)
            added = self._accumulate(zeros, lines, panel, iterations, _CHANNEL_STEP)
            for (line, vector), term in zip(itertools.product(range(height), range(vectors)), added, strict=True):
                cell = acc[0] + vector * acc[1] + (first + line) * LANES
                store(cell, load(cell) + term)

    def _channels_of(self, v: Pointer[Any], first: int, count: int) -> "Operand":
        return Operand(v + first * self.dot.depth, LANES * self.dot.depth, self.dot.depth, count)

    def _over_channels(self, k: "Operand", k_pitch: int, q: "Operand", q_pitch: int, channels: int) -> list[Vector]:
        depth = self.dot.depth

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            packed = floor_div(chunk, depth)  # a chunk of packed queries holds `depth` chunks of channels
            panel = q.moved(packed * q_pitch + (chunk - packed * depth) * (LANES // depth) * LANES)
            iterations = ceil_div(smaller(channels - chunk * LANES, LANES), _CHANNEL_STEP * depth)
            return self._accumulate(acc, k.moved(chunk * k_pitch), panel, iterations, _CHANNEL_STEP)

        return loop(ceil_div(channels, LANES), [filled(0.0)] * (k.items * q.items), add_chunk)

    def _accumulate(
        self, acc: list[Vector], lines: "Operand", panel: "Operand", iterations: int, unroll: int
    ) -> list[Vector]:
        """Add `iterations * unroll` outer products to a micro-tile, which is in order of line and then vector."""

        def iterate(iteration: int, acc: list[Vector]) -> list[Vector]:
            numbers, vectors = (side.moved(iteration * unroll * side.per_step) for side in (lines, panel))
            for index in range(unroll):
                right = [load(vectors.at(index, vector)) for vector in range(panel.items)]
                for line in range(lines.items):
                    left = self.dot.broadcast(numbers.at(index, line))
                    for cell, vector in enumerate(right, line * panel.items):
                        a, b = (vector, left) if panel.unsigned else (left, vector)
                        acc[cell] = self.dot.multiply_add(a, b, acc[cell])
            return acc

        return loop(iterations, acc, iterate)

    def _less_surplus(self, x: Vector, surplus: Floats) -> Vector:
        """Subtract in integers: with the surplus, a sum may be too large for float32 to hold exactly."""
        exact = x.bits_as(I32)
        return to_floats(exact - load(surplus).converted("fptosi", I32) if self.dot.unsigned_offset else exact)


class Operand(NamedTuple):
    """Where a micro-tile reads one side of its GEMM, with strides in that side's own elements."""

    start: Pointer[Any]
    per_step: int
    per_item: int
    """The stride from one line, or one vector of rows, to the next."""
    items: int
    unsigned: bool = False
    """Whether this is the side of an int8 GEMM that has no negative numbers."""

    def moved(self, elements: int) -> "Operand":
        return self._replace(start=self.start + elements)

    def at(self, index: int, item: int) -> Floats:
        return Pointer((self.start + (index * self.per_step + item * self.per_item)).ir, Element.FLOAT32)


def micro_tiles(rows: int, lines: int, tallest: int) -> Iterator[tuple[int, int, int]]:
    """Cut 16 lines evenly into micro-tiles that fit the registers, and specialise the body of a `for` loop on each.

    Yield (vectors of rows, first line, height) for those that start below `lines`.
    """
    for width in each_case(rows, [width for width in (64, 32, 16) if width <= isa().prefill_rows]):
        most = (isa().registers - 2) // (width // isa().register_lanes) - 1  # a line's worth load, and two broadcast
        count = -(-LANES // min(most, tallest))
        low, taller = divmod(LANES, count)
        for start, height, tiles in ((0, low + 1, taller), (taller * (low + 1), low, count - taller)):
            for tile in counting(tiles) if tiles else ():
                with when(lines, ">", start + tile * height):
                    yield width // LANES, start + tile * height, height


@instruction
def _interleave_rows(target: Pointer[Any], source: Pointer[Any]) -> None:
    """Take as many rows of a chunk as fill one vector, and bring each channel's numbers into one lane."""
    rows = Element.FLOAT32.size // source.item.size
    numbers = read(source, ir.IntType(8 * source.item.size), rows * LANES)
    target.write(numbers.shuffled(row * LANES + channel for channel in range(LANES) for row in range(rows)).ir)


@instruction
def _make_unsigned(at: Pointer[Any]) -> None:
    at.write((read(at, I8, 4 * LANES) ^ -0x80).ir)
