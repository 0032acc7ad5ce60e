"""AArch64's Neon with `sdot`, which multiplies four bytes in each lane: Neoverse N1, Cortex-A76 and Apple's cores.

Neon multiplies by one lane of a register at no cost, whereas a broadcast takes the place of a multiplication. So
operands are loaded into a lane, and never broadcast.
"""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from attnkit.backends.cpu.isa.dot import Dot, IntegerDot
from attnkit.backends.cpu.isa.generic import Isa
from attnkit.backends.cpu.isa.micro_bytes import ByteMicrokernels
from attnkit.backends.cpu.isa.micro_decode import DecodeMicrokernels, Tokens, keys_together
from attnkit.backends.cpu.isa.micro_int4 import UNIT, Int4Microkernels
from attnkit.backends.cpu.panels import Matrix
from attnkit.backends.cpu.prefetch import Ahead
from attnkit.backends.cpu.simd.convert import BFloat
from attnkit.backends.cpu.simd.vector import (
    LANES,
    Vector,
    filled,
    fma,
    isa,
    joined,
    read,
)
from attnkit.backends.cpu.streams import prefetch_listed
from attnkit.problem.view import Element
from attnkit.runtime.instructions import pointer
from attnkit.runtime.language import Target
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I8, I32, call, emit, loop

AARCH64 = "aarch64-" + Target.triple.partition("-")[2]
WIDTH = 4
"""The lanes in a register."""


@dataclass(frozen=True)
class NeonDot(Isa):
    name: str = "neondot"
    triple: str = AARCH64
    cpu: str = "neoverse-n1"  # for its scheduling: LLVM's generic core runs in order, and so loads early and spills
    features: str = "-fullfp16,-rcpc"
    needs: tuple[str, ...] = ("neon", "dotprod")
    registers: int = 32
    converts_float16: bool = True
    exp_unroll: int = 4

    def dot(self, element: Element) -> Dot:
        if element is Element.INT16:
            return super().dot(element)
        return ByteDot() if element is Element.INT8 else FloatDot()

    def decode(self, element: Element) -> DecodeMicrokernels:
        return NeonDecode(FloatDot(), element)

    def quantised_gemm(
        self, activations: Element, weights: Element, group: int, scales: Element, tokens: int
    ) -> Int4Microkernels | None:
        if activations is Element.FLOAT32:
            return super().quantised_gemm(activations, weights, group, scales, tokens)
        tile = (1, 4) if tokens == 1 else (4, 2)
        return ByteMicrokernels(ByteDot(), weights, *tile, unroll=UNIT, segment=1 << 30, group=group, scales=scales)


def pinned(value: Vector, lane: ir.Type | None = None, lanes: int = WIDTH) -> Vector:
    """Hide where a register came from, and fix its place among the loads. Left to itself, LLVM loads early and spills.

    If `lane` is given, the same bits come back as so many of those.
    """
    if isa().emulated:
        return value.bits_as(lane, lanes) if lane else value
    signature = ir.FunctionType(ir.VectorType(lane, lanes) if lane else value.ir.type, [value.ir.type])
    return Vector(emit().asm(signature, "", "=w,0", [value.ir], side_effect=True))


class Lane(Vector):
    """One register, whose first 32 bits are repeated. An instruction takes it for nothing, as its last operand."""

    @staticmethod
    def at(source: Floats, item: ir.Type, items: int = 1) -> "Lane":
        """Load 32 bits, as so many items. LLVM finds each instruction only for its own type of item."""
        first = emit().insert_element(ir.VectorType(F32, WIDTH)(ir.Undefined), source.read(F32), I32(0))
        register = pinned(Vector(first), item, WIDTH * items)
        if item == BFloat():  # and `bfdot` only if it sees no cast
            register = Vector(call("llvm.arithmetic.fence.v8bf16", register.ir.type, register.ir))
        return Lane(register.shuffled([*range(items)] * WIDTH).ir)


def by_register(operation: Callable[..., Vector], a: Vector, b: Vector, acc: Vector) -> Vector:
    """Apply a multiply-accumulate instruction to each register of the operands, either of which may be a `Lane`."""
    sums, factors = acc.registers(), sorted((a, b), key=lambda x: isinstance(x, Lane))
    registers = ([x] * len(sums) if isinstance(x, Lane) else x.registers() for x in factors)
    return joined([pinned(operation(*operands)) for operands in zip(*registers, sums, strict=True)])


class FloatDot(Dot):
    def broadcast(self, source: Floats) -> Vector:
        return Lane.at(source, F32)

    def multiply_add(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        return by_register(fma, a, b, acc)


class ByteDot(IntegerDot):
    """`sdot` multiplies four signed bytes by four signed ones."""

    element = Element.INT8

    def broadcast(self, source: Floats) -> Vector:
        return Lane.at(source, I32)

    def multiply_add(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        return by_register(self._add_register, a, b, acc.bits_as(I32)).bits_as(acc.ir.type.element)

    def _add_register(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        if isa().emulated:
            return super()._add_register(a, b, acc)
        operands = (x.bits_as(I8, LANES).ir for x in (a, b))
        return Vector(call("llvm.aarch64.neon.sdot.v4i32.v16i8", acc.ir.type, acc.ir, *operands))


class NeonDecode(DecodeMicrokernels):
    """In Q K^T, a register of each key stays while the rows go by. That takes the fewest loads."""

    def _over_channels(self, q: Matrix, height: int, k: Tokens, chunks: int, ahead: Ahead) -> list[Vector]:
        (queries, pitch), (tokens, base, offsets) = q, k
        keys = [pointer(tokens[key] + base, self.element) for key in range(keys_together(height))]

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            prefetch_listed(ahead, chunk, range(len(keys)), self.element)
            offset, rows = offsets[chunk], queries + chunk * pitch
            for part in range(LANES // (WIDTH * self.dot.depth)):
                registers = [self.dot.load_weights(key.plus_bytes(offset), part) for key in keys]
                for row in range(height):
                    query = read(rows + (row * LANES + part * WIDTH), F32, WIDTH)
                    for key, register in enumerate(registers):
                        acc[key * height + row] = self.dot.multiply_add(register, query, acc[key * height + row])
            return acc

        return loop(chunks, [filled(0.0, F32, WIDTH)] * (len(keys) * height), add_chunk)
