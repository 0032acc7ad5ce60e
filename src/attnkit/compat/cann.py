"""CANN's FlashAttn, with its own defaults, for ported code."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnkit import literals as _literals
from attnkit.ops.flash_attn import SharedKeywords as _SharedKeywords
from attnkit.ops.flash_attn import flash_attn as _flash_attn
from attnkit.ops.plan import flash_attn_metadata

__all__ = ["flash_attn", "flash_attn_metadata"]


def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float = 1.0,
    layout_q: _literals.Layout = "BSND",
    layout_kv: _literals.KvLayout = "BSND",
    layout_out: _literals.Layout = "BSND",
    return_softmax_lse: bool = False,
    **others: Unpack[_SharedKeywords],
) -> tuple[Tensor, Tensor]:
    """Run `attnkit.flash_attn` with CANN's defaults, and always return a pair.

    Args:
        q: Queries, as for `attnkit.flash_attn`.
        k: Keys.
        v: Values.
        softmax_scale: The scale of the scores. Its default is 1, not 1 / sqrt(D).
        layout_q: "BSND", "BNSD" or "TND".
        layout_kv: The layout of k and v. It is "BSND" unless given, whatever `layout_q` is.
        layout_out: The layout of the result, which is likewise "BSND" unless given.
        return_softmax_lse: Compute the `lse`.
        **others: The other keywords of `attnkit.flash_attn`.

    Returns:
        `(out, lse)`. Without `return_softmax_lse`, `lse` is a single zero.

    Example:
        ```python
        q, k, v = torch.randn(3, 1, 100, 4, 64)
        out, _ = attnkit.compat.cann.flash_attn(q, k, v, softmax_scale=q.shape[-1] ** -0.5, mask_mode=3)
        ```
    """
    layouts: dict[str, Any] = {"layout_q": layout_q, "layout_kv": layout_kv, "layout_out": layout_out}
    result = _flash_attn(
        q, k, v, softmax_scale=softmax_scale, return_softmax_lse=return_softmax_lse, **layouts, **others
    )
    return result if isinstance(result, tuple) else (result, result.new_zeros(1, dtype=torch.float32))
