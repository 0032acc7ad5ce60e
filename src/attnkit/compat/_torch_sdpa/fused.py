"""PyTorch's fused attention kernel for the CPU, in both passes.

Either pass may meet PyTorch's other one, so the results have its strides, and its lse of 0 for a row without keys.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Run, current_choice
from attnkit.compat._sdpa_direct import IN_BNSD
from attnkit.compat._shared import top_left_band
from attnkit.compat._torch_sdpa import limits
from attnkit.ops.flash_attn.backward import gradients
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import CAUSAL, NO_MASK, FlashAttnOptions, checked_options
from attnkit.problem.attention import MAX_HEAD_SIZE, MAX_LENGTH
from attnkit.problem.view import Spec
from attnkit.runtime.process import imported
from attnkit.runtime.threads import reentrant
from attnkit.runtime.torch_internals import empty_strided_cpu

Stock = Callable[..., Any]
"""PyTorch's own kernel for an operator."""


def forward(stock: Stock, q: Tensor, k: Tensor, v: Tensor, *flags: Any, **options: Any) -> Any:
    work = q.numel() * (keys := k.size(-2))
    if work >= limits.LEAST_WORK[q.dtype] and limits.is_faster(q.dtype, work, q.size(-2), keys, "attn_mask" in options):
        results = _attend(q, k, v, *flags, **options)
        if results:
            return results
    return stock(q, k, v, *flags, **options)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    """Return the result and the lse, or None for a call that is left to PyTorch."""
    if dropout_p or not (operands := _operands(q, k, v, attn_mask, scale)):
        return None
    batch, heads, queries, channels = q.shape
    operands["out"] = out = torch.empty_like(q)
    operands["lse"] = lse = empty_strided_cpu((batch, heads, queries), (queries * heads, 1, heads), torch.float32)
    operands["scale"] = channels**-0.5 if scale is None else scale
    if out.stride(3) != 1:  # as for a query whose axes overlap
        return None
    bias_dtype = None if attn_mask is None else attn_mask.dtype
    _prepare(q.dtype, heads, k.shape[1], channels, is_causal, bias_dtype, current_choice().isa)(operands)
    if attn_mask is not None:
        lse.nan_to_num_(nan=math.nan, posinf=0.0)
    return out, lse


def backward(stock: Stock, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> Any:
    work = q.numel() * (keys := k.size(-2))
    if work >= limits.LEAST_WORK[q.dtype] and limits.is_faster_backward(q.dtype, work, q.size(-2), keys, q.size(-1)):
        found = _gradients(dout, q, k, v, *others, **options)
        if found:
            return found
    return stock(dout, q, k, v, *others, **options)


def _gradients(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor] | None:
    if dropout_p or dout is None or dout.shape != q.shape or dout.dtype != q.dtype:
        return None
    if not (tensors := _operands(q, k, v, attn_mask, scale)):
        return None
    is_square = q.shape[2] == k.shape[2]
    if is_causal and not is_square:
        tensors["key_ranges"] = top_left_band(q.shape[2], q.device)
    found = gradients(tensors | {"dout": dout}, _options(is_causal and is_square, scale), (), _empty_by_token)
    return found["q"], found["k"], found["v"]


def _empty_by_token(like: Tensor) -> Tensor:
    _, heads, tokens, channels = like.shape
    return empty_strided_cpu(tuple(like.shape), (tokens * heads * channels, channels, heads * channels, 1), like.dtype)


def _operands(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> dict[str, Any] | None:
    """Name the tensors, if the kernels take them. Otherwise PyTorch computes the call, or words its error."""
    if not q.dim() == k.dim() == 4 or 0 in k.shape:
        return None
    (batch, heads, queries, channels), (kv_batch, kv_heads, keys, kv_channels), dtype = q.shape, k.shape, q.dtype
    if not dtype == k.dtype == v.dtype:
        return None
    if batch != kv_batch or channels != kv_channels or heads % kv_heads or v.shape != k.shape:
        return None
    if not q.stride(3) == k.stride(3) == v.stride(3) == 1 or channels > MAX_HEAD_SIZE:
        return None
    if queries > MAX_LENGTH or keys > MAX_LENGTH or not (scale is None or math.isfinite(scale)):
        return None
    if mask is None:
        return {"q": q, "k": k, "v": v}
    if mask.dim() not in (2, 4) or mask.dtype not in (dtype, torch.float32):
        return None
    bias = mask if mask.dim() == 4 else mask[None, None]
    outer, bias_heads, rows, columns = bias.shape
    if outer not in (1, batch) or bias_heads not in (1, heads) or rows not in (1, queries) or columns not in (1, keys):
        return None
    return {"q": q, "k": k, "v": v, "attn_bias": bias if columns == keys else bias.expand(-1, -1, -1, keys)}


def _options(is_causal: bool, scale: float | None) -> FlashAttnOptions:
    return IN_BNSD._replace(mask_mode=CAUSAL if is_causal else NO_MASK, softmax_scale=scale, return_softmax_lse=True)


@lru_cache(256)
def _prepare(
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    channels: int,
    is_causal: bool,
    bias_dtype: torch.dtype | None,
    isa: str | None,
) -> Run:
    """Lower a call of one token. Its launcher then serves every batch size, length and layout."""
    cpu = torch.device("cpu")
    specs = {name: Spec.dense(name, dtype, (1, heads if name == "q" else kv_heads, 1, channels), cpu) for name in "qkv"}
    if bias_dtype:
        specs["attn_bias"] = Spec.dense("attn_bias", bias_dtype, (1, 1, 1, 1), cpu)
    problem, _ = lower(specs, checked_options(_options(is_causal, None), paged=False))
    launcher = imported("attnkit.backends.cpu.attention.resizing").ResizingLauncher
    return reentrant(launcher, problem, imported("attnkit.backends.cpu.isa").select(isa))
