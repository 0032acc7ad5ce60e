"""What attnkit's kernels do not serve, in plain PyTorch: some calls, and the probabilities, which no kernel stores.

A program that uses flash_attn wherever it can be imported worked before the drop-in came, and must go on working.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnkit.backends import gets_torch
from attnkit.compat._shared import unserved, warn_once
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.dropout import draw_seed, kept


def unserved_attention(q: Tensor, v: Tensor) -> str | None:
    """Return what it is about this attention call that no backend takes, or None."""
    if q.dim() and v.dim() and max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        return f"heads of more than {MAX_HEAD_SIZE} channels"
    what = unserved(q)
    return None if what and q.dtype is not torch.float64 and gets_torch(q.device) else what


def announce(operation: str, what: str) -> None:
    warn_once(f"attnkit has no kernel for {operation} with {what}, so its flash_attn uses plain PyTorch for that")


class _Part(NamedTuple):
    """Sequences of equal lengths: all of a padded batch, or one of a packed or paged batch."""

    sequences: Tensor
    queries: Any
    """The index that takes their (sequences, tokens, heads, head size) from q."""
    keys: Any
    first_key: int
    """Where those keys begin in their sequence."""
    slopes: Tensor | None


def _parts(q: Tensor, k: Tensor, options: dict[str, Any]) -> Iterator[_Part]:
    slopes, table = options["alibi_slopes"], options.get("block_table")
    if "seqused_kv" not in options:
        yield _Part(torch.arange(len(q), device=q.device), ..., ..., 0, slopes)
        return
    lists = {name: x.tolist() for name, x in options.items() if name.startswith(("cu_seq", "seqused", "key_ranges"))}
    for b, length in enumerate(lists["seqused_kv"]):
        room = len(k) - lists["cu_seqlens_kv"][b] if table is None else table.shape[1] * k.shape[1]
        if not 0 <= length <= room:
            raise ValueError(f"sequence {b} has {length} keys, but must have 0 to {room}")
        first = min(max(lists["key_ranges"][b][0][0], 0), length) if "key_ranges" in lists else 0
        positions = torch.arange(first, length, device=q.device)[None]
        if table is None:
            keys: Any = positions + lists["cu_seqlens_kv"][b]
        else:
            keys = table[b, positions // k.shape[1]], positions % k.shape[1]
        queries: Any = slice(b, b + 1)
        if "cu_seqlens_q" in lists:
            queries = None, slice(start := lists["cu_seqlens_q"][b], start + lists["seqused_q"][b])
        own_slopes = slopes if slopes is None or slopes.dim() == 1 else slopes[b]
        yield _Part(torch.tensor([b], device=q.device), queries, keys, first, own_slopes)


def attention(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    """Compute `attnkit.flash_attn` for the drop-in's options. Sequences of unequal lengths go one by one."""
    packed, with_lse = "cu_seqlens_q" in options, options["return_softmax_lse"]
    _check_shapes(q, k, v, ranks=(3 if packed else 4, 3 if packed and "block_table" not in options else 4))
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    for part in _parts(q, k, options):
        own_q, own_k, own_v = q[part.queries], k[part.keys], v[part.keys]
        if not (with_lse or options["softcap"]) and part.slopes is None and options["sinks"] is None:
            out[part.queries] = _fused(own_q, own_k, own_v, options).transpose(1, 2)
            continue
        p, own_lse = _softmax(own_q, own_k, part, options)
        if rate := options.get("dropout_p"):
            p = p * _kept(p, part, options) / (1 - rate)
        out[part.queries] = (p @ _per_head(own_v, own_q).to(p.dtype)).transpose(1, 2).to(q.dtype)
        lse[part.queries] = own_lse.mT
    return (out, lse.mT.contiguous()) if with_lse else out


@torch.no_grad()
def signed_probabilities(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """Return the (B, Nq, Sq, Skv) probabilities before dropout, negated where it drops them. Padding has 0."""
    if "seqused_kv" in options:
        sides = (options["max_seqlen_q"], options["seqused_q"]), (options["max_seqlen_kv"], options["seqused_kv"])
        batch, sizes = len(options["seqused_q"]), [max([int(hint), 0, *used.tolist()]) for hint, used in sides]
    else:
        batch, sizes = q.shape[0], [q.shape[1], k.shape[1]]
    signed = q.new_zeros(batch, q.shape[-2], *sizes)
    for part in _parts(q, k, options):
        p, _ = _softmax(q[part.queries], k[part.keys], part, options)
        columns = slice(part.first_key, part.first_key + p.shape[3])
        signed[part.sequences, :, : p.shape[2], columns] = p.where(_kept(p, part, options), -p).to(q.dtype)
    return signed


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, ranks: tuple[int, int]) -> None:
    fits = (q.dim(), k.dim()) == ranks and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    if not fits or not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        wanted = f"ranks {ranks[0]}, {ranks[1]} and {ranks[1]}, and end in (heads, head size) that fit each other"
        raise ValueError(f"q, k and v have shapes {shapes}, but must have {wanted}")


def _per_head(x: Tensor, q: Tensor) -> Tensor:
    """Turn keys or values into (sequences, query heads, tokens, head size)."""
    group = q.shape[2] // x.shape[2]
    return x.transpose(1, 2).repeat_interleave(group, 1) if group > 1 else x.transpose(1, 2)


def _band(q: Tensor, k: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return how far each key lies to the left of each query's diagonal, and whether the query sees it."""
    queries, keys, left, right = q.shape[1], k.shape[1], options["win_left"], options["win_right"]
    distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    return distance, ((distance <= left) | (left < 0)) & ((-distance <= right) | (right < 0))


def _fused(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """Run PyTorch's attention, which may be fused on this device. It draws its own mask for dropout."""
    left, right = options["win_left"], options["win_right"]
    is_causal = left < 0 and right == 0 and q.shape[1] == k.shape[1]
    visible = None if is_causal or (left < 0 and right < 0) else _band(q, k, options)[1]
    tensors, rate = (q.transpose(1, 2), _per_head(k, q), _per_head(v, q)), options.get("dropout_p", 0.0)
    return functional.scaled_dot_product_attention(*tensors, visible, rate, is_causal, scale=options["softmax_scale"])


def _softmax(q: Tensor, k: Tensor, part: _Part, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the probabilities and the lse, in float32 at least."""
    scale = q.shape[-1] ** -0.5 if options["softmax_scale"] is None else options["softmax_scale"]
    (distance, visible), cap, sinks = _band(q, k, options), options["softcap"], options["sinks"]
    acc_dtype = torch.promote_types(q.dtype, torch.float32)
    scores = (q.transpose(1, 2).to(acc_dtype) @ _per_head(k, q).to(acc_dtype).mT).to(acc_dtype) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if part.slopes is not None:
        scores = scores - part.slopes[..., None, None] * distance.abs()
    scores = scores.masked_fill(~visible, -math.inf)
    # One more column holds the sinks. Without them, it keeps a row that sees no key from being 0 / 0.
    empty = ~visible.any(-1, keepdim=True)
    last = torch.where(empty, 0.0, -math.inf) if sinks is None else sinks[:, None, None]
    scores = torch.cat([scores, last.to(acc_dtype).expand(*scores.shape[:-1], 1)], -1)
    p, lse = scores.softmax(-1)[..., :-1], scores.logsumexp(-1)
    return p, lse.masked_fill(empty[:, 0], math.inf) if sinks is None else lse


def _kept(p: Tensor, part: _Part, options: dict[str, Any]) -> Tensor:
    """Return the kernels' dropout mask for these probabilities."""
    seed = options["dropout_seed"] if "dropout_seed" in options else draw_seed(p.device)
    heads, queries, keys = p.shape[1], torch.arange(p.shape[2], device=p.device), part.first_key + p.shape[3]
    return kept(options["dropout_p"], seed, part.sequences, heads, queries, keys)[..., part.first_key :]


def write_kv_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    for name, tokens, pages in (("k", k, k_cache), ("v", v, v_cache)):
        if (tokens.shape[1:], tokens.dtype) != (pages.shape[2:], pages.dtype):
            given, wanted = (f"{tuple(x.shape[-2:])} in {x.dtype}" for x in (tokens, pages))
            raise ValueError(f"{name} has tokens of {given}, but they must be {wanted}, like its cache's")
    places = slots // k_cache.shape[1], slots % k_cache.shape[1]
    k_cache[places], v_cache[places] = k, v


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms_norm: bool) -> Tensor:
    normed = (functional.rms_norm if is_rms_norm else functional.layer_norm)(x, x.shape[-1:], eps=eps)
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias
