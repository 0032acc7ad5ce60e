"""Dropout, as a stage for each pass. `problem.dropout` defines the mask. Each lane draws for one query row."""

from typing import Annotated, Any

from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS, RowTable
from attnkit.backends.cpu.panels import RowBindings
from attnkit.backends.cpu.simd.memory import load, load_integers, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, read
from attnkit.problem import dropout
from attnkit.problem.dropout import DRAW_BITS, KEYS_PER_COUNTER, Dropout
from attnkit.runtime.instructions import ceil_div
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats, Ints, Record
from attnkit.runtime.strided import Strided, integer_at
from attnkit.runtime.values import F32, I32, I64, loop

_MOST_KEYS = MAX_BLOCK_KEYS + 2 * KEYS_PER_COUNTER  # a key block, rounded out to whole counters
_LOW_HALF = 0xFFFF


class DropoutRecord(Record):
    apply: int
    """The address of `drop_probs` or `drop_gradients`, or 0 without dropout."""
    seed: Strided
    threshold: int
    factor: float


class KeptMasks(Record):
    keys: Annotated[Floats, _MOST_KEYS * LANES]
    """A vector for each key, whose lanes have all their bits set where the row keeps that key."""


def describe_dropout(record: DropoutRecord, given: Dropout | None, stage: Any, bindings: RowBindings) -> None:
    record.factor = given.factor if given else 1.0
    if given:
        record.apply, record.threshold = bindings.stage(stage), given.threshold
        bindings.describe(record.seed, given.seed)


@step
def drop_probs(
    given: DropoutRecord, masks: KeptMasks, rows: RowTable, row: int, p: Floats, stride: int, start: int, keys: int,
    depth: int,
) -> None:  # fmt: skip
    """Zero the dropped probabilities of 16 rows, where `depth` keys share a lane. The epilogue applies the factor."""
    kept = _draw(given, masks, rows, row, start, keys)
    for index in range(ceil_div(keys, depth)):
        mask = _join_halves(kept + 2 * index * LANES) if depth == 2 else load(kept + index * LANES)
        store(p + index * stride, _where_kept(load(p + index * stride), mask))


@step
def drop_gradients(
    given: DropoutRecord, masks: KeptMasks, rows: RowTable, row: int, p: Floats, dp: Floats, stride: int, start: int,
    keys: int,
) -> None:  # fmt: skip
    """Zero dP where a key is dropped. dS still needs P there, so P is only made negative."""
    kept = _draw(given, masks, rows, row, start, keys)
    for key in range(keys):
        at, mask = key * stride, load(kept + key * LANES)
        store(dp + at, _where_kept(load(dp + at), mask))
        store(p + at, _negative_unless_kept(load(p + at), mask))


@step
def _draw(given: DropoutRecord, masks: KeptMasks, rows: RowTable, row: int, start: int, keys: int) -> Floats:
    """Return the masks of 16 rows, for the keys from `start` on."""
    first, early = start // KEYS_PER_COUNTER, start % KEYS_PER_COUNTER
    indices = _narrowed(rows.position + row), _narrowed(rows.head + row), _narrowed(rows.sequence + row)
    seed = integer_at(given.seed, given.seed.address)
    _fill(masks.keys, first, ceil_div(early + keys, KEYS_PER_COUNTER), indices, seed, seed >> 32, given.threshold)
    return masks.keys + early * LANES


@instruction
def _fill(
    masks: Floats, first: int, counters: int, indices: tuple[Vector, ...], low: int, high: int, threshold: int
) -> None:
    def take_counter(index: int, _: list[Vector]) -> list[Vector]:
        words = _philox([filled(first + index, I32), *indices], low, high)
        draws = (draw for word in words for draw in (word & _LOW_HALF, word >> DRAW_BITS))
        for key, draw in enumerate(draws):
            store(masks + (index * KEYS_PER_COUNTER + key) * LANES, (draw >= threshold).converted("sext", I32))
        return []

    loop(counters, [], take_counter)


def _philox(counter: list[Vector], low: int, high: int) -> list[Vector]:
    for index in range(dropout.ROUNDS):
        c0, c1, c2, c3 = counter
        k0, k1 = (half + index * step for half, step in zip((low, high), dropout.KEY_STEPS, strict=True))
        (high0, low0), (high2, low2) = map(_multiply, (c0, c2), dropout.MULTIPLIERS)
        counter = [high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0]
    return counter


def _multiply(words: Vector, by: int) -> tuple[Vector, Vector]:
    """Return the high and the low words of the products."""
    return (words.converted("zext", I64) * by >> 32).converted("trunc", I32), words * (by - (1 << 32))


@instruction
def _narrowed(integers: Ints) -> Vector:
    return read(integers, I64).converted("trunc", I32)


@instruction
def _join_halves(masks: Floats) -> Vector:
    return (load_integers(masks) & _LOW_HALF | load_integers(masks + LANES) << 16).bits_as(F32)


@instruction
def _where_kept(x: Vector, mask: Vector) -> Vector:
    return (x.bits_as(I32) & mask.bits_as(I32)).bits_as(F32)


@instruction
def _negative_unless_kept(x: Vector, mask: Vector) -> Vector:
    return (x.bits_as(I32) | (mask.bits_as(I32) ^ -1) << 31).bits_as(F32)
