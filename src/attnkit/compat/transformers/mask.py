"""The mask function that transformers calls, once for each type of layer and step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

from attnkit.compat.transformers import compact
from attnkit.compat.transformers.families import MaskUse, layers_say_causal, mask_use
from attnkit.compat.transformers.ranges import Pattern, Shape, is_exact, key_ranges, shape_of, span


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
    """None if the layers know what their queries see; else a compact mask, if ranges can say it; else a dense one."""
    use = mask_use(config)
    pattern = Pattern(mask_function, batch_size, q_length, kv_length, q_offset, kv_offset, device)
    used = _keys_in_use(attention_mask, pattern)
    if use is MaskUse.READS_PADDING:
        use = MaskUse.PASSES_ON if used is None else MaskUse.ADDS
    passes_on = use in (MaskUse.PASSES_ON, MaskUse.SLICES_ROWS)
    if not torch.jit.is_tracing():  # which would record the lengths that these branches depend on
        if used is None and _is_plain(pattern, local_size, allow_is_causal_skip, allow_is_bidirectional_skip):
            if allow_is_bidirectional_skip or use is MaskUse.EDITS:
                return None
            if passes_on:  # None leaves it to each layer's `is_causal`, which some models set wrongly
                return None if layers_say_causal(type(config)) else compact.causal(batch_size, device)
        # transformers sets `use_vmap` for a model's own patterns.
        if passes_on and not use_vmap and (mask := _compact(pattern, used, use)) is not None:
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


def _keys_in_use(attention_mask: Tensor | None, pattern: Pattern) -> Tensor | None:
    """Boolean (B, Skv), or None if there is known to be no padding."""
    padded = prepare_padding_mask(attention_mask, pattern.keys, pattern.kv_offset)
    if padded is None:
        return None
    used = padded[:, pattern.kv_offset : pattern.kv_offset + pattern.keys].bool()
    return None if not is_tracing(used) and used.all() else used


def _is_plain(pattern: Pattern, local_size: int | None, causal: bool, bidirectional: bool) -> bool:
    """Whether each query sees all keys, or all up to a diagonal that ends at the bottom right."""
    if isinstance(pattern.q_offset, Tensor):  # a static cache, whose tail is not filled yet
        return bidirectional and local_size is None
    q_end, kv_end = pattern.q_offset + pattern.queries, pattern.kv_offset + pattern.keys
    if local_size is not None and max(q_end, kv_end) > local_size:
        return False
    return bidirectional or (causal and q_end == kv_end)


def _compact(pattern: Pattern, used: Tensor | None, use: MaskUse) -> Tensor | None:
    if (shape := shape_of(pattern.function)) is Shape.UNKNOWN:
        return None
    ranges, hidden = key_ranges(pattern), None
    if used is not None:
        first, end = span(used)[:, None].split(1, dim=-1)
        ranges = ranges.clamp(first, end)
        if is_tracing(used) or used.sum() != (end - first).sum():  # a trace must allow for holes
            hidden = ~used
    if hidden is not None and use is MaskUse.SLICES_ROWS:
        return None
    if shape is Shape.BLOCKS and (is_tracing(ranges) or not is_exact(pattern, ranges, used)):
        return None
    return compact.pack(ranges.expand(pattern.batch, -1, -1), hidden)
