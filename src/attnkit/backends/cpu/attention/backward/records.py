"""The arguments of the backward pass, and the memory that each worker has to itself."""

from typing import Annotated

from attnkit.backends.cpu.attention.dropout import DropoutRecord, KeptMasks
from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS, RowTable
from attnkit.backends.cpu.attention.score_options import ScoresRecord, ScoresWorkspace
from attnkit.backends.cpu.attention.softmax import ROW_PANEL, PartialResult
from attnkit.backends.cpu.planner.shares import SharePlan
from attnkit.backends.cpu.prefetch import Prefetcher
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.runtime.record import Floats, Ints, Record
from attnkit.runtime.strided import Strided

BLOCK_ROWS = 128
ROW_STRIDE = BLOCK_ROWS + LANES
"""The elements from one key to the next in `GradientWorkspace.p` and `ds`. The spare ones spread the cache sets."""


class GradientArgs(Record):
    shares: SharePlan
    q: Strided
    k: Strided
    v: Strided
    q_rope: Strided
    k_rope: Strided
    sinks: Strided
    dout: Strided
    dlse: Strided
    dq: Strided
    dk: Strided
    dv: Strided
    dq_rope: Strided
    dk_rope: Strided
    dsinks: Strided
    dslopes: Strided
    scale: float
    scores: ScoresRecord
    dropout: DropoutRecord
    key_channels: int
    """The channels of a packed query or key, in which a rotary part starts a chunk of its own."""
    key_chunks: int
    value_chunks: int
    block_keys: int
    """The most keys in a key block."""
    stash_floats: int
    dp_at: int
    """The size of a key block's part of the stash, and how far dP lies after P."""
    workspaces: int
    workspace_bytes: int
    """Each workspace is followed by its `kv`, `dkv` and `stash`, whose sizes depend on the longest sequence."""
    dkv_at: int
    stash_at: int
    listed_dkv_at: int
    """With `key_indices`, `kv` and `stash` have the size of one list, and so has a second `dkv` that lies here."""
    partials: int
    """The address of the partial results of the pairs that are cut."""
    dkv_bytes: int
    """The size of a pair's dK and dV, and so of a partial result."""


class GradientWorkspace(Record):
    """One worker's memory. Every array is a whole number of cache lines, and unneeded pages stay untouched."""

    rows: RowTable
    addresses: Annotated[Ints, max(BLOCK_ROWS, MAX_BLOCK_KEYS)]
    rescale: Annotated[Floats, BLOCK_ROWS]
    inverse_sum: Annotated[Floats, BLOCK_ROWS]
    correction: Annotated[Floats, BLOCK_ROWS]
    delta: Annotated[Floats, BLOCK_ROWS]
    scores: ScoresWorkspace
    kept: KeptMasks
    ahead: Prefetcher
    p: Annotated[Floats, MAX_BLOCK_KEYS * ROW_STRIDE]
    ds: Annotated[Floats, MAX_BLOCK_KEYS * ROW_STRIDE]
    """P and dS for one key block, as [key][row] in the packed element."""
    q: Annotated[Floats, ROW_PANEL]
    dout: Annotated[Floats, ROW_PANEL]
    """Panels with rows in the lanes, for S and dP."""
    q_rows: Annotated[Floats, ROW_PANEL]
    dout_rows: Annotated[Floats, ROW_PANEL]
    """Panels with channels in the lanes, for dK and dV."""
    state: PartialResult
    """The online softmax's state, whose `acc` holds dQ."""


class KeyMemory(Record):
    """The part of a worker's memory that grows with the keys. Each array holds one key block after another."""

    kv: Floats
    """Panels of K, of V, and of K again as the GEMM of dQ takes it."""
    dkv: Floats
    """Panels of dK and dV."""
    stash: Floats
    """For the row block in hand: the running `row_max`, P, any softcap's derivative, and dP."""
