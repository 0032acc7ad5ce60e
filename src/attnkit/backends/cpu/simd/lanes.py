"""Operations across the lanes of vectors: masks, transposes, sums and maxima."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, isa, larger_size, maximum, read
from attnkit.problem.view import Element
from attnkit.runtime.instructions import floats_at, on_stack
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.values import BOOL, F32, I32, I64, Float, Int, counting, each_case, emit, loop, when


@instruction
def first_lanes(count: int) -> Vector:
    """Return a mask that is true in the lanes below `count`."""
    return Vector(ir.VectorType(I32, LANES)(list(range(LANES)))) < count


def over_lanes(mask: Vector, carried: list[Vector], body: Callable[[int, list[Vector]], list[Vector]]) -> list[Vector]:
    """Run `carried = body(lane, carried)` for each lane in which the mask is true. There must be one."""
    bits = emit().zext(emit().bitcast(mask.ir, ir.IntType(mask.lanes)), I64)

    def take_lane(_: int, values: list[Any]) -> list[Any]:
        left, *others = values
        lane: Any = Int(emit().cttz(left.ir, BOOL(1)))
        return [Int(emit().and_(left.ir, (left - 1).ir)), *body(lane, others)]

    count: Any = Int(emit().ctpop(bits))
    start: list[Any] = [Int(bits), *carried]
    return loop(count, start, take_lane)[1:]


def spaced_addresses(first: int, step: int, count: int) -> Vector:
    return Vector(ir.VectorType(I64, count)([lane * step for lane in range(count)])) + first


@instruction
def store_spaced(target: Ints, first: int, step: int, count: int) -> None:
    """Store `count` addresses that lie `step` apart, a register at a time while they last."""
    lanes = isa().register_lanes // 2
    whole, offsets = count // lanes, spaced_addresses(0, 1, lanes) * step
    with when(whole, ">", 0):
        for index in counting(whole):
            (target + index * lanes).write((offsets + (first + index * lanes * step)).ir)
    with when(count, ">", whole * lanes):
        for index in (whole * lanes + left for left in counting(count - whole * lanes)):
            target[index] = first + index * step


def halvings(lanes: int) -> list[int]:
    """Return the distances of a butterfly over so many lanes, the longest first."""
    return [lanes >> level for level in range(1, lanes.bit_length())]


def _exchange(a: Vector, b: Vector, distance: int) -> tuple[Vector, Vector]:
    """Swap the odd runs of `distance` lanes in `a` with the even runs in `b`."""
    lanes = range(a.lanes)
    low = [a.lanes + lane - distance if lane & distance else lane for lane in lanes]
    return a.shuffled(low, b), a.shuffled([pick + distance for pick in low], b)


def _interleaved(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Put the lanes of `a` in the even places and those of `b` in the odd ones, in half the shuffles of `_exchange`."""
    low = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * a.lanes for lane in range(a.lanes)]
    return a.shuffled(low, b), a.shuffled([pick + 2 for pick in low], b)


def transposed(rows: list[Vector]) -> list[Vector]:
    """Transpose the square in each run of as many lanes as there are rows."""
    for distance in halvings(len(rows)):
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
                (column, row): transposed(
                    [read(block + ((row + i) * LANES + column), F32, width) for i in range(width)]
                )
                for row, column in ((top, left), (left, top))[: 1 + (top != left)]
            }
            for (row, column), square in squares.items():
                for i, vector in enumerate(square):
                    (block + ((row + i) * LANES + column)).write(vector.ir)


def lane_sums(vectors: list[Vector], run: int | None = None) -> Vector:
    """Return a vector whose lane i is the sum of the lanes of vector i: in each `run` of lanes, if that is given.

    There are at most as many vectors as lanes in a run.
    """
    lanes = run or vectors[0].lanes
    vectors = vectors + [vectors[0].like(0)] * (lanes - len(vectors))
    for distance in reversed(halvings(lanes)):  # the nearest lanes are the cheapest to reach, and most often reached
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        halves = (_exchange(a, b, distance) if distance > 1 else _interleaved(a, b) for a, b in pairs)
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
    for distance in halvings(LANES):
        vector = vector.shuffled(range(distance)) + vector.shuffled(range(distance, 2 * distance))
    return first_lane(vector)


@instruction
def repeat_in_lanes(vectors: Floats, stride: int, addresses: Ints, offset: int, count: int, most: int) -> int:
    """Fill the first lanes of vector i with the float at `addresses[i] + offset`. Return how many, up to `most`."""
    done = on_stack(Element.INT64, 1)
    for lanes in (1, 4, LANES):
        with when(most, ">=", lanes):
            done[0] = lanes
    for lanes in each_case(done[0], (1, 4, LANES)):
        for i in counting(count):
            (vectors + i * stride).write(filled(floats_at(addresses[i] + offset)[0], F32, lanes).ir)
    return done[0]


@instruction
def first_lane(vector: Vector) -> Any:
    return Float(emit().extract_element(vector.ir, I32(0)))


def _in_every_lane(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    for distance in halvings(LANES):
        vector = combine(vector, vector.shuffled(lane ^ distance for lane in range(LANES)))
    return vector


@instruction
def lane_maximum(vector: Vector) -> Any:
    return first_lane(_in_every_lane(vector, maximum))


@instruction
def largest_lane(sizes: Vector) -> Vector:
    """Return in every lane the largest of these magnitudes, or NaN if there is one."""
    return _in_every_lane(sizes, larger_size)
