"""PyTorch's norm modules, with the fused kernels in their forward passes."""

from typing import Any

import torch
from torch import Tensor

from attnkit.ops.norm import layer_norm, rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """Takes the arguments of `torch.nn.RMSNorm`, and loads its state dict.

    `module(x, residual)` normalises x + residual, and returns that sum too, as a pre-norm block needs it.
    """

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps  # PyTorch's, for sums in float32
        return rms_norm(x, self.weight, eps=eps, **_options(self.normalized_shape, x, residual))


class LayerNorm(torch.nn.LayerNorm):
    """Takes the arguments of `torch.nn.LayerNorm`, and loads its state dict. `residual` is as for `RMSNorm`."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        options = _options(self.normalized_shape, input, residual)
        return layer_norm(input, self.weight, self.bias, eps=self.eps, **options)


def _options(row: tuple[int, ...], x: Tensor, residual: Tensor | None) -> dict[str, Any]:
    if x.shape[-len(row) :] != row:
        raise ValueError(f"x has shape {tuple(x.shape)}, but must end in the module's normalized_shape, {row}")
    return {"begin_norm_axis": -len(row), "residual": residual, "return_sum": residual is not None}
