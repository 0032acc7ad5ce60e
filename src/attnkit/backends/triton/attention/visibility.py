"""Which keys a block of rows sees, as runs, and which tiles of a run need a mask.

There is one run, unless a shared prefix or frames make several.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.rows import Batch, PerRow, Rows, row_address
from attnkit.backends.triton.strided import wide
from attnkit.problem.attention import Frames


class Visibility(NamedTuple):
    left: int | None
    right: int | None
    key_ranges: PerRow | None
    frames: Frames | None
    has_left_edge: tl.constexpr


class Seen(NamedTuple):
    """[first, end) for each row."""

    first: tl.tensor
    end: tl.tensor


class Sweep(NamedTuple):
    """This program's share of a run. All but `first` and `end` count tiles."""

    first: tl.tensor
    end: tl.tensor
    """Of the keys that any row sees."""
    start: tl.tensor
    inner_start: tl.tensor
    inner_stop: tl.tensor
    """Every row sees all the keys between these."""
    stop: tl.tensor


@triton.jit
def seen_keys(visibility: Visibility, batch: Batch, rows: Rows) -> Seen:
    first = tl.zeros_like(rows.position)
    end = first + rows.keys.length
    if visibility.left is not None:
        first = tl.maximum(first, wide(rows.diagonal) - visibility.left)
    if visibility.right is not None:
        end = tl.minimum(end, wide(rows.diagonal) + visibility.right + 1)
    if visibility.key_ranges is not None:
        pair = row_address(visibility.key_ranges, batch, rows)
        first = tl.maximum(first, wide(tl.load(pair, rows.used, 0)))
        end = tl.minimum(end, wide(tl.load(pair + visibility.key_ranges.at.channel, rows.used, 0)))
    return Seen(tl.minimum(first, rows.keys.length).to(tl.int32), tl.maximum(end, 0).to(tl.int32))


@triton.jit
def within(seen: Seen, first: tl.tensor, end: tl.tensor) -> Seen:
    return Seen(tl.maximum(seen.first, first), tl.minimum(seen.end, end))


@triton.jit
def in_frame(seen: Seen, frames: Frames, rows: Rows, frame: tl.tensor) -> Seen:
    """The keys after the last frame count as one more."""
    start, tile = frame * frames.length, rows.position % frames.length // frames.tile
    first = tl.minimum(tl.maximum((tile - frames.before) * frames.tile, 0), frames.length).to(tl.int32)
    end = tl.minimum(tl.maximum((tile + frames.after + 1) * frames.tile, 0), frames.length).to(tl.int32)
    whole = (rows.position >= frames.query_frames * frames.length) | (frame == frames.key_frames)
    stop = tl.where(frame == frames.key_frames, rows.keys.length, start + tl.where(whole, frames.length, end))
    return within(seen, start + tl.where(whole, 0, first), stop)


@triton.jit
def sweep_of(seen: Seen, rows: Rows, tile: tl.constexpr) -> Sweep:
    """The programs along the grid's second axis take equal shares."""
    sees_any = rows.used & (seen.first < seen.end)
    end = tl.max(tl.where(sees_any, seen.end, 0))
    first = tl.minimum(tl.min(tl.where(sees_any, seen.first, end)), end)
    first_tile, end_tile = first // tile, tl.cdiv(end, tile)
    share = tl.cdiv(end_tile - first_tile, tl.num_programs(1))
    start = tl.minimum(first_tile + share * tl.program_id(1), end_tile)
    stop = tl.minimum(start + share, end_tile)
    inner_start = tl.minimum(tl.maximum(tl.cdiv(tl.max(tl.where(rows.used, seen.first, 0)), tile), start), stop)
    inner_stop = tl.minimum(tl.maximum(tl.min(tl.where(rows.used, seen.end, end)) // tile, inner_start), stop)
    return Sweep(first, end, start, inner_start, inner_stop, stop)
