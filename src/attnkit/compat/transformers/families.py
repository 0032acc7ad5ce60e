"""Which models can take attnkit's attention, and what each family does with the mask that it is given."""

import inspect
import re
import sys
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache

import torch
from transformers import PreTrainedConfig, PreTrainedModel

NAME = "attnkit"
"""The name under which transformers knows our attention."""


class MaskUse(Enum):
    PASSES_ON = auto()
    """The model hands it to the attention function as it is."""
    SLICES_ROWS = auto()
    """It drops the rows of the queries whose logits nobody wants."""
    READS_PADDING = auto()
    """It mixes padded tokens into the others, so a query that sees no key must get what `eager` gives it."""
    EDITS = auto()
    """It computes with the mask, or may do so, and so needs what `sdpa` gets: a dense boolean mask, or None."""
    ADDS = auto()
    """It adds the mask to a bias, and so needs the dense additive mask of `eager`."""
    EAGER_ONLY = auto()
    """It adds the mask to scores of its own, or has no attention."""


_SPECIAL = {
    **dict.fromkeys(("gemma4", "gemma4_unified"), MaskUse.SLICES_ROWS),
    **dict.fromkeys(("doge", "falcon", "lasr", "lightglue", "nemotron_asr_streaming", "t5gemma2"), MaskUse.EDITS),
    **dict.fromkeys(("beit", "Gemma4AudioConfig"), MaskUse.ADDS),
    **dict.fromkeys(("hy_v4", "hy_v4_vl"), MaskUse.PASSES_ON),  # they claim only `eager`, for their sinks
    "recurrent_gemma": MaskUse.READS_PADDING,
    "pegasus_x": MaskUse.EAGER_ONLY,  # claims flash attention, but its encoder has attention code of its own
}
"""The exceptions, by the name of the configuration's class, or of the family's package in `transformers.models`."""


def obstacle(model: PreTrainedModel, under_construction: bool = False) -> str | None:
    """Say why the model must keep its attention implementation, if it must."""
    config = model.config
    if not model._can_set_attn_implementation() or mask_use(config) is MaskUse.EAGER_ONLY:
        return "it has none, or its own code"
    if config.output_attentions:
        return "config.output_attentions is set"
    if mask_use(config) not in (MaskUse.EDITS, MaskUse.ADDS) and any(map(_reads_masks_in_other_code, model.modules())):
        return "a layer has code of its own that takes the mask"
    if under_construction and _picks_layers_by_name(type(model)):
        return "it builds other layers for each implementation"
    return None


def mask_use(config: PreTrainedConfig) -> MaskUse:
    return MaskUse(_traceable_mask_use(type(config)))


@torch.compiler.assume_constant_result
def default_implementation(config_class: type) -> str:
    """Return the implementation that transformers gives a model that asks for none."""
    return "sdpa" if _supports_sdpa(config_class) else "eager"


@torch.compiler.assume_constant_result
def layers_say_causal(config_class: type) -> bool:
    """Whether `is_causal` is always True in the family's code, so that a causal mask can go without saying."""
    return _is_causal_values(config_class) == {"True"}


def all_models(base: type[PreTrainedModel] = PreTrainedModel) -> Iterator[type[PreTrainedModel]]:
    """The model classes that have been imported."""
    for child in base.__subclasses__():
        yield child
        yield from all_models(child)


@torch.compiler.assume_constant_result
def _traceable_mask_use(config_class: type) -> int:
    return _mask_use(config_class).value


@cache
def _mask_use(config_class: type) -> MaskUse:
    for base in _lineage(config_class):
        if special := _SPECIAL.get(base.__name__) or _SPECIAL.get(_family(base)):
            return special
        if models := _models_of(base):
            if not any(map(_takes_fused_attention, models)):
                return MaskUse.EAGER_ONLY
            if base.__module__.startswith("transformers."):
                return MaskUse.PASSES_ON
            return MaskUse.EDITS if _supports_sdpa(base) else MaskUse.ADDS  # code that nobody tried
    return MaskUse.PASSES_ON


@cache
def _supports_sdpa(config_class: type) -> bool:
    models = _nearest_models(config_class)
    return not models or any(model._supports_sdpa for model in models)


@cache
def _is_causal_values(config_class: type) -> set[str]:
    files = {model.__module__ for model in _nearest_models(config_class)}
    sources = (inspect.getsource(sys.modules[file]) for file in files if file.startswith("transformers."))
    return {value for source in sources for value in re.findall(r"is_causal ?= ?(\w+)", source)}


def _family(config_class: type) -> str:
    return config_class.__module__.rpartition(".configuration_")[2]


def _lineage(config_class: type) -> list[type]:
    return [base for base in config_class.__mro__ if issubclass(base, PreTrainedConfig)][:-1]


def _nearest_models(config_class: type) -> list[type[PreTrainedModel]]:
    return next(filter(None, map(_models_of, _lineage(config_class))), [])


def _models_of(config_class: type) -> list[type[PreTrainedModel]]:
    """The models of this configuration or, for a part that has none of its own, those of its family."""
    models = [model for model in all_models() if model.config_class is not None]
    own = [model for model in models if model.config_class is config_class]
    return own or [model for model in models if model.config_class.__module__ == config_class.__module__]


def _takes_fused_attention(model: type[PreTrainedModel]) -> bool:
    return (model._supports_sdpa or model._supports_flash_attn) and model._can_set_attn_implementation()


def _reads_masks_in_other_code(module: torch.nn.Module) -> bool:
    """Whether someone has put a layer of theirs in a stock model. It may not know a compact mask."""
    file = getattr(module.forward, "__module__", None) or ""
    if isinstance(module, PreTrainedModel) or file.partition(".")[0] in ("transformers", "torch", "attnkit"):
        return False
    return inspect.ismethod(module.forward) and "attention_mask" in inspect.signature(module.forward).parameters


def _picks_layers_by_name(model: type) -> bool:
    """Whether its file has a table of attention classes, in which our name would be a `KeyError`."""
    tables = (value for value in vars(sys.modules[model.__module__]).values() if isinstance(value, dict))
    return any(isinstance(table.get("eager"), type) for table in tables)
