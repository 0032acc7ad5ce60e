"""Activations. The gated ones run in `attnkit.swiglu`, and the others are PyTorch operators."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from attnkit.compat._shared import have_kernels
from attnkit.ops import swiglu as fused

__all__ = ["bias_gelu_impl", "fast_gelu_impl", "sqrelu_fwd", "swiglu"]


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return gated(functional.silu, x, y)


def gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    """Return activation(gate) * up: in one kernel if it has that activation, and the two tensors are alike."""
    if have_kernels(gate, up) and (gate.dtype, gate.shape) == (up.dtype, up.shape):
        if activation is functional.silu:
            return fused.swiglu(gate, up)
        if activation is functional.gelu or activation is fast_gelu_impl:
            return fused.swiglu(gate, up, activation="gelu" if activation is functional.gelu else "gelu_tanh")
    return activation(gate) * up


def fast_gelu_impl(input: Tensor) -> Tensor:
    return functional.gelu(input, approximate="tanh")


def bias_gelu_impl(input: Tensor, bias: Tensor) -> Tensor:
    return fast_gelu_impl(input + bias)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return functional.relu(x).square()
