"""The sequences of a call: their lengths, which query each packed row is, and which keys it sees.

`read_sequences` applies the rules of `problem.lengths` at native speed. It only says whether they hold: if they do not,
the launcher asks that module for the error.
"""

from attnkit.backends.cpu.planner.records import ExtentsRecord, PlannerArgs, SequenceRecord, SpanRecord
from attnkit.problem.attention import RowOrder
from attnkit.problem.lengths import length_is_valid, page_margin, start_is_valid
from attnkit.problem.recipe import HEADER
from attnkit.problem.view import Addressing, Element
from attnkit.runtime.instructions import ceil_div, pointer
from attnkit.runtime.language import constant, step
from attnkit.runtime.strided import Strided, integer_at, row_address

_INT32 = constant(Element.INT32)
_start_is_valid, _length_is_valid, _page_margin = step(start_is_valid), step(length_is_valid), step(page_margin)


@step
def read_sequences(plan: PlannerArgs) -> bool:
    """Fill `plan.sequences`, and return whether the lengths and the block table are valid."""
    if not (_starts_begin(plan.queries, plan.batch) and _starts_begin(plan.keys, plan.batch)):
        return False
    for head in range(plan.kv_heads if plan.head_step else 1):
        queries_before = 0
        for index in range(plan.batch):
            sequence = plan.sequences[index + head * plan.head_step]
            sequence.index, sequence.queries_before = index, queries_before
            if not _read_sequence(plan, sequence, head):
                return False
            queries_before += sequence.queries.length
    return True


@step
def _read_sequence(plan: PlannerArgs, sequence: SequenceRecord, head: int) -> bool:
    index, queries, keys = sequence.index, sequence.queries, sequence.keys
    if not _read_span(plan.queries, plan.batch, index, 0, queries):
        return False
    if not _read_span(plan.keys, plan.batch, index, head, keys):
        return False
    if plan.recipe.address and not (
        entry(plan.recipe, HEADER + 2 * index, 0) == queries.length
        and entry(plan.recipe, HEADER + 2 * index + 1, 0) == keys.length
    ):
        return False
    prefix = entry(plan.chosen_prefix, index, 0) if plan.prefixes else -1
    sequence.shared_keys = entry(plan.prefix_lengths, prefix, 0) if prefix >= 0 else 0
    sequence.segment = index if plan.listed else -1
    keys.start -= sequence.shared_keys
    return not plan.page_size or _pages_exist(plan, index, ceil_div(keys.length, plan.page_size))


@step
def entry(table: Strided, sequence: int, column: int) -> int:
    """Return one entry of a table of integers."""
    return integer_at(table, row_address(table, sequence, 0, column))


@step
def _pages_exist(plan: PlannerArgs, sequence: int, columns: int) -> bool:
    """Check a row of the block table. Small pages make long tables, so the usual kind has a loop of its own."""
    table, pages, signs = plan.block_table, plan.pages, 0
    if table.element == Element.INT32 and table.token_stride == table.item_size:
        row = pointer(row_address(table, sequence, 0, 0), _INT32)
        for column in range(columns):
            signs |= _page_margin(row[column], pages)
    else:
        for column in range(columns):
            signs |= _page_margin(entry(table, sequence, column), pages)
    return signs >= 0


@step
def _starts_begin(extents: ExtentsRecord, batch: int) -> bool:
    return not extents.starts.address or _start_is_valid(entry(extents.starts, 0, 0), 0, 0, batch, extents.capacity)


@step
def _read_span(extents: ExtentsRecord, batch: int, index: int, head: int, span: SpanRecord) -> bool:
    start, stop, lengths = 0, extents.capacity, extents.lengths
    if extents.starts.address:
        start, stop = entry(extents.starts, index, 0), entry(extents.starts, index + 1, 0)
        if not _start_is_valid(stop, start, index + 1, batch, extents.capacity):
            return False
    span.start, span.capacity = start, stop - start
    span.length = integer_at(lengths, row_address(lengths, index, head, 0)) if lengths.address else span.capacity
    return stop <= extents.capacity and _length_is_valid(span.length, min(span.capacity, extents.limit))


@step
def sequence_of(plan: PlannerArgs, index: int, head: int) -> SequenceRecord:
    """Return a sequence with the lengths that this KV head has."""
    return plan.sequences[index + head * plan.head_step]


@step
def unpack_row(plan: PlannerArgs, sequence: SequenceRecord, row: int) -> tuple[int, int]:
    """Undo GQA packing: return a row's position, and its query head within the KV head's group."""
    if plan.row_order == RowOrder.POSITION_MAJOR:
        return row // plan.group, row % plan.group
    return row % sequence.queries.length, row // sequence.queries.length


@step
def diagonal(sequence: SequenceRecord, position: int) -> int:
    return position + sequence.keys.length - sequence.queries.length


@step
def row_in(view: Strided, sequence: SequenceRecord, position: int) -> int:
    """Return a query's row in a tensor that has one for each, such as a mask."""
    if view.addressing == Addressing.PACKED:
        return position + sequence.queries_before
    if view.addressing == Addressing.DIAGONAL:
        return max(diagonal(sequence, position), 0)  # a head without keys has rows all the same
    return position


@step
def _band(plan: PlannerArgs, sequence: SequenceRecord, low: int, high: int) -> tuple[int, int]:
    """Return the keys within the mask's reach of the positions from `low` to `high`. The run may be reversed."""
    shift = 0 if plan.top_left else diagonal(sequence, 0)
    return max(low + shift - plan.left, 0), min(high + shift + plan.right + 1, sequence.keys.length)


@step
def visible_keys(plan: PlannerArgs, sequence: SequenceRecord, position: int) -> tuple[int, int]:
    """Return the keys [first, end) that a query sees, or (0, 0) if there are none."""
    (first, end), ranges = _band(plan, sequence, position, position), plan.key_ranges
    if ranges.address:
        bounds = row_address(ranges, sequence.index, 0, position)
        first = max(first, integer_at(ranges, bounds))
        end = min(end, integer_at(ranges, bounds + ranges.channel_stride))
    return (first, end) if first < end else (0, 0)


@step
def hull(first: int, end: int, other_first: int, other_end: int) -> tuple[int, int]:
    """Return the shortest run of keys that holds two others. Empty ones are (0, 0)."""
    if end == 0 or other_end == 0:
        return first + other_first, end + other_end
    return min(first, other_first), max(end, other_end)


@step
def keys_of_rows(plan: PlannerArgs, sequence: SequenceRecord, row_start: int, row_stop: int) -> tuple[int, int]:
    """Return the shortest run of keys that holds all that these rows see."""
    last = sequence.queries.length - 1
    if last == 0 or (plan.row_order == RowOrder.HEAD_MAJOR and row_stop - row_start > last):
        return keys_of_positions(plan, sequence, 0, last)
    low, low_head = unpack_row(plan, sequence, row_start)
    high, high_head = unpack_row(plan, sequence, row_stop - 1)
    if plan.row_order == RowOrder.POSITION_MAJOR or low_head == high_head:
        return keys_of_positions(plan, sequence, low, high)
    first, end = keys_of_positions(plan, sequence, low, last)  # the end of one head, and the start of the next
    next_first, next_end = keys_of_positions(plan, sequence, 0, high)
    return hull(first, end, next_first, next_end)


@step
def keys_of_positions(plan: PlannerArgs, sequence: SequenceRecord, low: int, high: int) -> tuple[int, int]:
    if not plan.key_ranges.address:
        first, end = _band(plan, sequence, low, high)
        return (first, end) if first < end and plan.left + plan.right >= 0 else (0, 0)
    first, end = 0, 0
    for position in range(low, high + 1):
        seen_first, seen_end = visible_keys(plan, sequence, position)
        first, end = hull(first, end, seen_first, seen_end)
    return first, end
