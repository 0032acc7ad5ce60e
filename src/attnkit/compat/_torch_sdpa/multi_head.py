"""The fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which stores every probability."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnkit.compat._shared import unexpanded
from attnkit.compat._torch_sdpa import fused, limits

_PADDING_MASK = 1


def forward(stock: fused.Stock, q: Tensor, *others: Any) -> Any:
    tokens = q.size(1) if q.dim() == 3 else 0
    if tokens > 1 and limits.is_faster(q.dtype, q.numel() * tokens, tokens, tokens, masked=True):
        out = _attend(q, *others)
        if out is not None:
            return out, None
    return stock(q, *others)


def _attend(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Tensor | None:
    """Return the result of self-attention, or None for a call that is left to PyTorch."""
    batch, tokens, _ = x.shape
    if need_weights or not (x is key is value):
        return None
    if heads < 1 or width % heads or qkv_weight.shape != (3 * width, width) or x.shape[2] != width:
        return None
    bias = None
    if mask is not None:
        if mask.shape != ((batch, tokens) if mask_type == _PADDING_MASK else (batch, heads, tokens, tokens)):
            return None
        mask = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        hidden = unexpanded(mask).bool()
        if hidden.all(-1).any():  # such a row is NaN here, and 0 in SDPA
            return None
        bias = x.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
    q, k, v = linear(x, qkv_weight, qkv_bias).view(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    return linear(out.transpose(1, 2).reshape(x.shape), out_weight, out_bias)
