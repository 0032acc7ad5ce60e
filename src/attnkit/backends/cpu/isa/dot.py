"""The multiply-accumulate instructions that microkernels are built from, and the packing that each wants.

Every such instruction works on lanes of 32 bits. The narrower its operands, the more consecutive steps of a GEMM's
depth share a lane:

    acc[lane] += sum(a[lane][i] * b[lane][i] for i in range(depth))

Here are the two that any CPU can run. The others are in the files of their instruction sets.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, ClassVar

from llvmlite import ir

from attnkit.backends.cpu.simd.memory import load, load_mixed, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, joined, minimum, read
from attnkit.problem.view import Element
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I8, I32, Pointer, emit, loop


@dataclass(frozen=True)
class Dot:
    """The interface of a multiply-accumulate instruction. As it stands it is float32's fused multiply-add."""

    element: ClassVar[Element] = Element.FLOAT32
    """What operands are packed as."""
    is_integer: ClassVar[bool] = False
    """Whether it multiplies int8 exactly, into int32."""
    unsigned_offset: ClassVar[int] = 0
    """What must be added to signed bytes to make them operand `a`. The caller takes its share off the results."""
    rounds_probs: ClassVar[bool] = False
    """Whether `pack_probs` rounds, so that a rough exponential will do."""
    key_step: ClassVar[int] = 4
    """P V takes keys in multiples of this."""

    @property
    def depth(self) -> int:
        return Element.FLOAT32.size // self.element.size

    @instruction
    def claim(self) -> int:
        """Set up any state that the instruction needs on this thread. Each stage that multiplies begins with this."""
        return 0

    @instruction
    def restore(self, before: int) -> None:
        """End the stage, given what `claim` returned."""

    def multiply_add(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        """Return acc + a . b in each lane. Vectors may travel as float32, whatever their bits mean."""
        return fma(a, b, acc)

    @instruction
    def chunks_at_once(self, chunks: int) -> int:
        """Return how many of a head's chunks one call of `qk` takes. Longer sums lose accuracy, and Q leaves L1."""
        return 8 * self.depth

    def broadcast(self, source: Floats) -> Vector:
        """Return an operand that has the lane at this address in all of its own."""
        return filled(source[0])

    @instruction
    def run_at_peak(self, memory: Floats, iterations: int) -> int:
        """Keep three quarters of the registers accumulating, and return the number of operations."""
        vectors = isa().registers * 3 // 4 * isa().register_lanes // LANES
        factor, *starts = (read(memory + i * LANES, I32 if self.is_integer else F32) for i in range(1 + vectors))
        results = loop(iterations, starts, lambda _, acc: [self.multiply_add(x, factor, x) for x in acc])
        for index, result in enumerate(results):
            store(memory + (1 + index) * LANES, result)
        return iterations * vectors * LANES * 2 * self.depth

    @instruction
    def packed(self, memory: Floats) -> Pointer[Any]:
        """Return the same address, as a pointer to packed operands."""
        return Pointer(memory.ir, self.element)

    @instruction
    def store(self, target: Pointer[Any], value: Vector) -> None:
        """Store 16 operands, which the packed element holds exactly."""
        store(target, value)

    def store_rounded(self, target: Pointer[Any], value: Vector) -> None:
        """Store 16 operands, rounded as `pack_probs` rounds."""
        store(target, value)

    def load_weights(self, row: Pointer[Any], index: int) -> Vector:
        """Return register `index` of a row of weights as operand `b`, converted on the way."""
        chunk, part = divmod(index, LANES // isa().register_lanes)
        return load_mixed(row + chunk * LANES).registers()[part]

    def row_loader(self) -> Callable[..., Vector]:
        """Return a function that makes one operand from a chunk of each of `depth` rows. Call this outside the loop."""
        return load_mixed

    def pack_probs(self, probs: list[Vector]) -> list[Vector]:
        """Return the operands for consecutive keys' probabilities. For int8, `quantise_probs` does that later."""
        return probs

    @instruction
    def quantise_probs(self, probs: Floats, stride: int, factor: Vector, largest: Vector, rounder: Vector) -> Vector:
        """Return one integer operand from the probabilities of `depth` keys, times `factor` and rounded to even."""
        bits = I32.width // self.depth
        scaled = (minimum(load(probs + key * stride) * factor, largest) for key in range(self.depth))
        integers = ((p + rounder).bits_as(I32) & (1 << bits) - 1 for p in scaled)
        return reduce(or_, (p << bits * key for key, p in enumerate(integers))).bits_as(F32)


class IntegerDot(Dot):
    """Multiplies int8 in portable operations: widened to int16, two to a lane, unless a subclass says otherwise."""

    element = Element.INT16
    is_integer = True

    def multiply_add(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        registers = zip(*(x.bits_as(I32).registers() for x in (a, b, acc)), strict=True)
        return joined([self._add_register(*operands) for operands in registers]).bits_as(acc.ir.type.element)

    def total(self, acc: Vector) -> Vector:
        """Return each lane's sum as an int32."""
        return acc.bits_as(I32)

    def _add_register(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        item, items = ir.IntType(8 * self.element.size), self.depth * a.lanes
        left = a.bits_as(item, items).converted("zext" if self.unsigned_offset else "sext", I32)
        products = left * b.bits_as(item, items).converted("sext", I32)
        first, *others = (products.shuffled(range(start, items, self.depth)) for start in range(self.depth))
        return acc + sum(others, first)

    def load_weights(self, row: Pointer[Any], index: int) -> Vector:
        lanes = isa().register_lanes
        weights = read(row + index * self.depth * lanes, I8, self.depth * lanes)
        return weights.converted("sext", ir.IntType(8 * self.element.size)).bits_as(I32, lanes)


def in_register(value: Vector) -> Vector:
    """Hide where an x86 register came from, so that LLVM neither loads it again nor regroups sums through it."""
    if isa().emulated:
        return value
    kind = value.ir.type
    return Vector(emit().asm(ir.FunctionType(kind, [kind]), "", "=v,0", [value.ir], side_effect=True))
