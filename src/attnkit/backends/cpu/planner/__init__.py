"""The CPU's planner: it cuts an attention call into work tiles, and deals them out to the workers.

    read_sequences    reads and checks the call's lengths and block table                          (sequences.py)
    cut_blocks        packs each KV head's query heads into rows, and cuts those into row blocks   (blocks.py)
    survey_block      finds what a block map leaves of a row block                                 (block_map.py)
    cut_lists         cuts them instead if each query has a list of keys                           (key_lists.py)
    assign_tiles      gives each worker work tiles: a row block by a run of its keys               (assign.py)

Callers change lengths in place, so it runs for every call, as compiled code.
"""

from attnkit.backends.cpu.planner import records
from attnkit.backends.cpu.planner.assign import assign_tiles
from attnkit.backends.cpu.planner.block_map import make_block_map
from attnkit.backends.cpu.planner.blocks import BLOCK_ROWS, LARGE_HEAD, cut_blocks, cut_frames, cut_prefixes
from attnkit.backends.cpu.planner.key_lists import cut_lists, read_lists
from attnkit.backends.cpu.planner.records import Costs, KernelKind, PlannerArgs
from attnkit.backends.cpu.planner.sequences import read_sequences
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem, RowOrder
from attnkit.problem.lengths import key_limits, query_limits
from attnkit.problem.recipe import Sizes, Tuning
from attnkit.problem.view import Element
from attnkit.runtime.language import Target, Variant, step
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Scratch

# As `benchmarks/fit_costs.py` printed them on Zen 2 with AVX2.
COSTS = {
    KernelKind.PREFILL: Costs(call=553_000_000, row=459_000, gemm=19_100, score=480_000, fetch=185_000),
    KernelKind.DECODE: Costs(call=336_000_000, row=479_000, gemm=22_900, score=1_220_000, fetch=103_000),
}
_INT_BYTES = Element.INT64.size
_WORKER_BYTES = records.WorkTile.size + _INT_BYTES
_LEAST_SHARED_COST = 30_000_000  # picoseconds; waking the team costs more than it saves below this
_SECTION_BYTES = 16 << 20  # half of a common last-level cache


@step
def _begin(plan: PlannerArgs) -> bool:
    plan.valid = read_sequences(plan)
    plan.block_count = plan.kernels = plan.workers_arrived[0] = plan.sequences_padded[0] = 0
    return plan.valid != 0


# Four planners, so that a call compiles only the way of cutting that it needs.


@step
def plan_blocks(plan: PlannerArgs) -> None:
    if _begin(plan):
        make_block_map(plan)
        cut_blocks(plan)
        assign_tiles(plan)


@step
def _plan_frames(plan: PlannerArgs) -> None:
    if _begin(plan):
        cut_frames(plan)
        assign_tiles(plan)


@step
def _plan_lists(plan: PlannerArgs) -> None:
    if _begin(plan):
        read_lists(plan)
    if plan.valid:
        cut_lists(plan)
        assign_tiles(plan)


@step
def _plan_prefixes(plan: PlannerArgs) -> None:
    if _begin(plan):
        cut_prefixes(plan)
        assign_tiles(plan)
        plan.sequences_padded[0] = plan.batch  # the next pass does that


def planners(problem: AttentionProblem) -> list[Variant]:
    """Return the planner of each pass over the keys. One pass must be carried out before the next is planned."""
    visibility = problem.visibility
    own = _plan_lists if visibility.key_indices else _plan_frames if visibility.frames else plan_blocks
    return [Variant(planner, Target()) for planner in ([_plan_prefixes, own] if problem.storage.prefixes else [own])]


def describe_sizes(plan: PlannerArgs, batch: int, sizes: Sizes) -> None:
    plan.batch, plan.kv_heads, plan.group = batch, sizes.num_kv_heads, sizes.num_heads // sizes.num_kv_heads
    plan.channels = sizes.head_dim + sizes.head_dim_v
    plan.left, plan.right, plan.top_left = sizes.left_reach, sizes.right_reach, sizes.top_left
    plan.least_shared_cost, plan.section_bytes = _LEAST_SHARED_COST, _SECTION_BYTES
    plan.block_rows = BLOCK_ROWS // (2 if max(sizes.head_dim, sizes.head_dim_v) > LARGE_HEAD else 1)
    plan.prefill, plan.decode = COSTS[KernelKind.PREFILL], COSTS[KernelKind.DECODE]


def tune(plan: PlannerArgs, tuning: Tuning) -> None:
    plan.workers, plan.row_order, plan.query_bits, plan.key_bits = tuning


def describe_plan(plan: PlannerArgs, problem: AttentionProblem, bindings: Bindings) -> None:
    """Fill in all that the calls of one problem share."""
    storage, schedule = problem.storage, problem.schedule
    describe_sizes(plan, problem.batch, Sizes.of(problem))
    bits = (8 * view.element.size // view.element.per_item for view in (storage.q, storage.k))
    tune(plan, Tuning(1, schedule.row_order, *bits))
    plan.batch_invariant = schedule.batch_invariant
    plan.keys_in_order = bool(problem.integers and problem.integers.prob_steps)
    plan.frames = records.FramesRecord(*problem.visibility.frames or ())
    bindings.describe(plan.recipe, schedule.recipe)
    bindings.describe(plan.key_ranges, problem.visibility.key_ranges)
    if lists := problem.visibility.key_indices:
        bindings.describe(plan.lists.given, lists)
        plan.lists.heads, plan.lists.queries = lists.shape.head, lists.shape.outer * lists.shape.token
        plan.row_order = RowOrder.POSITION_MAJOR  # only the heads of one query share keys
    for side, limits in (("queries", query_limits), ("keys", key_limits)):
        extents, given = getattr(plan, side), getattr(storage, side)
        extents.capacity = given.capacity
        extents.limit = min([MAX_LENGTH, *(limit.tokens for limit in limits(problem))])
        bindings.describe(extents.starts, given.starts)
        bindings.describe(extents.lengths, given.lengths)
    if storage.block_table:
        bindings.describe(plan.block_table, storage.block_table)
        plan.pages, plan.page_size = storage.k.shape.outer, storage.k.shape.token
    plan.listed = len(storage.listed)
    if storage.prefixes:
        plan.prefixes = len(storage.prefixes.segments)
        bindings.describe(plan.prefix_lengths, storage.prefixes.lengths)
        bindings.describe(plan.chosen_prefix, storage.prefixes.chosen)
    if storage.keys.lengths and storage.keys.lengths.shape.head > 1:
        plan.head_step = plan.batch + plan.prefixes


class PlanTables:
    """Lays out the planner's results in scratch memory, for up to `queries` in all."""

    def __init__(self, plan: PlannerArgs, queries: int) -> None:
        # Every run of rows ends in one short block, and only heads that fill a block get a run of their own.
        frames = plan.frames
        runs = plan.batch * (1 + (frames.length and frames.query_frames * -(-frames.length // frames.tile)))
        runs = queries if plan.lists.heads else min(runs, max(queries, plan.batch))
        self.rows, block_rows = queries * plan.group * plan.kv_heads, min(plan.block_rows, BLOCK_ROWS)
        self.most_blocks = blocks = plan.kv_heads * (runs + 2 * (queries * plan.group // block_rows))
        members_at = (
            (plan.batch + plan.prefixes) * (plan.kv_heads if plan.head_step else 1) * records.SequenceRecord.size
        )
        blocks_at = members_at + plan.batch * _INT_BYTES
        tiles_at = blocks_at + blocks * records.RowBlock.size
        self._offsets = {"sequences": 0, "members": members_at, "blocks": blocks_at, "tiles": tiles_at}
        self._bytes = tiles_at + blocks * records.WorkTile.size
        self._attached = 0, 0

    def attach(self, plan: PlannerArgs, scratch: Scratch) -> None:
        """Point the planner's tables at the scratch memory. Each worker adds a work tile, and has a load."""
        workers = plan.workers
        start = scratch.reserve(self._bytes + workers * _WORKER_BYTES)
        if self._attached != (start, workers):
            for name, offset in (self._offsets | {"loads": self._bytes + workers * records.WorkTile.size}).items():
                setattr(plan, name, start + offset)
            self._attached = start, workers
