"""Linear layers under `patch`. They keep their class, as much code asks whether `type(module) is nn.Linear`."""

from typing import Any

from torch import Tensor
from torch.nn import Linear, Parameter

from attnkit.runtime.torch_internals import has_global_forward_hooks

Operands = tuple[Tensor, Tensor | None, Tensor | None]
"""The weight as (N, K), the bias and the scale, as `attnkit.linear` takes them."""

_CONV1D = "transformers.pytorch_utils", "Conv1D"


def operands_of(module: Any) -> Operands | None:
    """Return what a fusion may multiply by in place of calling the module, or None if the call could do more."""
    kind, state = type(module), module.__dict__
    if kind is not Linear and (kind.__module__, kind.__name__) != _CONV1D:
        return None
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state or has_global_forward_hooks():
        return None
    weight, bias = state["_parameters"].get("weight"), state["_parameters"].get("bias", False)
    if type(weight) is not Parameter or not (bias is None or type(bias) is Parameter):
        return None
    return weight if kind is Linear else weight.t(), bias, None
