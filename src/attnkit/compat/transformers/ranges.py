"""Finding the run of keys that each query sees, without asking about every pair."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

_ROWS_AT_ONCE = 128  # bounds the memory that `is_exact` takes


class Shape(IntEnum):
    """What the keys that a query sees can look like, from the simplest up."""

    RUN = 0
    BLOCKS = 1
    """Tokens that see each other, such as an image's, are added to a run. One block may lie in several pieces."""
    UNKNOWN = 2


def _code_made_by(factory: str, *arguments: Any) -> Any:
    return getattr(masking_utils, factory)(*arguments).__code__ if hasattr(masking_utils, factory) else None


_AND = masking_utils.and_masks().__code__
_SHAPES = {
    causal_mask_function.__code__: Shape.RUN,
    bidirectional_mask_function.__code__: Shape.RUN,
    _AND: Shape.RUN,
    _code_made_by("sliding_window_overlay", 1): Shape.RUN,
    _code_made_by("sliding_window_bidirectional_overlay", 1): Shape.RUN,
    _code_made_by("chunked_overlay", 1, None): Shape.RUN,
    _code_made_by("packed_sequence_mask_function", None): Shape.RUN,
    _code_made_by("remap_positions_for_packed_sequence", None, None): Shape.RUN,
    _code_made_by("or_masks"): Shape.BLOCKS,
    _code_made_by("blockwise_overlay", None): Shape.BLOCKS,
}
"""transformers' mask functions, by their code. Those that join others have at least the shape of each part."""
_AND_NAME = _AND.co_name


def shape_of(function: Any) -> Shape:
    if function is causal_mask_function or function is bidirectional_mask_function:
        return Shape.RUN
    if torch.compiler.is_dynamo_compiling():  # which cannot look into a closure
        return Shape.RUN if getattr(function, "__name__", None) == _AND_NAME else Shape.UNKNOWN
    if not hasattr(function, "__code__") or function.__code__ not in _SHAPES:
        return Shape.UNKNOWN
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [part for held in captured for part in (held if isinstance(held, tuple) else [held]) if callable(part)]
    return max([_SHAPES[function.__code__], *map(shape_of, parts)])


class Pattern(NamedTuple):
    """One of transformers' mask functions, and the queries and keys that it is asked about."""

    function: Callable[..., Tensor]
    """Of the sequence, the head, and the absolute positions of query and key."""
    batch: int
    queries: int
    keys: int
    q_offset: int | Tensor
    kv_offset: int
    device: torch.device | str

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def sees(self, rows: Tensor, columns: Tensor) -> Tensor:
        """(B, rows, n), for (rows, 1) queries and keys that broadcast to that."""
        sequences = self.arange(self.batch)[:, None, None]
        visible = self.function(sequences, sequences.new_zeros(()), rows + self.q_offset, columns + self.kv_offset)
        return visible.expand(self.batch, len(rows), columns.shape[-1])


def key_ranges(pattern: Pattern) -> Tensor:
    """(B or 1, Sq or 1, 2), for a pattern in which each query sees one run of keys around its own position."""
    if pattern.function is bidirectional_mask_function:
        return (pattern.arange(2) * pattern.keys)[None, None]
    rows = pattern.arange(pattern.queries)[:, None]
    diagonal = rows + (pattern.q_offset - pattern.kv_offset)
    if pattern.function is causal_mask_function:
        return (pattern.arange(2) * (diagonal + 1))[None]
    if pattern.queries == 1:  # in a decode step, one call for all keys is the quickest
        return span(pattern.sees(rows, pattern.arange(pattern.keys)))
    return _bisect(pattern, rows, diagonal.clamp(0, pattern.keys - 1))


def span(flags: Tensor) -> Tensor:
    """The first true index and the one after the last, along the last axis. (0, 0) if there is none."""
    size = flags.shape[-1]
    index = torch.arange(size, device=flags.device)  # Inductor cannot compile `flags.max(-1)`
    first, end = index.where(flags, size).amin(-1), index.where(flags, -1).amax(-1) + 1
    return torch.stack([first.minimum(end), end], dim=-1)


def is_exact(pattern: Pattern, ranges: Tensor, used: Tensor | None) -> bool:
    """Whether the ranges agree with the pattern on every key in use. This does ask about every pair."""
    columns = pattern.arange(pattern.keys)
    for rows in pattern.arange(pattern.queries).split(_ROWS_AT_ONCE):
        first, end = ranges[:, rows].split(1, dim=-1)
        wrong = pattern.sees(rows[:, None], columns) != ((first <= columns) & (columns < end))
        if (wrong if used is None else wrong & used[:, None]).any():
            return False
    return True


def _bisect(pattern: Pattern, rows: Tensor, start: Tensor) -> Tensor:
    """Push both edges outwards from `start`, by halving steps, while they stay on visible keys."""
    steps = [1]
    while 2 * steps[0] < pattern.keys:
        steps.insert(0, 2 * steps[0])
    outwards = 2 * pattern.arange(2) - 1
    edges = start.expand(pattern.batch, -1, 2)
    for step in steps:
        further = (edges + step * outwards).clamp(0, pattern.keys - 1)
        edges = further.where(pattern.sees(rows, further), edges)
    return (edges + pattern.arange(2)) * pattern.sees(rows, start)
