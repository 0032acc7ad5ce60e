"""Cuts the rows of each sequence into row blocks, and gives each its keys, its kernel and its cost.

There are three ways to cut: `cut_blocks` for most calls, `cut_frames` for the mask of `Frames`, and `cut_prefixes` for
the first pass of cascade attention. `key_lists` has one more.
"""

from attnkit.backends.cpu.planner.records import (
    FULL_DENSITY,
    Costs,
    FramesRecord,
    KernelKind,
    PlannerArgs,
    RowBlock,
    SequenceRecord,
)
from attnkit.backends.cpu.planner.sequences import entry, hull, keys_of_rows, sequence_of, visible_keys
from attnkit.problem.attention import MAX_LENGTH, RowOrder
from attnkit.runtime.instructions import ceil_div, invoke, round_up
from attnkit.runtime.language import step

_ROW_GRAIN = 16
"""The prefill kernel takes rows in multiples of this."""
BLOCK_ROWS, MAX_BLOCK_ROWS = 256, 512
SMALL_HEAD, LARGE_HEAD = 128, 256
"""Blocks of small heads may be *tall*, with the most rows. Those of larger than large heads have half the usual."""
MAX_DECODE_ROWS = 64
"""The most rows, over all its heads, in a block of the decode kernel."""
KEY_GRAIN = 16
"""Keys are split at multiples of this, counted from a block's first key."""
MOST_SPLITS = 32
"""The most KV splits of a block, as one thread merges them all."""
SPLIT_GRAIN = 8 * KEY_GRAIN
"""A KV split has a multiple of this many keys."""
_LEAST_INVARIANT_SPLIT = 1024


@step
def cut_blocks(plan: PlannerArgs) -> None:
    tiles = plan.block_map.tiles
    for index in range(plan.batch):
        if has_blocks(plan, plan.sequences[index]):
            first = plan.block_count
            per_run = _cut_sequence(plan, index)
            for at in range(first, plan.block_count):
                # Every run holds the same positions, and finding their keys may read a range for each.
                block = plan.blocks[at]
                if at < first + per_run or plan.head_step or tiles.head_stride:
                    _find_keys(plan, block)
                    if tiles.address:
                        invoke(plan.block_map.survey, plan, block)
                else:
                    twin = plan.blocks[at - per_run]
                    block.key_start, block.key_stop, block.split_keys = twin.key_start, twin.key_stop, twin.split_keys
                    block.density = twin.density
                if tiles.address:
                    block.key_cost = max(block.key_cost * block.density // FULL_DENSITY, 1)


@step
def has_blocks(plan: PlannerArgs, sequence: SequenceRecord) -> bool:
    return sequence.queries.length > 0 and (sequence.keys.length > 0 or plan.head_step > 0)


@step
def _cut_sequence(plan: PlannerArgs, index: int) -> int:
    """Add a sequence's blocks, without their keys. Return how many of them cover all its positions once."""
    length, first = plan.sequences[index].queries.length, plan.block_count
    rows = length * plan.group
    if gets_decode_kernel(plan, rows):
        _add_decode_blocks(plan, index, rows)
        return 1
    # A block that ran from the end of one head into the start of the next would need the keys of both ends.
    run = length if plan.row_order == RowOrder.HEAD_MAJOR and length >= plan.block_rows else rows
    for head in range(plan.kv_heads):
        for run_start in range(0, rows, run):
            add_prefill_blocks(plan, index, head, run_start, run_start + run)
    return (plan.block_count - first) // (plan.kv_heads * (rows // run))


@step
def gets_decode_kernel(plan: PlannerArgs, rows: int) -> bool:
    """Tell which kernel is for so many rows that share their keys."""
    cheaper = _key_cost(plan, plan.decode, rows) < _key_cost(plan, plan.prefill, round_up(rows, _ROW_GRAIN))
    return rows <= (MAX_DECODE_ROWS if cheaper else plan.decode_rows)


@step
def _add_decode_blocks(plan: PlannerArgs, index: int, rows: int) -> None:
    """Add blocks that have all the rows of as many KV heads as fit."""
    heads = plan.kv_heads
    if heads * rows > MAX_DECODE_ROWS:
        heads = even_share(heads, MAX_DECODE_ROWS // rows)
    if plan.head_step:
        heads = 1
    elif plan.keys_in_order:  # then heads are all that workers can share
        heads = min(heads, ceil_div(plan.kv_heads * plan.batch, plan.workers))
    head = 0
    while head < plan.kv_heads:
        add_block(plan, index, KernelKind.DECODE.value, head, min(heads, plan.kv_heads - head), 0, rows)
        head += heads


@step
def add_prefill_blocks(plan: PlannerArgs, index: int, head: int, row_start: int, row_stop: int) -> None:
    block_rows = round_up(even_share(row_stop - row_start, plan.block_rows), _ROW_GRAIN)
    for row in range(row_start, row_stop, block_rows):
        add_block(plan, index, KernelKind.PREFILL.value, head, 1, row, min(row + block_rows, row_stop))


@step
def add_block(plan: PlannerArgs, index: int, kernel: int, head: int, heads: int, row_start: int, row_stop: int) -> None:
    block = plan.blocks[plan.block_count]
    block.sequence, block.kernel, block.head, block.heads = index, kernel, head, heads
    block.row_start, block.row_stop = row_start, row_stop
    block.split_keys, block.unseen_in_frame, block.listed = MAX_LENGTH, 0, 0
    costs, rows = plan.decode, row_stop - row_start
    if kernel == KernelKind.PREFILL:
        costs, rows = plan.prefill, round_up(rows, _ROW_GRAIN)
    block.fixed_cost = heads * (costs.call + rows * plan.channels * costs.row) // 1000
    block.key_cost = heads * _key_cost(plan, costs, rows) // 1000
    plan.block_count += 1
    plan.kernels |= kernel


@step
def even_share(total: int, most: int) -> int:
    """Return the size of the fewest equal shares of `total` that are at most `most`."""
    return ceil_div(total, ceil_div(total, most))


@step
def _find_keys(plan: PlannerArgs, block: RowBlock) -> None:
    sequence = sequence_of(plan, block.sequence, block.head)
    first, end = keys_of_rows(plan, sequence, block.row_start, block.row_stop)
    block.key_start, block.key_stop = max(first, sequence.shared_keys), max(end, sequence.shared_keys)
    set_invariant_splits(plan, sequence, block)


@step
def set_invariant_splits(plan: PlannerArgs, sequence: SequenceRecord, block: RowBlock) -> None:
    """For `batch_invariant`, choose KV splits that depend on the block's own keys alone."""
    if plan.batch_invariant and sequence.queries.length * plan.group <= plan.block_rows:
        split_keys = ceil_div(block.key_stop - block.key_start, MOST_SPLITS)
        block.split_keys = round_up(max(split_keys, _LEAST_INVARIANT_SPLIT), SPLIT_GRAIN)


@step
def _key_cost(plan: PlannerArgs, costs: Costs, rows: int) -> int:
    return rows * (plan.channels * costs.gemm + costs.score) + plan.channels * costs.fetch


@step
def row_count(block: RowBlock) -> int:
    return block.heads * (block.row_stop - block.row_start)


@step
def cost_of(block: RowBlock, keys: int) -> int:
    """Return the picoseconds that a block takes over so many keys."""
    return block.fixed_cost + keys * block.key_cost


@step
def cut_frames(plan: PlannerArgs) -> None:
    """Cut blocks whose rows all see the same part of each frame, and number their keys without the rest.

    The kernels then see one unbroken run of keys, and mask nothing.
    """
    frames = plan.frames
    for index in range(plan.batch):
        sequence = plan.sequences[index]
        for head in range(plan.kv_heads if has_blocks(plan, sequence) else 0):
            start = 0
            while start < sequence.queries.length:
                stop, first_block = _end_of_run(frames, start, sequence.queries.length), plan.block_count
                add_prefill_blocks(plan, index, head, start * plan.group, stop * plan.group)
                first, unseen = _view_of_frames(frames, start)
                for at in range(first_block, plan.block_count):
                    block = plan.blocks[at]
                    block.first_in_frame, block.unseen_in_frame = first, unseen
                    block.key_start, block.key_stop = 0, sequence.keys.length - frames.key_frames * unseen
                start = stop


@step
def token_of(frames: FramesRecord, block: RowBlock, key: int, stop: int) -> tuple[int, int]:
    """Return which token a key of the block is, and how many keys before `stop` follow it without a gap."""
    seen = frames.length - block.unseen_in_frame
    if not block.unseen_in_frame or key >= frames.key_frames * seen:
        return key + frames.key_frames * block.unseen_in_frame, stop - key
    return key // seen * frames.length + block.first_in_frame + key % seen, min(stop - key, seen - key % seen)


@step
def _view_of_frames(frames: FramesRecord, position: int) -> tuple[int, int]:
    """Return the first key that a query sees in each frame, and how many it does not see."""
    if position >= frames.query_frames * frames.length:
        return 0, 0
    tile = position % frames.length // frames.tile
    first = max(tile - frames.before, 0) * frames.tile
    end = min((tile + frames.after + 1) * frames.tile, frames.length)
    return first, frames.length - max(end - first, 0)


@step
def _end_of_run(frames: FramesRecord, start: int, length: int) -> int:
    """Return the first position after `start` that sees other keys."""
    (first, unseen), position = _view_of_frames(frames, start), start
    while position < frames.query_frames * frames.length:
        position += min(frames.tile, frames.length - position % frames.length)
        next_first, next_unseen = _view_of_frames(frames, position)
        if next_first != first or next_unseen != unseen:
            return position
    return length


@step
def cut_prefixes(plan: PlannerArgs) -> None:
    """Cut each shared prefix as a sequence whose queries are those of all who chose it, so that it is read once."""
    _gather_members(plan)
    for index in range(plan.batch, plan.batch + plan.prefixes):
        first_block = plan.block_count
        if plan.sequences[index].queries.length:
            _cut_sequence(plan, index)
        for at in range(first_block, plan.block_count):
            _find_prefix_keys(plan, plan.blocks[at])


@step
def _gather_members(plan: PlannerArgs) -> None:
    """Sort the sequences by their prefix, with a counting sort."""
    prefixes, start = plan.sequences + plan.batch, 0
    for index in range(plan.prefixes):
        prefix = prefixes[index]
        prefix.segment, prefix.keys.length = plan.listed + index, entry(plan.prefix_lengths, index, 0)
        prefix.keys.start = prefix.queries.length = 0
    for index in range(plan.batch):
        if plan.sequences[index].shared_keys:
            prefixes[entry(plan.chosen_prefix, index, 0)].queries.length += 1
    for index in range(plan.prefixes):
        start += prefixes[index].queries.length
        prefixes[index].queries.start = start
    for index in range(plan.batch - 1, -1, -1):
        if plan.sequences[index].shared_keys:
            members = prefixes[entry(plan.chosen_prefix, index, 0)].queries
            members.start -= 1
            plan.members[members.start] = index


@step
def _find_prefix_keys(plan: PlannerArgs, block: RowBlock) -> None:
    prefix, first, end = plan.sequences[block.sequence], 0, 0
    for position in range(block.row_start // plan.group, (block.row_stop - 1) // plan.group + 1):
        member = sequence_of(plan, plan.members[prefix.queries.start + position], block.head)
        seen_first, seen_end = visible_keys(plan, member, 0)
        first, end = hull(first, end, seen_first, seen_end)
    block.key_start, block.key_stop = min(first, prefix.keys.length), min(end, prefix.keys.length)
