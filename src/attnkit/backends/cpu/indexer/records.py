"""The arguments of the indexer's kernels, and the memory that each worker has to itself."""

from typing import Annotated

from attnkit.backends.cpu.panels import panel_floats
from attnkit.backends.cpu.planner.records import PlannerArgs
from attnkit.backends.cpu.prefetch import Prefetcher
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.runtime.record import Counter, Floats, Ints, Record
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer

MAX_BLOCK_QUERIES = 128
MAX_TILE_KEYS = 64
"""No micro-panel is wider."""


class QueryBlock(Record):
    """Consecutive queries of a sequence, which share each key that is packed."""

    sequence: int
    position: int
    queries: int
    """Padding counts, as its rows are written too."""
    in_use: int
    key_start: int
    key_stop: int
    """The shortest run of keys that holds all that the queries see."""
    pitch: int
    """The floats from one query's scores to the next one's."""
    splits: int
    split_keys: int
    """Threads may share the keys, in so many KV splits of this size."""
    first_score: int
    """If they do, where the block's scores begin in `shared_scores`."""
    claims: Counter
    splits_done: Counter


class IndexerArgs(Record):
    plan: PlannerArgs
    """It holds the lengths, the mask and the block table. Of its tables, only `sequences` is filled."""
    q: Strided
    k: Strided
    """If its channels are multiplied in pairs, and lie so, each pair counts as one float32."""
    weights: Strided
    """Its channels are the heads."""
    indices: Strided
    scores: Strided
    heads: int
    group_queries: int
    query_groups: int
    """The queries in a group of lines, and the groups that a query takes. One of the two is 1."""
    group_floats: int
    """The size of a packed group."""
    block_queries: int
    score_keys: int
    """The address of that stage."""

    blocks: Pointer[QueryBlock]
    block_count: int
    own_scores: int
    """The most scores in a block that one thread does alone."""
    shared_score_count: int
    most_keys: int
    """Of any block."""

    shared_scores: Floats
    workspaces: int
    workspace_bytes: int
    lines_at: int
    weights_at: int
    scores_at: int
    entries_at: int
    """Where a workspace keeps the arrays whose sizes depend on the call, in bytes from its start."""


class IndexerWorkspace(Record):
    first_key: Annotated[Ints, MAX_BLOCK_QUERIES]
    end_key: Annotated[Ints, MAX_BLOCK_QUERIES]
    """The keys that each query of the block sees."""
    addresses: Annotated[Ints, MAX_TILE_KEYS]
    s: Annotated[Floats, LANES * MAX_TILE_KEYS]
    """One group's products with a tile of keys, as [line][key]."""
    ahead: Prefetcher
    keys: Annotated[Floats, panel_floats(MAX_TILE_KEYS, MAX_HEAD_SIZE)]
