"""The calls that attnkit's kernels do not serve, in plain PyTorch.

A program that uses flash_attn wherever it can be imported worked before the drop-in came, and must go on working.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnkit.backends import Choice, current_choice
from attnkit.compat._shared import warn_once
from attnkit.problem.attention import MAX_HEAD_SIZE


def unserved(x: Tensor) -> str | None:
    """Return what it is about this tensor that no kernel takes, or None."""
    if x.dtype is torch.float64:
        return "float64"
    return None if x.is_cpu or x.is_meta or _has_backend(x.device) else f"tensors on {x.device}"


@torch.compiler.assume_constant_result
def _has_backend(device: torch.device) -> bool:
    return _loads(current_choice(), device)


@cache
def _loads(choice: Choice, device: torch.device) -> bool:
    try:
        choice.load(device)
    except (ImportError, NotImplementedError):  # another kind of device, an old GPU, or no Triton
        return False
    return True


def unserved_attention(q: Tensor, v: Tensor, dropout_p: float) -> str | None:
    """Return what it is about this attention call that no kernel takes, or None."""
    if dropout_p:
        return "dropout"
    if q.dim() and v.dim() and max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        return f"heads of more than {MAX_HEAD_SIZE} channels"
    return unserved(q)


def announce(operation: str, what: str) -> None:
    warn_once(f"attnkit has no kernel for {operation} with {what}, so its flash_attn uses plain PyTorch for that")


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], dropout_p: float, generator: torch.Generator | None
) -> Any:
    """Compute `attnkit.flash_attn` for the drop-in's options. Sequences of unequal lengths go one by one."""
    packed, table = "cu_seqlens_q" in options, options.get("block_table")
    _check_rate(dropout_p)
    _check_shapes(q, k, v, ranks=(3 if packed else 4, 3 if packed and table is None else 4))
    slopes, with_lse = options["alibi_slopes"], options["return_softmax_lse"]
    if "seqused_kv" not in options:
        results = _batch(q, k, v, slopes, options, dropout_p, generator)
        return results if with_lse else results[0]

    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    lists = {name: x.tolist() for name, x in options.items() if name.startswith(("cu_seq", "seqused", "key_ranges"))}
    for b, length in enumerate(lists["seqused_kv"]):
        first = lists["key_ranges"][b][0][0] if "key_ranges" in lists else 0
        room = len(k) - lists["cu_seqlens_kv"][b] if table is None else table.shape[1] * k.shape[1]
        if not 0 <= length <= room:
            raise ValueError(f"sequence {b} has {length} keys, but must have 0 to {room}")
        positions = torch.arange(min(first, length), length, device=q.device)
        if table is None:
            keys: Any = positions + lists["cu_seqlens_kv"][b]
        else:
            keys = table[b, positions // k.shape[1]], positions % k.shape[1]
        rows = slice(start := lists["cu_seqlens_q"][b], start + lists["seqused_q"][b]) if packed else b
        own_slopes = slopes if slopes is None or slopes.dim() == 1 else slopes[b]
        results = _batch(q[rows][None], k[keys][None], v[keys][None], own_slopes, options, dropout_p, generator)
        out[rows] = results[0][0]
        if with_lse:
            lse[rows] = results[1][0].T
    return (out, lse.mT.contiguous()) if with_lse else out


def _check_rate(dropout_p: float) -> None:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be at least 0 and less than 1")


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, ranks: tuple[int, int]) -> None:
    fits = (q.dim(), k.dim()) == ranks and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    if not fits or not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        wanted = f"ranks {ranks[0]}, {ranks[1]} and {ranks[1]}, and end in (heads, head size) that fit each other"
        raise ValueError(f"q, k and v have shapes {shapes}, but must have {wanted}")


def _batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    options: dict[str, Any],
    dropout_p: float,
    generator: torch.Generator | None,
) -> tuple[Tensor, ...]:
    """Return `(out,)` or `(out, lse)` for tensors of (batch, tokens, heads, head size)."""
    group, queries, keys = q.shape[2] // k.shape[2], q.shape[1], k.shape[1]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scale = q.shape[-1] ** -0.5 if options["softmax_scale"] is None else options["softmax_scale"]
    left, right, cap, sinks = (options[name] for name in ("win_left", "win_right", "softcap", "sinks"))
    fused = not (cap or options["return_softmax_lse"]) and slopes is None and sinks is None
    if fused and left < 0 and (right < 0 or (right == 0 and queries == keys)):  # which needs no mask
        out = functional.scaled_dot_product_attention(q, k, v, None, dropout_p, right == 0, scale=scale)
        return (out.transpose(1, 2).contiguous(),)

    distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    visible = ((distance <= left) | (left < 0)) & ((-distance <= right) | (right < 0))
    if fused:
        out = functional.scaled_dot_product_attention(q, k, v, visible, dropout_p, scale=scale)
        return (out.transpose(1, 2).contiguous(),)

    acc_dtype = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(acc_dtype) @ k.to(acc_dtype).mT).to(acc_dtype) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if slopes is not None:
        scores = scores - slopes[..., None, None] * distance.abs()
    scores = scores.masked_fill(~visible, -math.inf)
    # One more column holds the sinks. Without them, it keeps a row that sees no key from being 0 / 0.
    empty = ~visible.any(-1, keepdim=True)
    last = torch.where(empty, 0.0, -math.inf) if sinks is None else sinks[:, None, None]
    scores = torch.cat([scores, last.to(acc_dtype).expand(*scores.shape[:-1], 1)], -1)
    p, lse = scores.softmax(-1)[..., :-1], scores.logsumexp(-1)
    if dropout_p:
        p = p * torch.empty_like(p).bernoulli_(1 - dropout_p, generator=generator) / (1 - dropout_p)
    out = (p @ v.to(acc_dtype)).to(q.dtype).transpose(1, 2).contiguous()
    return out, lse.masked_fill(empty[:, 0], math.inf) if sinks is None else lse


def write_kv_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    for name, tokens, pages in (("k", k, k_cache), ("v", v, v_cache)):
        if (tokens.shape[1:], tokens.dtype) != (pages.shape[2:], pages.dtype):
            given, wanted = (f"{tuple(x.shape[-2:])} in {x.dtype}" for x in (tokens, pages))
            raise ValueError(f"{name} has tokens of {given}, but they must be {wanted}, like its cache's")
    places = slots // k_cache.shape[1], slots % k_cache.shape[1]
    k_cache[places], v_cache[places] = k, v


def norm_input(x: Tensor, x1: Tensor | None, rowscale: Tensor | None, dropout_p: float) -> tuple[Tensor, list[Any]]:
    """Return dropout(x * rowscale) + dropout(x1) in float32 at least, and each dropout's mask or None."""
    announce("norms", "dropout, a scale or a second input")
    _check_rate(dropout_p)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    terms = [x if rowscale is None else x * rowscale.reshape(*x.shape[:-1], 1), x1]
    masks = [torch.rand_like(x) >= dropout_p if dropout_p and term is not None else None for term in terms]
    kept = [term if mask is None else term * mask for term, mask in zip(terms, masks, strict=True) if term is not None]
    return sum(kept[1:], kept[0]) / (1 - dropout_p), masks


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms_norm: bool) -> Tensor:
    normed = (functional.rms_norm if is_rms_norm else functional.layer_norm)(x, x.shape[-1:], eps=eps)
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias
