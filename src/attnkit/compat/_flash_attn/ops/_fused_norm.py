"""What FlashAttention's two CUDA norms share."""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat._errors import refuse
from attnkit.compat._flash_attn.ops.triton.layer_norm import layer_norm_fn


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
    refuse(layerscale=layerscale)
    options: dict[str, Any] = {"prenorm": prenorm, "residual_in_fp32": residual_in_fp32, "is_rms_norm": is_rms_norm}
    options.update({"dropout_p": dropout_p, "rowscale": rowscale, "return_dropout_mask": return_dropout_mask})
    return layer_norm_fn(x0, weight, bias, residual, eps=epsilon, **options)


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
        return dropout_add_norm(
            *(self.is_rms_norm, x0, residual, self.weight, self.bias, self.p if self.training else 0.0, self.eps),
            prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
        )
