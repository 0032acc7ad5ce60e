"""Linear layers under `patch`. They keep their class, as much code asks whether `type(module) is nn.Linear`."""

from typing import Any

from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.nn import Linear, Module, Parameter, functional

from attnkit.compat.modules import speed
from attnkit.compat.modules.calls import Call, is_intercepted
from attnkit.nn import QuantisedWeight
from attnkit.ops.linear import fused_linear, linear
from attnkit.runtime.torch_internals import has_backward_hooks, is_tracing, is_watched

Operands = tuple[Tensor, Tensor | None, Tensor | None]
"""The weight as (N, K), the bias and the scale, as `attnkit.linear` takes them."""

REFUSALS = (NotImplementedError, ValueError, ImportError)
"""What an operator raises, before it writes anything, for a call that it does not serve on this machine."""

_CONV1D = "transformers.pytorch_utils"
_FORWARD = Linear.forward if Linear.forward.__module__ == Linear.__module__ else None


def is_linear(module: Module) -> bool:
    return isinstance(module, Linear) or any(map(_is_conv1d, type(module).__mro__))


def _is_conv1d(kind: type) -> bool:
    return kind.__name__ == "Conv1D" and kind.__module__ == _CONV1D


def is_stock(kind: Any) -> bool:
    """Whether this class computes what `nn.Linear` or GPT-2's `Conv1D` does, from its own parameters."""
    if getattr(kind, "forward", False) is not _FORWARD:
        return _is_conv1d(kind) and kind.forward.__module__ == _CONV1D
    return kind is Linear or (
        kind.__call__ is Linear.__call__ and not (hasattr(kind, "weight") or hasattr(kind, "bias"))
    )


def operands_of(module: Any) -> Operands | None:
    """Return what a fusion may multiply by in place of calling the module.

    It is None if the call could do more, or has hardware that our kernels do not use.
    """
    state = module.__dict__
    if not is_stock(type(module)) or is_intercepted(state):
        return None
    weight, bias = state["_parameters"].get("weight"), state["_parameters"].get("bias", False)
    if not (bias is None or type(bias) is Parameter) or (is_grad_enabled() and has_backward_hooks(state)):
        return None
    if type(weight) is Parameter:
        if weight.dtype not in speed.SERVED:
            return None
        return weight if isinstance(module, Linear) else viewable(weight).t(), bias, None
    if type(weight) is not QuantisedWeight or weight.transposed is isinstance(module, Linear):
        return None
    return None if is_grad_enabled() and weight.requires_grad else (weight.quantised, bias, weight.scale)


def viewable(parameter: Tensor) -> Tensor:
    """Return a base for views that are kept. `torch.utils.swap_tensors` refuses a parameter that a view holds."""
    return parameter if is_grad_enabled() else parameter.data


class LinearCall(Call):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What is plainly PyTorch's goes straight there. Skipping the stock module's Python pays for ours."""
        module = self._module()
        if len(args) == 1 and not kwargs and type(x := args[0]) is Tensor and x.is_cpu and type(module) is Linear:
            state = module.__dict__
            weight, bias = state["_parameters"].get("weight"), state["_parameters"].get("bias", False)
            is_plain = type(weight) is Parameter and bias is not False and Linear.forward is _FORWARD
            is_observed = is_tracing() or is_intercepted(state) or has_backward_hooks(state)
            if is_plain and not is_observed and speed.is_plainly_slower(x, weight, state["out_features"]):
                return functional.linear(x, weight, bias)
        return self.call(args, kwargs)

    def serve(self, module: Any, args: tuple[Any, ...]) -> Tensor | None:
        x = args[0]
        if len(args) > 1 or type(x) is not Tensor or is_watched() or (operands := operands_of(module)) is None:
            return None
        weight, bias, scale = operands
        if scale is not None and x.dtype is not module._parameters["weight"].held_dtype:
            return None
        try:
            y = product(x, weight, bias, scale)
        except REFUSALS:  # if the call is at fault, the stock module raises in its turn
            return None
        if y is None and not is_autocast_enabled("cpu"):  # which keeps the casts of parameters, but not of their views
            return functional.linear(x, weight, bias)
        return y


def product(x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None) -> Tensor | None:
    """Return what `attnkit.linear` does, or None if PyTorch is faster."""
    if scale is not None:
        return linear(x, weight, bias, weight_scale=scale)
    outputs, channels = weight.shape
    rows = channels and x.numel() // channels
    if is_autocast_enabled("cpu"):
        return linear(x, weight, bias) if speed.is_faster_under_autocast(rows, outputs, channels) else None
    if not speed.is_faster(rows, outputs, channels, x.dtype):
        return None
    if is_grad_enabled() and (weight.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)):
        return linear(x, weight, bias) if speed.is_faster_in_training(rows, outputs, channels, x.dtype) else None
    return fused_linear({"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias})
