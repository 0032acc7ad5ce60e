"""The keywords that transformers hands to an attention function, besides those that `attend` names.

Each is honoured, is known to have no effect, or sends the call to the code that attnkit replaced.
"""

import inspect
import threading
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import Module
from transformers import GenerationConfig
from transformers.utils.output_capturing import _active_collector

from attnkit.compat.transformers import fallback
from attnkit.compat.transformers.families import all_models

_ACCOUNTED_FOR = frozenset(
    (
        *("output_attentions", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k"),  # honoured below
        "indices",  # honoured by `attend`
        "sliding_window",  # the mask says the same
        *("max_length_q", "max_length_k", "deterministic"),  # hints for FlashAttention
        # For other parts of a model, which passes all its keywords on to every layer.
        *("use_cache", "cache_position", "seq_idx", "num_items_in_batch", "return_dict", "logits_to_keep", "labels"),
        *("shift_labels", "output_hidden_states", "output_router_logits", "token_type_ids", "mm_token_type_ids"),
        *("special_tokens_mask", "offset_mapping", "length", "overflow_to_sample_mapping"),  # from a tokenizer
        "tokenizer",  # for stop strings, which `generate` passes on too
    )
)


class _Request(threading.local):
    def __init__(self) -> None:
        self.wants_weights = False


request = _Request()
"""What a patched model's caller asked for. Some models collect the weights without telling their layers."""
_collected_in_training: WeakSet[Module] = WeakSet()


def obstacle(module: Module, options: dict[str, Any]) -> tuple[str, bool] | None:
    """Say why attnkit cannot serve a call with these keywords, and whether only the layer's `eager` function can."""
    if options.get("output_attentions") or _weights_are_collected(module):
        return "output_attentions is set, and it never holds the attention weights", True
    if getattr(module, "_forward_hooks", None) and _user_hooks_see_weights(module):
        return "a forward hook may read the attention weights, which it never holds", True
    for name, value in options.items():
        if name not in _ACCOUNTED_FOR and value is not None:
            if _is_read_by_eager(type(module), name):
                return f"it does not implement {name}", True
            if not _is_for_another_part(name):
                return f"it does not know the keyword {name}", False
    return None


def are_plain(module: Module, options: dict[str, Any]) -> bool:
    """Whether the keywords ask for nothing at all."""
    if not _ACCOUNTED_FOR.issuperset(options) or options.get("cu_seq_lens_q") is not None:
        return False
    if options.get("output_attentions") or _weights_are_collected(module):
        return False
    return "flash" not in module.__dict__.get(fallback.REPLACED, "")  # which looks for packed texts itself


def _weights_are_collected(module: Module) -> bool:
    if torch.compiler.is_compiling():  # Dynamo cannot look at transformers' collector
        return request.wants_weights
    collector = _active_collector.get()
    wanted = request.wants_weights or (bool(collector) and any(name.endswith("attentions") for name in collector))
    if not getattr(module, "training", False):
        return wanted
    # Gradient checkpointing runs the layer again when nothing collects, and must get the same function.
    if wanted:
        _collected_in_training.add(module)
    elif collector is not None:
        _collected_in_training.discard(module)
    return module in _collected_in_training


def _user_hooks_see_weights(module: Module) -> bool:
    owners = (getattr(hook, "__module__", None) or "" for hook in module._forward_hooks.values())
    had_weights = getattr(module, fallback.REPLACED, None) == "eager"
    return had_weights and not all(owner.startswith("transformers.") for owner in owners)


@torch.compiler.assume_constant_result
def _is_read_by_eager(layer: type, name: str) -> bool:
    return name in fallback.eager_parameters(layer)


@torch.compiler.assume_constant_result
def _is_for_another_part(name: str) -> bool:
    return _is_model_input(name)


@cache
def _is_model_input(name: str) -> bool:
    """Whether some model's forward pass or `generate` takes the keyword."""
    inputs = (inspect.signature(model.forward).parameters for model in all_models() if "forward" in vars(model))
    return hasattr(GenerationConfig(), name) or any(name in parameters for parameters in inputs)


def packed_ranges(
    module: Module, query: Tensor, keys: int, visible: Tensor | None, options: dict[str, Any]
) -> Tensor | None:
    """Return (B, Sq, 2), the keys of each query's own text, if the keywords say that several texts are packed.

    `visible` is the mask's ranges, if it has any.
    """
    if options.get("cu_seq_lens_q") is not None:
        return _from_lengths(module, query, keys, visible, options)
    # `eager` and `sdpa` learn of restarting positions from the mask alone, but FlashAttention looks for itself.
    if (positions := options.get("position_ids")) is None or "flash" not in getattr(module, fallback.REPLACED, ""):
        return None
    if query.shape[0] != 1 or query.shape[-2] != keys or positions.shape != (1, keys):
        return None
    texts = (positions == positions.min()).cumsum(-1)
    return torch.stack([torch.searchsorted(texts, texts, right=right) for right in (False, True)], dim=-1)


def _from_lengths(
    module: Module, query: Tensor, keys: int, visible: Tensor | None, options: dict[str, Any]
) -> Tensor | None:
    """Turn `cu_seq_lens_*`, which run through the batch's rows, into ranges. Tokens after them are one more text."""
    batch, queries, device = query.shape[0], query.shape[-2], query.device
    cu_seqlens_q, cu_seqlens_kv = options["cu_seq_lens_q"].to(device, torch.int64), options.get("cu_seq_lens_k")
    cu_seqlens_kv = cu_seqlens_q if cu_seqlens_kv is None else cu_seqlens_kv.to(device, torch.int64)
    if cu_seqlens_q.shape[0] <= 2 or cu_seqlens_q.shape != cu_seqlens_kv.shape:
        return None
    tokens = torch.arange(batch * queries, device=device).view(batch, queries)
    texts = torch.searchsorted(cu_seqlens_q[1:], tokens, right=True)
    edges = torch.cat([cu_seqlens_kv, cu_seqlens_kv.new_full((1,), batch * keys)])
    ranges = torch.stack([edges[texts], edges[texts + 1]], dim=-1)
    ranges = ranges - keys * torch.arange(batch, device=device)[:, None, None]

    # Lengths of other tokens reach this layer too: a text's in a vision tower, or a prompt's in a decode step.
    are_its_own = (cu_seqlens_q[-1] == batch * queries) & (cu_seqlens_kv[-1] == batch * keys)
    if hasattr(getattr(module, "config", None), "vocab_size"):  # a text may be padded, or begin a static cache
        keys_in_use = visible[..., 1].amax() if visible is not None and batch == 1 else keys
        are_its_own = are_its_own | ((cu_seqlens_q[-1] <= batch * queries) & (keys_in_use <= queries))
    return ranges.clamp(0, keys).where(are_its_own, keys * torch.arange(2, device=device))
