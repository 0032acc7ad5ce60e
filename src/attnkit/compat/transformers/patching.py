"""Switching a loaded model to attnkit, and back."""

from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from transformers import DynamicCache, DynamicLayer, GenerationMixin, PreTrainedConfig, PreTrainedModel

from attnkit.backends import gets_torch
from attnkit.compat._shared import may_run_on_cpu
from attnkit.compat.modules.mixins import Mixin, mix_in, mix_out
from attnkit.compat.modules.patching import SLOW_BACKEND, check_options, modules_in, patch_layers, unpatch_layers
from attnkit.compat.modules.report import Report
from attnkit.compat.transformers import bindings, families, fusions, int8_cache, latent, norms, padding, selection
from attnkit.compat.transformers.attention import PRECISION
from attnkit.compat.transformers.cache import GROWING
from attnkit.compat.transformers.fallback import REPLACED
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.model import (
    IMPLEMENTATION,
    OPTIONS,
    GeneratingModel,
    PatchedModel,
    configs_of,
)
from attnkit.literals import CacheDtype, Precision, WeightDtype
from attnkit.ops.checks import FLOATS, one_of

_BEFORE = "_before_attnkit"
"""A model's attribute: its configurations, each with the implementation that it had. So they follow copies."""


def patch(
    model: object,
    *,
    weights: WeightDtype | None = None,
    precision: Precision | None = None,
    kv_cache: CacheDtype | None = None,
    skip_padding: bool | None = None,
) -> Report:
    """Give a transformers model attnkit's attention, norms and linear layers, a growing cache, and absorbed MLA.

    The model is changed in place, and keeps its parameters, hooks and state dict. What attnkit cannot serve is left
    as it is. Patching again picks up new modules.

    Args:
        model: A `PreTrainedModel`, or something that holds some, such as a pipeline or a PEFT or compiled wrapper.
        weights: "int8" or "int4" quantises the linear layers' weights and frees the originals. None changes no weight.
        precision: "int8" gives attention that option of `flash_attn`, on a CPU and in calls that need no gradient.
        kv_cache: "int8" stores the keys and values in 8 bits, on a CPU.
        skip_padding: Whether an encoder computes only its real tokens, and returns zeros for padding.
            None means True inside a SentenceTransformer that pools by the mask, and otherwise False.

    Returns:
        What was swapped, and what was left and why.

    Example:
        print(attnkit.compat.transformers.patch(model))
    """
    check_options(weights, precision, kv_cache, skip_padding)
    report, left, roots = Report(), set[Module](), _roots(model)
    pooled = {root for part in padding.pooled_by_mask(modules_in(model)) for root in _outermost_models(part)}
    for root in roots:
        if why := _obstacle(root):
            report.left[f"model: {type(root).__name__} ({why})"] += 1
            left.update(root.modules())
            continue
        _switch_attention(root, report)
        for module in root.modules():
            _swap(module, report)
        fusions.fuse(root, report)
        _set_precision(root, precision, report)
        padding.set_skipping(root, skips := root in pooled if skip_padding is None else skip_padding, report)
        _keep_options(root, {"precision": precision, "skip_padding": skips}, kv_cache, report)
    patch_layers(modules_in(model), weights, report, left)
    return report


def unpatch(model: object) -> None:
    """Undo `patch`, back to the stock modules and the attention implementation that the model had before.

    Args:
        model: What was given to `patch`, or a copy of it.
    """
    for module in (module for root in _roots(model) for module in root.modules()):
        mix_out(module)
        vars(module).pop(REPLACED, None)
        vars(module).pop(PRECISION, None)
        vars(module).pop(OPTIONS, None)
        for config, implementation in vars(module).pop(_BEFORE, ()):
            if implementation != NAME:  # or a model that shares the config was patched first, and knows
                setattr(config, IMPLEMENTATION, implementation)
    unpatch_layers(modules_in(model))
    bindings.forget()


def _obstacle(root: PreTrainedModel) -> str | None:
    dtypes = {parameter.dtype for parameter in root.parameters() if parameter.is_floating_point()}
    if dtypes and dtypes.isdisjoint(FLOATS):
        return f"no kernels for {one_of(dtypes)}"
    devices = {parameter.device for parameter in root.parameters() if not parameter.is_meta}
    return SLOW_BACKEND if devices and all(map(gets_torch, devices)) else None


def _roots(holder: object) -> list[PreTrainedModel]:
    held = [holder] if isinstance(holder, Module) else getattr(holder, "__dict__", {}).values()
    if roots := list(dict.fromkeys(root for part in held for root in _outermost_models(part))):
        return roots
    raise ValueError(f"model is a {type(holder).__name__}, but must be or hold a transformers PreTrainedModel")


def _outermost_models(module: object) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    elif isinstance(module, Module):
        for child in module.children():
            yield from _outermost_models(child)


def _switch_attention(root: PreTrainedModel, report: Report) -> None:
    """Give the model attnkit's attention, but for the parts that it cannot serve, such as a convolutional backbone."""
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    obstacles = {model: families.obstacle(model) for model in models}
    kept = {id(model.config) for model in models if obstacles[model]}
    switched: dict[int, PreTrainedConfig | None] = {}
    for model in models:  # from the outside in, so a part has the last word on its configurations
        configs = _configs_under(model)
        vars(model).setdefault(_BEFORE, [(config, config._attn_implementation) for config in configs])
        switched |= {id(config): None if kept & {id(config), id(model.config)} else config for config in configs}
    for module in root.modules():
        if (config := switched.get(id(vars(module).get("config")))) and config._attn_implementation != NAME:
            vars(module)[REPLACED] = config._attn_implementation or "eager"
    selection.prepare_for_blocks()
    for config in filter(None, switched.values()):
        setattr(config, IMPLEMENTATION, NAME)

    report.left.update(f"attention: {type(model).__name__} ({why})" for model, why in obstacles.items() if why)
    report.swapped.update(f"attention: {type(model).__name__}" for model in _outermost_served(root))


def _set_precision(root: PreTrainedModel, precision: Precision | None, report: Report) -> None:
    """Note the precision on every module: any may call attention, and models may share a configuration."""
    for module in root.modules():
        vars(module).pop(PRECISION, None)
        if precision:
            vars(module)[PRECISION] = precision
    if precision and not may_run_on_cpu(root):
        report.left[f"precision: {type(root).__name__} (only on a CPU)"] += 1
    elif precision:
        report.swapped.update(f"{precision} prefill: {type(model).__name__}" for model in _outermost_served(root))


def _keep_options(root: PreTrainedModel, options: dict[str, Any], kv_cache: CacheDtype | None, report: Report) -> None:
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    for model in models:
        vars(model).pop(OPTIONS, None)
        is_int8 = kv_cache and isinstance(model, GenerationMixin) and _takes_int8_cache(model, report)
        if given := {name: value for name, value in (options | {"kv_cache": is_int8 and kv_cache}).items() if value}:
            vars(model)[OPTIONS] = given
    if kv_cache and not any(isinstance(model, GenerationMixin) for model in models):
        report.left[f"int8 cache: {type(root).__name__} (it does not generate)"] += 1


def _takes_int8_cache(model: Any, report: Report) -> bool:
    kinds = _cache_layers(model)
    if model.config.get_text_config(decoder=True)._attn_implementation != NAME:
        why = "its attention is not attnkit's"
    elif any(map(latent.is_latent_attention, model.modules())):
        why = "it caches latents"
    elif not may_run_on_cpu(model):
        why = "only on a CPU"
    elif int8_cache.is_compiled_anywhere(model):
        why = "it is compiled or offloaded, or its forward was replaced"
    elif DynamicLayer not in kinds:
        why = "no layer keeps all its keys"
    else:
        report.swapped[f"int8 cache: {type(model).__name__}"] += 1
        others = (kind.__name__ for kind in kinds if kind is not DynamicLayer)
        report.left.update(f"int8 cache: {name} (only for full attention)" for name in others)
        return True
    report.left[f"int8 cache: {type(model).__name__} ({why})"] += 1
    return False


def _configs_under(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Return every configuration, with the copies that some layers hold: all must agree on the form of the mask."""
    held = (vars(module).get("config") for module in model.modules())
    distinct = {id(config): config for config in held if isinstance(config, PreTrainedConfig)}
    return list({id(part): part for config in distinct.values() for part in configs_of(config)}.values())


def _outermost_served(module: Module) -> Iterator[PreTrainedModel]:
    for model in _outermost_models(module):
        if model.config._attn_implementation == NAME:
            yield model
        else:
            for child in model.children():
                yield from _outermost_served(child)


def _swap(module: Module, report: Report) -> None:
    choice: type[Mixin] | str
    if isinstance(module, PreTrainedModel):
        mix_in(module, GeneratingModel if isinstance(module, GenerationMixin) else PatchedModel)
        if not isinstance(module, GenerationMixin):
            return
        part, choice = "cache", GeneratingModel if _has_growing_layers(module, report) else "no layer can grow"
    elif latent.is_latent_attention(module):
        part, choice = "MLA", latent.obstacle(module) or latent.AbsorbsLatents
    elif norms.is_norm(module):
        part, choice = "norm", type(module) if isinstance(module, norms.FusedNorm) else norms.mixin_of(module)
    else:
        return
    if isinstance(choice, str):
        report.left[f"{part}: {type(module).__name__} ({choice})"] += 1
    else:
        mix_in(module, choice)
        report.swapped[f"{part}: {type(module).__name__}"] += 1


def _cache_layers(model: Any) -> list[type]:
    if not model._supports_default_dynamic_cache():
        return []
    try:
        return [type(layer) for layer in DynamicCache(config=model.config).layers]
    except (AttributeError, KeyError, ValueError):  # a model of several decoders, each with a cache of its own
        return []


def _has_growing_layers(model: Any, report: Report) -> bool:
    layers = _cache_layers(model)
    report.left.update(f"cache: {kind.__name__} (not a plain list of keys)" for kind in layers if kind not in GROWING)
    return any(kind in GROWING for kind in layers)
