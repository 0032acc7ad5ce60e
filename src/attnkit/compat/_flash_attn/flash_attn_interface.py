"""FlashAttention 2's attention functions. Both passes are deterministic, whatever `deterministic` says.

`s_aux` holds attention sinks. It is no part of FlashAttention 2, but transformers passes sinks only by that name.

The private functions at the end are the two passes as separate calls, with the signatures that they have since 2.7.
Context parallelism is built on them: it runs the forward pass on each block of keys, merges the results, and gives the
merged `out` and `softmax_lse` to each block's backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit.backends import checks_contents
from attnkit.compat._flash_attn import _plain
from attnkit.compat._flash_attn._translate import (
    PACKED_NAMES,
    Window,
    attend,
    dropout_rate,
    packed_options,
    score_options,
    unpacked,
)
from attnkit.compat._flash_attn.layers.rotary import rotated
from attnkit.compat._shared import wrong_shape
from attnkit.ops.checks import integer
from attnkit.ops.dispatch import after, check_tensors
from attnkit.ops.write_kv_cache import write_kv_cache
from attnkit.problem.dropout import draw_seed

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_unpadded_func",
    "flash_attn_unpadded_kvpacked_func",
    "flash_attn_unpadded_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Results = tuple[Tensor, Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attend over q, k and v of (batch, tokens, heads, head size)."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux)
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attend over packed (tokens, heads, head size). With a `block_table`, k and v have (pages, page size) first."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux)
    options.update(packed_options(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table))
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, return_attn_probs: bool, options: dict[str, Any]) -> Any:
    if return_attn_probs:
        return _forward(q, k, v, options, dropout_p, return_softmax=True)[:3]
    return attend(q, k, v, {**options, "dropout_p": dropout_rate(dropout_p)} if dropout_p else options, PACKED_NAMES)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    k, v = unpacked("kv", kv, count=2, rank=5)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    q, k, v = unpacked("qkv", qkv, count=3, rank=5)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    k, v = unpacked("kv", kv, count=2, rank=4)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *tail)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    q, k, v = unpacked("qkv", qkv, count=3, rank=4)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Rotate q and k, store k and v at `cache_seqlens`, which is not advanced, and attend to the cache.

    A cache without a block table is treated as a paged one, with a single page for each sequence.
    """
    _check_together(k, v, rotary_cos, rotary_sin, cache_seqlens)
    for name, tensor in (("q", q), ("k_cache", k_cache), ("k", k), ("v", v)):
        if tensor is not None and (tensor.dim() != 4 or (name in "kv" and tensor.shape[0] != q.shape[0])):
            raise wrong_shape(name, tensor, "(batch, tokens, heads, head size)")
    table, table_name = _block_table(q, block_table, cache_batch_idx)
    page_size, new = k_cache.shape[1], 0 if k is None else k.shape[1]
    held = table.shape[-1] * page_size if cache_seqlens is None else cache_seqlens
    held = held if isinstance(held, Tensor) else torch.full((q.shape[0],), held, device=q.device)

    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux)
    options.update({"block_table": table, "seqused_kv": held + new})
    if integer("num_splits", num_splits, 0) == 1:
        options["batch_invariant"] = True  # the reason for asking that keys not be split
    if cache_leftpad is not None:
        if cache_leftpad.shape != held.shape:
            raise wrong_shape("cache_leftpad", cache_leftpad, tuple(held.shape))
        options["key_ranges"] = torch.stack([cache_leftpad, options["seqused_kv"]], dim=-1)[:, None]
    names = {"seqused_kv": "(cache_seqlens + new tokens)" if new else "cache_seqlens", "block_table": table_name}
    names.update({"k": "k_cache", "v": "v_cache"})

    if k is not None and v is not None:
        plain = _plain.unserved_attention(q, v_cache)
        # Attention for no queries checks all that the real call will, while the cache is still as it was.
        if checks_contents(q) and not plain:
            zeros = attend(q[:, :1], k_cache, v_cache, {**options, "seqused_q": torch.zeros_like(held)}, names)
            table = after(zeros, table)
        else:
            attend(q[:, :0], k_cache, v_cache, options, names)  # which checks shapes, and launches nothing
        positions = held[:, None] + torch.arange(new, device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            advances = options["win_left"] >= 0 or options["win_right"] >= 0
            q_positions = held[:, None] + torch.arange(q.shape[1] if advances else 1, device=q.device)
            q = rotated(q, rotary_cos, rotary_sin, q_positions, rotary_interleaved)
            k = rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        write = _plain.write_kv_cache if plain else write_kv_cache
        write(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, _slots(table, positions, k_cache))
    return attend(q, k_cache, v_cache, {**options, "return_softmax_lse": return_softmax_lse}, names)


def _check_together(k: Any, v: Any, cos: Any, sin: Any, cache_seqlens: Any) -> None:
    given = {"k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": cache_seqlens}
    needs = ("k", "v"), ("v", "k"), ("k", "cache_seqlens"), ("rotary_cos", "k")
    for name, needed in (*needs, ("rotary_cos", "rotary_sin"), ("rotary_sin", "rotary_cos")):
        if given[name] is not None and given[needed] is None:
            raise ValueError(f"{needed} is None, but is required with {name}")


def _block_table(q: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> tuple[Tensor, str]:
    """Return the block table, and what an error should call it."""
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("cache_batch_idx is given, but must be None with a block_table")
    if block_table is not None:
        return block_table, "block_table"
    if cache_batch_idx is not None:
        return cache_batch_idx[..., None], "cache_batch_idx"
    return torch.arange(q.shape[0], device=q.device)[:, None], "the batch index"


def _slots(table: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
    """Return the slot of each position. One outside the table gets a slot outside the cache, which is refused."""
    (pages, page_size), last = cache.shape[:2], table.shape[1] - 1
    columns = positions // page_size
    slots = table.gather(1, columns.clamp(0, last)).long() * page_size + positions % page_size
    return slots.where((columns >= 0) & (columns <= last), pages * page_size).flatten()


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Results:
    """Run the forward pass, and return `(out, softmax_lse, S_dmask, rng_state)`."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes, None)
    return _forward(q, k, v, options, dropout_p, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> _Results:
    """Run the forward pass on packed sequences, using only the keys from `leftpad_k` up to `seqused_k`."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes, None)
    options |= packed_options(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)
    if seqused_k is not None:
        options["seqused_kv"] = seqused_k
    if leftpad_k is not None:
        options["key_ranges"] = torch.stack([leftpad_k, options["seqused_kv"]], dim=-1)[:, None]
    return _forward(q, k, v, options, dropout_p, return_softmax)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fill `dq`, `dk` and `dv`, and return rowsum(dout * out)."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes, None)
    return _backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, dropout_p, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """Fill `dq`, `dk` and `dv` for packed sequences, and return rowsum(dout * out)."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes, None)
    options |= packed_options(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None)
    return _backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, dropout_p, rng_state)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], dropout_p: float, return_softmax: bool
) -> _Results:
    """Return `(out, lse, S_dmask, rng_state)`. As in FlashAttention, the probabilities come only with dropout."""
    check_tensors({"q": q})
    rng_state = q.new_zeros(2, dtype=torch.int64)  # a seed, and an offset that stays 0
    if dropout_p:
        rng_state[0] = draw_seed(q.device)
    options = _replayable(options, dropout_p, rng_state)
    out, lse = attend(q, k, v, options, PACKED_NAMES)
    if dropout_p and return_softmax:
        return out, lse, _plain.signed_probabilities(q, k, options).to(out.dtype), rng_state
    return out, lse, q.new_empty(0), rng_state


def _replayable(options: dict[str, Any], dropout_p: float, rng_state: Tensor | None) -> dict[str, Any]:
    """Return the options of a call that gives its lse, and whose dropout `rng_state` fixes."""
    options = {**options, "return_softmax_lse": True}
    if not dropout_p:
        return options
    if not isinstance(rng_state, Tensor) or rng_state.shape != (2,) or rng_state.dtype != torch.int64:
        raise ValueError(f"rng_state is {rng_state}, but with dropout must be the one that the forward pass returned")
    return {**options, "dropout_p": dropout_rate(dropout_p), "dropout_seed": rng_state[0]}


def _backward(
    dout: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    targets: tuple[Tensor | None, ...],
    options: dict[str, Any],
    dropout_p: float,
    rng_state: Tensor | None,
) -> Tensor:
    """Differentiate attention over these keys, given an `out` and an `lse` that may cover more keys.

    These keys hold the fraction exp(own_lse - lse) of each row's probability. The derivative of the merge turns `dout`
    into gradients of their own partial result, which our backward pass takes from there.
    """
    q, k, v = (x.detach().requires_grad_() for x in inputs)
    with torch.enable_grad():
        own_out, own_lse = attend(q, k, v, _replayable(options, dropout_p, rng_state), PACKED_NAMES)
    given = ("dout", dout, own_out), ("out", out, own_out), ("softmax_lse", lse, own_lse)
    for name, tensor, like in (*given, *zip(("dq", "dk", "dv"), targets, inputs, strict=True)):
        if tensor is not None and tensor.shape != like.shape:
            raise wrong_shape(name, tensor, tuple(like.shape))
    with torch.no_grad():
        fraction = (own_lse - lse).exp().masked_fill(own_lse.isinf(), 0)
        dout = dout.to(fraction.dtype)
        delta, own_delta = ((dout * x).sum(-1).mT for x in (out, own_out))
        seeds = (dout * fraction.mT[..., None]).to(own_out.dtype), fraction * (own_delta - delta)
        for target, gradient in zip(targets, torch.autograd.grad((own_out, own_lse), (q, k, v), seeds), strict=True):
            if target is not None:
                target.copy_(gradient)
    return delta


flash_attn_unpadded_func = flash_attn_varlen_func
flash_attn_unpadded_kvpacked_func = flash_attn_varlen_kvpacked_func
flash_attn_unpadded_qkvpacked_func = flash_attn_varlen_qkvpacked_func
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
