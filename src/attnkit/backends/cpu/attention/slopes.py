"""The gradient of ALiBi's slopes, for 16 rows at a time.

    dslope = sum over keys of dS * distance - (sum of dS - dlse) * mean distance

The second term would be 0 but for the rounding of dS, which a distance of thousands would magnify. Its mean is weighted
by |dS|. A sink takes part of dS, so the term is left out beside one. The sums are float64, as they mostly cancel.
"""

from typing import Any

from attnkit.backends.cpu.simd.memory import load
from attnkit.backends.cpu.simd.vector import F64, LANES, Vector, filled, magnitude, read, select, to_floats
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.values import F32, loop

SUMS = 4
"""For each row: of dS, of dS * distance, and of the same two with |dS|. Each is a vector for 16 rows."""


@instruction
def begin_slopes(sums: Ints, dlse: Vector) -> None:
    zeros = filled(0.0, F64)
    _write(sums, [zeros - _widened(dlse), zeros, zeros, zeros])


@instruction
def add_to_slopes(sums: Ints, ds: Floats, stride: int, diagonals: Vector, positions: Ints, count: int) -> None:
    def take_key(key: int, so_far: list[Vector]) -> list[Vector]:
        signed, distance = load(ds + key * stride), _widened(magnitude(to_floats(diagonals - positions[key])))
        terms = [term for x in map(_widened, (signed, magnitude(signed))) for term in (x, x * distance)]
        return [total + term for total, term in zip(so_far, terms, strict=True)]

    _write(sums, loop(count, _read(sums), take_key))


@instruction
def finish_slopes(sums: Ints, corrected: Vector) -> Vector:
    """Return dslope, with its second term in the lanes where `corrected` is 1 and not 0."""
    surplus, total, weight, weighted = _read(sums)
    second = select(weight * _widened(corrected) > 0.0, surplus * weighted / weight, filled(0.0, F64))
    return (total - second).converted("fptrunc", F32)


def _widened(x: Vector) -> Vector:
    return x.converted("fpext", F64)


def _read(sums: Any) -> list[Vector]:
    return [read(sums + index * LANES, F64) for index in range(SUMS)]


def _write(sums: Any, vectors: list[Vector]) -> None:
    for index, x in enumerate(vectors):
        (sums + index * LANES).write(x.ir)
