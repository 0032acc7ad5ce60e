"""The mask function that transformers calls, once for each type of layer and step.

Where each query sees one run of keys, the run's ends are found by bisection, and no (Sq, Skv) tensor is built. They
travel to `attend` as a *compact mask*. transformers lets only a tensor of four dimensions through, so that is one of

    (B, 1, 1, 0)                causal, aligned to the bottom right
    (B, 1, Sq or 1, 2)          first and end of the keys that each query sees
    (B, 1, Skv + Sq or 1, 3)    the same, under a row for each key whose last column says whether it is hidden

Its dtype tells it from a caller's mask, which for two or three keys has the same shape.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig, masking_utils
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    eager_mask,
    prepare_padding_mask,
    sdpa_mask,
)
from transformers.utils.import_utils import is_tracing

from attnkit.compat.transformers.families import MaskUse, layers_say_causal, mask_use

COMPACT = torch.uint32
_ROWS_AT_ONCE = 128  # bounds the memory that `_is_exact` takes


class _MaskShape(IntEnum):
    """What the keys that a query sees can look like, from the simplest up."""

    RUN = 0
    BLOCKS = 1
    """Tokens that see each other, such as an image's, are added to a run. One block may lie in several pieces."""
    UNKNOWN = 2


def _code_made_by(factory: str, *arguments: Any) -> Any:
    return getattr(masking_utils, factory)(*arguments).__code__ if hasattr(masking_utils, factory) else None


_AND = masking_utils.and_masks().__code__
_SHAPES = {
    causal_mask_function.__code__: _MaskShape.RUN,
    bidirectional_mask_function.__code__: _MaskShape.RUN,
    _AND: _MaskShape.RUN,
    _code_made_by("sliding_window_overlay", 1): _MaskShape.RUN,
    _code_made_by("sliding_window_bidirectional_overlay", 1): _MaskShape.RUN,
    _code_made_by("chunked_overlay", 1, None): _MaskShape.RUN,
    _code_made_by("packed_sequence_mask_function", None): _MaskShape.RUN,
    _code_made_by("remap_positions_for_packed_sequence", None, None): _MaskShape.RUN,
    _code_made_by("or_masks"): _MaskShape.BLOCKS,
    _code_made_by("blockwise_overlay", None): _MaskShape.BLOCKS,
}
"""transformers' mask functions, by their code. Those that join others have at least the shape of each part."""
_AND_NAME = _AND.co_name


class _Pattern(NamedTuple):
    """One of transformers' mask functions, and the queries and keys that it is asked about."""

    function: Callable[..., Tensor]
    """It takes the sequence, the head, and the absolute positions of query and key."""
    batch: int
    queries: int
    keys: int
    q_offset: int | Tensor
    kv_offset: int
    device: torch.device | str

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def sees(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return (B, rows, n) flags of visibility, for (rows, 1) queries and keys that broadcast to that shape."""
        sequences = self.arange(self.batch)[:, None, None]
        visible = self.function(sequences, sequences.new_zeros(()), rows + self.q_offset, columns + self.kv_offset)
        return visible.expand(self.batch, len(rows), columns.shape[-1])


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    config: PreTrainedConfig,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor | None:
    """Return None if the layers need no mask, a compact mask if ranges of keys can express it, or else a dense one."""
    use = mask_use(config)
    pattern = _Pattern(mask_function, batch_size, q_length, kv_length, q_offset, kv_offset, device)
    used = _keys_in_use(attention_mask, pattern)
    if use is MaskUse.READS_PADDING:
        use = MaskUse.PASSES_ON if used is None else MaskUse.ADDS
    passes_on = use in (MaskUse.PASSES_ON, MaskUse.SLICES_ROWS)
    if not torch.jit.is_tracing():  # which would record the lengths that these branches depend on
        if used is None and _is_plain(pattern, local_size, allow_is_causal_skip, allow_is_bidirectional_skip):
            if allow_is_bidirectional_skip or use is MaskUse.EDITS:
                return None
            if passes_on:  # None leaves it to each layer's `is_causal`, which some models set wrongly
                return None if layers_say_causal(type(config)) else _causal_marker(batch_size, device)
        # transformers sets `use_vmap` for a model's own patterns.
        if passes_on and not use_vmap and (mask := _compact_mask(pattern, used, use)) is not None:
            return mask
    dense_mask: Callable[..., Tensor | None] = sdpa_mask if passes_on or use is MaskUse.EDITS else eager_mask
    return dense_mask(
        *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask),
        allow_is_causal_skip=False,
        allow_is_bidirectional_skip=allow_is_bidirectional_skip,
        local_size=local_size,
        use_vmap=use_vmap,
        dtype=dtype,
        device=device,
    )


def _keys_in_use(attention_mask: Tensor | None, pattern: _Pattern) -> Tensor | None:
    """Return a boolean (B, Skv) that is False on padding, or None if there is known to be none."""
    padded = prepare_padding_mask(attention_mask, pattern.keys, pattern.kv_offset)
    if padded is None:
        return None
    used = padded[:, pattern.kv_offset : pattern.kv_offset + pattern.keys].bool()
    return None if not is_tracing(used) and used.all() else used


def _is_plain(pattern: _Pattern, local_size: int | None, causal: bool, bidirectional: bool) -> bool:
    """Whether each query sees all keys, or all up to a diagonal that ends at the bottom right."""
    if isinstance(pattern.q_offset, Tensor):  # a static cache, whose tail is not filled yet
        return bidirectional and local_size is None
    q_end, kv_end = pattern.q_offset + pattern.queries, pattern.kv_offset + pattern.keys
    if local_size is not None and max(q_end, kv_end) > local_size:
        return False
    return bidirectional or (causal and q_end == kv_end)


def _compact_mask(pattern: _Pattern, used: Tensor | None, use: MaskUse) -> Tensor | None:
    if (shape := _shape_of(pattern.function)) is _MaskShape.UNKNOWN:
        return None
    ranges, hidden = _key_ranges(pattern), None
    if used is not None:
        first, end = _span(used)[:, None].split(1, dim=-1)
        ranges = ranges.clamp(first, end)
        if is_tracing(used) or used.sum() != (end - first).sum():  # a trace must allow for holes
            hidden = ~used
    if hidden is not None and use is MaskUse.SLICES_ROWS:
        return None
    if shape is _MaskShape.BLOCKS and (is_tracing(ranges) or not _is_exact(pattern, ranges, used)):
        return None
    return pack_compact(ranges.expand(pattern.batch, -1, -1), hidden)


def _shape_of(function: Any) -> _MaskShape:
    if function is causal_mask_function or function is bidirectional_mask_function:
        return _MaskShape.RUN
    if torch.compiler.is_dynamo_compiling():  # which cannot look into a closure
        return _MaskShape.RUN if getattr(function, "__name__", None) == _AND_NAME else _MaskShape.UNKNOWN
    if not hasattr(function, "__code__") or function.__code__ not in _SHAPES:
        return _MaskShape.UNKNOWN
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [part for held in captured for part in (held if isinstance(held, tuple) else [held]) if callable(part)]
    return max([_SHAPES[function.__code__], *map(_shape_of, parts)])


def _key_ranges(pattern: _Pattern) -> Tensor:
    """Return (B or 1, Sq or 1, 2) ranges, for a pattern in which each query sees one run of keys around itself."""
    if pattern.function is bidirectional_mask_function:
        return (pattern.arange(2) * pattern.keys)[None, None]
    rows = pattern.arange(pattern.queries)[:, None]
    diagonal = rows + (pattern.q_offset - pattern.kv_offset)
    if pattern.function is causal_mask_function:
        return (pattern.arange(2) * (diagonal + 1))[None]
    if pattern.queries == 1:  # in a decode step, one call for all keys is the quickest
        return _span(pattern.sees(rows, pattern.arange(pattern.keys)))
    return _bisect(pattern, rows, diagonal.clamp(0, pattern.keys - 1))


def _span(flags: Tensor) -> Tensor:
    """Return the first true index on the last axis and the one after the last, or (0, 0) if there is none."""
    size = flags.shape[-1]
    index = torch.arange(size, device=flags.device)  # Inductor cannot compile `flags.max(-1)`
    first, end = index.where(flags, size).amin(-1), index.where(flags, -1).amax(-1) + 1
    return torch.stack([first.minimum(end), end], dim=-1)


def _is_exact(pattern: _Pattern, ranges: Tensor, used: Tensor | None) -> bool:
    """Whether the ranges agree with the pattern on every key in use. This does ask about every pair."""
    columns = pattern.arange(pattern.keys)
    for rows in pattern.arange(pattern.queries).split(_ROWS_AT_ONCE):
        first, end = ranges[:, rows].split(1, dim=-1)
        wrong = pattern.sees(rows[:, None], columns) != ((first <= columns) & (columns < end))
        if (wrong if used is None else wrong & used[:, None]).any():
            return False
    return True


def _bisect(pattern: _Pattern, rows: Tensor, start: Tensor) -> Tensor:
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


def is_compact(mask: Tensor) -> bool:
    return mask.dtype == COMPACT


def _causal_marker(batch: int, device: torch.device | str) -> Tensor:
    return torch.empty(batch, 1, 1, 0, dtype=COMPACT, device=device)


def is_causal_marker(mask: Tensor) -> bool:
    return mask.dtype == COMPACT and mask.shape[-1] == 0


def pack_compact(ranges: Tensor, hidden: Tensor | None = None) -> Tensor:
    """Make a compact mask of (B, Sq or 1, 2) ranges and, if given, (B, Skv) flags of hidden keys."""
    table = ranges.int()
    if hidden is not None:
        table = torch.cat([pad(hidden.int()[..., None], (2, 0)), pad(table, (0, 1))], dim=1)
    return table[:, None].view(COMPACT)


def unpack_compact(mask: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor | None]:
    """Turn a compact mask into the `key_ranges` and `attn_mask` of `flash_attn`."""
    table = mask.view(torch.int32).squeeze(1)
    rows, columns = table.shape[-2:]
    if columns == 2 and rows in (1, queries):
        return table, None
    if columns == 3 and rows - keys in (1, queries):
        return table[:, keys:, :2], table[:, None, :keys, 2].bool()
    raise NotImplementedError(
        f"attention_mask has shape {tuple(mask.shape)}, which is not attnkit's mask for {queries} queries and {keys} "
        "keys. If the model edits its mask, pass it a dense one of four dimensions"
    )
