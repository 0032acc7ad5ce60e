"""Section stream-K: each worker takes one stretch of each section's blocks, and the last section evens them out.

Sections keep what the workers read at one time within the shared cache. Nothing waits between them, so what one
leaves uneven carries over. Only the last cuts a block between workers.
"""

from attnkit.backends.cpu.planner.blocks import KEY_GRAIN, MAX_DECODE_ROWS, MOST_SPLITS, SPLIT_GRAIN, cost_of, row_count
from attnkit.backends.cpu.planner.records import PlannerArgs, RowBlock
from attnkit.runtime.instructions import ceil_div, round_up
from attnkit.runtime.language import step

_LEAST_BLOCKS_EACH = 4  # a section gives each worker this many of the dearest block, so the last can even out the rest
_SPLITS_EACH = 16  # a KV split costs at least this fraction of a worker's load
_FIXED_COSTS_IN_SPLIT = 32  # each KV split pays its block's fixed cost again
_NO_ROOM = -1  # not 0: a block whose rows see no key must still be written, and takes time


@step
def assign_tiles(plan: PlannerArgs) -> None:
    total, dearest = 0, 0
    for index in range(plan.block_count):
        block = plan.blocks[index]
        block.partials = block.partials_done[0] = 0
        total, dearest = total + _whole_cost(block), max(dearest, _whole_cost(block))
    if total < plan.least_shared_cost:
        plan.workers = 1
    plan.tile_count = plan.partials = plan.partial_rows = 0
    for worker in range(plan.workers):
        plan.loads[worker] = 0
    if plan.workers > 1 and not (plan.batch_invariant or plan.keys_in_order):
        for index in range(plan.block_count):
            _split_keys(plan.blocks[index], total // (_SPLITS_EACH * plan.workers))

    least = _LEAST_BLOCKS_EACH * plan.workers * dearest
    first, cost, held = 0, 0, 0
    for index in range(plan.block_count):
        block = plan.blocks[index]
        if block.row_start == 0:
            shared = _shared_bytes(plan, block)
            if held + shared > plan.section_bytes and least <= cost <= total - least:
                _deal(plan, first, index, cost)
                first, cost, held, total = index, 0, 0, total - cost
            held += shared
        cost += _whole_cost(block)
    _deal(plan, first, plan.block_count, cost)


@step
def _whole_cost(block: RowBlock) -> int:
    return cost_of(block, block.key_stop - block.key_start)


@step
def _split_keys(block: RowBlock, least_cost: int) -> None:
    """Cut a long decode into KV splits, so that a thread that wakes late or runs slowly can be helped out."""
    cost = max(max(least_cost, _FIXED_COSTS_IN_SPLIT * block.fixed_cost), _whole_cost(block) // MOST_SPLITS)
    if row_count(block) <= MAX_DECODE_ROWS and _whole_cost(block) > 2 * cost:
        block.split_keys = round_up(ceil_div(cost, block.key_cost), SPLIT_GRAIN)


@step
def _shared_bytes(plan: PlannerArgs, block: RowBlock) -> int:
    """Return the memory of the KV head that starts with this block, if further blocks will read it again."""
    sequence = plan.sequences[block.sequence]
    rows = sequence.queries.length * plan.group
    bits = plan.channels * (rows * plan.query_bits + sequence.keys.length * plan.key_bits)
    return bits // 8 if block.row_stop < rows else 0


@step
def _deal(plan: PlannerArgs, index: int, stop: int, cost: int) -> None:
    """Give out the blocks from `index` to `stop`, whose cost is `cost`."""
    for worker in range(plan.workers):
        cost += plan.loads[worker]
    may_split = stop == plan.block_count and not plan.keys_in_order
    done = 0  # keys of the block at `index` that earlier workers took
    for worker in range(plan.workers):
        # Each cut still to come will add a work tile, with a fixed cost of its own.
        cuts = plan.workers - worker - 1 if may_split and index < stop else 0
        share = (cost + (cuts * plan.blocks[index].fixed_cost if cuts else 0)) // (plan.workers - worker)
        while index < stop:
            block = plan.blocks[index]
            rest = keys = block.key_stop - block.key_start - done
            if worker < plan.workers - 1:
                keys = _keys_that_fit(plan, block, rest, share - plan.loads[worker], may_split)
            if keys == _NO_ROOM:
                break
            _add_tile(plan, index, worker, done, keys)
            if keys < rest:
                done, cost = done + keys, cost + block.fixed_cost
                break
            index, done = index + 1, 0
        cost -= plan.loads[worker]


@step
def _keys_that_fit(plan: PlannerArgs, block: RowBlock, rest: int, room: int, may_split: bool) -> int:
    """Return how many of a block's `rest` keys come nearest to filling `room`."""
    if cost_of(block, rest) <= room:
        return rest
    grain = block.split_keys if plan.batch_invariant else KEY_GRAIN
    if not may_split or rest <= grain:
        return rest if cost_of(block, rest) <= 2 * room else _NO_ROOM
    keys = (max(room - block.fixed_cost, 0) // block.key_cost + grain // 2) // grain * grain
    if (rest - keys) * block.key_cost < block.fixed_cost:  # too few for a work tile of their own
        return rest
    return keys if keys * block.key_cost >= max(block.fixed_cost, 1) else _NO_ROOM


@step
def _add_tile(plan: PlannerArgs, index: int, worker: int, done: int, keys: int) -> None:
    block, tile = plan.blocks[index], plan.tiles[plan.tile_count]
    tile.block, tile.worker, tile.first_partial = index, worker, plan.partials
    tile.key_start, tile.key_stop = block.key_start + done, block.key_start + done + keys
    tile.tasks, tile.claims[0] = 1, 0
    plan.tile_count += 1
    plan.loads[worker] += cost_of(block, keys)
    if keys < block.key_stop - block.key_start or (keys > block.split_keys and not plan.batch_invariant):
        if done == 0:
            block.first_partial = plan.partials
        tile.tasks = ceil_div(keys, block.split_keys)
        block.partials += tile.tasks
        plan.partials += tile.tasks
        plan.partial_rows = max(plan.partial_rows, row_count(block))
