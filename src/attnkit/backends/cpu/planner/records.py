"""What the planner reads and what it writes."""

from enum import IntEnum

from attnkit.runtime.record import Counter, Ints, Record, record
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer


class Engine(IntEnum):
    """The values are bits, so that a set of engines is one number."""

    WIDE = 1
    NARROW = 2


@record
class Extents(Record):
    capacity: int
    starts: Strided
    lengths: Strided
    limit: int
    """The longest sequence that the masks cover."""


@record
class Span(Record):
    start: int
    length: int
    capacity: int


@record
class Sequence(Record):
    index: int
    queries: Span
    keys: Span
    queries_before: int
    """In the sequences before this one."""
    shared_keys: int
    """Its first keys, which a prefix holds. The start of `keys` is that much before its own storage."""
    segment: int
    """Which of `Storage.segments` holds its keys, or -1."""


@record
class Frames(Record):
    length: int
    tile: int
    before: int
    after: int
    query_frames: int
    key_frames: int


@record
class Block(Record):
    """Rows that share their keys: folded rows of one KV head, or all the few rows of several."""

    sequence: int
    head: int
    heads: int
    row_start: int
    row_stop: int
    key_start: int
    key_stop: int
    first_in_frame: int
    unseen_in_frame: int
    """See `planner.frames`."""
    engine: int
    fixed_cost: int
    key_cost: int
    part_keys: int
    """Keys are attended to in parts of this many, whoever does them, and the parts are merged in order."""
    first_slot: int
    slots: int
    """How many partial results the block leaves in shared memory: none if one thread must do it all."""
    filled_slots: Counter


@record
class Piece(Record):
    """A run of a block's keys, for one worker."""

    block: int
    worker: int
    key_start: int
    key_stop: int
    slot: int
    shares: int
    """How many threads may work on it: one for each part if its block has slots, else one."""
    claims: Counter


@record
class Costs(Record):
    """The model of one engine. A block of r rows (of each head), k keys and c = D + Dv channels takes, in
    femtoseconds, heads * (call + r * c * row + k * (r * (c * product + score) + c * fetch))."""

    call: int
    row: int
    product: int
    score: int
    fetch: int


@record
class Job(Record):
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
    key_ranges: Strided
    frames: Frames
    queries: Extents
    keys: Extents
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
    """The planner lowers it to 1 for a job that costs less than `least_shared_cost`."""
    least_shared_cost: int
    section_bytes: int
    block_rows: int
    narrow_rows: int
    """Sequences of so few rows get the narrow engine, whatever the costs say."""
    wide: Costs
    narrow: Costs

    sequences: Pointer[Sequence]
    """Those of the batch, and then one for each prefix."""
    members: Ints
    """The sequences that share prefixes, in order of prefix."""
    blocks: Pointer[Block]
    pieces: Pointer[Piece]
    loads: Ints
    valid: int
    """Whether lengths and tables passed their checks. If not, nothing below is set."""
    block_count: int
    piece_count: int
    engines: int
    slots: int
    slot_rows: int
    """The most rows of any block that has slots."""
    workers_arrived: Counter
    sequences_padded: Counter
