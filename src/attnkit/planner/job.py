"""Setting up a planning job for a problem, and running it."""

from attnkit.planner.assign import assign
from attnkit.planner.blocks import LARGE_HEAD, MAX_BLOCK_ROWS, cut_blocks
from attnkit.planner.costs import COSTS
from attnkit.planner.records import Block, Engine, Job, Piece, Sequence
from attnkit.planner.sequences import read_sequences
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem
from attnkit.problem.element import Element
from attnkit.problem.lengths import key_limits, query_limits
from attnkit.problem.recipe import Sizes, Tuning
from attnkit.runtime.language import step
from attnkit.runtime.record import pointer_to
from attnkit.runtime.scratch import Scratch
from attnkit.runtime.strided import Bindings

_LOAD_BYTES = Element.INT64.size
_LEAST_SHARED_COST = 30_000_000  # picoseconds; waking the team costs more than it saves below this
_SECTION_BYTES = 16 << 20  # half of a common last-level cache


@step
def plan(job: Job) -> None:
    job.valid = read_sequences(job)
    if job.valid:
        cut_blocks(job)
        assign(job)
        job.workers_arrived[0] = job.sequences_padded[0] = 0


def describe_sizes(job: Job, batch: int, sizes: Sizes) -> None:
    job.batch, job.kv_heads, job.group = batch, sizes.num_kv_heads, sizes.num_heads // sizes.num_kv_heads
    job.channels = sizes.head_dim + sizes.head_dim_v
    job.left, job.right, job.top_left = sizes.left_reach, sizes.right_reach, sizes.top_left
    job.least_shared_cost, job.section_bytes = _LEAST_SHARED_COST, _SECTION_BYTES
    job.block_rows = MAX_BLOCK_ROWS // (2 if max(sizes.head_dim, sizes.head_dim_v) > LARGE_HEAD else 1)
    job.wide, job.narrow = COSTS[Engine.WIDE], COSTS[Engine.NARROW]


def tune(job: Job, tuning: Tuning) -> None:
    job.workers, job.row_order, job.query_bits, job.key_bits = tuning


def describe(job: Job, problem: AttentionProblem, bindings: Bindings) -> None:
    """Fill in all that calls of one problem share."""
    storage, schedule = problem.storage, problem.schedule
    describe_sizes(job, problem.batch, Sizes.of(problem))
    bits = (8 * view.element.size // view.element.per_item for view in (storage.q, storage.k))
    tune(job, Tuning(1, schedule.row_order, *bits))
    job.batch_invariant = schedule.batch_invariant
    bindings.describe(job.recipe, schedule.recipe)
    bindings.describe(job.key_ranges, problem.visibility.key_ranges)
    for extents, given, limits in ((job.queries, storage.queries, query_limits), (job.keys, storage.keys, key_limits)):
        extents.capacity = given.capacity
        extents.limit = min([MAX_LENGTH, *(limit.tokens for limit in limits(problem))])
        bindings.describe(extents.starts, given.starts)
        bindings.describe(extents.lengths, given.lengths)
    if storage.block_table:
        bindings.describe(job.block_table, storage.block_table)
        job.pages, job.page_size = storage.k.shape.outer, storage.k.shape.token


class Tables:
    """Lays out the planner's results in scratch memory, for up to `queries` in all."""

    def __init__(self, job: Job, queries: int) -> None:
        # Every run of rows ends in one short block, and only heads that fill a block get a run of their own.
        self.most_blocks = blocks = job.kv_heads * (job.batch + 2 * (queries * job.group // job.block_rows))
        self._blocks_at = job.batch * Sequence.size
        self._loads_at = self._blocks_at + blocks * Block.size
        self._piece_bytes = blocks * Piece.size

    def attach(self, job: Job, scratch: Scratch) -> None:
        workers = job.workers
        pieces_at = self._loads_at + workers * _LOAD_BYTES
        start = scratch.reserve(pieces_at + self._piece_bytes + workers * Piece.size)
        job.sequences, job.blocks = pointer_to(start), pointer_to(start + self._blocks_at)
        job.loads, job.pieces = pointer_to(start + self._loads_at), pointer_to(start + pieces_at)
