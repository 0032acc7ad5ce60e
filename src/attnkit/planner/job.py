"""Setting up a planning job for a problem, and running it."""

from attnkit.planner.assign import assign
from attnkit.planner.blocks import cut_blocks
from attnkit.planner.records import Block, Costs, Job, Piece, Sequence
from attnkit.planner.sequences import read_sequences
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem
from attnkit.problem.element import Element
from attnkit.runtime.language import step
from attnkit.runtime.record import pointer_to
from attnkit.runtime.scratch import Scratch
from attnkit.runtime.strided import Bindings

_WIDE = Costs(call=500_000_000, row=400_000, product=24_000, score=400_000, fetch=150_000)
_NARROW = Costs(call=200_000_000, row=400_000, product=32_000, score=400_000, fetch=60_000)
_LEAST_SHARED_COST = 20_000_000  # picoseconds; waking the team costs more than it saves below this
_SECTION_BYTES = 16 << 20  # half of a common last-level cache


@step
def plan(job: Job) -> None:
    job.valid = read_sequences(job)
    if job.valid:
        cut_blocks(job)
        assign(job)
        job.workers_arrived[0] = job.sequences_padded[0] = 0


def describe(job: Job, problem: AttentionProblem, bindings: Bindings) -> None:
    """Fill in all that calls of one problem share."""
    storage, scores, visibility = problem.storage, problem.scores, problem.visibility
    job.batch, job.kv_heads, job.group = problem.batch, storage.k.shape.head, problem.group
    job.channels = storage.k.channels + storage.v.channels
    job.query_bytes, job.key_bytes = job.channels * storage.q.element.size, job.channels * storage.k.element.size
    job.row_order, job.batch_invariant = problem.schedule.row_order, problem.schedule.batch_invariant
    job.left, job.right = visibility.left, visibility.right
    bindings.describe(job.key_ranges, visibility.key_ranges)
    for extents, given in ((job.queries, storage.queries), (job.keys, storage.keys)):
        extents.capacity = given.capacity
        bindings.describe(extents.starts, given.starts)
        bindings.describe(extents.lengths, given.lengths)
    dense = [view for view in (scores.bias, scores.hidden) if view]
    per_row = [view for view in (*dense, visibility.key_ranges) if view and view.shape.token != 1]
    job.queries.limit = min([MAX_LENGTH, *(view.shape.token for view in per_row)])
    job.keys.limit = min([MAX_LENGTH, *(view.channels for view in dense)])
    if storage.block_table:
        bindings.describe(job.block_table, storage.block_table)
        job.pages, job.page_size = storage.k.shape.outer, storage.k.shape.token

    job.least_shared_cost, job.section_bytes = _LEAST_SHARED_COST, _SECTION_BYTES
    job.block_rows = 256 if max(storage.k.channels, storage.v.channels) <= 256 else 128
    job.wide, job.narrow = _WIDE, _NARROW


class Tables:
    """Lays out the planner's results in scratch memory."""

    def __init__(self, job: Job, problem: AttentionProblem) -> None:
        queries = problem.storage.queries
        tokens = queries.capacity * (1 if queries.starts else job.batch)
        # Every run of rows ends in one short block, and only heads that fill a block get a run of their own.
        blocks = job.kv_heads * (job.batch + 2 * (tokens * job.group // job.block_rows))
        self._blocks_at = job.batch * Sequence.size
        self._loads_at = self._blocks_at + blocks * Block.size
        self._piece_bytes = blocks * Piece.size

    def attach(self, job: Job, workers: int, scratch: Scratch) -> None:
        pieces_at = self._loads_at + workers * Element.INT64.size
        start = scratch.reserve(pieces_at + self._piece_bytes + workers * Piece.size)
        job.workers = workers
        job.sequences, job.blocks = pointer_to(start), pointer_to(start + self._blocks_at)
        job.loads, job.pieces = pointer_to(start + self._loads_at), pointer_to(start + pieces_at)
