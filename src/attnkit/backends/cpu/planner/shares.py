"""The plan of the backward pass: the rows of all KV heads, end to end, cut into shares of equal cost.

A *pair* is one KV head of one sequence. Its dK and dV are sums over its rows, so a cut inside a pair leaves partial
results, in shared memory. The cuts depend on the call and the number of shares, never on timing.
"""

from attnkit.backends.cpu.planner.block_map import make_block_map
from attnkit.backends.cpu.planner.key_lists import list_of
from attnkit.backends.cpu.planner.records import FULL_DENSITY, PlannerArgs, RowBlock, SequenceRecord
from attnkit.backends.cpu.planner.sequences import keys_of_rows, read_sequences
from attnkit.runtime.instructions import invoke, local
from attnkit.runtime.language import step
from attnkit.runtime.record import Counter, Ints, Record
from attnkit.runtime.values import Pointer

_ROW_GRAIN = 16
_FIXED_KEYS = 24  # costs are counted in keys by 16 rows. Packing and writing 16 rows costs as much as this many
_LEAST_SHARED_COST = 40_000  # times the channels: some 30 microseconds
_UNCUT_PAIRS = 16  # a pair stays whole if so many of them fit in a share


class Cut(Record):
    """Where a share begins. The other fields matter only if that is inside a pair."""

    pair: int
    row: int
    partial: int
    """The index of the partial result that begins here. The one that ends here has the index before."""
    leader: int
    """The first cut inside this pair, which counts for them all."""
    partials: int
    partials_done: Counter
    """How many partial results the pair has, and how many are finished."""


class SharePlan(Record):
    plan: PlannerArgs
    """Its sequences and its mask are used, but not its row blocks or work tiles."""
    heads_first: int
    """Whether the pairs are in order of head and then sequence, rather than the reverse."""
    most_shares: int
    costs: Ints
    """The cost of each pair, as [sequence][KV head]."""
    cuts: Pointer[Cut]
    shares: int
    partials: int
    longest: int
    """The most keys in a sequence."""
    shares_claimed: Counter


@step
def plan_shares(shares: SharePlan) -> None:
    plan = shares.plan
    plan.valid = read_sequences(plan)
    if plan.valid and plan.lists.heads:
        invoke(plan.lists.read, plan)
    if not plan.valid:
        return
    make_block_map(plan)
    total = shares.longest = shares.shares = shares.partials = shares.shares_claimed[0] = plan.workers_arrived[0] = 0
    for index in range(plan.batch):
        sequence = plan.sequences[index]
        shares.longest, cost = max(shares.longest, sequence.keys.length), 0
        for head in range(plan.kv_heads):
            if head == 0 or plan.block_map.tiles.head_stride:
                cost = _FIXED_KEYS + sequence.keys.length // 2
                for row in range(0, sequence.queries.length * plan.group, _ROW_GRAIN):
                    cost += _cost_of_rows(plan, sequence, head, row)
            shares.costs[index * plan.kv_heads + head], total = cost, total + cost
    wanted = shares.most_shares if total * plan.channels >= _LEAST_SHARED_COST else 1
    each, done, pairs = total // wanted, 0, plan.batch * plan.kv_heads
    for pair in range(pairs):
        index, head = unpack_pair(shares, pair)
        sequence, cost = plan.sequences[index], shares.costs[index * plan.kv_heads + head]
        if shares.shares < wanted and done + cost // 2 > shares.shares * each and _stays_whole(plan, cost, each):
            _add_cut(shares, pair, 0)
        elif shares.shares < wanted and done + cost > shares.shares * each and not _stays_whole(plan, cost, each):
            reached = done
            for row in range(0, max(sequence.queries.length * plan.group, 1), _ROW_GRAIN):
                if shares.shares < wanted and reached >= shares.shares * each:
                    _add_cut(shares, pair, row)
                reached += _cost_of_rows(plan, sequence, head, row)
        done += cost
    shares.cuts[shares.shares].pair, shares.cuts[shares.shares].row = pairs, 0


@step
def _stays_whole(plan: PlannerArgs, cost: int, share: int) -> bool:
    return plan.batch_invariant != 0 or cost * _UNCUT_PAIRS <= share


@step
def _cost_of_rows(plan: PlannerArgs, sequence: SequenceRecord, head: int, row: int) -> int:
    stop = min(row + _ROW_GRAIN, sequence.queries.length * plan.group)
    if plan.lists.heads and row < stop:  # each query has a vector of rows to itself
        queries = (stop - 1) // plan.group + 1 - row // plan.group
        return queries * (_FIXED_KEYS + list_of(plan, sequence, head, row // plan.group).count)
    first, end = keys_of_rows(plan, sequence, row, stop) if row < stop else (0, 0)
    if not plan.block_map.tiles.address or first >= end:
        return _FIXED_KEYS + end - first
    block = local(RowBlock)
    block.sequence, block.head, block.heads, block.row_start, block.row_stop = sequence.index, head, 1, row, stop
    block.key_start, block.key_stop = first, end
    invoke(plan.block_map.survey, plan, block)
    return _FIXED_KEYS + (block.key_stop - block.key_start) * block.density // FULL_DENSITY


@step
def _add_cut(shares: SharePlan, pair: int, row: int) -> None:
    index = shares.shares
    cut = shares.cuts[index]
    cut.pair, cut.row, cut.leader, cut.partials, cut.partials_done[0] = pair, row, index, 1, 0
    shares.shares += 1
    if row:
        before = shares.cuts[index - 1]
        if before.pair == pair and before.row:
            cut.leader = before.leader
        else:
            shares.partials += 1
        cut.partial = shares.partials
        shares.partials += 1
        shares.cuts[cut.leader].partials += 1


@step
def unpack_pair(shares: SharePlan, pair: int) -> tuple[int, int]:
    """Return a pair's sequence and KV head."""
    if shares.heads_first:
        return pair % shares.plan.batch, pair // shares.plan.batch
    return pair // shares.plan.kv_heads, pair % shares.plan.kv_heads
