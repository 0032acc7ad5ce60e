"""Plans a call with `key_indices`, where each query has a list of keys.

    read_lists    checks every list, and reduces it to the keys that the query's mask leaves
    cut_lists     gives each query row blocks of its own, whose keys are the entries 0, 1, ... of that list

So the kernels see one unbroken run of keys and mask nothing, and a block costs what its list really holds. Only what
loads a key, or looks one up in a dense mask, asks for its `position_of`.
"""

from attnkit.backends.cpu.planner.blocks import (
    MAX_DECODE_ROWS,
    add_block,
    add_prefill_blocks,
    even_share,
    gets_decode_kernel,
    has_blocks,
    set_invariant_splits,
)
from attnkit.backends.cpu.planner.records import KernelKind, KeyList, PlannerArgs, RowBlock, SequenceRecord
from attnkit.backends.cpu.planner.sequences import visible_keys
from attnkit.problem.attention import END_OF_LIST
from attnkit.problem.view import Element
from attnkit.runtime.instructions import pointer
from attnkit.runtime.language import constant, step
from attnkit.runtime.record import Int32s, pointer_to
from attnkit.runtime.strided import Strided, integer_at, row_address
from attnkit.runtime.threads import Scratch

_INT32 = constant(Element.INT32)
_ENTRY_BYTES = Element.INT32.size
_SCAN = 64  # entries that are checked at once, with no branch
_COLD_KEYS = 32  # the decode kernel waits for its first scattered keys as long as it computes on so many
_PREFILL_ROWS = 16
"""With many queries a decode block takes only the KV heads that fill a vector, so that their keys stay in the cache."""


def attach_lists(plan: PlannerArgs, scratch: Scratch) -> None:
    """Give `read_lists` its table, and room to copy every list. The pages that it does not need stay untouched."""
    lists = plan.lists
    count = lists.queries * lists.heads
    start = scratch.reserve(count * (KeyList.size + lists.given.channels * _ENTRY_BYTES))
    lists.table, lists.room = pointer_to(start), start + count * KeyList.size


@step
def position_of(listed: int, key: int) -> int:
    """Return where a block's key is in its sequence. `listed` is the block's, and is 0 if it has no list."""
    return pointer(listed, _INT32)[key] if listed else key


@step
def list_of(plan: PlannerArgs, sequence: SequenceRecord, head: int, position: int) -> KeyList:
    heads = plan.lists.heads
    return plan.lists.table[(sequence.queries_before + position) * heads + min(head, heads - 1)]


@step
def take_list(plan: PlannerArgs, block: RowBlock) -> None:
    """Give a block of one query that query's keys."""
    own = list_of(plan, plan.sequences[block.sequence], block.head, block.row_start // plan.group)
    block.listed, block.key_start, block.key_stop = own.positions, 0, own.count


@step
def read_lists(plan: PlannerArgs) -> None:
    """Fill the table of lists, or clear `plan.valid`."""
    given, room = plan.lists.given, plan.lists.room
    for index in range(plan.batch):
        sequence = plan.sequences[index]
        for position in range(sequence.queries.length):
            first, end = visible_keys(plan, sequence, position)
            for head in range(plan.lists.heads):
                own = list_of(plan, sequence, head, position)
                row = row_address(given, index, head, sequence.queries.start + position)
                own.positions, own.count = row, _count_in_place(given, row, first, end)
                if own.count < 0:
                    own.positions = room
                    own.count = _copy_visible(given, row, first, end, sequence.keys.length, pointer(room, _INT32))
                    room += own.count * _ENTRY_BYTES
                if own.count < 0:
                    plan.valid = False
                    return


@step
def _count_in_place(given: Strided, row: int, first: int, end: int) -> int:
    """Return the length of a list that kernels can read as it is, with every key visible; or else -1."""
    if given.element != Element.INT32 or given.channel_stride != given.item_size or not given.address:
        return -1
    entries, count = pointer(row, _INT32), 0
    while count + _SCAN <= given.channels and _all_within(entries + count, first, end):
        count += _SCAN
    while count < given.channels and first <= entries[count] < end:
        count += 1
    return count if count == given.channels or entries[count] == END_OF_LIST else -1


@step
def _all_within(entries: Int32s, first: int, end: int) -> bool:
    signs = 0
    for at in range(_SCAN):
        signs |= (entries[at] - first) | (end - 1 - entries[at])
    return signs >= 0


@step
def _copy_visible(given: Strided, row: int, first: int, end: int, keys: int, copy: Int32s) -> int:
    """Copy a list's keys that lie from `first` to `end`, and return how many they are; or -1 for a bad entry."""
    count = 0
    for at in range(given.channels):
        key = integer_at(given, row + at * given.channel_stride)
        if key < 0 or key >= keys:
            return count if key == END_OF_LIST else -1
        copy[count] = key
        count += (first <= key) & (key < end)
    return count


@step
def cut_lists(plan: PlannerArgs) -> None:
    for index in range(plan.batch):
        sequence, first = plan.sequences[index], plan.block_count
        if not has_blocks(plan, sequence):
            continue
        is_decode = gets_decode_kernel(plan, plan.group)
        heads = _heads_together(plan, sequence) if is_decode else 1
        head = 0
        while head < plan.kv_heads:
            for position in range(sequence.queries.length):
                row, taken = position * plan.group, min(heads, plan.kv_heads - head)
                if is_decode:
                    add_block(plan, index, KernelKind.DECODE.value, head, taken, row, row + plan.group)
                else:
                    add_prefill_blocks(plan, index, head, row, row + plan.group)
            head += heads
        for at in range(first, plan.block_count):
            block = plan.blocks[at]
            take_list(plan, block)
            set_invariant_splits(plan, sequence, block)
            block.fixed_cost += min(block.key_stop, _COLD_KEYS) * block.key_cost if is_decode else 0


@step
def _heads_together(plan: PlannerArgs, sequence: SequenceRecord) -> int:
    """Return how many KV heads a block of the decode kernel takes. They must share their list."""
    rows = _PREFILL_ROWS if sequence.queries.length > _PREFILL_ROWS else MAX_DECODE_ROWS
    return even_share(plan.kv_heads, max(rows // plan.group, 1)) if plan.lists.heads == 1 else 1
