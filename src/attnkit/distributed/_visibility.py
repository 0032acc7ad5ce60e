"""Masks in the positions of whole sequences, as runs of keys; and the part of such a run that a shard holds."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.distributed._options import Options
from attnkit.ops.checks import bad_shape
from attnkit.ops.flash_attn.lower import lower_key_ranges
from attnkit.ops.flash_attn.options import checked_mask, reaches
from attnkit.problem.view import Spec


class Sight(NamedTuple):
    runs: Tensor
    """(..., 2) the keys [first, end) that each query sees."""
    live: Tensor
    """False for padding, and in a sequence without keys: such a row has no sink either."""


def sight(sequence: Tensor, position: Tensor, queries: Tensor, keys: Tensor, options: Options) -> Sight:
    """Of the queries at `sequence` and `position`, which broadcast. `queries` and `keys` are the (B,) lengths."""
    left, right = reaches(*checked_mask(options["mask_mode"], options["win_left"], options["win_right"]))
    diagonal = position + (keys - queries)[sequence]
    first, end = (diagonal - left).clamp(min=0), (diagonal + right + 1).minimum(keys[sequence])
    if options["key_ranges"] is not None:
        ranges = _checked_ranges(options["key_ranges"], len(queries), max(queries.tolist(), default=0))
        bounds = ranges[sequence.clamp(max=len(ranges) - 1), position.clamp(max=ranges.shape[1] - 1)]
        first, end = first.maximum(bounds[..., 0]), end.minimum(bounds[..., 1])
    live = (position < queries[sequence]) & (keys[sequence] > 0)
    return Sight(torch.stack([first, end], -1).where((live & (first < end))[..., None], 0), live)


def within_shard(runs: Tensor, held: Tensor) -> Tensor:
    """(B, ...) positions as indices into a shard, whose keys are at the rising positions `held`, ([B,] keys)."""
    return torch.searchsorted(held, runs.flatten(1).to(held.device), out_int32=True).view(runs.shape)


def lengths_in_use(name: str, used: Tensor | None, capacity: Tensor) -> Tensor:
    if used is None:
        return capacity
    used = used.to("cpu", torch.int64)
    for index in ((used < 0) | (used > capacity)).nonzero().flatten()[:1].tolist():
        raise ValueError(f"{name}[{index}] is {int(used[index])}, but must be from 0 to {int(capacity[index])}")
    return used


def sink_lse(sinks: Tensor, live: Tensor) -> Tensor:
    """Sinks are one more part of a merge, whose values are 0. This is its lse, (..., heads, rows)."""
    return sinks[:, None].where(live.to(sinks.device)[..., None, :], torch.inf)


def _checked_ranges(ranges: Tensor, batch: int, rows: int) -> Tensor:
    lower_key_ranges({"key_ranges": (spec := Spec.of("key_ranges", ranges))}, batch)
    if ranges.shape[1] != 1 and ranges.shape[1] < max(rows, 1):
        raise bad_shape(spec, f"({batch} or 1, at least {rows} or 1, 2)")
    return ranges.to("cpu", torch.int64)
