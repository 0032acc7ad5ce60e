"""Section stream-K: each worker takes one stretch of each section's blocks, and the last section evens them out.

Sections keep what the workers read at one time within the shared cache. Nothing waits between them, so what one
leaves uneven carries over. Only the last splits a block between workers.
"""

from attnkit.backends.cpu.planner.blocks import KEY_GRAIN, MOST_PARTS, NARROW_ROWS, PART_GRAIN, cost_of, row_count
from attnkit.backends.cpu.planner.records import Block, Job
from attnkit.runtime.instructions import ceil_div, round_up
from attnkit.runtime.language import step

_LEAST_BLOCKS_EACH = 4  # a section gives each worker this many of the dearest block, so the last can even out the rest
_PARTS_EACH = 16  # a part costs at least this fraction of a worker's load
_FIXED_COSTS_IN_PART = 32  # each part pays its block's fixed cost again
_NO_ROOM = -1  # not 0: a block whose rows see no key must still be written, and takes time


@step
def assign(job: Job) -> None:
    total, dearest = 0, 0
    for index in range(job.block_count):
        block = job.blocks[index]
        block.slots = block.filled_slots[0] = 0
        total, dearest = total + _whole_cost(block), max(dearest, _whole_cost(block))
    if total < job.least_shared_cost:
        job.workers = 1
    job.piece_count = job.slots = job.slot_rows = 0
    for worker in range(job.workers):
        job.loads[worker] = 0
    if job.workers > 1 and not (job.batch_invariant or job.keys_in_order):
        for index in range(job.block_count):
            _cut_into_parts(job.blocks[index], total // (_PARTS_EACH * job.workers))

    least = _LEAST_BLOCKS_EACH * job.workers * dearest
    first, cost, held = 0, 0, 0
    for index in range(job.block_count):
        block = job.blocks[index]
        if block.row_start == 0:
            shared = _shared_bytes(job, block)
            if held + shared > job.section_bytes and least <= cost <= total - least:
                _deal(job, first, index, cost)
                first, cost, held, total = index, 0, 0, total - cost
            held += shared
        cost += _whole_cost(block)
    _deal(job, first, job.block_count, cost)


@step
def _whole_cost(block: Block) -> int:
    return cost_of(block, block.key_stop - block.key_start)


@step
def _cut_into_parts(block: Block, least_cost: int) -> None:
    """A decode has few blocks, and long ones. In parts, a thread that wakes late or runs slowly can be helped out."""
    cost = max(max(least_cost, _FIXED_COSTS_IN_PART * block.fixed_cost), _whole_cost(block) // MOST_PARTS)
    if row_count(block) <= NARROW_ROWS and _whole_cost(block) > 2 * cost:
        block.part_keys = round_up(ceil_div(cost, block.key_cost), PART_GRAIN)


@step
def _shared_bytes(job: Job, block: Block) -> int:
    """The memory of the KV head that starts with this block, if further blocks will read it again."""
    sequence = job.sequences[block.sequence]
    rows = sequence.queries.length * job.group
    bits = job.channels * (rows * job.query_bits + sequence.keys.length * job.key_bits)
    return bits // 8 if block.row_stop < rows else 0


@step
def _deal(job: Job, index: int, stop: int, cost: int) -> None:
    """Give out the blocks from `index` to `stop`, whose cost is `cost`."""
    for worker in range(job.workers):
        cost += job.loads[worker]
    may_split = stop == job.block_count and not job.keys_in_order
    done = 0  # keys of the block at `index` that earlier workers took
    for worker in range(job.workers):
        # Each cut still to come will add a piece, with a fixed cost of its own.
        cuts = job.workers - worker - 1 if may_split and index < stop else 0
        share = (cost + (cuts * job.blocks[index].fixed_cost if cuts else 0)) // (job.workers - worker)
        while index < stop:
            block = job.blocks[index]
            rest = keys = block.key_stop - block.key_start - done
            if worker < job.workers - 1:
                keys = _keys_that_fit(job, block, rest, share - job.loads[worker], may_split)
            if keys == _NO_ROOM:
                break
            _add_piece(job, index, worker, done, keys)
            if keys < rest:
                done, cost = done + keys, cost + block.fixed_cost
                break
            index, done = index + 1, 0
        cost -= job.loads[worker]


@step
def _keys_that_fit(job: Job, block: Block, rest: int, room: int, may_split: bool) -> int:
    """How many of a block's `rest` keys come nearest to filling `room`."""
    if cost_of(block, rest) <= room:
        return rest
    grain = block.part_keys if job.batch_invariant else KEY_GRAIN
    if not may_split or rest <= grain:
        return rest if cost_of(block, rest) <= 2 * room else _NO_ROOM
    keys = (max(room - block.fixed_cost, 0) // block.key_cost + grain // 2) // grain * grain
    if (rest - keys) * block.key_cost < block.fixed_cost:  # too few for a piece of their own
        return rest
    return keys if keys * block.key_cost >= max(block.fixed_cost, 1) else _NO_ROOM


@step
def _add_piece(job: Job, index: int, worker: int, done: int, keys: int) -> None:
    block, piece = job.blocks[index], job.pieces[job.piece_count]
    piece.block, piece.worker, piece.slot = index, worker, job.slots
    piece.key_start, piece.key_stop = block.key_start + done, block.key_start + done + keys
    piece.shares, piece.claims[0] = 1, 0
    job.piece_count += 1
    job.loads[worker] += cost_of(block, keys)
    if keys < block.key_stop - block.key_start or (keys > block.part_keys and not job.batch_invariant):
        if done == 0:
            block.first_slot = job.slots
        piece.shares = ceil_div(keys, block.part_keys)
        block.slots += piece.shares
        job.slots += piece.shares
        job.slot_rows = max(job.slot_rows, row_count(block))
