"""Linear layers with the norm before them and the activation, gate and residual after them, in one launch.

These functions take modules. One that cannot be skipped, such as an adapter or a layer with a hook, is called instead.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import activations

from attnkit.compat.modules.linear import operands_of
from attnkit.compat.transformers import norms
from attnkit.compat.transformers.fallback import REFUSALS
from attnkit.compat.transformers.fusions.module import is_unobserved
from attnkit.compat.transformers.fusions.recognition import is_stock
from attnkit.ops.linear import fused_linear
from attnkit.ops.linear.lower import SUFFIXES, Fusion
from attnkit.ops.swiglu import swiglu
from attnkit.problem.activation import Activation


class NormOptions(NamedTuple):
    """The last fields of a `Fusion`."""

    eps: float
    centred: bool = False
    weight_plus_one: bool = False
    round_first: bool = False


_NAMES = [(f"weight{suffix}", f"bias{suffix}", f"weight_scale{suffix}") for suffix in SUFFIXES]
_NORMS = (norms.FusedNorm.forward, *filter(is_stock, [nn.LayerNorm.forward]))
_ACTIVATIONS = {
    kind.forward: activation
    for kind, activation in {
        **dict.fromkeys((nn.SiLU, activations.SiLUActivation), Activation.SILU),
        activations.GELUActivation: Activation.GELU,
        **dict.fromkeys((activations.GELUTanh, activations.NewGELUActivation), Activation.GELU_TANH),
        nn.ReLU: Activation.RELU,
    }.items()
    if is_stock(kind.forward)
}
_GATES: dict[Any, Any] = {Activation.SILU: "silu", Activation.GELU: "gelu", Activation.GELU_TANH: "gelu_tanh"}
_fusion, _options = cache(Fusion), cache(NormOptions)  # finding one is quicker than building it


def project(x: Tensor, layers: Sequence[Any], norm: Any = None, residual: Tensor | None = None) -> Any:
    """Return residual + layer(norm(x)), or for several layers a tuple of their results."""
    if (result := _launch(x, map(operands_of, layers), norm, residual)) is not None:
        return result
    if norm is not None:
        return project(norm(x), layers, None, residual)
    if len(layers) > 1:
        return tuple(layer(x) for layer in layers)
    return layers[0](x) if residual is None else residual + layers[0](x)


def activate(x: Tensor, layers: Sequence[Any], activation: Any, norm: Any = None, *, gated: bool = False) -> Tensor:
    """Return activation(layer(norm(x))). If `gated`, a second layer or the only one's second half multiplies it."""
    if kind := activation_of(activation):
        operands = list(map(operands_of, layers))
        if gated and len(layers) == 1 and operands[0]:
            operands = list(
                zip(*((None, None) if part is None else part.chunk(2) for part in operands[0]), strict=True)
            )
        if (result := _launch(x, operands, norm, None, kind, gated)) is not None:
            return result
        if norm is not None:
            return activate(norm(x), layers, activation, gated=gated)
    projected = project(x, layers, norm)
    if not gated:
        return activation(projected)
    gate, up = projected if len(layers) > 1 else projected.chunk(2, dim=-1)
    if kind in _GATES:
        with suppress(*REFUSALS):
            return swiglu(gate, up, activation=_GATES[kind])
    return activation(gate) * up


def _launch(
    x: Tensor,
    operands: Any,
    norm: Any,
    residual: Tensor | None,
    activation: Activation = Activation.NONE,
    gated: bool = False,
) -> Any:
    """Return what `fused_linear` does, or None if it cannot serve."""
    tensors = {"x": x}
    for (weight, bias, scale), layer in zip(_NAMES, operands, strict=False):
        if layer is None:
            return None
        tensors[weight] = layer[0]
        if layer[1] is not None:
            tensors[bias] = layer[1]
        if layer[2] is not None:
            tensors[scale] = layer[2]
    options: Any = ()
    if norm is not None:
        if (options := norm_options(norm, x.dtype)) is None:
            return None
        tensors["norm_weight"] = norm._parameters["weight"]
        if options.centred and (shift := norm._parameters.get("bias")) is not None:
            tensors["norm_bias"] = shift
    if residual is not None:
        tensors["residual"] = residual
    try:
        return fused_linear(tensors, _fusion(activation, gated, *options))
    except REFUSALS:  # if the call is at fault, the stock modules raise in their turn
        return None


def norm_options(norm: Any, dtype: torch.dtype) -> NormOptions | None:
    """Say how a kernel computes a norm with its "weight", or return None if the module must be called."""
    if (forward := getattr(type(norm), "forward", None)) not in _NORMS or not is_unobserved(norm):
        return None
    if (weight := norm._parameters.get("weight")) is None or weight.dtype is not dtype:
        return None
    if forward is not norms.FusedNorm.forward:
        return _options(norm.eps, True) if "bias" in norm._parameters else None
    if isinstance(norm, norms.LlamaNorm):
        return _options(norm.variance_epsilon, False, False, True)
    if isinstance(norm, norms.GemmaNorm):
        return _options(norm.eps, False, True)
    return _options(norm.variance_epsilon) if isinstance(norm, norms.PlainNorm) else None


def activation_of(module: Any) -> Activation | None:
    """Say what a kernel computes in place of the module, or return None if it must be called."""
    kind = _ACTIVATIONS.get(getattr(type(module), "forward", None))
    if kind is None or not is_unobserved(module):
        return None
    if (function := module.__dict__.get("act")) is None or function is nn.functional.gelu:
        return kind if function is None else Activation.GELU
    is_tanh_form = getattr(function, "func", None) is nn.functional.gelu and function.keywords == {
        "approximate": "tanh"
    }
    return Activation.GELU_TANH if is_tanh_form else None
