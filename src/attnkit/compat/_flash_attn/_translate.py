"""Translation of FlashAttention's arguments into keywords of `attnkit.flash_attn`, and the call itself."""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat._flash_attn import _plain
from attnkit.compat._shared import renamed, wrong_shape
from attnkit.ops.checks import finite
from attnkit.ops.flash_attn import flash_attn

Window = tuple[int, int] | Tensor
PACKED_NAMES = {"seqused_q": "diff(cu_seqlens_q)", "seqused_kv": "diff(cu_seqlens_k)", "cu_seqlens_kv": "cu_seqlens_k"}


def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], names: dict[str, str]) -> Any:
    """Run attention in our kernels, or in plain PyTorch if they cannot serve it. Errors use these `names`."""
    if isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor):  # or the operator says what is wrong
        if not q.dtype == k.dtype == v.dtype and torch.is_autocast_enabled(q.device.type):  # as SDPA does
            q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        if what := _plain.unserved_attention(q, v):
            _plain.announce("attention", what)
            return _plain.attention(q, k, v, options)
    try:
        return flash_attn(q, k, v, **options)
    except ValueError as error:
        raise renamed(error, names) from None


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
) -> dict[str, Any]:
    """Return the keywords for the mask and the scores. A causal mask is a band with no keys to the right."""
    reaches = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(reaches, (tuple, list)) or len(reaches) != 2:
        raise ValueError(f"window_size is {window_size!r}, but must be a pair: keys to the left, and to the right")
    return {
        "softmax_scale": softmax_scale,
        "mask_mode": "band",
        "win_left": max(reaches[0], -1),
        "win_right": 0 if causal else max(reaches[1], -1),
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": None if s_aux is None else s_aux.float(),
        "return_softmax_lse": False,
    }


def dropout_rate(dropout_p: float) -> float:
    """Check `dropout_p`, which FlashAttention does not take at 1."""
    rate = finite("dropout_p", dropout_p.item() if isinstance(dropout_p, Tensor) else dropout_p) if dropout_p else 0.0
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be at least 0 and less than 1")
    return rate


def packed_options(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
) -> dict[str, Any]:
    """Return the keywords for the lengths of packed sequences."""
    options: dict[str, Any] = {"layout_q": "TND", "max_seqlen_q": max_seqlen_q, "max_seqlen_kv": max_seqlen_k}
    options["cu_seqlens_q"], options["seqused_q"] = _starts_and_lengths("cu_seqlens_q", cu_seqlens_q, q)
    starts, options["seqused_kv"] = _starts_and_lengths("cu_seqlens_k", cu_seqlens_k, k)
    options.update({"cu_seqlens_kv": starts} if block_table is None else {"block_table": block_table})
    return options


def _starts_and_lengths(name: str, starts: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return `cu_seqlens` and `seqused`. Tokens after the last sequence are allowed, and become its padding."""
    if not isinstance(starts, Tensor) or starts.dim() != 1 or starts.shape[0] == 0:
        raise ValueError(f"{name} is {starts!r}, but must be a tensor of shape (batch + 1,)")
    return torch.cat([starts[:-1], starts.new_full((1,), tokens.shape[0])]), starts.diff()


def unpacked(name: str, packed: Tensor, count: int, rank: int) -> tuple[Tensor, ...]:
    """Split a kv or a qkv tensor into its two or three members."""
    if packed.dim() != rank or packed.shape[-3] != count:
        raise wrong_shape(name, packed, f"({'batch, ' * (rank - 4)}tokens, {count}, heads, head size)")
    return packed.unbind(-3)
