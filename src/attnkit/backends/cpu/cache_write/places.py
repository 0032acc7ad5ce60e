"""Reads the slots and positions of a call and checks them, at native speed.

`problem.cache_write` states the same rules, and words the error when one is broken.
"""

from attnkit.backends.cpu.cache_write.records import Call
from attnkit.runtime.language import step
from attnkit.runtime.strided import integer_at, row_address

_SCATTER = 0x61C8864680B583EB  # 2**64 over the square of the golden ratio: neighbours land far apart


@step
def find_places(call: Call) -> None:
    call.place_count = _read_places(call)
    call.workers_arrived[0] = call.places_taken[0] = 0
    if call.workers > 1 and _any_repeat(call):
        call.workers = 1  # who writes in order, so the last token wins


@step
def _read_places(call: Call) -> int:
    slots, positions, count = call.slots, call.positions, 0
    for token in range(call.tokens):
        slot, place = integer_at(slots, row_address(slots, 0, 0, token)), call.places[count]
        if slot < 0:
            continue
        if slot >= call.slot_limit:
            return -1
        place.token, place.page, place.offset = token, slot // call.page_size, slot % call.page_size
        if positions.address:
            pair = row_address(positions, 0, 0, token)
            place.sequence = integer_at(positions, pair)
            place.position = integer_at(positions, pair + positions.channel_stride)
            if not (0 <= place.sequence < call.sequence_limit and 0 <= place.position < call.position_limit):
                return -1
        count += 1
    return count


@step
def _any_repeat(call: Call) -> bool:
    """Whether two tokens have one slot, or one position."""
    for index in range(1 << call.seen_bits):
        call.seen[index] = 0
    for index in range(call.place_count):
        place = call.places[index]
        if _seen_before(call, 1 + place.page * call.page_size + place.offset):
            return True
        if call.positions.address and _seen_before(call, -1 - place.sequence * call.position_limit - place.position):
            return True
    return False


@step
def _seen_before(call: Call, key: int) -> bool:
    """Adds a key other than 0 to the set."""
    last = (1 << call.seen_bits) - 1
    index = (key * _SCATTER >> (64 - call.seen_bits)) & last
    while call.seen[index] != 0:
        if call.seen[index] == key:
            return True
        index = (index + 1) & last
    call.seen[index] = key
    return False
