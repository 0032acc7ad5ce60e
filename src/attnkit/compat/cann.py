"""CANN's FlashAttn, with its own defaults, for ported code."""

from typing import Any

import torch
from torch import Tensor

from attnkit.ops.flash_attn import flash_attn as _flash_attn
from attnkit.ops.plan import flash_attn_metadata

__all__ = ["flash_attn", "flash_attn_metadata"]


def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float = 1.0,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    layout_out: str = "BSND",
    return_softmax_lse: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """`attnkit.flash_attn`, but the scale is 1 and each layout is BSND unless given, and the result is always a pair.

    Without `return_softmax_lse`, its second member is a single zero.

    Example:
        out, _ = attnkit.compat.cann.flash_attn(q, k, v, softmax_scale=q.shape[-1] ** -0.5, mask_mode=3)
    """
    others.update(softmax_scale=softmax_scale, layout_q=layout_q, layout_kv=layout_kv, layout_out=layout_out)
    result = _flash_attn(q, k, v, return_softmax_lse=return_softmax_lse, **others)
    return result if return_softmax_lse else (result, result.new_zeros(1, dtype=torch.float32))
