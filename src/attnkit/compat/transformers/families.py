"""What each family of models does with the mask that it is given."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache

import torch
from transformers import PreTrainedConfig, PreTrainedModel


class MaskUse(Enum):
    PASSES_ON = auto()
    """Hands it to the attention function as it is."""
    SLICES_ROWS = auto()
    """Drops the queries whose logits nobody wants."""
    EDITS = auto()
    """Computes with it, and so needs the dense boolean mask of `sdpa`."""
    ADDS = auto()
    """Adds it to a bias, and so needs the dense additive mask of `eager`."""
    EAGER_ONLY = auto()
    """Adds it to scores of its own, or does not say which layers are causal. Any mask of ours gives wrong results."""


_SPECIAL = {
    **dict.fromkeys(("gemma4", "gemma4_unified"), MaskUse.SLICES_ROWS),
    **dict.fromkeys(("doge", "falcon", "lightglue", "nemotron_asr_streaming", "t5gemma2"), MaskUse.EDITS),
    "beit": MaskUse.ADDS,
    "pegasus_x": MaskUse.EAGER_ONLY,  # claims flash attention, but its decoder does not call itself causal
}
"""By the name of the family's package in `transformers.models`."""


def mask_use(config: PreTrainedConfig) -> MaskUse:
    """Raises for a model that would be miscomputed."""
    use = MaskUse(_traceable_lookup(type(config)))
    if use is MaskUse.EAGER_ONLY:
        raise NotImplementedError(
            f"config is a {type(config).__name__}, whose models work only with their own attention code: "
            'use attn_implementation="eager"'
        )
    return use


def is_served(model: PreTrainedModel) -> bool:
    return (
        model._can_set_attn_implementation()
        and MaskUse(_traceable_lookup(type(model.config))) is not MaskUse.EAGER_ONLY
    )


@torch.compiler.assume_constant_result
def _traceable_lookup(config_class: type) -> int:
    return _lookup(config_class).value


@cache
def _lookup(config_class: type) -> MaskUse:
    for base in config_class.__mro__[: config_class.__mro__.index(PreTrainedConfig)]:
        if special := _SPECIAL.get(base.__module__.rpartition(".configuration_")[2]):
            return special
        if models := _models_of(base):
            return MaskUse.PASSES_ON if any(map(_takes_fused_attention, models)) else MaskUse.EAGER_ONLY
    return MaskUse.PASSES_ON


def _models_of(config_class: type) -> list[type[PreTrainedModel]]:
    """The models of this configuration or, for a part that has none of its own, those of its family."""
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is not None]
    own = [model for model in models if model.config_class is config_class]
    return own or [model for model in models if model.config_class.__module__ == config_class.__module__]


def _descendants(model: type[PreTrainedModel]) -> Iterator[type[PreTrainedModel]]:
    for child in model.__subclasses__():
        yield child
        yield from _descendants(child)


def _takes_fused_attention(model: type[PreTrainedModel]) -> bool:
    return (model._supports_sdpa or model._supports_flash_attn) and model._can_set_attn_implementation()
