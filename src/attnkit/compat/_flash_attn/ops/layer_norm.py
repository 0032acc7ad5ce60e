"""FlashAttention's CUDA LayerNorm."""

from functools import partial

from torch import Tensor

from attnkit.compat._flash_attn.ops._fused_norm import (
    DropoutAddNorm,
    dropout_add_norm,
    dropout_add_norm_parallel_residual,
)
from attnkit.compat._flash_attn.ops.triton.layer_norm import layer_norm_fn

__all__ = ["DropoutAddLayerNorm", "dropout_add_layer_norm", "dropout_add_layer_norm_parallel_residual", "layer_norm"]

dropout_add_layer_norm = partial(dropout_add_norm, False)
dropout_add_layer_norm_parallel_residual = partial(dropout_add_norm_parallel_residual, False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


class DropoutAddLayerNorm(DropoutAddNorm):
    is_rms_norm = False
