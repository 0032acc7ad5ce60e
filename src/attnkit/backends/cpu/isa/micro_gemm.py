"""The GEMM's microkernels: a few tokens by weights, which the first two read where they lie, and convert in registers.

nt:      c[token, n] = a[token, :] . w[n, :]    with the depth in the lanes, which are summed at the end
nn:      c[token, :] = a[token, :] @ w          with a band of w's columns in the lanes
packed:  c[token, :] = a[token, :] @ panel      the same, for strips of weights that are packed as [step][16]
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any, ClassVar

from llvmlite import ir

from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.prefetch import Ahead, lines_read, prefetch_along
from attnkit.backends.cpu.simd.convert import to_int8
from attnkit.backends.cpu.simd.lanes import lane_sums
from attnkit.backends.cpu.simd.memory import load, mix, store, unmix
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, isa, read
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, pointer, prefetch, smaller
from attnkit.runtime.language import instruction
from attnkit.runtime.record import CACHE_LINE, Floats
from attnkit.runtime.values import F32, I32, Pointer, counting, loop, when

if TYPE_CHECKING:
    from attnkit.backends.cpu.isa.generic import Isa

RowsAt = tuple[int, int]
"""The address of a matrix's first row, and the bytes from one row to the next."""
PANEL_DEPTH = 256
STRIP = (PANEL_DEPTH + 1) * LANES
"""The most steps in a packed strip, and the floats from one strip to the next."""
_OPERAND_REGISTERS = 4
# A micro-tile's tokens may stream from the second-level cache, unless float32 weights take up its bandwidth. For those,
# short segments keep them in the first, and keep the sums accurate too.
_SEGMENT_CHANNELS, _FLOAT32_SEGMENT_REGISTERS = 8192, 128


@dataclass(frozen=True)
class GemmMicrokernels:
    dot: Dot
    weights: Element
    tile_tokens: int
    tile_rows: int
    """A micro-tile of `nt` is this many rows of weights by `tile_tokens` tokens."""
    unroll: int
    """The channels that one iteration of its loop takes."""
    segment: int
    """The most channels that one call of `nt` should take: BLIS's kc."""
    prefetches_rows: bool = False
    """Whether it prefetches along each of its rows, rather than along the run of memory that it is given."""
    band: ClassVar[int] = 4 * LANES
    """The columns of weights that `nn` takes."""

    @classmethod
    def fitting(cls, target: "Isa", weights: Element, dot: Dot, single: bool = False) -> "GemmMicrokernels":
        """Return microkernels whose micro-tile fills the target's registers, or suits a `single` token."""
        tokens = 1 if single else _most_tokens(target)
        rows = min((target.registers - _OPERAND_REGISTERS) // tokens, 4)
        unroll = max(dot.depth * target.register_lanes, 2 * LANES) if dot.depth > 1 else CACHE_LINE // weights.size
        if weights is Element.BFLOAT16 and dot.depth == 1 and target.splits_bfloat16:
            tokens = min(tokens, 4)  # splitting takes further registers
        short = _FLOAT32_SEGMENT_REGISTERS * target.register_lanes
        return cls(dot, weights, tokens, rows, unroll, short if weights is Element.FLOAT32 else _SEGMENT_CHANNELS)

    @property
    def strips(self) -> int:
        """The strips in a micro-tile of `packed`."""
        return _accumulators(isa()) // self.tile_tokens

    def pack_a(self, row: int, channel: int, value: Vector) -> None:
        """Store 16 channels of a token in the form that `nt` reads."""
        target = pointer(row, self.dot.element) + channel
        if self.dot.is_integer:
            unsigned = to_int8(value) ^ -self.dot.unsigned_offset
            target.write(unsigned.converted("sext", ir.IntType(8 * target.item.size)).ir)
        else:
            store(target, value if target.item is self.weights else mix(value, self.weights))

    @instruction
    def nt(
        self,
        c: RowsAt,
        adding: int,
        a: RowsAt,
        tokens: int,
        w: RowsAt,
        scales: RowsAt,
        rows: int,
        iterations: int,
        ahead: Ahead,
    ) -> None:
        """Compute one micro-tile, or add it to `c` if `adding`. All of it is written, however few `rows` there are."""
        real = [smaller(row, rows - 1) for row in range(self.tile_rows)]
        weights = [row_at(w, row, self.weights) for row in real]
        factors = [scales[0] + row * scales[1] for row in real]
        for height in _heights(tokens, self.tile_tokens):
            sums = _across_lanes(self._over_channels(a, height, weights, factors, iterations, ahead), self.tile_rows)
            for comparison in ("==", "!="):
                with when(adding, comparison, 0):
                    for token, x in enumerate(sums):
                        cells = row_at(c, token, Element.INT32)
                        cells.write((x if comparison == "==" else x + Vector(cells.read(x.ir.type))).ir)

    def _over_channels(
        self, a: RowsAt, height: int, rows: list[Pointer[Any]], scales: list[int], iterations: int, ahead: Ahead
    ) -> list[Vector]:
        """Return, for each token and then each row, one register whose lanes add up to their dot product.

        Only int4 weights have `scales` here.
        """
        dot, lanes, lane = self.dot, isa().register_lanes, I32 if self.dot.is_integer else F32

        def iterate(iteration: int, acc: list[Vector]) -> list[Vector]:
            self._prefetch(rows, iteration, ahead)
            for index in range(self.unroll // (dot.depth * lanes)):
                right = [dot.load_weights(row + iteration * self.unroll, index) for row in rows]
                for token in range(height):
                    channels = row_at(a, token, dot.element) + iteration * self.unroll
                    left = read(channels + index * dot.depth * lanes, lane, lanes)
                    for cell, register in enumerate(right, token * len(rows)):
                        acc[cell] = dot.multiply_add(left, register, acc[cell])
            return acc

        return loop(iterations, [filled(0, lane, lanes)] * (height * len(rows)), iterate)

    def _prefetch(self, rows: list[Pointer[Any]], iteration: int, ahead: Ahead) -> None:
        chunks = self.unroll // LANES
        if self.prefetches_rows:
            self._prefetch_rows(rows, iteration * (self.unroll * self.weights.size // self.weights.per_item), chunks)
        else:
            prefetch_along(ahead, iteration, range(len(rows) * chunks), self.weights)

    def _prefetch_rows(self, rows: list[Pointer[Any]], offset: int, chunks: int) -> None:
        """Prefetch ahead of so many chunks, which are being read `offset` bytes into each row."""
        for row, line in product(rows, lines_read(range(chunks), self.weights)):
            prefetch(address_of(row) + offset + (isa().stream_lead + line * CACHE_LINE), isa().stream_level)

    @instruction
    def nn(self, c: RowsAt, adding: int, a: RowsAt, tokens: int, w: RowsAt, rows: int, ahead: Ahead) -> None:
        """Compute one band for a few tokens. `a` holds `dot.element`, and `rows` is a multiple of `dot.depth`."""
        for height in _heights(tokens, _most_tokens(isa())):
            breadth = max(chunks for chunks in (1, 2, self.band // LANES) if chunks * height <= _accumulators(isa()))
            passes = self.band // (breadth * LANES)
            stride = ceil_div(ahead[1], passes)
            for part in counting(passes):
                first, later = part * breadth * LANES, (ahead[0] + part * rows * stride, stride)
                acc = self._over_rows(a, height, (w[0] + first * self.weights.size, w[1]), rows, breadth, later)
                _put(
                    (c[0] + first * Element.FLOAT32.size, c[1]), adding, [unmix(x, self.weights) for x in acc], breadth
                )

    @instruction
    def pack_strip(self, strip: Floats, steps: int) -> None:
        """Rearrange a strip in place, if `packed` needs that."""

    @instruction
    def packed(self, c: RowsAt, adding: int, a: RowsAt, count: int, panel: Floats, steps: int) -> None:
        """Compute `count` tokens over a multiple of 16 steps, and prefetch the next. All the micro-tile is written."""
        tokens = [row_at(a, smaller(token, count - 1), Element.FLOAT32) for token in range(self.tile_tokens)]
        _put(c, adding, self._over_steps(tokens, self.tile_tokens * a[1], panel, ceil_div(steps, LANES)), self.strips)

    def _over_steps(self, tokens: list[Floats], to_next: int, panel: Floats, lines: int) -> list[Vector]:
        """Return the sums for each token and then each strip, over so many cache lines of each token."""

        def take_line(line: int, acc: list[Vector]) -> list[Vector]:
            for token in tokens:
                prefetch(address_of(token + line * LANES) + to_next)
            for step in range(LANES):
                at = line * LANES + step
                strips = [load(panel + at * LANES + strip * STRIP) for strip in range(self.strips)]
                numbers = (self.dot.broadcast(token + at) for token in tokens)
                pairs = ((number, strip) for number in numbers for strip in strips)
                acc = [self.dot.multiply_add(*pair, x) for pair, x in zip(pairs, acc, strict=True)]
            return acc

        return loop(lines, [filled(0.0)] * (self.tile_tokens * self.strips), take_line)

    def _over_rows(self, a: RowsAt, height: int, w: RowsAt, rows: int, breadth: int, ahead: Ahead) -> list[Vector]:
        depth, load_rows = self.dot.depth, self.dot.row_loader()

        def iterate(iteration: int, acc: list[Vector]) -> list[Vector]:
            starts = [row_at(w, depth * iteration + row, self.weights) for row in range(depth)]
            if self.prefetches_rows:
                self._prefetch_rows(starts, 0, breadth)
            else:
                prefetch_along(ahead, depth * iteration, range(depth * breadth), self.weights)
            chunks = [load_rows(*(start + chunk * LANES for start in starts)) for chunk in range(breadth)]
            numbers = [self.dot.broadcast(row_at(a, token, Element.FLOAT32) + iteration) for token in range(height)]
            return [self.dot.multiply_add(*pair, x) for pair, x in zip(product(numbers, chunks), acc, strict=True)]

        return loop(ceil_div(rows, depth), [filled(0.0)] * (height * breadth), iterate)


def _put(c: RowsAt, adding: int, sums: list[Vector], breadth: int) -> None:
    """Store `breadth` vectors for each token, or add them to what is there."""
    for comparison in ("==", "!="):
        with when(adding, comparison, 0):
            for cell, x in enumerate(sums):
                at = row_at(c, cell // breadth, Element.FLOAT32) + cell % breadth * LANES
                store(at, x if comparison == "==" else x + load(at))


def _accumulators(target: "Isa") -> int:
    """Return how many whole vectors of sums fit in the registers."""
    return (target.registers - _OPERAND_REGISTERS) * target.register_lanes // LANES


def _most_tokens(target: "Isa") -> int:
    return min(6, _accumulators(target))


def _heights(tokens: int, most: int) -> Iterator[int]:
    """Specialise the body of a `for` loop on a micro-tile's height, which may be above `tokens`."""
    for below, height in pairwise([0, *(height for height in (1, 2, 4) if height < most), most]):
        with when(tokens, ">", below), when(tokens, "<=", height):
            yield height


def row_at(rows: RowsAt, index: int, element: Element) -> Pointer[Any]:
    return pointer(rows[0] + index * rows[1], element)


def _across_lanes(registers: list[Vector], together: int) -> list[Vector]:
    """Return the sum of each register's lanes, `together` of them to a vector."""
    lanes = registers[0].lanes
    sums = [lane_sums(registers[first : first + lanes]) for first in range(0, len(registers), lanes)]
    places = (divmod(first, lanes) for first in range(0, len(registers), together))
    return [sums[group].shuffled(range(lane, lane + together)) for group, lane in places]
