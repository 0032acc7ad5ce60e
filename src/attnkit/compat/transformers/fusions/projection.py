"""Linear layers with the norm before them and the activation, gate and residual after them, in one launch.

A module that cannot be skipped, such as an adapter or a layer with a hook, is called instead.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import activations

from attnkit.compat.modules.linear import operands_of, viewable
from attnkit.compat.transformers import norms
from attnkit.compat.transformers.fallback import REFUSALS
from attnkit.compat.transformers.fusions.module import is_unobserved
from attnkit.compat.transformers.fusions.recognition import is_stock
from attnkit.ops.linear import fused_linear
from attnkit.ops.linear.lower import SUFFIXES, Fusion
from attnkit.ops.swiglu import ACTIVATIONS, swiglu
from attnkit.problem.activation import Activation


class InputNormOptions(NamedTuple):
    """How a kernel computes the norm before a layer. These are the last fields of a `Fusion`."""

    eps: float
    centred: bool = False
    weight_plus_one: bool = False
    round_first: bool = False


_NAMES = [name + suffix for suffix in SUFFIXES for name in ("weight", "bias", "weight_scale")]
_NORMS = (norms.FusedNorm.forward, *filter(is_stock, [nn.LayerNorm.forward]))
_BY_FORWARD = {
    kind.forward: activation
    for kind, activation in {
        nn.SiLU: Activation.SILU,
        nn.ReLU: Activation.RELU,
        vars(activations).get("SiLUActivation"): Activation.SILU,
        vars(activations).get("GELUActivation"): Activation.GELU,
        vars(activations).get("GELUTanh"): Activation.GELU_TANH,
        vars(activations).get("NewGELUActivation"): Activation.GELU_TANH,
    }.items()
    if kind and is_stock(kind.forward)
}
_GATES: dict[Any, Any] = {activation: name for name, activation in ACTIVATIONS.items()}
"""What `swiglu` calls the activations that it takes."""


class Projection:
    """residual + activation(layer(norm(x))), or for several layers a tuple of their results.

    If `gated`, the second layer, or the second half of the only one, multiplies the activation.
    """

    def __init__(self, layers: Sequence[Any], norm: Any = None, activation: Any = None, *, gated: bool = False) -> None:
        self._layers, self._norm, self._activation, self._gated = layers, norm, activation, gated
        self._kind = Activation.NONE if activation is None else activation_of(activation)
        options = () if norm is None else norm_options(norm)
        self._tensors: dict[str, Tensor] = {}
        if self._kind is not None and options is not None:
            self._tensors, self._fusion = self._operands(), Fusion(self._kind, gated, *options)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if (tensors := self._tensors) and tensors.get("norm_weight", x).dtype is x.dtype:  # another would promote
            tensors = {"x": x, **tensors} if residual is None else {"x": x, "residual": residual, **tensors}
            try:
                if (result := fused_linear(tensors, self._fusion)) is not None:
                    return result
            except REFUSALS:  # if the call is at fault, the stock modules raise in their turn
                pass
        result = self._in_parts(x)
        return result if residual is None else residual + result

    def _operands(self) -> dict[str, Tensor]:
        """Return the tensors by the names of `fused_linear`, or none if a layer must be called."""
        operands: Any = list(map(operands_of, self._layers))
        if not all(operands):
            return {}
        if self._gated and len(operands) == 1:
            halves = ((None, None) if part is None else viewable(part).chunk(2) for part in operands[0])
            operands = zip(*halves, strict=True)
        named = list(zip(_NAMES, chain.from_iterable(operands), strict=False))
        if self._norm is not None:
            named += [(f"norm_{name}", self._norm._parameters.get(name)) for name in ("weight", "bias")]
        return {name: tensor for name, tensor in named if tensor is not None}

    def _in_parts(self, x: Tensor) -> Any:
        """Call one of the modules, and fuse the rest if that is possible."""
        layers, activation = self._layers, self._activation
        if self._norm is not None:
            return Projection(layers, None, activation, gated=self._gated)(self._norm(x))
        if activation is None:
            return tuple(layer(x) for layer in layers) if len(layers) > 1 else layers[0](x)
        projected = Projection(layers)(x)
        if not self._gated:
            return activation(projected)
        gate, up = projected if len(layers) > 1 else projected.chunk(2, dim=-1)
        if self._kind in _GATES:
            with suppress(*REFUSALS):
                return swiglu(gate, up, activation=_GATES[self._kind])
        return activation(gate) * up


def norm_options(norm: Any) -> InputNormOptions | None:
    """Say how a kernel computes a norm with its "weight", or return None if the module must be called."""
    if (forward := getattr(type(norm), "forward", None)) not in _NORMS or not is_unobserved(norm):
        return None
    if type(norm._parameters.get("weight")) is not nn.Parameter:
        return None
    if forward is not norms.FusedNorm.forward:
        return InputNormOptions(norm.eps, centred=True) if "bias" in norm._parameters else None
    if norm._parameters.get("bias") is not None:
        return None
    if isinstance(norm, norms.LlamaNorm):
        return InputNormOptions(norm.variance_epsilon, round_first=True)
    if isinstance(norm, norms.GemmaNorm):
        return InputNormOptions(norm.eps, weight_plus_one=True)
    return InputNormOptions(norm.variance_epsilon) if isinstance(norm, norms.PlainNorm) else None


def activation_of(module: Any) -> Activation | None:
    """Say what a kernel computes in place of the module, or return None if it must be called."""
    kind = _BY_FORWARD.get(getattr(type(module), "forward", None))
    if kind is None or not is_unobserved(module):
        return None
    if (function := module.__dict__.get("act")) is None or function is nn.functional.gelu:
        return kind if function is None else Activation.GELU
    is_partial_gelu = getattr(function, "func", None) is nn.functional.gelu
    return Activation.GELU_TANH if is_partial_gelu and function.keywords == {"approximate": "tanh"} else None
