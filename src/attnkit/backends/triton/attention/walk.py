"""The steps in which a row block takes its keys, BLOCK_N at a time. Both passes walk alike. Step i takes

    with a closed-form mask      key block i
    with a dense mask or bias    the key block in entry i of the row block's block list
    with key_indices             the keys in block i of the query's list, each gathered by itself

Four bounds divide the steps of a program's KV split into three phases: masked blocks at the left edge, blocks that
every row sees whole, and the other masked blocks. A block list has no first phase, and a query's list only the last.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.block_lists import load_list
from attnkit.backends.triton.attention.key_indices import find_list
from attnkit.backends.triton.attention.mask import KeyRange, MaskParams, key_blocks, split_share
from attnkit.backends.triton.attention.row_block import BatchParams, ProgramRows
from attnkit.backends.triton.strided import TensorRef, channel_offset


class Walk(NamedTuple):
    needed: KeyRange
    """The keys that the window and the key ranges leave to any row."""
    entries: tl.tensor
    count: tl.tensor
    """The address and the length of the block list or the query's list. Without either, both are 0."""


@triton.jit
def plan_walk(
    batch: BatchParams,
    mask: MaskParams,
    lists: TensorRef | None,
    rows: ProgramRows,
    visible: KeyRange,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Return the `Walk` and its four bounds."""
    needed, bounds = key_blocks(visible, rows, BLOCK_N)
    entries, count = 0, 0
    if mask.indices is not None:
        entries, count = find_list(mask.indices, rows, needed.first < needed.end)
        start, stop = split_share(0, tl.cdiv(count, BLOCK_N))
        bounds = start, start, start, stop
    elif lists is not None:
        whole, count, entries = load_list(lists, rows, batch.row_blocks)
        start, stop = split_share(0, count)
        bounds = start, start, tl.minimum(tl.maximum(whole, start), stop), stop
    return Walk(needed, entries, count), bounds


@triton.jit
def block_at(lists: TensorRef | None, entries: tl.tensor, step: tl.tensor) -> tl.tensor:
    return step if lists is None else tl.load(entries + step)


@triton.jit
def listed_keys(mask: MaskParams, walk: Walk, start: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Return the positions in the query's list from entry `start`, and which of them are keys that it may see.

    The others get the position after the last of those, which `apply_mask` hides.
    """
    entry = start + tl.arange(0, BLOCK_N)
    index = tl.load(walk.entries + channel_offset(mask.indices.at, entry), entry < walk.count, -1)  # type: ignore[union-attr]
    exists = (index >= walk.needed.first) & (index < walk.needed.end)
    return tl.where(exists, index, walk.needed.end).to(tl.int32), exists
