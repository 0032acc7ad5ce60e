"""Replacing a model's weights with quantised ones, and those with floats again."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module, MultiheadAttention, Parameter

from attnkit.compat.modules import experts, linear
from attnkit.compat.modules.report import Report
from attnkit.literals import WeightDtype
from attnkit.nn import QuantisedWeight
from attnkit.ops.checks import FLOATS, one_of

Place = tuple[Any, str]
"""A module, and its name for a parameter."""

_GROUP_SIZE = 32
_LEAST_INT4_OUTPUTS = 32  # a narrower layer is a router or a classifier: it saves little, and decides much
_TASK_HEADS = ("classifier", "pre_classifier", "classification_head", "sequence_summary", "score", "qa_outputs")


def quantise(model: Module, stored: WeightDtype, report: Report) -> None:
    """Quantise one weight at a time, so that memory never holds two copies of the model."""
    sensitive, kept = _heads(model) | set(_grouped_projections(model)), dict(_kept(model))
    for places in _places_of_parameters(model):
        if not (layers := [place for place in places if _is_multiplied(*place)]):
            continue
        module, name = layers[0]
        what = f"weights: {type(module).__name__}"
        if why := next(filter(None, (kept.get(place[0]) or _obstacle(*place) for place in places)), None):
            report.left[f"{what} ({why})"] += 1
            continue
        if not isinstance(getattr(module, name), QuantisedWeight):
            _quantise(places, layers[0], stored if sensitive.isdisjoint(layer for layer, _ in layers) else "int8")
        report.swapped[f"{getattr(module, name)._stored} {what}"] += 1
    _release_checkpoint(model)


def _release_checkpoint(model: Module) -> None:
    """Weights may lie in a mapped file, all of which stays resident while one norm's weight points into it."""
    if any(isinstance(parameter, QuantisedWeight) for parameter in model.parameters()):
        for tensor in (*model.parameters(), *model.buffers()):
            is_plain = type(tensor) in (Parameter, Tensor) and tensor.is_cpu and tensor.layout is torch.strided
            if is_plain and not tensor.untyped_storage().resizable():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.data.clone()


def _quantise(places: list[Place], layer: Place, stored: WeightDtype) -> None:
    module, weight = layer[0], getattr(*layer)
    transposed = experts.is_transposed(module) if experts.is_experts(module) else not isinstance(module, Linear)
    outputs, channels = (weight.mT if transposed else weight).shape[-2:]
    if channels % _GROUP_SIZE or outputs < _LEAST_INT4_OUTPUTS:
        stored = "int8"
    with torch.inference_mode(False):
        quantised = Parameter(QuantisedWeight._of(weight, stored, transposed, _GROUP_SIZE), requires_grad=False)
    vars(quantised).update(vars(weight))
    for holder, name in places:
        setattr(holder, name, quantised)
        holder.register_state_dict_post_hook(
            partial(QuantisedWeight._save_floats, trainable={name: weight.requires_grad})
        )


def dequantise(model: Module) -> None:
    """Give each quantised weight's numbers to a plain parameter, which is trainable if the original was."""
    for places in _places_of_parameters(model):
        trainable = [_remove_hooks(*place) for place in places]
        if isinstance(weight := places[0][0]._parameters[places[0][1]], QuantisedWeight):
            with torch.inference_mode(False):
                floats = Parameter(weight.dequantize(), requires_grad=any(trainable))
            for holder, name in places:
                setattr(holder, name, floats)


def _remove_hooks(module: Any, name: str) -> bool:
    trainable = False
    for key, hook in list(module._state_dict_hooks.items()):
        if getattr(hook, "func", None) == QuantisedWeight._save_floats and name in hook.keywords["trainable"]:
            trainable = module._state_dict_hooks.pop(key).keywords["trainable"][name]
    return trainable


def _places_of_parameters(model: Module) -> list[list[Place]]:
    """A tied parameter has several places. The result holds no parameter, so each is freed as it is replaced."""
    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[id(parameter)].append((module, name))
    return list(places.values())


def _is_multiplied(module: Module, name: str) -> bool:
    if experts.is_experts(module):
        return name in experts.projections_of(module)
    return name == "weight" and linear.is_linear(module)


def _obstacle(module: Any, name: str) -> str | None:
    weight = module._parameters[name]
    if isinstance(weight, QuantisedWeight):
        return None
    if type(weight) is not Parameter or weight.layout is not torch.strided:
        return "its weight is not a plain parameter"
    if weight.is_meta or "forward" in vars(module):
        return "it is offloaded, or its forward was replaced"
    if weight.dtype not in FLOATS:
        return f"no kernels for {one_of([weight.dtype])}"
    if not weight.numel() or not torch.stack(weight.detach().aminmax()).isfinite().all():
        return "its weight is empty or not finite"
    if isinstance(module, Embedding):
        return None if module.max_norm is None else "its embedding has a max_norm"
    if not _is_multiplied(module, name):
        return f"it is tied to a {type(module).__name__}"
    return None if experts.is_experts(module) or linear.is_stock(type(module)) else "its class has its own forward"


def _heads(model: Module) -> set[Module]:
    """The layers that share an embedding's weight, and transformers' heads; or else the last of several layers."""
    layers = list(filter(linear.is_linear, model.modules()))
    tables = {id(module._parameters.get("weight")) for module in model.modules() if isinstance(module, Embedding)}
    heads = {layer for layer in layers if id(layer._parameters.get("weight")) in tables}
    models: list[Any] = list(filter(_is_of_transformers, model.modules()))
    for each in models:
        heads.update(each.children())  # such as a projection
        with suppress(AttributeError, NotImplementedError):  # a model of several parts may not know
            heads.update(layer for layer in [each.get_output_embeddings()] if isinstance(layer, Module))
    return heads if heads or models else set(layers[1:][-1:])


def _is_of_transformers(module: Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")


def _grouped_projections(model: Module) -> Iterator[Module]:
    """With grouped heads, v's few weights cause a quarter of int4's divergence. q and k share a launch with v."""
    for module in model.modules():
        layers: list[Any] = [dict(module.named_children()).get(f"{part}_proj") for part in "qkv"]
        layers = [getattr(layer, "base_layer", layer) for layer in layers]  # inside PEFT's wrapper
        if all(isinstance(layer, Linear) for layer in layers) and layers[2].out_features < layers[0].out_features:
            yield from layers


def _gives_labels(layer: Module, model: Module) -> bool:
    """Tell whether a model's own layer has an output for each of its labels, and perhaps one for none of them."""
    labels = getattr(getattr(model, "config", None), "num_labels", None)
    return isinstance(layer, Linear) and isinstance(labels, int) and layer.out_features in (labels, labels + 1)


def _kept(model: Module) -> Iterator[tuple[Module, str]]:
    for module in model.modules():
        if isinstance(module, MultiheadAttention):
            yield module.out_proj, "MultiheadAttention reads its weight"
        for name, head in module.named_children() if _is_of_transformers(module) else ():
            if name in _TASK_HEADS or _gives_labels(head, module):  # fine-tuning must train it, also beside LoRA
                yield from ((part, "it is a task's head") for part in head.modules())
        for name in getattr(type(module), "adapter_layer_names", ()):  # as PEFT's layers have
            if isinstance(adapters := getattr(module, name, None), Module):
                yield from ((part, "it is an adapter") for part in adapters.modules())
