"""Softmax attention over padded, packed or paged tensors."""

from typing import Any

from torch import Tensor

from attnkit.ops.checks import integer
from attnkit.ops.dispatch import needs_dispatcher
from attnkit.ops.flash_attn.operator import OPTIONAL_TENSORS, run_directly, run_registered

_OPTIONAL = (*OPTIONAL_TENSORS, "out")


def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    sinks: Tensor | None = None,
    attn_mask: Tensor | None = None,
    softmax_scale: float | None = None,
    mask_mode: int | str = 0,
    win_left: int = -1,
    win_right: int = -1,
    max_seqlen_q: int = -1,
    max_seqlen_kv: int = -1,
    layout_q: str = "BSND",
    layout_kv: str | None = None,
    layout_out: str | None = None,
    return_softmax_lse: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """softmax(scale * q @ k^T) @ v over the keys that each query may see.

    Args:
        q: Queries, (B, Sq, Nq, D) by default; float16, bfloat16 or float32, with any strides.
        k: Keys, (B, Skv, Nkv, D) by default. Nq is a multiple of Nkv.
        v: Values, shaped like k but for their head size Dv.
        block_table: (B, W) pages of each sequence, for a paged cache.
        cu_seqlens_q: (B + 1,) where each sequence starts, for layout TND.
        cu_seqlens_kv: The same for keys.
        seqused_q: (B,) tokens in use of each sequence. The other rows of the result are 0.
        seqused_kv: The same for keys. Required for a paged cache.
        sinks: (Nq,) float32, an extra logit per head that has no value.
        attn_mask: ([B, [Nq,]] Sq, Skv); non-zero hides a key.
        softmax_scale: 1 / sqrt(D) if None.
        mask_mode: 0 or "none", 3 or "causal", 4 or "band". Aligned to the bottom right.
        win_left: How many keys before its own a query sees in a band; -1 for all.
        win_right: How many after it.
        max_seqlen_q: A hint that never changes the result.
        max_seqlen_kv: Likewise.
        layout_q: "BSND", "BNSD" or "TND".
        layout_kv: `layout_q`, or "PA_BBND" (the default with a `block_table`), "PA_BNBD" or "PA_NZ".
        layout_out: `layout_q`, or "BSND" for "BNSD" queries.
        return_softmax_lse: Also return the log of each row's sum; +inf for a row without keys.
        softcap: If c > 0, a score s becomes c * tanh(s / c).
        alibi_slopes: ([B,] Nq) float32; subtracts slope * |distance from the diagonal|.
        attn_bias: (B or 1, Nq or 1, Sq or 1, Skv), added to the scores.
        key_ranges: (B or 1, Sq or 1, 2); a query sees only keys first <= j < end.
        batch_invariant: Make each row's bits independent of the rest of the batch and of the thread count.
        out: A tensor to fill and return.

    Returns:
        `out`, or `(out, lse)` with a float32 `lse` of shape (B, Nq, Sq), or (Nq, Tq) for TND.

    Example:
        q, k, v = torch.randn(1, 512, 8, 64), torch.randn(1, 512, 2, 64), torch.randn(1, 512, 2, 64)
        out = attnkit.flash_attn(q, k, v, mask_mode="causal")
    """
    if type(max_seqlen_q) is not int or type(max_seqlen_kv) is not int or max_seqlen_q < -1 or max_seqlen_kv < -1:
        _check_hint("max_seqlen_q", max_seqlen_q)
        _check_hint("max_seqlen_kv", max_seqlen_kv)
    tensors = {"q": q, "k": k, "v": v}
    optional = (
        *(block_table, cu_seqlens_q, cu_seqlens_kv, seqused_q, seqused_kv),
        *(sinks, attn_mask, alibi_slopes, attn_bias, key_ranges, out),
    )
    for name, tensor in zip(_OPTIONAL, optional, strict=True):
        if tensor is not None:
            tensors[name] = tensor
    options = (
        *(mask_mode, win_left, win_right, layout_q, layout_kv, layout_out),
        *(softmax_scale, softcap, return_softmax_lse, batch_invariant),
    )
    results = run_registered(tensors, options) if needs_dispatcher(tensors) else run_directly(tensors, options)
    return results if return_softmax_lse else results[0]


def _check_hint(name: str, hint: Any) -> None:
    if not isinstance(hint, Tensor):  # as from `lengths.max()`: reading it would wait for the device, and for nothing
        integer(name, hint, least=-1)
