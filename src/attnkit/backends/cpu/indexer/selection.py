"""Picks the best `topk` of one query's scores, in order.

    order     = a score's bits, as an int32 that compares as the score ranks
    threshold = by bisection, an order that `topk` keys reach, or a few more      each try counts a vector at a time
    entries   = the keys that reach it, by position                               of those that tie with it, only enough
    result    = the first `topk` of the entries, sorted

An entry is (BEST - order) << 31 | position. No input makes any of these steps slow: there are at most 32 tries.
"""

from typing import Any

from attnkit.backends.cpu.indexer.sorting import sort
from attnkit.backends.cpu.simd.lanes import first_lanes
from attnkit.backends.cpu.simd.memory import load, load_integers
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, isa, read, select
from attnkit.problem.attention import END_OF_LIST
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, pointer, round_up
from attnkit.runtime.language import constant, instruction, step
from attnkit.runtime.record import Floats, Int32s, Ints
from attnkit.runtime.values import BOOL, I32, I64, Int, as_int, call, emit, loop

_WORD = 64
"""Orders are compared this many at a time, into the bits of one integer."""
SPARE_SCORES = _WORD + LANES
"""What may be overwritten after a query's scores. The odd vector keeps queries out of each other's cache sets."""
_BEST, _WORST = 2**31 - 1, -(2**31)
"""The orders of a NaN, and of no key."""
_POSITION_BITS = 31
_MINUS_INFINITY = -0x800000  # as a float32's bits
_INT32 = constant(Element.INT32)


def most_entries(topk: int) -> int:
    """Return how many keys may be sorted. Sorting a few more costs less than finding the exact threshold."""
    return topk + topk // 16 + LANES


_most_entries = step(most_entries)


@step
def list_best(scores: Floats, first: int, keys: int, topk: int, entries: Ints) -> int:
    """Sort the best of the `keys` scores into `entries`, and return how many to list. They begin at position `first`.

    The scores are overwritten. `entries` has room to sort `most_entries`, or all the keys.
    """
    orders, padded = pointer(address_of(scores), _INT32), round_up(keys, _WORD)
    for key in range(0, padded, LANES):
        _store_orders(orders + key, load(scores + key), keys - key)
    threshold, ties = _find_threshold(orders, keys, topk)
    count = _collect(orders, padded, first, threshold, ties, entries)
    sort(entries, count)
    return min(count, topk)


@step
def _find_threshold(orders: Int32s, keys: int, topk: int) -> tuple[int, int]:
    """Return the least order to take, and how many keys of just that order to take at most."""
    low, reach_low, high, reach_high = _WORST + 1, keys, _BEST + 1, 0
    while reach_low > _most_entries(topk):
        if high - low == 1:
            return low, topk - reach_high
        middle = (low + high) >> 1
        reach = _count_from(orders, ceil_div(keys, _WORD), middle)
        if reach >= topk:
            low, reach_low = middle, reach
        else:
            high, reach_high = middle, reach
    return low, keys


@step
def _collect(orders: Int32s, padded: int, first: int, threshold: int, ties: int, entries: Ints) -> int:
    count = 0
    for start in range(0, padded, _WORD):
        chosen = _bits_above(orders + start, threshold - (ties > 0))
        while chosen:
            key = start + _lowest_bit(chosen)
            chosen &= chosen - 1
            if orders[key] == threshold:
                ties -= 1
                if ties < 0:
                    continue
            entries[count] = (_BEST - orders[key]) << _POSITION_BITS | (first + key)
            count += 1
    return count


@step
def write_indices(entries: Ints, count: int, topk: int, indices: Int32s) -> None:
    for rank in range(count):
        indices[rank] = entries[rank] & (1 << _POSITION_BITS) - 1
    for rank in range(count, topk):
        indices[rank] = END_OF_LIST


@step
def write_scores(entries: Ints, count: int, topk: int, bits: Int32s) -> None:
    for rank in range(count):
        order = _BEST - (entries[rank] >> _POSITION_BITS)
        bits[rank] = order ^ (order >> 31 & _BEST)
    for rank in range(count, topk):
        bits[rank] = _MINUS_INFINITY


@instruction
def _store_orders(target: Int32s, scores: Vector, count: int) -> None:
    bits = (scores + 0.0).bits_as(I32)  # -0 becomes 0
    orders = select(scores.equals(scores), select(bits < 0, bits ^ _BEST, bits), bits.like(_BEST))
    target.write(select(first_lanes(count), orders, bits.like(_WORST)).ir)


@instruction
def _count_from(orders: Int32s, words: int, least: int) -> Any:
    def count_word(word: int, counts: list[Vector]) -> list[Vector]:
        vectors = [load_integers(orders + (word * _WORD + lane)) for lane in range(0, _WORD, LANES)]
        for index, vector in enumerate(vectors):
            counts[index % len(counts)] -= (vector >= least).converted("sext", I32)
        return counts

    first, *others = loop(words, [filled(0, I32)] * (4 * isa().register_lanes // LANES), count_word)
    return Int(emit().zext(call(f"llvm.vector.reduce.add.v{LANES}i32", I32, sum(others, first).ir), I64))


@instruction
def _bits_above(orders: Int32s, bound: int) -> Any:
    return Int(emit().bitcast((read(orders, I32, _WORD) > bound).ir, I64))


@instruction
def _lowest_bit(bits: int) -> Any:
    return Int(call("llvm.cttz.i64", I64, as_int(bits), BOOL(1)))
