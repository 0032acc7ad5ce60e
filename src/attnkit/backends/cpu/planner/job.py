"""Setting up a planning job for a problem, and running it."""

from attnkit.backends.cpu.planner.assign import assign
from attnkit.backends.cpu.planner.blocks import LARGE_HEAD, MAX_BLOCK_ROWS, cut_blocks
from attnkit.backends.cpu.planner.costs import COSTS
from attnkit.backends.cpu.planner.frames import cut_frames
from attnkit.backends.cpu.planner.prefixes import cut_prefixes
from attnkit.backends.cpu.planner.records import Block, Engine, Frames, Job, Piece, Sequence
from attnkit.backends.cpu.planner.sequences import read_sequences
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem
from attnkit.problem.lengths import key_limits, query_limits
from attnkit.problem.recipe import Sizes, Tuning
from attnkit.problem.view import Element
from attnkit.runtime.kernel import Kernel, load
from attnkit.runtime.language import Target, step
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Scratch

_INT_BYTES = Element.INT64.size
_WORKER_BYTES = Piece.size + _INT_BYTES
_LEAST_SHARED_COST = 30_000_000  # picoseconds; waking the team costs more than it saves below this
_SECTION_BYTES = 16 << 20  # half of a common last-level cache


@step
def _begin(job: Job) -> bool:
    job.valid = read_sequences(job)
    job.block_count = job.engines = job.workers_arrived[0] = job.sequences_padded[0] = 0
    return job.valid != 0


# Three kernels, so that a call compiles only the way of cutting that it needs.


@step
def plan(job: Job) -> None:
    if _begin(job):
        cut_blocks(job)
        assign(job)


@step
def _plan_frames(job: Job) -> None:
    if _begin(job):
        cut_frames(job)
        assign(job)


@step
def _plan_prefixes(job: Job) -> None:
    if _begin(job):
        cut_prefixes(job)
        assign(job)
        job.sequences_padded[0] = job.batch  # the next pass does that


def passes(problem: AttentionProblem) -> list[Kernel]:
    """The planner of each pass over the keys. One must be carried out before the next is planned."""
    own = _plan_frames if problem.visibility.frames else plan
    return [load(planner, Target()) for planner in ([_plan_prefixes, own] if problem.storage.prefixes else [own])]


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
    job.keys_in_order = bool(problem.integers and problem.integers.prob_steps)
    job.frames = Frames(*problem.visibility.frames or ())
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
    job.listed = len(storage.listed)
    if storage.prefixes:
        job.prefixes = len(storage.prefixes.segments)
        bindings.describe(job.prefix_lengths, storage.prefixes.lengths)
        bindings.describe(job.chosen_prefix, storage.prefixes.chosen)
    if storage.keys.lengths and storage.keys.lengths.shape.head > 1:
        job.head_step = job.batch + job.prefixes


class Tables:
    """Lays out the planner's results in scratch memory, for up to `queries` in all."""

    def __init__(self, job: Job, queries: int) -> None:
        # Every run of rows ends in one short block, and only heads that fill a block get a run of their own.
        frames = job.frames
        runs = job.batch * (1 + (frames.length and frames.query_frames * -(-frames.length // frames.tile)))
        runs = min(runs, max(queries, job.batch))
        self.most_blocks = blocks = job.kv_heads * (runs + 2 * (queries * job.group // job.block_rows))
        members_at = (job.batch + job.prefixes) * (job.kv_heads if job.head_step else 1) * Sequence.size
        blocks_at = members_at + job.batch * _INT_BYTES
        pieces_at = blocks_at + blocks * Block.size
        self._offsets = {"sequences": 0, "members": members_at, "blocks": blocks_at, "pieces": pieces_at}
        self._bytes = pieces_at + blocks * Piece.size
        self._attached = 0, 0

    def attach(self, job: Job, scratch: Scratch) -> None:
        """Each worker adds a piece, and has a load."""
        workers = job.workers
        start = scratch.reserve(self._bytes + workers * _WORKER_BYTES)
        if self._attached != (start, workers):
            for name, offset in (self._offsets | {"loads": self._bytes + workers * Piece.size}).items():
                setattr(job, name, start + offset)
            self._attached = start, workers
