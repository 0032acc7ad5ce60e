"""A bitonic sort of int64, which has no branch on the numbers and so runs in whole vectors.

    for size in 2, 4, 8, ...:                       merge sorted runs of size / 2
        exchange(size - 1)                          mirrors the second run
        for distance in size / 4, ..., 2, 1:
            exchange(distance)

    exchange(mask): of the numbers at i and i ^ mask, the smaller goes first

Every exchange moves the larger number up, so those past the end can stand for infinity and be left out. Exchanges
within a block, which is as many numbers as half of the registers hold, never touch memory.
"""

from collections.abc import Iterator

from attnkit.backends.cpu.simd.lanes import halvings
from attnkit.backends.cpu.simd.vector import Vector, isa, maximum, minimum, read
from attnkit.runtime.instructions import round_up
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Ints
from attnkit.runtime.values import I64

LARGEST_BLOCK = 128
_LAST = 2**63 - 1


@step
def sort(numbers: Ints, count: int) -> None:
    """Sort in place, rising. There must be room for `LARGEST_BLOCK` more."""
    block, lanes = _block(), _lanes()
    padded = round_up(count, block)
    for index in range(count, padded):
        numbers[index] = _LAST
    for first in range(0, padded, block):
        _sort_block(numbers + first)
    half = block
    while half < padded:
        for middle in range(half, padded, 2 * half):
            for offset in range(0, min(half, padded - middle), lanes):
                _exchange_mirrored(numbers + (middle - lanes - offset), numbers + (middle + offset))
        distance = half // 2
        while distance >= block:
            for middle in range(distance, padded, 2 * distance):
                for index in range(middle, min(middle + distance, padded), lanes):
                    _exchange(numbers + (index - distance), numbers + index)
            distance //= 2
        for first in range(0, padded, block):
            _merge_block(numbers + first)
        half *= 2


@instruction
def _lanes() -> int:
    return isa().register_lanes // 2


@instruction
def _block() -> int:
    return _lanes() * (16 if isa().registers >= 32 else 8)


@instruction
def _exchange(low: Ints, high: Ints) -> None:
    a, b = read(low, I64, _lanes()), read(high, I64, _lanes())
    low.write(minimum(a, b).ir)
    high.write(maximum(a, b).ir)


@instruction
def _exchange_mirrored(low: Ints, high: Ints) -> None:
    backwards = range(_lanes())[::-1]
    a, b = read(low, I64, _lanes()), read(high, I64, _lanes()).shuffled(backwards)
    low.write(minimum(a, b).ir)
    high.write(maximum(a, b).shuffled(backwards).ir)


@instruction
def _sort_block(numbers: Ints) -> None:
    sizes = reversed([_block(), *halvings(_block())][:-1])
    _exchange_in_registers(numbers, [mask for size in sizes for mask in (size - 1, *halvings(size // 2))])


@instruction
def _merge_block(numbers: Ints) -> None:
    _exchange_in_registers(numbers, halvings(_block()))


def _exchange_in_registers(numbers: Ints, masks: list[int]) -> None:
    """Exchange a block by each mask. Numbers stay in the lanes where an exchange leaves them, until the end."""
    in_order = list(_by_register(list(range(_block()))))
    held = {places: read(numbers + places[0], I64, _lanes()) for places in in_order}
    for mask in masks:
        before, held = held, {}
        for low in _by_register([place for place in range(_block()) if place < place ^ mask]):
            high = tuple(place ^ mask for place in low)
            a, b = _gathered(before, low), _gathered(before, high)
            held[low], held[high] = minimum(a, b), maximum(a, b)
    for places in in_order:
        (numbers + places[0]).write(_gathered(held, places).ir)


def _by_register(places: list[int]) -> Iterator[tuple[int, ...]]:
    return (tuple(places[first : first + _lanes()]) for first in range(0, len(places), _lanes()))


def _gathered(held: dict[tuple[int, ...], Vector], places: tuple[int, ...]) -> Vector:
    """Return the numbers at these places of the block. They always lie in one register, or two."""
    sources = [register for register in held if not set(register).isdisjoint(places)]
    first, last = sources[0], sources[-1]
    return held[first].shuffled(map((first + last).index, places), held[last])
