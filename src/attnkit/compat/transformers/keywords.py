"""The keywords that transformers hands to an attention function, besides those that `attend` names.

Each is honoured, is known to have no effect, or sends the call to the code that attnkit replaced.
"""

import inspect
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils.output_capturing import _active_collector

from attnkit.compat.transformers import fallback
from attnkit.compat.transformers.families import all_models

WANTS_WEIGHTS = "output_attentions is set, and it never holds the attention weights"

_ACCOUNTED_FOR = frozenset(
    (
        *("output_attentions", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k"),  # honoured below
        *("sliding_window", "indices"),  # the mask says the same
        *("max_length_q", "max_length_k", "deterministic"),  # hints for FlashAttention
        # For other parts of a model, which passes all its keywords on to every layer.
        *("use_cache", "cache_position", "seq_idx", "num_items_in_batch", "return_dict", "logits_to_keep", "labels"),
        *("shift_labels", "output_hidden_states", "output_router_logits", "token_type_ids", "mm_token_type_ids"),
    )
)


class _Request(threading.local):
    def __init__(self) -> None:
        self.wants_weights = False


request = _Request()
"""What a patched model's caller asked for. Some models collect the weights without telling their layers."""


def obstacle(module: torch.nn.Module, options: dict[str, Any]) -> str | None:
    """Why only the model's `eager` function can serve a call with these keywords, if that is so."""
    if options.get("output_attentions") or request.wants_weights or _hooks_collect_weights():
        return WANTS_WEIGHTS
    for name, value in options.items():
        if name not in _ACCOUNTED_FOR and value is not None and _may_matter(type(module), name):
            return f"it does not implement {name}"
    return None


def _hooks_collect_weights() -> bool:
    collected = None if torch.compiler.is_compiling() else _active_collector.get()
    return bool(collected) and any(name.endswith("attentions") for name in collected or ())


@torch.compiler.assume_constant_result
def _may_matter(layer: type, name: str) -> bool:
    return not _passes_by(layer, name)


@cache
def _passes_by(layer: type, name: str) -> bool:
    """Whether the keyword is meant for a model or for `generate`, and this layer's `eager` function ignores it."""
    inputs = (inspect.signature(model.forward).parameters for model in all_models() if "forward" in vars(model))
    is_known = hasattr(GenerationConfig(), name) or any(name in parameters for parameters in inputs)
    return is_known and name not in fallback.eager_parameters(layer)


def packed_ranges(module: torch.nn.Module, query: Tensor, key: Tensor, options: dict[str, Any]) -> Tensor | None:
    """(B, Sq, 2), the keys of each query's own text, if the keywords say that several texts are packed."""
    batch, queries, keys = query.shape[0], query.shape[-2], key.shape[-2]
    if (cu_seqlens_q := options.get("cu_seq_lens_q")) is not None:
        cu_seqlens_kv = options.get("cu_seq_lens_k")
        return _from_lengths(cu_seqlens_q, cu_seqlens_q if cu_seqlens_kv is None else cu_seqlens_kv, query, keys)
    # `eager` and `sdpa` learn of restarting positions from the mask alone, but FlashAttention looks for itself.
    if (positions := options.get("position_ids")) is None or "flash" not in getattr(module, fallback.REPLACED, ""):
        return None
    if batch != 1 or queries != keys or positions.shape != (1, queries):
        return None
    texts = (positions == positions.min()).cumsum(-1)
    return torch.stack([torch.searchsorted(texts, texts, right=right) for right in (False, True)], dim=-1)


def _from_lengths(cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor, query: Tensor, keys: int) -> Tensor | None:
    """As for FlashAttention, the lengths run through the batch's rows, one after the other."""
    if cu_seqlens_q.shape[0] <= 2 or cu_seqlens_q.shape != cu_seqlens_kv.shape:
        return None
    batch, queries, device = query.shape[0], query.shape[-2], query.device
    cu_seqlens_q, cu_seqlens_kv = cu_seqlens_q.to(device, torch.int64), cu_seqlens_kv.to(device, torch.int64)
    tokens = torch.arange(batch * queries, device=device).view(batch, queries)
    texts = torch.searchsorted(cu_seqlens_q[1:-1], tokens, right=True)
    ranges = torch.stack([cu_seqlens_kv[texts], cu_seqlens_kv[texts + 1]], dim=-1)
    ranges = ranges - keys * torch.arange(batch, device=device)[:, None, None]
    # Lengths of other tokens reach this layer too: a text's in a vision tower, or a prompt's in a decode step.
    are_its_own = (cu_seqlens_q[-1] == batch * queries) & (cu_seqlens_kv[-1] == batch * keys)
    return ranges.clamp(0, keys).where(are_its_own, keys * torch.arange(2, device=device))
