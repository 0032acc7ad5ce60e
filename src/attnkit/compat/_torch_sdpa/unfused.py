"""PyTorch's math kernel, which gets the calls that its fused one refuses, and stores every probability."""

import sys
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._sdpa import scaled_dot_product_attention
from attnkit.compat._torch_sdpa import limits
from attnkit.compat._torch_sdpa.fused import Stock
from attnkit.ops.dispatch import only_autograd_watches, present
from attnkit.runtime.torch_internals import OPERATORS_MODULE

OPERATOR = "_scaled_dot_product_attention_math"


def forward(stock: Stock, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> Any:
    work = q.numel() * k.size(-2)
    is_large = type(work) is int and work >= limits.LEAST_WORK[q.dtype]  # a tracer's symbol must not be compared
    if is_large and (out := _attend(work, q, k, v, *others, **options)) is not None:
        return out, None
    return stock(q, k, v, *others, **options)


def _wants_probabilities() -> bool:
    """Tell whether Python code called the operator itself, and so gets the second result, which SDPA drops."""
    caller = sys._getframe(2).f_back  # of `forward`
    if caller is None:
        return False
    names, scope = caller.f_code.co_names, caller.f_globals
    is_renamed = any(scope.get(name) is getattr(torch, OPERATOR) for name in names)
    return OPERATOR in names or is_renamed or scope.get("__name__") == OPERATORS_MODULE


def _attend(
    work: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Return the result, or None for a call that is left to PyTorch."""
    queries, channels = q.shape[-2:]
    if not limits.is_faster_unfused(q.dtype, work, queries, k.size(-2), channels, dropout_p > 0):
        return None
    tensors = present(("query", "key", "value", "attn_mask"), (q, k, v, attn_mask))
    if not only_autograd_watches(tensors) or _wants_probabilities():
        return None
    if not torch.backends.cuda.flash_sdp_enabled():  # `sdpa_kernel` asks for the math kernel; the flag is the CPU's too
        return None
    if dropout_mask is not None or (is_causal and attn_mask is not None):
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        # PyTorch's backward pass keeps copies, so a program may go on to change them in place.
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    q, k, v, attn_mask = tensors["query"], tensors["key"], tensors["value"], tensors.get("attn_mask")
    try:
        return scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa).contiguous()
    except (ValueError, NotImplementedError):
        return None
