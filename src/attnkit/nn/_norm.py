"""PyTorch's norm modules, with the fused kernels in their forward passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.checks import FLOATS
from attnkit.ops.norm import layer_norm, rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """Takes the arguments of `torch.nn.RMSNorm`, and loads its state dict.

    `module(x, residual)` normalises x + residual, and returns that sum too, as a pre-norm block needs it.
    """

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps  # PyTorch's, for sums in float32
        return _normalise(rms_norm, torch.rms_norm, self.normalized_shape, x, residual, self.weight, None, eps)


class LayerNorm(torch.nn.LayerNorm):
    """Takes the arguments of `torch.nn.LayerNorm`, and loads its state dict. `residual` is as for `RMSNorm`."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        row = self.normalized_shape
        return _normalise(layer_norm, torch.layer_norm, row, input, residual, self.weight, self.bias, self.eps)


def _normalise(
    ours: Callable[..., Any],
    stock: Callable[..., Tensor],
    row: tuple[int, ...],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Any:
    """With the dtypes that PyTorch's sum and `stock` would give."""
    if x.shape[-len(row) :] != row:
        raise ValueError(f"x has shape {tuple(x.shape)}, but must end in the module's normalized_shape, {row}")
    dtype = sum_dtype = x.dtype
    if isinstance(residual, Tensor) and residual.dtype != dtype and residual.dtype in FLOATS:
        dtype = sum_dtype = torch.promote_types(dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    if x.is_cuda and torch.is_autocast_enabled("cuda"):  # which norms it widens depends on PyTorch's version
        dtype = stock(x.new_empty(0, 1), (1,)).dtype
        x, residual = x.to(dtype), residual.to(dtype) if isinstance(residual, Tensor) else residual
    if weight is not None and weight.dtype != dtype:
        weight = weight.float()
    if bias is not None and bias.dtype != dtype:
        bias = bias.float()
    if residual is None:
        return ours(x, weight, bias, eps=eps, begin_norm_axis=-len(row))
    y, total = ours(x, weight, bias, eps=eps, begin_norm_axis=-len(row), residual=residual, return_sum=True)
    return y, total if dtype == sum_dtype else total.to(sum_dtype)
