"""Which keys each row sees, and so which key blocks are skipped, which are masked, and which need no mask.

Every `mask_mode` arrives as a window around the diagonal, which is aligned to the bottom right. A row sees the keys

    diagonal - left <= position <= diagonal + right

so a causal mask is `right = 0`. Key ranges and frames narrow that further. A dense mask is a score option instead,
and `walk.py` has what it and `key_indices` change.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.key_indices import IndexParams, index_params
from attnkit.backends.triton.attention.row_block import (
    BatchParams,
    PerRow,
    ProgramRows,
    SequenceHead,
    packed_rows,
    per_row,
    row_address,
)
from attnkit.backends.triton.numerics import INFINITY
from attnkit.backends.triton.strided import TokenIndex, int64
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem, Frames


class MaskParams(NamedTuple):
    """A problem's `Visibility`, with None for a side of the window that is open."""

    left: int | None
    right: int | None
    key_ranges: PerRow | None
    frames: Frames | None
    indices: IndexParams | None
    has_left_edge: tl.constexpr
    """Whether a row's keys may start after position 0."""


def mask_params(problem: AttentionProblem) -> MaskParams:
    given = problem.visibility
    left, right = (reach if reach < MAX_LENGTH else None for reach in (given.left, given.right))
    has_left_edge = left is not None or any((given.key_ranges, given.frames, problem.storage.prefixes))
    indices = index_params(given.key_indices)
    return MaskParams(left, right, per_row(given.key_ranges), given.frames, indices, tl.constexpr(has_left_edge))


class KeyRange(NamedTuple):
    """The keys [first, end): a range for each row, or one for the whole row block."""

    first: tl.tensor
    end: tl.tensor


@triton.jit
def visible_keys(mask: MaskParams, batch: BatchParams, rows: ProgramRows) -> KeyRange:
    """Return the keys that the window and the key ranges leave to each row."""
    first = tl.zeros_like(rows.position)
    end = first + rows.kv_span.length
    if mask.left is not None:
        first = tl.maximum(first, int64(rows.diagonal) - mask.left)
    if mask.right is not None:
        end = tl.minimum(end, int64(rows.diagonal) + mask.right + 1)
    if mask.key_ranges is not None:
        pair = row_address(mask.key_ranges, batch, rows)
        first = tl.maximum(first, int64(tl.load(pair, rows.used, 0)))
        end = tl.minimum(end, int64(tl.load(pair + mask.key_ranges.at.channel, rows.used, 0)))
    return KeyRange(tl.minimum(first, rows.kv_span.length).to(tl.int32), tl.maximum(end, 0).to(tl.int32))


@triton.jit
def key_blocks(visible: KeyRange, rows: ProgramRows, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Return the range of keys that any row sees, and four bounds on the key blocks of this program's KV split.

    The split is [start, stop). Every row sees all of [inner_start, inner_stop).
    """
    sees_any = rows.used & (visible.first < visible.end)
    end = tl.max(tl.where(sees_any, visible.end, 0))
    first = tl.minimum(tl.min(tl.where(sees_any, visible.first, end)), end)
    start, stop = split_share(first // BLOCK_N, tl.cdiv(end, BLOCK_N))
    inner_start = tl.minimum(tl.maximum(tl.cdiv(tl.max(tl.where(rows.used, visible.first, 0)), BLOCK_N), start), stop)
    inner_stop = tl.minimum(tl.maximum(tl.min(tl.where(rows.used, visible.end, end)) // BLOCK_N, inner_start), stop)
    return KeyRange(first, end), (start, inner_start, inner_stop, stop)


@triton.jit
def split_share(first: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Return the part of the blocks [first, end) that this program's KV split takes. All are equally long."""
    per_split = tl.cdiv(end - first, tl.num_programs(1))
    start = tl.minimum(first + per_split * tl.program_id(1), end)
    return start, tl.minimum(start + per_split, end)


@triton.jit
def row_blocks(
    mask: MaskParams, batch: BatchParams, owner: SequenceHead, start: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """Return the row blocks [first, end), outside which no row sees any of the `size` keys from `start`."""
    level = int64(start) - (owner.kv_span.length - owner.q_span.length)  # the query whose diagonal is at `start`
    low, high = int64(0), int64(owner.q_span.length)
    if mask.right is not None:
        low = tl.maximum(low, level - mask.right)
    if mask.left is not None:
        high = tl.maximum(tl.minimum(high, level + size + mask.left), 0)
    first = (low * batch.group // batch.BLOCK_M).to(tl.int32)
    end = tl.cdiv(high * batch.group, batch.BLOCK_M).to(tl.int32)
    if mask.key_ranges is not None:  # they follow no rule, so each row's is looked at
        earliest, latest = tl.zeros((batch.BLOCK_M,), tl.int32) + end, tl.full((batch.BLOCK_M,), -1, tl.int32)
        for block in range(first, end):
            sees = sees_block(mask, batch, packed_rows(batch, owner, int64(block) * batch.BLOCK_M), start, size)
            earliest, latest = tl.where(sees, tl.minimum(earliest, block), earliest), tl.where(sees, block, latest)
        first, end = tl.min(earliest), tl.max(latest) + 1
    return first, end


@triton.jit
def sees_block(
    mask: MaskParams, batch: BatchParams, rows: ProgramRows, start: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    """Tell for each row whether it sees any of the `size` keys from `start`."""
    seen = within(visible_keys(mask, batch, rows), start, start + size)
    return rows.used & (seen.first < seen.end)


@triton.jit
def apply_mask(scores: tl.tensor, mask: MaskParams, visible: KeyRange, keys: TokenIndex) -> tl.tensor:
    is_visible = keys.position < visible.end[:, None]
    if mask.has_left_edge:
        is_visible &= keys.position >= visible.first[:, None]
    return tl.where(is_visible, scores, -INFINITY)


@triton.jit
def within(visible: KeyRange, first: tl.tensor, end: tl.tensor) -> KeyRange:
    return KeyRange(tl.maximum(visible.first, first), tl.minimum(visible.end, end))


@triton.jit
def in_frame(visible: KeyRange, frames: Frames, rows: ProgramRows, frame: tl.tensor) -> KeyRange:
    """Return the keys that each row sees in one frame. The keys after the last frame count as one more."""
    start, tile = frame * frames.length, rows.position % frames.length // frames.tile
    first = tl.minimum(tl.maximum((tile - frames.before) * frames.tile, 0), frames.length).to(tl.int32)
    end = tl.minimum(tl.maximum((tile + frames.after + 1) * frames.tile, 0), frames.length).to(tl.int32)
    whole = (rows.position >= frames.query_frames * frames.length) | (frame == frames.key_frames)
    stop = tl.where(frame == frames.key_frames, rows.kv_span.length, start + tl.where(whole, frames.length, end))
    return within(visible, start + tl.where(whole, 0, first), stop)
