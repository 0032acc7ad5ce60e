"""AVX-512 with BF16 and VNNI. `vdpbf16ps` multiplies pairs of bfloat16: on AMD, at twice the rate of float32."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.isa.avx512 import Avx512
from attnkit.backends.cpu.isa.dot import Dot, in_register
from attnkit.backends.cpu.isa.micro_decode import DecodeMicrokernels, Tokens
from attnkit.backends.cpu.isa.micro_gemm import RowsAt, row_at
from attnkit.backends.cpu.isa.micro_int4 import UNIT, Int4Microkernels
from attnkit.backends.cpu.isa.micro_quantised import Float8PairMicrokernels, QuantisedMicrokernels
from attnkit.backends.cpu.panels import Matrix
from attnkit.backends.cpu.prefetch import Ahead
from attnkit.backends.cpu.simd.convert import BFloat, to_bfloat16, truncated
from attnkit.backends.cpu.simd.lanes import lane_sums
from attnkit.backends.cpu.simd.memory import HIGH_HALF, load, staging, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, joined, read, to_floats
from attnkit.backends.cpu.streams import prefetch_listed
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, floats_at, floor_div, pointer
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.values import F32, I16, I32, Pointer, call, each_case, loop, when

_HALF = LANES // 2
"""The lanes that hold a chunk, as pairs."""
_NIBBLES = 4  # in 16 bits


@dataclass(frozen=True)
class Avx512Bf16(Avx512):
    name: str = "avx512bf16"
    features: str = Avx512.features + ",+avx512bf16,+avx512vnni,+fast-dpwssd"  # or LLVM splits `vpdpwssd`
    needs: tuple[str, ...] = (*Avx512.needs, "avx512bf16", "avx512vnni")
    vnni: bool = True
    tall_blocks: bool = True
    most_streams: int = 2
    stream_level: int = 1
    stream_lead: int = 1536  # all four were tuned on Zen 5
    fastest_with = ("sse4a",)  # only AMD has it. Intel's Sapphire Rapids multiplies pairs at half the rate of float32

    def dot(self, element: Element) -> Dot:
        return PairDot() if element is Element.BFLOAT16 else super().dot(element)

    def decode(self, element: Element) -> DecodeMicrokernels:
        return _PairDecode(PairDot(), element) if element is Element.BFLOAT16 else super().decode(element)

    def quantised_decode(self, element: Element, short_q: bool) -> QuantisedMicrokernels:
        if short_q and element is Element.FLOAT8_E4M3FN:
            return Float8PairMicrokernels(element, PairDot(), integer_qk=False)
        return super().quantised_decode(element, short_q)

    def quantised_gemm(
        self, activations: Element, weights: Element, group: int, scales: Element, tokens: int
    ) -> Int4Microkernels | None:
        if (activations, weights) != (Element.BFLOAT16, Element.INT4):
            return super().quantised_gemm(activations, weights, group, scales, tokens)
        tile = (1, 4) if tokens == 1 else (8, 2)
        return _PairInt4(PairDot(), weights, *tile, unroll=UNIT, segment=1 << 30, group=group, scales=scales)

    def multiplies_int8_as(self, activations: Element) -> Element:
        return activations if activations is Element.BFLOAT16 else Element.FLOAT32


class PairDot(Dot):
    element = Element.BFLOAT16
    rounds_probs = True

    def multiply_add(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        if not isa().emulated:
            operands = (x.bits_as(BFloat(), 2 * LANES).ir for x in (a, b))
            return Vector(call("llvm.x86.avx512bf16.dpbf16ps.512", acc.ir.type, acc.ir, *operands))
        a, b = a.bits_as(I32), b.bits_as(I32)
        acc = fma((a & HIGH_HALF).bits_as(F32), (b & HIGH_HALF).bits_as(F32), acc)
        return fma((a << 16).bits_as(F32), (b << 16).bits_as(F32), acc)

    @instruction
    def store(self, target: Pointer[Any], value: Vector) -> None:
        target.write(truncated(value).ir)

    def store_rounded(self, target: Pointer[Any], value: Vector) -> None:
        if isa().emulated:
            return super().store_rounded(target, value)
        return target.write(call("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), LANES), value.ir))

    def load_weights(self, row: Pointer[Any], index: int) -> Vector:
        if row.item is not Element.INT8:
            return read(row + index * 2 * LANES, I32)
        return truncated(joined([load(row + (2 * index + half) * LANES) for half in range(2)])).bits_as(I32, LANES)

    def row_loader(self) -> Callable[..., Vector]:
        picks = [lane // 2 + lane % 2 * 2 * LANES for lane in range(2 * LANES)]
        order = in_register(Vector(ir.VectorType(I16, 2 * LANES)(picks)))  # or LLVM would spend two more shuffles

        def interleaved(*rows: Pointer[Any]) -> Vector:
            lows, highs = (half.shuffled(range(2 * LANES), half.like(0)) for half in (read(row, I16) for row in rows))
            if isa().emulated:
                return lows.shuffled(picks, highs).bits_as(F32, LANES)
            both = call("llvm.x86.avx512.vpermi2var.hi.512", order.ir.type, lows.ir, order.ir, highs.ir)
            return Vector(both).bits_as(F32, LANES)

        return interleaved

    def pack_probs(self, probs: list[Vector]) -> list[Vector]:
        return [_pair(low, high) for low, high in zip(probs[::2], probs[1::2], strict=True)]


class _PairDecode(DecodeMicrokernels):
    """For Q K^T, each half of a vector holds a chunk of one of 2 query rows, and a key's chunk goes to both.

    The load itself makes that copy. A row's sum is left in 8 lanes rather than 16, and costs less to gather.
    """

    @instruction
    def pack_query(self, chunk: Floats, pitch: int, row: int) -> None:
        (chunk + row * _HALF).write(truncated(load(chunk + row * LANES)).ir)

    @instruction
    def qk(self, s: Matrix, q: Matrix, row: int, rows: int, k: Tokens, chunks: int, scale: float, ahead: Ahead) -> None:
        (scores, width), (tokens, base, offsets) = s, k
        keys = [floats_at(tokens[key] + base) for key in range(self.tile_keys)]
        q, ahead = (q[0] + row * _HALF, q[1]), (ahead[0], self.tile_keys * ahead[1])
        for vectors in each_case(ceil_div(rows, 2), range(1, self.tile_rows // 2 + 1)):
            acc = self._over_chunks(q, vectors, keys, offsets, chunks, ahead)
            # Each vector has lane 8 * row + key. A row that does not exist holds anything.
            sums = [lane_sums(acc[first::vectors], _HALF) * scale for first in range(vectors)]
            for height in each_case(rows, (2 * vectors, 2 * vectors - 1)):
                for first in range(0, height, 4):
                    low, high = sums[first // 2], sums[min(first // 2 + 1, vectors - 1)]
                    for key in range(self.tile_keys):
                        lanes = range(key, _HALF * min(height - first, 4), _HALF)
                        (scores + (key * width + first)).write(low.shuffled(lanes, high).ir)

    def _over_chunks(
        self, q: Matrix, vectors: int, keys: list[Floats], offsets: Ints, chunks: int, ahead: Ahead
    ) -> list[Vector]:
        """Return, for each key, the sums of so many vectors of rows."""

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            prefetch_listed(ahead, chunk, range(len(keys)), self.element)
            offset, rows = offsets[chunk], [load(q[0] + (chunk * q[1] + at * LANES)) for at in range(vectors)]
            for index, key in enumerate(keys):
                twice = rows[0].like(read(key.plus_bytes(offset), F32, _HALF))
                for cell, two_rows in enumerate(rows, index * vectors):  # pinned, or LLVM loads early and spills
                    acc[cell] = in_register(self.dot.multiply_add(twice, two_rows, acc[cell]))
            return acc

        return loop(chunks, [filled(0.0)] * (len(keys) * vectors), add_chunk)


class _PairInt4(Int4Microkernels):
    """For a few bfloat16 tokens by int4 weights. `vpermw` looks up the bfloat16 that a nibble stands for.

    A cache line of weights, which is 16 words, makes four operands. Each lane sums a word's products, and is scaled.
    A row may end with half a line, past which nothing is multiplied.
    """

    unit, unit_floats, _lanes = 2 * UNIT, UNIT, LANES

    @instruction
    def pack_unit(self, target: Floats, channels: Floats) -> None:
        numbers = joined([truncated(load(channels + first)) for first in range(0, self.unit, LANES)])
        for nibble in range(_NIBBLES):
            (target + nibble * LANES).write(numbers.shuffled(range(nibble, self.unit, _NIBBLES)).ir)

    def _over_channels(
        self, a: RowsAt, height: int, rows: list[Pointer[Any]], scales: list[int], iterations: int, ahead: Ahead
    ) -> list[Vector]:
        lines, look_up = floor_div(iterations, 2), _nibble_table()

        def take(line: int, words: int, acc: list[Vector]) -> list[Vector]:
            def widened(x: Vector) -> Vector:
                return x.shuffled(range(LANES), x.like(0)) if x.lanes < LANES else x

            halves = [widened(read(row + line * LANES, I32, words)).bits_as(I16, 2 * LANES) for row in rows]
            weights = [[look_up(x >> 4 * nibble).bits_as(I32, LANES) for x in halves] for nibble in range(_NIBBLES)]
            group = floor_div(line * self.unit, self.group)
            factors = [self._word_scales(pointer(row, self.scales) + group, words) for row in scales]
            for token in range(height):
                at = row_at(a, token, Element.FLOAT32) + line * self.unit_floats
                sums = [filled(0.0)] * len(rows)
                for nibble, operands in enumerate(weights):
                    numbers = widened(read(at + nibble * LANES, F32, words))
                    pairs = zip(operands, sums, strict=True)
                    sums = [in_register(self.dot.multiply_add(operand, numbers, x)) for operand, x in pairs]
                for cell, terms in enumerate(zip(sums, factors, strict=True), token * len(rows)):
                    acc[cell] = in_register(fma(*terms, acc[cell]))
            return acc

        def take_line(line: int, acc: list[Vector]) -> list[Vector]:
            replace(self, unroll=self.unit)._prefetch(rows, line, (ahead[0], 2 * ahead[1]))
            return take(line, LANES, acc)

        acc = _loop_if_any(lines, [filled(0.0)] * (height * len(rows)), take_line)
        return _loop_if_any(iterations - 2 * lines, acc, lambda _, acc: take(lines, LANES // 2, acc))


def _loop_if_any(count: int, acc: list[Vector], body: Callable[[int, list[Vector]], list[Vector]]) -> list[Vector]:
    """Do what `loop` does, for a count that may be 0."""
    cells = [staging(Element.FLOAT32) for _ in acc]
    for cell, x in zip(cells, acc, strict=True):
        store(cell, x)
    with when(count, ">", 0):
        for cell, x in zip(cells, loop(count, acc, body), strict=True):
            store(cell, x)
    return [load(cell) for cell in cells]


def _nibble_table() -> Callable[[Vector], Vector]:
    """Return a function that gives the int4 in the low bits of each 16 as a bfloat16. Call this outside the loop."""
    if isa().emulated:
        return lambda x: truncated(to_floats(((x & 15) ^ 8).converted("zext", I32) - 8))
    numbers = Vector(ir.VectorType(F32, LANES)([float((nibble ^ 8) - 8) for nibble in range(LANES)]))
    table = in_register(joined([truncated(numbers)] * 2))  # twice, as the instruction reads a fifth bit
    return lambda x: Vector(call("llvm.x86.avx512.permvar.hi.512", table.ir.type, table.ir, x.ir))


def _pair(low: Vector, high: Vector) -> Vector:
    """Round two vectors to bfloat16, ties to even, and put one number of each in every lane."""
    if isa().emulated:
        halves = to_bfloat16(low).shuffled(range(2 * LANES), to_bfloat16(high))
    else:
        both = call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(BFloat(), 2 * LANES), high.ir, low.ir)
        halves = Vector(both).bits_as(I16)
    return halves.shuffled(lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)).bits_as(F32, LANES)
