"""FlashAttention's CUDA LayerNorm, and what it shares with the CUDA RMSNorm."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._flash_attn.ops.triton.layer_norm import layer_norm_fn

__all__ = ["DropoutAddLayerNorm", "dropout_add_layer_norm", "dropout_add_layer_norm_parallel_residual", "layer_norm"]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


def dropout_add_norm(
    is_rms_norm: bool,
    /,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Return the norm of dropout(x0 * rowscale * layerscale) + residual, and if asked for, that sum and the mask."""
    options: dict[str, Any] = {"prenorm": prenorm, "residual_in_fp32": residual_in_fp32, "is_rms_norm": is_rms_norm}
    options.update({"dropout_p": dropout_p, "rowscale": rowscale, "return_dropout_mask": return_dropout_mask})
    scaled = x0 if layerscale is None else (x0 * layerscale).to(x0.dtype)
    results = layer_norm_fn(scaled, weight, bias, residual, eps=epsilon, **options)
    return (*results[:-2], _as_bytes(results[-2], x0)) if return_dropout_mask else results


def dropout_add_norm_parallel_residual(
    is_rms_norm: bool,
    /,
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> tuple[Tensor | None, ...]:
    """Return two norms of dropout(x0) + dropout(x1) + residual, and if asked for, that sum and the two masks.

    The second norm is None without `weight1`.
    """
    options: dict[str, Any] = {"prenorm": prenorm, "residual_in_fp32": residual_in_fp32, "is_rms_norm": is_rms_norm}
    tensors = x0, weight0, bias0, residual, x1, weight1, bias1
    *results, mask0, mask1 = layer_norm_fn(*tensors, epsilon, dropout_p, return_dropout_mask=True, **options)
    if weight1 is None:
        results.insert(1, None)
    return (*results, _as_bytes(mask0, x0), _as_bytes(mask1, x0)) if return_dropout_mask else tuple(results)


dropout_add_layer_norm = partial(dropout_add_norm, False)
dropout_add_layer_norm_parallel_residual = partial(dropout_add_norm_parallel_residual, False)


def _as_bytes(kept: Tensor | None, like: Tensor) -> Tensor:
    return torch.ones_like(like, dtype=torch.uint8) if kept is None else kept.to(torch.uint8)


class DropoutAddNorm(torch.nn.Module):
    is_rms_norm: bool

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias = None if self.is_rms_norm else torch.nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        tensors, p = (x0, residual, self.weight, self.bias), self.p if self.training else 0.0
        options: dict[str, Any] = {"prenorm": self.prenorm, "residual_in_fp32": self.residual_in_fp32}
        return dropout_add_norm(self.is_rms_norm, *tensors, p, self.eps, **options)


class DropoutAddLayerNorm(DropoutAddNorm):
    is_rms_norm = False
