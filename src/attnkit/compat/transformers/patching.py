"""Switching a loaded model to attnkit, and back."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import Module
from transformers import DynamicCache, DynamicLayer, GenerationMixin, PreTrainedConfig, PreTrainedModel

from attnkit.compat.transformers import latent, norm_table
from attnkit.compat.transformers.attention import WarnsOfWeights
from attnkit.compat.transformers.cache import GrowsItsCaches
from attnkit.compat.transformers.families import is_served
from attnkit.compat.transformers.mixins import Mixin, mix_in, mix_out
from attnkit.compat.transformers.norms import Norm
from attnkit.compat.transformers.report import Report
from attnkit.ops.checks import FLOATS

_BEFORE = "_before_attnkit"


class _Setting(NamedTuple):
    """Kept on the model, so it follows copies, and unpickling it imports this package and registers the name."""

    config: PreTrainedConfig
    implementation: str | None

    def restore(self) -> None:
        self.config._attn_implementation_internal = self.implementation  # the public setter overwrites the parts' too


def patch(model: Module) -> Report:
    """Give a transformers model attnkit's attention and norms, a cache that grows in place, and absorbed MLA.

    The model is changed in place, and keeps its parameters, hooks and state dict. Patching again picks up new modules.

    Args:
        model: A `PreTrainedModel`, or a module that holds some, such as a PEFT or compiled wrapper.

    Returns:
        What was swapped, and what was left and why.

    Raises:
        NotImplementedError: For a model that attnkit cannot serve, which is left as it was.

    Example:
        print(attnkit.compat.transformers.patch(model))
    """
    roots, report = _roots(model), Report()
    for root in roots:
        _check_served(root)
    for root in roots:
        _switch_attention(root, report)
        for module in root.modules():
            _swap(module, report)
    return report


def unpatch(model: Module) -> None:
    """Undo `patch`, back to the attention implementation that the model had before."""
    for module in (module for root in _roots(model) for module in root.modules()):
        mix_out(module)
        for setting in vars(module).pop(_BEFORE, ()):
            if setting.implementation != "attnkit":  # or a model that shares the config was patched first, and knows
                setting.restore()


def _roots(model: Module) -> list[PreTrainedModel]:
    if roots := list(_outermost_models(model)):
        return roots
    raise ValueError(f"model is a {type(model).__name__}, but must be or hold a transformers PreTrainedModel")


def _outermost_models(module: Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    elif isinstance(module, Module):
        for child in module.children():
            yield from _outermost_models(child)


def _check_served(model: PreTrainedModel) -> None:
    if not is_served(model):
        raise NotImplementedError(
            f"model is a {type(model).__name__}, which has no attention, or works only with its own attention code"
        )
    if model.config.output_attentions:
        raise NotImplementedError("config.output_attentions is set, but attnkit never holds the attention weights")
    if model.dtype not in FLOATS:
        raise NotImplementedError(f"model has dtype {model.dtype}, but must have float16, bfloat16 or float32")


def _switch_attention(root: PreTrainedModel, report: Report) -> None:
    """A part that cannot be served, such as a convolutional backbone, keeps its own implementation."""
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    for model in models:
        vars(model).setdefault(_BEFORE, list(_settings(model.config)))
    unserved = [model for model in models if not is_served(model)]
    kept = [setting for model in unserved for setting in _settings(model.config)]
    root.set_attn_implementation("attnkit")
    for setting in kept:
        setting.restore()
    for model in models:
        if (
            not isinstance(model, GenerationMixin)
            and "output_attentions" in inspect.signature(model.forward).parameters
        ):
            mix_in(model, WarnsOfWeights)  # a model that generates has a mixin for its cache, and holds one of these
    report.swapped[f"attention: {type(root).__name__}"] += 1
    report.left.update(f"attention: {type(model).__name__} (it has none, or its own code)" for model in unserved)


def _settings(config: PreTrainedConfig) -> Iterator[_Setting]:
    yield _Setting(config, config._attn_implementation)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _settings(part)


def _swap(module: Module, report: Report) -> None:
    choice: type[Mixin] | str
    if isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin):
        part, choice = "cache", GrowsItsCaches if _has_growing_layers(module, report) else "no layer can grow"
    elif latent.is_latent_attention(module):
        part, choice = "MLA", latent.obstacle(module) or latent.AbsorbsLatents
    elif norm_table.is_norm(module):
        part, choice = "norm", type(module) if isinstance(module, Norm) else norm_table.formula(module)
    else:
        return
    if isinstance(choice, str):
        report.left[f"{part}: {type(module).__name__} ({choice})"] += 1
    else:
        mix_in(module, choice)
        report.swapped[f"{part}: {type(module).__name__}"] += 1


def _has_growing_layers(model: Any, report: Report) -> bool:
    if not model._supports_default_dynamic_cache():
        return False
    layers = [type(layer) for layer in DynamicCache(config=model.config).layers]
    report.left.update(
        f"cache: {kind.__name__} (not a plain list of keys)" for kind in layers if kind is not DynamicLayer
    )
    return DynamicLayer in layers
