"""Switching any model's linear layers to attnkit, and back. A model of transformers gets more, from that package."""

import sys
from collections.abc import Container
from typing import Any, get_args

from torch.nn import Module, ModuleList

from attnkit.backends import gets_torch
from attnkit.compat.modules import experts, linear, quantising, speed
from attnkit.compat.modules.calls import is_compiled, remove_call
from attnkit.compat.modules.report import NOT_THE_MODEL, Report
from attnkit.literals import CacheDtype, Precision, WeightDtype
from attnkit.nn import QuantisedWeight
from attnkit.ops.checks import FLOATS, check_choice, one_of
from attnkit.ops.flash_attn.options import PRECISIONS

SLOW_BACKEND = "the torch backend is slower than the stock code"


def patch(
    model: object,
    *,
    weights: WeightDtype | None = None,
    precision: Precision | None = None,
    kv_cache: CacheDtype | None = None,
    skip_padding: bool | None = None,
) -> Report:
    """Run a model's linear layers on attnkit's kernels, in each call where those are faster.

    The model is changed in place. A model of transformers gets all that `attnkit.compat.transformers.patch` does.
    Patching again picks up new modules.

    Args:
        model: An `nn.Module`, or something that holds some, such as a pipeline.
        weights: "int8" or "int4" quantises the layers' weights and frees the originals. None changes no weight.
        precision: "int8" gives the attention of a model of transformers that option of `flash_attn`.
        kv_cache: "int8" stores the keys and values of a model of transformers in 8 bits, on a CPU.
        skip_padding: Whether an encoder of transformers computes only its real tokens, and returns zeros for padding.
            None means True inside a SentenceTransformer that pools by the mask, and otherwise False.

    Returns:
        What was swapped, and what was left and why.

    Example:
        ```python
        model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512))
        print(attnkit.patch(model))
        ```
    """
    modules, report = modules_in(model), Report()
    check_options(weights, precision, kv_cache, skip_padding)
    options = {"precision": precision, "kv_cache": kv_cache, "skip_padding": skip_padding}
    if adapter := _adapter_for(modules):
        if not adapter._UNSUPPORTED:
            return adapter.patch(model, weights=weights, **options)
        report.left[f"attention, norms and cache: {type(model).__name__} ({adapter._UNSUPPORTED})"] += 1
    else:
        for name in filter(options.get, options):
            report.left[f"{name}: {type(model).__name__} (only the attention of transformers takes it)"] += 1
    patch_layers(modules, weights, report)
    return report


def unpatch(model: object) -> None:
    """Undo `patch`. Quantised weights become plain parameters again, but keep their rounding.

    Args:
        model: What was given to `patch`, or a copy of it.
    """
    if adapter := _adapter_for(modules := modules_in(model)):
        adapter.unpatch(model)
    unpatch_layers(modules)


def check_options(weights: object, precision: object, kv_cache: object, skip_padding: object) -> None:
    check_choice("weights", weights, (None, *get_args(WeightDtype)))
    check_choice("precision", precision, PRECISIONS)
    check_choice("kv_cache", kv_cache, (None, *get_args(CacheDtype)))
    if skip_padding is not None and not isinstance(skip_padding, bool):
        raise ValueError(f"skip_padding is {skip_padding!r}, but must be None, True or False")


def modules_in(holder: object) -> Module:
    """Return the module itself, or one around the modules that a pipeline holds."""
    if isinstance(holder, Module):
        return holder
    if held := [part for part in getattr(holder, "__dict__", {}).values() if isinstance(part, Module)]:
        return ModuleList(held)
    hint = f". {NOT_THE_MODEL}" if isinstance(holder, Report) else ""
    raise ValueError(f"model is a {type(holder).__name__}, but must be or hold a torch.nn.Module{hint}")


def _adapter_for(model: Module) -> Any:
    """Return `compat.transformers` if the model needs it. A program that has such a model has imported transformers."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not any(isinstance(module, base) for module in model.modules()):
        return None
    from attnkit.compat import transformers

    return transformers


def patch_layers(model: Module, weights: WeightDtype | None, report: Report, left: Container[Module] = ()) -> None:
    if weights:
        quantising.quantise(model, weights, report)
    for module in model.modules():
        if module not in left and ((is_linear := linear.is_linear(module)) or experts.is_experts(module)):
            what = f"{'linear' if is_linear else 'experts'}: {type(module).__name__}"
            if why := _obstacle(module, "weight" if is_linear else "down_proj"):
                report.left[f"{what} ({why})"] += 1
            else:
                (linear.LinearCall if is_linear else experts.ExpertsCall)(module)
                report.swapped[what] += 1


def unpatch_layers(model: Module) -> None:
    quantising.dequantise(model)
    for module in model.modules():
        remove_call(module)


def _obstacle(module: Module, name: str) -> str | None:
    """Say why a layer gets no faster call. A hook is no reason, as hooks come and go: each call looks for them."""
    if (weight := module._parameters.get(name)) is None:
        return "its weight is computed"
    if linear.is_linear(module) and not linear.is_stock(type(module)):
        return "its class has its own forward"
    if "forward" in vars(module):
        return "it is offloaded, or its forward was replaced"
    if is_compiled(module):
        return "it is compiled"
    if isinstance(weight, QuantisedWeight):
        return None
    if weight.dtype not in FLOATS:
        return f"no kernels for {one_of([weight.dtype])}"
    if not (weight.is_cpu or weight.is_meta):
        return f"PyTorch's is as fast on {weight.device.type}"
    if weight.is_cpu and gets_torch(weight.device):
        return SLOW_BACKEND
    return None if weight.dtype in speed.SERVED else "PyTorch's uses hardware that attnkit does not"
