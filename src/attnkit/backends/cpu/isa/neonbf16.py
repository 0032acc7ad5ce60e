"""Neon with BF16 and I8MM: Neoverse V1, N2 and V2. `bfmmla` has four times the rate of float32, and `smmla` eight.

Each multiplies a 2 x 2 matrix of lanes by the transpose of another. So an operand is a *couple*: two lanes of one row,
and then the same two of the next row. The result is a 2 x 2 square of sums:

    acc[2 * i + j] += a[2 * i] . b[2 * j] + a[2 * i + 1] . b[2 * j + 1]

The side of a GEMM that has 16 rows in a vector is coupled once, by zipping its vectors two by two. The other side is
read where it lies. Where there are too few rows for that, in decode and for a few tokens, `bfdot` and `sdot` serve.

Whatever the thread's mode, `bfdot` and `bfmmla` flush denormals, and round each sum to odd. That has no bias, but twice
the error of rounding to nearest. They add two products together first, so there are half as many such sums.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.isa.features import FAST_MATRICES
from attnkit.backends.cpu.isa.micro_decode import DecodeMicrokernels
from attnkit.backends.cpu.isa.micro_gemm import GemmMicrokernels
from attnkit.backends.cpu.isa.micro_int8 import Int8Microkernels
from attnkit.backends.cpu.isa.micro_prefill import Operand, PrefillMicrokernels
from attnkit.backends.cpu.isa.neondot import WIDTH, ByteDot, Lane, NeonDecode, NeonDot, by_register, pinned
from attnkit.backends.cpu.panels import SQUARE, Matrix
from attnkit.backends.cpu.simd.convert import BFloat, to_bfloat16, truncated
from attnkit.backends.cpu.simd.memory import HIGH_HALF, load
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, isa, joined, magnitude, read, select
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, floats_at, floor_div, prefetch, round_up, smaller
from attnkit.runtime.language import constant, instruction, step
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I8, I16, I32, I64, Pointer, call, counting, current_target, emit, emitting, loop

_COUPLES = LANES // 2
"""In two vectors that have been zipped."""
_TILE_LINES = 4


@dataclass(frozen=True)
class NeonBf16(NeonDot):
    name: str = "neonbf16"
    features: str = NeonDot.features + ",+bf16,+i8mm"
    needs: tuple[str, ...] = (*NeonDot.needs, "bf16", "i8mm")
    fastest_with = (FAST_MATRICES,)
    splits_bfloat16: bool = False

    def dot(self, element: Element) -> Dot:
        return {Element.BFLOAT16: _PairDot(), Element.INT8: _MatrixByteDot()}.get(element) or super().dot(element)

    def prefill(self, element: Element) -> PrefillMicrokernels:
        dot = self.dot(element)
        return _MatrixPrefill(dot) if isinstance(dot, _Matrices) else super().prefill(element)

    def int8_prefill(self, stored: bool) -> Int8Microkernels:
        return _MatrixInt8(_MatrixByteDot())

    def decode(self, element: Element) -> DecodeMicrokernels:
        return _PairDecode(_PairDot(), element) if element is Element.BFLOAT16 else super().decode(element)

    def gemm(self, weights: Element) -> GemmMicrokernels:
        return _MatrixGemm.fitting(self, weights, _PairDot()) if weights is Element.BFLOAT16 else super().gemm(weights)

    def tile_gemm(self, activations: Element, weights: Element) -> GemmMicrokernels | None:
        """int8 weights are packed as bfloat16, which holds them exactly."""
        return self.gemm(activations) if (activations, weights) == (Element.BFLOAT16, Element.INT8) else None


# The instructions


class _Matrices(Dot):
    """An instruction that also has a form for matrices."""

    def multiply_couples(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        """Return the square of sums `acc` + a b^T. All three are registers of int32, whatever their bits mean."""
        if isa().emulated:
            return _outlined(f"couples_of_{self.element.name}", self._spelt_out, a, b, acc)
        if self.is_integer:
            operands = (x.bits_as(I8, LANES).ir for x in (a, b))
            return pinned(Vector(call("llvm.aarch64.neon.smmla.v4i32.v16i8", acc.ir.type, acc.ir, *operands)))
        return pinned(_on_bfloat16("bfmmla", a, b, acc)).bits_as(I32)

    @instruction
    def run_at_peak(self, memory: Floats, iterations: int) -> int:
        factor, *starts = (read(memory + index * WIDTH, I32, WIDTH) for index in range(1 + isa().registers * 3 // 4))
        results = loop(iterations, starts, lambda _, acc: [self.multiply_couples(factor, factor, x) for x in acc])
        for index, result in enumerate(results):
            (memory + (1 + index) * WIDTH).write(result.ir)
        return iterations * len(starts) * WIDTH * 2 * 2 * self.depth  # each sum takes two lanes' products

    def _spelt_out(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        """`bfmmla` rounds as two `bfdot` do."""
        for lane in (0, 1):
            rows, columns = (lane, lane, lane + 2, lane + 2), (lane, lane + 2) * 2
            acc = self.multiply_add(a.shuffled(rows), b.shuffled(columns), acc).bits_as(I32)
        return acc


class _MatrixByteDot(ByteDot, _Matrices):
    key_step = 8


class _PairDot(_Matrices):
    element = Element.BFLOAT16
    rounds_probs = True

    @instruction
    def chunks_at_once(self, chunks: int) -> int:
        """Take 32 channels of a head of up to 64, and else 64. One sum, rounded to odd, can put the lse too far off."""
        return smaller(ceil_div(chunks, 4), 2) * self.depth

    def broadcast(self, source: Floats) -> Vector:
        return Lane.at(source, I16 if isa().emulated else BFloat(), 2)

    def multiply_add(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        if isa().emulated:
            return by_register(partial(_outlined, "bfdot", _bfdot), a, b, acc).bits_as(F32)
        return by_register(partial(_on_bfloat16, "bfdot.v4f32.v8bf16"), a, b, acc)

    @instruction
    def store(self, target: Pointer[Any], value: Vector) -> None:
        target.write(truncated(value).ir)

    def store_rounded(self, target: Pointer[Any], value: Vector) -> None:
        target.write(_rounded(value).ir)

    def load_weights(self, row: Pointer[Any], index: int) -> Vector:
        return read(row + index * 2 * WIDTH, I32, WIDTH)

    def row_loader(self) -> Callable[..., Vector]:
        return lambda low, high: _zipped(read(low, I16), read(high, I16)).bits_as(F32, LANES)

    def pack_probs(self, probs: list[Vector]) -> list[Vector]:
        pairs = zip(probs[::2], probs[1::2], strict=True)
        return [_zipped(_rounded(low), _rounded(high)).bits_as(F32, low.lanes) for low, high in pairs]


def _on_bfloat16(name: str, a: Vector, b: Vector, acc: Vector) -> Vector:
    sums, operands = acc.bits_as(F32).ir, (x.bits_as(BFloat(), 2 * WIDTH).ir for x in (a, b))
    return Vector(call(f"llvm.aarch64.neon.{name}", sums.type, sums, *operands))


def _rounded(x: Vector) -> Vector:
    """Round to bfloat16, ties to even."""
    return to_bfloat16(x) if isa().emulated else x.converted("fptrunc", BFloat()).bits_as(I16)


def _bfdot(a: Vector, b: Vector, acc: Vector) -> Vector:
    """Spell out `bfdot`. The products are exact, and a worker's mode flushes denormals as the instruction does."""
    low = (a << 16).bits_as(F32) * (b << 16).bits_as(F32)
    high = (a & HIGH_HALF).bits_as(F32) * (b & HIGH_HALF).bits_as(F32)
    return _sum_to_odd(acc.bits_as(F32), _sum_to_odd(low, high)).bits_as(I32)


def _sum_to_odd(a: Vector, b: Vector) -> Vector:
    """Return a + b, cut towards zero and with its last bit set if it is inexact. Knuth's TwoSum finds the error."""
    nearest = a + b
    part = nearest - a
    error, bits = (a - (nearest - part)) + (b - part), nearest.bits_as(I32)
    went_away = (error.bits_as(I32) ^ bits) >> 31
    return select(magnitude(error) > 0.0, (bits - went_away) | 1, bits).bits_as(F32)


def _outlined(name: str, function: Callable[..., Vector], *operands: Vector) -> Vector:
    """Call a twin's instruction as a function. Spelt out at each of its hundreds of uses, it would compile slowly."""
    module, kind = emit().module, ir.VectorType(I32, WIDTH)
    name = f"{emit().function.name}.{name}"  # each step has its own copy, as their modules are joined as text
    if name not in module.globals:
        outlined = ir.Function(module, ir.FunctionType(kind, [kind] * len(operands)), name)
        outlined.linkage = "internal"
        outlined.attributes.add("noinline")
        with emitting(ir.IRBuilder(outlined.append_basic_block()), current_target()):
            emit().ret(function(*map(Vector, outlined.args)).ir)
    return Vector(call(name, kind, *(x.bits_as(I32, WIDTH).ir for x in operands)))


# Couples and squares


def _zipped(first: Vector, second: Vector) -> Vector:
    return first.shuffled((lane // 2 + lane % 2 * first.lanes for lane in range(2 * first.lanes)), second)


@instruction
def _couple(vectors: Floats, count: int) -> None:
    """Zip so many vectors in place, two by two."""
    for index in counting(ceil_div(count, 2)):
        at = vectors + index * 2 * LANES
        at.write(_zipped(load(at), load(at + LANES)).ir)


@instruction
def _couple_rows(first: Pointer[Any]) -> None:
    """Turn two rows of a chunk into couples, in place."""
    half = LANES * first.item.size // 8
    first.write(_zipped(read(first, I64, half), read(first + LANES, I64, half)).ir)


def _no_squares(lines: int) -> list[Vector]:
    return [filled(0, I32, WIDTH)] * (lines // 2 * _COUPLES)


def _add_squares(dot: Dot, acc: list[Vector], lines: list[Vector], coupled: Floats) -> list[Vector]:
    """Add two steps to a micro-tile, whose squares are in order of couple of lines and then couple of rows."""
    assert isinstance(dot, _Matrices)
    for first in range(0, _COUPLES, 2):
        rows = {couple: read(coupled + couple * WIDTH, I32, WIDTH) for couple in (first, first + 1)}
        for (couple, right), (line, left) in product(rows.items(), enumerate(lines)):
            acc[line * _COUPLES + couple] = dot.multiply_couples(left, right, acc[line * _COUPLES + couple])
    return acc


def _add_four_steps(dot: Dot, acc: list[Vector], lines: list[Floats], coupled: Floats) -> list[Vector]:
    """Do as `_add_squares` does twice, for lines that are not coupled."""
    numbers = [read(line, I64, 2) for line in lines]
    zipped = (
        _zipped(*pair).bits_as(I32, 2 * WIDTH).registers() for pair in zip(numbers[::2], numbers[1::2], strict=True)
    )
    for half, couples in enumerate(zip(*([pinned(x) for x in both] for both in zipped), strict=True)):
        acc = _add_squares(dot, acc, list(couples), coupled + half * 2 * LANES)
    return acc


def _by_line(squares: list[Vector]) -> list[Vector]:
    """Return a vector of 16 rows for each line."""
    both = (joined(squares[first : first + _COUPLES]).bits_as(F32) for first in range(0, len(squares), _COUPLES))
    return [x.shuffled(row // 2 * WIDTH + 2 * line + row % 2 for row in range(LANES)) for x in both for line in (0, 1)]


# The microkernels

_PLAIN = constant(PrefillMicrokernels)


class _MatrixPrefill(PrefillMicrokernels):
    """Q, K, V and P are coupled. A micro-tile is 4 lines by 16 rows, which is 16 squares."""

    tile_lines = _TILE_LINES

    @staticmethod
    @step
    def pack_q(q: Floats, pitch: int, rows: int, chunks: int, surplus: Floats, dot: Dot) -> None:
        _PLAIN.pack_q(q, pitch, rows, chunks, surplus, dot)
        for chunk in range(ceil_div(chunks, dot.depth)):
            _couple(q + chunk * pitch, round_up(rows, LANES))

    @staticmethod
    @step
    def pack_k(k: Pointer[Any], pitch: int, keys: int, chunks: int, dot: Dot) -> None:
        for chunk in range(chunks):
            for key in range(0, keys, 2):
                _couple_rows(k + (chunk * pitch + key * LANES))

    @staticmethod
    @step
    def pack_v(v: Pointer[Any], room: Pointer[Any], pitch: int, keys: int, chunks: int, dot: Dot) -> Pointer[Any]:
        packed = _PLAIN.pack_v(v, room, pitch, keys, chunks, dot)
        for chunk in range(chunks):
            _couple(floats_at(address_of(packed + chunk * pitch)), ceil_div(keys, dot.depth))
        return packed

    @instruction
    def pack_p(self, p: Matrix, keys: int) -> None:
        _couple(p[0], ceil_div(keys, self.dot.depth))

    def _channels_of(self, v: Pointer[Any], first: int, count: int) -> Operand:
        return Operand(v + first * 2 * self.dot.depth, LANES * self.dot.depth, 2 * self.dot.depth, count)

    def _over_channels(self, k: Operand, k_pitch: int, q: Operand, q_pitch: int, channels: int) -> list[Vector]:
        depth = self.dot.depth

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            packed = floor_div(chunk, depth)
            panel = q.moved(packed * q_pitch + (chunk - packed * depth) * (SQUARE // depth))
            keys = k.moved(chunk * k_pitch)
            for index in range(0, LANES // depth, 2):
                couples = [read(keys.at(2 * index, key), I32, WIDTH) for key in range(0, k.items, 2)]
                acc = _add_squares(self.dot, acc, couples, panel.at(index, 0))
            return acc

        return _by_line(loop(ceil_div(channels, LANES), _no_squares(k.items), add_chunk))

    def _accumulate(
        self, acc: list[Vector], lines: Operand, panel: Operand, iterations: int, unroll: int
    ) -> list[Vector]:
        """Return the sums from zero, which is where its callers start them."""

        def iterate(iteration: int, squares: list[Vector]) -> list[Vector]:
            left, right = (side.moved(iteration * unroll * side.per_step) for side in (lines, panel))
            if lines.per_step == self.dot.depth:  # in `ptx`, each key's P lies along the depth
                return _add_four_steps(
                    self.dot, squares, [left.at(0, key) for key in range(left.items)], right.at(0, 0)
                )
            couples = [read(left.at(0, channel), I32, WIDTH) for channel in range(0, left.items, 2)]
            return _add_squares(self.dot, squares, couples, right.at(0, 0))

        return _by_line(loop(iterations, _no_squares(lines.items), iterate))


class _MatrixInt8(_MatrixPrefill, Int8Microkernels):
    def _over_chunks(
        self, acc: list[Vector], k: Operand, k_pitch: int, q: Operand, q_pitch: int, chunks: int
    ) -> list[Vector]:
        """`acc` is zero, since the keys need no offset."""
        return self._over_channels(k, k_pitch, q, q_pitch, chunks * LANES)


class _MatrixGemm(GemmMicrokernels):
    """For many tokens, the strips are coupled. A micro-tile is 6 tokens by one strip, which is 24 squares."""

    @instruction
    def pack_strip(self, strip: Floats, steps: int) -> None:
        _couple(strip, steps)

    def _over_steps(self, tokens: list[Floats], to_next: int, panel: Floats, lines: int) -> list[Vector]:
        def take_line(line: int, acc: list[Vector]) -> list[Vector]:
            starts = [token + line * LANES for token in tokens]
            for start in starts:
                prefetch(address_of(start) + to_next)
            for index in range(0, LANES, WIDTH):
                acc = _add_four_steps(
                    self.dot, acc, [at + index for at in starts], panel + (line * SQUARE + index * LANES)
                )
            return acc

        return _by_line(loop(lines, _no_squares(len(tokens)), take_line))


class _PairDecode(NeonDecode):
    """Keys are multiplied as they lie. A chunk of a query goes back to bfloat16, in the first half of its room."""

    @instruction
    def pack_query(self, chunk: Floats, pitch: int, row: int) -> None:
        (chunk + row * LANES).write(truncated(load(chunk + row * LANES)).ir)
