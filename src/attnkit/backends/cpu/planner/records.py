"""What the planner reads and what it writes. The attention kernel reads the same records."""

from enum import IntEnum

from attnkit.runtime.record import Counter, Ints, Record
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer

FULL_DENSITY = 1024


class KernelKind(IntEnum):
    """The attention kernel that a row block gets. The values are bits, so that a set of kernels is one number."""

    PREFILL = 1
    DECODE = 2


class ExtentsRecord(Record):
    """The problem's `Extents`, as compiled code sees them."""

    capacity: int
    starts: Strided
    lengths: Strided
    limit: int
    """The longest sequence that the masks cover."""


class SpanRecord(Record):
    """The tokens of one sequence."""

    start: int
    length: int
    capacity: int


class SequenceRecord(Record):
    index: int
    queries: SpanRecord
    keys: SpanRecord
    queries_before: int
    """The number of queries in the sequences before this one."""
    shared_keys: int
    """How many of its first keys a prefix holds. The start of `keys` is that much before its own storage."""
    segment: int
    """Which of `Storage.segments` holds its keys, or -1."""


class FramesRecord(Record):
    """The problem's `Frames`, as compiled code sees them."""

    length: int
    tile: int
    before: int
    after: int
    query_frames: int
    key_frames: int


class BlockMapRecord(Record):
    """A `BlockMap`, as compiled code sees it. A call has one if `tiles` has an address."""

    tiles: Strided
    queries: int
    keys: int
    is_summary: int
    """Whether it only sums up the mask, which may then be applied to any tile."""
    survey: int
    look_up: int
    seek: int
    narrow: int
    apply: int
    """The addresses of its stages."""
    summarise: int
    summary: int
    """If not 0, the stage that first makes the map from the dense masks, and its argument."""


class KeyList(Record):
    """The keys that a query's list holds and its mask leaves: `count` of them, as int32 at the address `positions`."""

    positions: int
    count: int


class KeyListsRecord(Record):
    """The problem's `key_indices`. A call has them unless `heads` is 0."""

    given: Strided
    heads: int
    queries: int
    """How many there is room for, in all the sequences."""
    read: int
    """The address of `read_lists`, in the backward pass."""
    table: Pointer[KeyList]
    """As [query][head]."""
    room: int
    """The address of the lists that had to be copied."""


class RowBlock(Record):
    """Query rows that share their keys: some packed rows of one KV head, or all the few rows of several."""

    sequence: int
    head: int
    heads: int
    row_start: int
    row_stop: int
    key_start: int
    key_stop: int
    listed: int
    """If not 0, the block's keys are the entries of a `KeyList`, and these are its `positions`."""
    first_in_frame: int
    unseen_in_frame: int
    """Of each frame of keys, the rows see a run that starts at `first_in_frame` and leaves out this many."""
    density: int
    """With a block map, the share of those keys that a row sees on average, out of `FULL_DENSITY`."""
    kernel: int
    fixed_cost: int
    key_cost: int
    split_keys: int
    """The keys in a KV split. Whichever threads compute the splits, they are merged in order."""
    first_partial: int
    partials: int
    """How many partial results the block leaves in shared memory: none if one thread must do it all."""
    partials_done: Counter


class WorkTile(Record):
    """A row block by a run of its keys, which one worker owns."""

    block: int
    worker: int
    key_start: int
    key_stop: int
    first_partial: int
    tasks: int
    """How many threads may work on it: one for each KV split if its block has `partials`, else one."""
    claims: Counter


class Costs(Record):
    """The cost model of one kernel.

    A block of r rows (of each head), k keys and c = D + Dv channels takes, in femtoseconds,
    heads * (call + r * c * row + k * (r * (c * gemm + score) + c * fetch)).
    """

    call: int
    row: int
    gemm: int
    score: int
    fetch: int


class PlannerArgs(Record):
    """The problem's sizes, mask and lengths; then the tuning; then the plan that is made from them."""

    batch: int
    kv_heads: int
    group: int
    channels: int
    """D + Dv."""
    query_bits: int
    key_bits: int
    row_order: int
    batch_invariant: int
    keys_in_order: int
    """Whether one worker must take all the keys of a block."""
    left: int
    right: int
    top_left: int
    """The mask: a query sees `left` keys before its diagonal and `right` after it. See `visible_keys`."""
    key_ranges: Strided
    frames: FramesRecord
    lists: KeyListsRecord
    block_map: BlockMapRecord
    queries: ExtentsRecord
    keys: ExtentsRecord
    block_table: Strided
    pages: int
    page_size: int
    head_step: int
    """If KV heads have lengths of their own, how far apart their entries are in `sequences`."""
    listed: int
    prefixes: int
    """How many segments of each kind there are."""
    prefix_lengths: Strided
    chosen_prefix: Strided
    recipe: Strided
    """If given, the lengths must be its own."""

    workers: int
    """The planner lowers it to 1 for a call that costs less than `least_shared_cost`."""
    least_shared_cost: int
    section_bytes: int
    block_rows: int
    decode_rows: int
    """A KV head with so few rows gets the decode kernel, whatever the costs say."""
    prefill: Costs
    decode: Costs

    sequences: Pointer[SequenceRecord]
    """Those of the batch, and then one for each prefix."""
    members: Ints
    """The sequences that share prefixes, in order of prefix."""
    blocks: Pointer[RowBlock]
    tiles: Pointer[WorkTile]
    loads: Ints
    valid: int
    """Whether lengths and tables passed their checks. If not, nothing below is set."""
    block_count: int
    tile_count: int
    kernels: int
    partials: int
    partial_rows: int
    """The most rows of any block that has `partials`."""
    workers_arrived: Counter
    sequences_padded: Counter
