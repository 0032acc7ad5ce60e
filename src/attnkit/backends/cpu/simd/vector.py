"""The vector type, its arithmetic, and its shuffles between lanes.

Kernels see 16 lanes on every instruction set, and LLVM spreads them over as many registers as that takes.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from llvmlite import ir

from attnkit.problem.view import Element
from attnkit.runtime.instructions import floats_at, on_stack
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.values import (
    F32,
    I32,
    Float,
    Pointer,
    Value,
    as_float,
    as_int,
    call,
    counting,
    current_target,
    each_case,
    emit,
    when,
)

if TYPE_CHECKING:
    from attnkit.backends.cpu.isa.generic import Isa

LANES = 16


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
        return self.ir.type.element == F32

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
        width = isa().register_lanes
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
def first_lanes(count: int) -> Vector:
    """Return a mask that is true in the lanes below `count`."""
    return Vector(ir.VectorType(I32, LANES)(list(range(LANES)))) < count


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


def _distances(lanes: int) -> list[int]:
    return [lanes >> level for level in range(1, lanes.bit_length())]


def _exchange(a: Vector, b: Vector, distance: int) -> tuple[Vector, Vector]:
    """Swap the odd runs of `distance` lanes in `a` with the even runs in `b`."""
    lanes = range(a.lanes)
    low = [a.lanes + lane - distance if lane & distance else lane for lane in lanes]
    return a.shuffled(low, b), a.shuffled([pick + distance for pick in low], b)


def _transposed(rows: list[Vector]) -> list[Vector]:
    for distance in _distances(len(rows)):
        for row in range(len(rows)):
            if not row & distance:
                rows[row], rows[row + distance] = _exchange(rows[row], rows[row + distance], distance)
    return rows


@instruction
def transpose(block: Floats) -> None:
    """Transpose 16 x 16 numbers in place, in blocks as wide as a register."""
    width = isa().register_lanes
    for top in range(0, LANES, width):
        for left in range(top, LANES, width):
            squares = {
                (column, row): _transposed(
                    [read(block + ((row + i) * LANES + column), F32, width) for i in range(width)]
                )
                for row, column in ((top, left), (left, top))[: 1 + (top != left)]
            }
            for (row, column), square in squares.items():
                for i, line in enumerate(square):
                    (block + ((row + i) * LANES + column)).write(line.ir)


def lane_sums(vectors: list[Vector], run: int | None = None) -> Vector:
    """Return a vector whose lane i is the sum of the lanes of vector i: in each `run` of lanes, if that is given.

    There are at most as many vectors as lanes in a run.
    """
    lanes = run or vectors[0].lanes
    vectors = vectors + [vectors[0].like(0)] * (lanes - len(vectors))
    for distance in reversed(_distances(lanes)):  # the nearest lanes are the cheapest to reach, and most often reached
        halves = (_exchange(*neighbours, distance) for neighbours in zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [low + high for low, high in halves]
    return vectors[0]


@instruction
def rotate(value: Vector, first: int) -> Vector:
    """Return the lanes from `first` on, and then those before it."""
    twice = on_stack(Element.FLOAT32, 2 * LANES)
    twice.write(value.shuffled(range(2 * LANES)).ir)
    return read(twice + first, F32)


@instruction
def lane_sum(vector: Vector) -> Any:
    for distance in _distances(LANES):
        vector = vector.shuffled(range(distance)) + vector.shuffled(range(distance, 2 * distance))
    return Float(emit().extract_element(vector.ir, I32(0)))


@instruction
def repeat_in_lanes(lines: Floats, stride: int, addresses: Ints, offset: int, count: int, most: int) -> int:
    """Fill the first lanes of vector i with the float at `addresses[i] + offset`. Return how many, up to `most`."""
    done = on_stack(Element.INT64, 1)
    for lanes in (1, 4, LANES):
        with when(most, ">=", lanes):
            done[0] = lanes
    for lanes in each_case(done[0], (1, 4, LANES)):
        for line in counting(count):
            (lines + line * stride).write(filled(floats_at(addresses[line] + offset)[0], F32, lanes).ir)
    return done[0]


@instruction
def first_lane(vector: Vector) -> Any:
    return Float(emit().extract_element(vector.ir, I32(0)))


def _in_every_lane(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    for distance in _distances(LANES):
        vector = combine(vector, vector.shuffled(lane ^ distance for lane in range(LANES)))
    return vector


@instruction
def lane_maximum(vector: Vector) -> Vector:
    return _in_every_lane(vector, maximum)


@instruction
def largest_lane(sizes: Vector) -> Vector:
    """Return in every lane the largest of these magnitudes, or NaN if there is one."""
    return _in_every_lane(sizes, larger_size)
