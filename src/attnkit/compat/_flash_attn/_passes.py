"""FlashAttention's forward and backward passes as separate calls, with the signatures that they have since 2.7.

Context parallelism is built on them: it runs the forward pass on each block of keys, merges the results, and gives the
merged `out` and `softmax_lse` to each block's backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat._flash_attn._translate import PACKED_NAMES, attend, packed_options, score_options

Results = tuple[Tensor, Tensor, Tensor, Tensor]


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
) -> Results:
    """Run the forward pass, and return `(out, softmax_lse, empty, rng_state)`."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes, None)
    return _forward(q, k, v, options, dropout_p)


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
) -> Results:
    """Run the forward pass on packed sequences, using only the keys from `leftpad_k` up to `seqused_k`."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes, None)
    options |= packed_options(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)
    if seqused_k is not None:
        options["seqused_kv"] = seqused_k
    if leftpad_k is not None:
        options["key_ranges"] = torch.stack([leftpad_k, options["seqused_kv"]], dim=-1)[:, None]
    return _forward(q, k, v, options, dropout_p)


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
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], dropout_p: float, rng_state: Tensor | None = None
) -> Results:
    if rng_state is None:
        rng_state = torch.randint(2**62, (2,), device=q.device) if dropout_p else q.new_zeros(2, dtype=torch.int64)
    generator = torch.Generator(q.device).manual_seed(int(rng_state[0])) if dropout_p else None
    out, lse = attend(q, k, v, options | {"return_softmax_lse": True}, PACKED_NAMES, dropout_p, generator)
    return out, lse, q.new_empty(0), rng_state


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
    if dropout_p and rng_state is None:
        raise ValueError("rng_state is None, but with dropout it must be the one that the forward pass returned")
    q, k, v = (x.detach().requires_grad_() for x in inputs)
    with torch.enable_grad():
        own_out, own_lse, _, _ = _forward(q, k, v, options, dropout_p, rng_state)
    given = ("dout", dout, own_out), ("out", out, own_out), ("softmax_lse", lse, own_lse)
    for name, tensor, like in (*given, *zip(("dq", "dk", "dv"), targets, inputs, strict=True)):
        if tensor is not None and tensor.shape != like.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be {tuple(like.shape)}")
    with torch.no_grad():
        fraction = (own_lse - lse).exp().masked_fill(own_lse.isinf(), 0)
        dout = dout.to(fraction.dtype)
        delta, own_delta = ((dout * x).sum(-1).mT for x in (out, own_out))
        seeds = (dout * fraction.mT[..., None]).to(own_out.dtype), fraction * (own_delta - delta)
        for target, gradient in zip(targets, torch.autograd.grad((own_out, own_lse), (q, k, v), seeds), strict=True):
            if target is not None:
                target.copy_(gradient)
    return delta
