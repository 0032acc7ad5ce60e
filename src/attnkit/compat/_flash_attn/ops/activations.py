"""Activations, in PyTorch operators."""

from torch import Tensor
from torch.nn import functional

__all__ = ["bias_gelu_impl", "fast_gelu_impl", "sqrelu_fwd", "swiglu"]


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return functional.silu(x) * y


def fast_gelu_impl(input: Tensor) -> Tensor:
    return functional.gelu(input, approximate="tanh")


def bias_gelu_impl(input: Tensor, bias: Tensor) -> Tensor:
    return fast_gelu_impl(input + bias)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return functional.relu(x).square()
