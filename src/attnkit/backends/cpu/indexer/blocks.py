"""Cuts a call into blocks of queries, and the costly blocks into KV splits.

No cut changes a bit of any score, so they may follow the thread count and the rest of the batch.
"""

from attnkit.backends.cpu.indexer.records import MAX_TILE_KEYS, IndexerArgs, QueryBlock
from attnkit.backends.cpu.indexer.selection import SPARE_SCORES
from attnkit.backends.cpu.planner.records import SequenceRecord
from attnkit.backends.cpu.planner.sequences import hull, read_sequences, visible_keys
from attnkit.runtime.instructions import ceil_div, round_up
from attnkit.runtime.language import step

_BLOCK_SCORES = 1 << 20
_LEAST_LINES, _LEAST_QUERIES = 32, 8
"""A block has at most so many scores, but grows until it has either of these, or packing keys would take its time."""
_BLOCKS_PER_WORKER, _SPLITS_PER_WORKER = 4, 16
_LEAST_SPLIT_KEYS = 4 * MAX_TILE_KEYS
# Costs count the multiplications of 16 channels of a head by a key, or what takes as long.
_PACKING_HEADS, _ENTRY_COST = 12, 16
_LEAST_SHARED_COST = 1 << 17  # waking the team costs more than it saves below this


@step
def plan_blocks(args: IndexerArgs) -> None:
    plan = args.plan
    plan.valid = read_sequences(plan)
    args.block_count = args.own_scores = args.shared_score_count = args.most_keys = plan.workers_arrived[0] = 0
    total = 0
    for index in range(plan.batch if plan.valid else 0):
        sequence = plan.sequences[index]
        queries = _queries_in_block(args, sequence)
        for position in range(0, sequence.queries.capacity, queries):
            block = args.blocks[args.block_count]
            _describe(args, block, sequence, position, min(queries, sequence.queries.capacity - position))
            total += _cost(args, block)
            args.block_count += 1
    if total < _LEAST_SHARED_COST:
        plan.workers = 1
    for index in range(args.block_count):
        _split(args, args.blocks[index], total // plan.workers)


@step
def _queries_in_block(args: IndexerArgs, sequence: SequenceRecord) -> int:
    keys = min(sequence.keys.length, args.plan.left + args.plan.right + args.block_queries)
    least = min(ceil_div(_LEAST_LINES, args.heads), _LEAST_QUERIES)
    return min(max(_BLOCK_SCORES // max(keys, 1), least), args.block_queries)


@step
def _describe(args: IndexerArgs, block: QueryBlock, sequence: SequenceRecord, position: int, queries: int) -> None:
    block.sequence, block.position, block.queries = sequence.index, position, queries
    block.in_use = min(max(sequence.queries.length - position, 0), queries)
    start, stop = 0, 0
    for query in range(block.in_use):
        first, end = visible_keys(args.plan, sequence, position + query)
        start, stop = hull(start, stop, first, end)
    block.key_start, block.key_stop = start, stop
    block.pitch = round_up(stop - start, MAX_TILE_KEYS) + SPARE_SCORES
    block.claims[0] = block.splits_done[0] = 0


@step
def _cost(args: IndexerArgs, block: QueryBlock) -> int:
    per_key = (block.in_use * args.heads + _PACKING_HEADS) * ceil_div(args.q.channels, 16)
    return per_key * (block.key_stop - block.key_start) + block.queries * args.indices.channels * _ENTRY_COST


@step
def _split(args: IndexerArgs, block: QueryBlock, share: int) -> None:
    """Split a block that is a large part of a worker's `share`. So few are, that their scores take little memory."""
    keys, cost, splits = block.key_stop - block.key_start, _cost(args, block), 1
    if args.plan.workers > 1 and cost > share // _BLOCKS_PER_WORKER:
        splits = ceil_div(cost, share // _SPLITS_PER_WORKER + 1)
    block.split_keys = max(round_up(ceil_div(keys, max(splits, 1)), MAX_TILE_KEYS), _LEAST_SPLIT_KEYS)
    block.splits = max(ceil_div(keys, block.split_keys), 1)
    args.most_keys = max(args.most_keys, keys)
    if block.splits == 1:
        args.own_scores = max(args.own_scores, block.in_use * block.pitch)
    else:
        block.first_score = args.shared_score_count
        args.shared_score_count += block.in_use * block.pitch
