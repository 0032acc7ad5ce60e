"""Letting transformers' continuous batching keep attnkit's attention, for the models that `paged` can serve.

Under a name that it does not know, transformers builds no mask. So a trial pass must first show that every layer hands
the cache's keywords on to `attend`.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from attnkit.compat.transformers import fallback, families, keywords, paged
from attnkit.compat.transformers.attention import PACKED_ATTENTION
from attnkit.compat.transformers.families import NAME, MaskUse

_UPDATE_PARAMETERS = ["self", "key_states", "value_states", "layer_idx", "kwargs"]
_STEP_KEYWORDS = {
    "cu_seq_lens_q": Tensor,
    "cu_seq_lens_k": dict[str, Tensor],
    "read_index": list[Tensor],
    "write_index": list[Tensor],
}
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_TRIAL_TOKENS = 2

_managers: WeakSet[Any] = WeakSet()
"""Those that have run on attnkit. One that is kept for later has no masks, and so can take no other attention."""


@cache
def has_known_interface() -> bool:
    """Whether the private names that `paged` cannot do without are as in transformers 5.27."""
    with suppress(AttributeError, ImportError):
        from transformers.generation.continuous_batching import cache_allocators, input_outputs

        return (
            list(inspect.signature(PagedAttentionCache.update).parameters) == _UPDATE_PARAMETERS
            and {"config", "layer_to_allocator"} <= set(inspect.unwrap(PagedAttentionCache.__init__).__code__.co_names)
            and _STEP_KEYWORDS.items() <= input_outputs.PagedAttentionArgs.__annotations__.items()
            and cache_allocators.SlidingAttentionCacheAllocator.layer_type == "sliding_attention"
        )
    return False


def choose_attention(stock: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Stand in for `switch_to_cb_friendly_attn`, which refuses our name."""
    if NAME not in (model.config._attn_implementation, model.config.get_text_config()._attn_implementation):
        if manager not in _managers or not stand_in(manager, model):
            stock(manager, model, *args, **kwargs)
    elif reason := _admit(manager, model):
        fallback.warn(model, f"it cannot serve continuous batching, as {reason}")
        model.set_attn_implementation(fallback.replaced_implementation(model))
        stock(manager, model, *args, **kwargs)
        manager._original_attn_impl = NAME  # which the manager sets again when it stops


def stand_in(manager: Any, model: Any) -> bool:
    """Give a model attnkit's attention until the manager stops, if that can serve it."""
    if families.obstacle(model) or not hasattr(manager, "_original_attn_impl"):
        return False
    current = model.config._attn_implementation
    model.set_attn_implementation(NAME)
    if _admit(manager, model):
        model.set_attn_implementation(current)
        return False
    manager._original_attn_impl = manager._original_attn_impl or current
    return True


def _admit(manager: Any, model: Any) -> str | None:
    """Let `paged` serve the model, or say why it cannot."""
    config = model.config.get_text_config()
    paged.served.pop(id(config), None)
    paged.served_in_place.pop(id(config), None)
    if not has_known_interface():
        return "this release of transformers has changed its paged cache"
    if any(not parameter.is_cpu for parameter in model.parameters()):
        return "the model is not on a CPU"
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"the model has layers of type {min(others)}"
    if families.mask_use(config) is MaskUse.SLICES_ROWS:
        return "the model drops some of its queries"
    trial, positions = _Trial(), torch.arange(_TRIAL_TOKENS)[None]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            model.eval()(input_ids=torch.zeros_like(positions), position_ids=positions, cache=trial, use_cache=False)
    except Exception as error:  # if the model is at fault, the stock code raises in its turn
        return str(error)
    if not trial.written or trial.written != trial.attended:
        return "a layer does not hand its keywords on to the attention function"
    paged.served[id(config)] = config
    if trial.is_untouched:
        paged.served_in_place[id(config)] = config
    _managers.add(manager)
    return None


class _Trial(PagedAttentionCache):
    """A cache that stores nothing, and watches what reaches `attend`. Its class tells the model to build no mask."""

    def __init__(self) -> None:
        lengths = torch.tensor([0, _TRIAL_TOKENS], dtype=torch.int32)
        self.step = paged.Step(lengths, lengths, None)
        self.written: set[int] = set()
        self.attended: set[int] = set()
        self.is_untouched = True

    @torch.compiler.disable
    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> paged.Pair:
        self.written.add(layer_idx)
        kwargs[PACKED_ATTENTION] = partial(self._attend, layer_idx, (key_states, value_states))
        return key_states, value_states

    def _attend(self, layer_idx: int, written: paged.Pair, *call: Any) -> Tensor:
        module, query, key, value, mask, scores, options = call
        if mask is not None or scores["position_bias"] is not None:
            raise NotImplementedError("the model has a mask or a bias of its own")
        if reason := fallback.why_not_for(query) or (keywords.obstacle(module, options) or [None])[0]:
            raise NotImplementedError(reason)
        self.attended.add(layer_idx)
        self.is_untouched &= key is written[0] and value is written[1]
        return self.step.attend(None, *call)
