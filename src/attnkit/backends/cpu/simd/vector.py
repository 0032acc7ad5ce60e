"""The vector type, and its arithmetic within each lane.

Kernels see 16 lanes on every instruction set, and LLVM spreads them over as many registers as that takes.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from llvmlite import ir

from attnkit.runtime.language import instruction
from attnkit.runtime.values import F32, I32, Pointer, Value, as_float, as_int, call, current_target, emit

if TYPE_CHECKING:
    from attnkit.backends.cpu.isa.generic import Isa

LANES = 16
F64 = ir.DoubleType()


@instruction
def isa() -> "Isa":
    """Return the instruction set that is being compiled for."""
    return cast("Isa", current_target())


def _operation(on_floats: str | None, on_integers: str | None) -> Callable[["Vector", Any], "Vector"]:
    def operate(self: "Vector", other: Any) -> "Vector":
        name = on_floats if self.is_float else on_integers
        return Vector(getattr(emit(), str(name))(self.ir, self.like(other).ir))

    return operate


def _comparison(symbol: str) -> Callable[["Vector", Any], "Vector"]:
    def compare(self: "Vector", other: Any) -> "Vector":
        method = emit().fcmp_ordered if self.is_float else emit().icmp_signed
        return Vector(method(symbol, self.ir, self.like(other).ir))

    return compare


class Vector(Value):
    """Lanes of float32, of integers, or of the truth values that comparisons give. Scalars broadcast."""

    __add__ = __radd__ = _operation("fadd", "add")
    __mul__ = __rmul__ = _operation("fmul", "mul")
    __sub__, __truediv__ = _operation("fsub", "sub"), _operation("fdiv", None)
    __and__, __or__ = _operation(None, "and_"), _operation(None, "or_")
    __xor__ = _operation(None, "xor")
    __lshift__, __rshift__ = _operation(None, "shl"), _operation(None, "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    @property
    def lanes(self) -> int:
        return self.ir.type.count

    @property
    def is_float(self) -> bool:
        return self.ir.type.element in (F32, F64)

    def like(self, other: Any) -> "Vector":
        """Return `other`, broadcast to this vector's type, or repeated to its length."""
        if not isinstance(other, Vector):
            return filled(other, self.ir.type.element, self.lanes)
        return other if other.lanes == self.lanes else other.shuffled(lane % other.lanes for lane in range(self.lanes))

    def bits_as(self, lane: ir.Type, lanes: int | None = None) -> "Vector":
        return Vector(emit().bitcast(self.ir, ir.VectorType(lane, lanes or self.lanes)))

    def converted(self, how: str, lane: ir.Type) -> "Vector":
        """Convert every lane with one of LLVM's casts, such as "zext"."""
        return Vector(getattr(emit(), how)(self.ir, ir.VectorType(lane, self.lanes)))

    def shuffled(self, order: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """Return the lanes picked from this vector and, counting on, from `other`."""
        picks = list(order)
        return Vector(emit().shuffle_vector(self.ir, (other or self).ir, ir.VectorType(I32, len(picks))(picks)))

    def registers(self) -> list["Vector"]:
        width = min(isa().register_lanes, self.lanes)
        return [self.shuffled(range(first, first + width)) for first in range(0, self.lanes, width)]


def joined(parts: list[Vector]) -> Vector:
    """Join registers into one vector. It is the inverse of `Vector.registers`."""
    while len(parts) > 1:
        parts = [low.shuffled(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def filled(scalar: Any, lane: ir.Type = F32, lanes: int = LANES) -> Vector:
    kind = ir.VectorType(lane, lanes)
    if not isinstance(scalar, Value):
        return Vector(kind([lane(float(scalar) if lane == F32 else scalar)] * lanes))
    value = as_float(scalar) if lane == F32 else emit().trunc(as_int(scalar), lane)
    return Vector(emit().insert_element(kind(None), value, I32(0))).shuffled([0] * lanes)


def read(source: Pointer[Any], lane: ir.Type, lanes: int = LANES) -> Vector:
    return Vector(source.read(ir.VectorType(lane, lanes)))


@instruction
def splat(scalar: float) -> Vector:
    return filled(scalar)


@instruction
def select(condition: Vector, if_true: Any, if_false: Vector) -> Vector:
    return Vector(emit().select(condition.ir, if_false.like(if_true).ir, if_false.ir))


@instruction
def maximum(a: Vector, b: Vector) -> Vector:
    """Return the larger in each lane, or `b` where either is NaN."""
    return select(a > b, a, b)


@instruction
def minimum(a: Vector, b: Vector) -> Vector:
    """Return the smaller in each lane, or `b` where either is NaN."""
    return select(a < b, a, b)


@instruction
def fma(a: Vector, b: Any, c: Any) -> Vector:
    """Return a * b + c, with one rounding where the CPU can."""
    return Vector(call(f"llvm.fmuladd.v{a.lanes}f32", a.ir.type, a.ir, a.like(b).ir, a.like(c).ir))


@instruction
def magnitude(x: Vector) -> Vector:
    return (x.bits_as(I32) & 0x7FFFFFFF).bits_as(F32)


@instruction
def is_zero(x: Vector) -> Vector:
    """Return a mask of the zeros. Denormals do not count, even where the CPU flushes them."""
    return magnitude(x).bits_as(I32).equals(0)


@instruction
def square_root(x: Vector) -> Vector:
    return Vector(call(f"llvm.sqrt.v{x.lanes}f32", x.ir.type, x.ir))


@instruction
def larger_size(size: Vector, x: Vector) -> Vector:
    """Return the larger of the magnitude `size` and that of `x`, or NaN where either is."""
    return maximum(size.bits_as(I32), magnitude(x).bits_as(I32)).bits_as(F32)


@instruction
def to_floats(integers: Vector) -> Vector:
    return integers.converted("sitofp", F32)
