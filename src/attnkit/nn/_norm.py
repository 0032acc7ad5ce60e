"""PyTorch's norm modules, with the fused kernels in their forward passes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from attnkit.ops.checks import FLOATS
from attnkit.ops.norm import layer_norm, rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on the fused kernel, with the same arguments and state dict, and an optional residual.

    Example:
        ```python
        x, residual = torch.randn(2, 10, 1024)
        norm = attnkit.nn.RMSNorm(1024)
        y, residual = norm(x, residual)
        ```
    """

    @overload
    def forward(self, x: Tensor, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Return the norm of `x`, or with a `residual`, the norm of their sum and that sum."""
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps  # PyTorch's, for sums in float32
        return _normalise(rms_norm, torch.rms_norm, self.normalized_shape, x, residual, self.weight, None, eps)

    if TYPE_CHECKING:  # PyTorch's own `__call__` returns Any
        __call__ = forward


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on the fused kernel, with the same arguments and state dict, and an optional residual.

    Example:
        ```python
        x, residual = torch.randn(2, 10, 1024)
        norm = attnkit.nn.LayerNorm(1024)
        y, residual = norm(x, residual)
        ```
    """

    @overload
    def forward(self, input: Tensor, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Return the norm of `input`, or with a `residual`, the norm of their sum and that sum."""
        row = self.normalized_shape
        return _normalise(layer_norm, torch.layer_norm, row, input, residual, self.weight, self.bias, self.eps)

    if TYPE_CHECKING:  # PyTorch's own `__call__` returns Any
        __call__ = forward


def _normalise(
    ours: Callable[..., Any],
    stock: Callable[..., Tensor],
    row: tuple[int, ...],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run our norm, and return the dtypes that PyTorch's sum and its `stock` norm would give."""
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
    y, summed = ours(x, weight, bias, eps=eps, begin_norm_axis=-len(row), residual=residual, return_sum=True)
    return y, summed if dtype == sum_dtype else summed.to(sum_dtype)
