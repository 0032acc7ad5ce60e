"""Making "attnkit" an attention implementation that works wherever the stock ones do.

transformers has registries for the attention and mask functions. Three more places accept only the names that they
know, and the paged cache gathers its keys. Each is wrapped here, and behaves as before for every other name.
"""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer, PreTrainedConfig, PreTrainedModel
from transformers.generation import ContinuousBatchingManager

from attnkit.compat.modules.mixins import subclass
from attnkit.compat.modules.report import Report
from attnkit.compat.transformers import batching, families, paged, selection
from attnkit.compat.transformers.attention import attend
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.mask import build_mask
from attnkit.compat.transformers.model import GeneratingModel, PatchedModel
from attnkit.runtime.pickles import keep_loadable


class _Pair:
    def __new__(cls, *pair: Any) -> Any:
        return pair


_RELEASED = {
    "attention.WarnsOfWeights": PatchedModel,
    "cache.GrowingLayer": DynamicLayer,
    "cache.GrowsItsCaches": GeneratingModel,
    "mixins._empty": lambda mixin, stock: object.__new__(subclass(mixin, stock)),
    "patching._Setting": _Pair,
    "report.Report": Report,
}
"""What the private names in pickles of 0.1.0 load as. The mixins in `norms` and `latent` still have theirs."""


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, build_mask)  # without it, padding would never reach `attend`
    selection.register()
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _choose_implementation)
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", batching.choose_attention)
    if batching.has_known_interface():
        _wrap(batching.PagedAttentionCache, "update", paged.update)
    _wrap(PreTrainedConfig, "output_attentions", _switch_to_eager)
    keep_loadable({f"{__package__}.{path}": value for path, value in _RELEASED.items()})


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper(stock, ...)` in place of a method, or of a property's setter, if this release still has it."""
    if (found := vars(owner).get(name)) is None:
        return
    stock = found.fset if isinstance(found, property) else found
    wrapped = wraps(stock or found)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    setattr(owner, name, found.setter(wrapped) if isinstance(found, property) else wrapped)


def _choose_implementation(
    stock: Callable[..., str], model: PreTrainedModel, requested_attention: str | None, is_init_check: bool = False
) -> str:
    """A model that cannot be served keeps the implementation that it has, or is built with its default one."""
    reason = families.obstacle(model, is_init_check) if requested_attention == NAME else None
    if reason is None:
        if requested_attention == NAME:
            selection.prepare_for_blocks()
        return stock(model, requested_attention, is_init_check)
    current = model.config._attn_implementation
    chosen = stock(model, None if current == NAME else current, is_init_check)
    if is_init_check:
        model.config._attn_implementation = chosen  # its parts' too
    warnings.warn(f'attnkit leaves {type(model).__name__} on "{chosen}" attention: {reason}', stacklevel=1)
    return chosen


def _switch_to_eager(stock: Callable[..., None], config: PreTrainedConfig, output_attentions: bool) -> None:
    if output_attentions and config._attn_implementation == NAME:
        warnings.warn('attnkit leaves the model on "eager" attention: config.output_attentions is set', stacklevel=3)
        config._attn_implementation = "eager"
    stock(config, output_attentions)
