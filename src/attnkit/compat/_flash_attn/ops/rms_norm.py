"""FlashAttention's CUDA RMSNorm."""

from functools import partial

import torch
from torch import Tensor

from attnkit.compat._flash_attn.ops import layer_norm
from attnkit.compat._flash_attn.ops.triton import layer_norm as triton_norm

__all__ = ["DropoutAddRMSNorm", "RMSNorm", "dropout_add_rms_norm", "dropout_add_rms_norm_parallel_residual", "rms_norm"]

dropout_add_rms_norm = partial(layer_norm.dropout_add_norm, True)
dropout_add_rms_norm_parallel_residual = partial(layer_norm.dropout_add_norm_parallel_residual, True)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return triton_norm.rms_norm_fn(x, weight, None, eps=epsilon)


class RMSNorm(triton_norm.RMSNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


class DropoutAddRMSNorm(layer_norm.DropoutAddNorm):
    is_rms_norm = True
