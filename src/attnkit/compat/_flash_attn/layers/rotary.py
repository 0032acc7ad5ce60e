"""Rotary embedding, on `rope`. Tables are (positions, rotated channels / 2)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._shared import have_kernels, wrong_shape
from attnkit.literals import Layout
from attnkit.ops.rope import rope
from attnkit.problem.rope import Pairing

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of channels (a, b) into (-b, a)."""
    return Pairing(interleaved).turned(x)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate x by tables with a row for each token, and perhaps a batch axis, in the promoted dtype of the three."""
    return Pairing(interleaved, half_tables=True).rotated(x, cos[..., None, :], sin[..., None, :])


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Rotate x, of (..., heads, head size), by the tables' rows at `positions`, which broadcasts to the "..."."""
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"cos and sin have shapes {shapes}, but must be (positions, at most {x.shape[-1] // 2})")
    if not have_kernels(x, cos, sin):
        acc_dtype = torch.promote_types(x.dtype, torch.float32)
        cos, sin = (_rows(table, positions).to(acc_dtype) for table in (cos, sin))
        return apply_rotary_emb_torch(x, cos, sin, interleaved).to(x.dtype)
    layout: Layout = "BSND" if x.dim() == 4 else "TND"
    tokens, learns_tables = x.shape[:-2], cos.requires_grad or sin.requires_grad
    if not (torch.is_grad_enabled() and (x.requires_grad or learns_tables)):
        rows = positions.expand(tokens)
        return rope(x, None, cos, sin, interleaved=interleaved, layout=layout, positions=rows, half_tables=True)[0]
    # Autograd gets copies: the caller may overwrite x or the tables, and they may be inference tensors.
    cos, sin = (_rows(table, positions).expand(*tokens, -1) for table in (cos, sin))
    x = x.clone() if learns_tables else x
    return rope(x, None, cos, sin, interleaved=interleaved, layout=layout, half_tables=True)[0]


def _rows(table: Tensor, positions: Tensor) -> Tensor:
    if not positions.is_cpu:  # a bad index would be fatal there, and looking for one would wait for the device
        positions = positions.clamp(0, table.shape[0] - 1)
    try:
        return torch.nn.functional.embedding(positions, table)
    except IndexError:
        reach = f"from {int(positions.min())} to {int(positions.max())}"
        raise ValueError(f"cos and sin have {table.shape[0]} rows, but the positions run {reach}") from None


def _in_place(x: Tensor, change: Callable[[Tensor], Any]) -> Tensor:
    """Apply `change` to x, even where autograd forbids it, as FlashAttention does: on a leaf, or a view from `unbind`.

    There x gets the new values behind autograd's back, and only the returned tensor has their history.
    """
    try:
        change(x)
    except RuntimeError:
        if not x.requires_grad:
            raise
        change(result := x.clone())
        x.data.copy_(result)
        return result
    return x


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate x, of (batch, tokens, heads, head size) or packed with `cu_seqlens`. `max_seqlen` is only a hint."""
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise wrong_shape("x", x, "([batch,] tokens, heads, head size)")
    token = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        offsets = seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        result = rotated(x, cos, sin, token + offsets, interleaved)
    else:
        sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), token, right=True)
        used = token < cu_seqlens[-1]
        positions = (token + (seqlen_offsets - cu_seqlens[:-1])[sequence]).where(used, 0)
        result = rotated(x, cos, sin, positions, interleaved).where(used[:, None, None], x)
    return _in_place(x, lambda target: target.copy_(result)) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k inside (batch, tokens, 3, heads, size), or with `num_heads_q` in (..., all heads, size)."""
    if qkv.dim() == 5:
        parts: tuple[int | slice, ...] = 0, 1
    elif num_heads_q is None:
        raise ValueError(f"num_heads_q is None, but is required beside a qkv of shape {tuple(qkv.shape)}")
    else:
        parts = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    tables = (cos, sin), (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)

    def rotate(x: Tensor) -> None:
        for part, (cos, sin) in zip(parts, tables, strict=True):
            x[:, :, part] = apply_rotary_emb(x[:, :, part], cos, sin, interleaved, False, seqlen_offsets)

    return _in_place(qkv, rotate)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate the keys inside a kv of (batch, tokens, 2, heads, head size)."""
    keys = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return _in_place(kv, lambda target: target[:, :, 0].copy_(keys))


class RotaryEmbedding(torch.nn.Module):
    """Rotary embedding with cached tables; XPos with a `scale_base`. Published subclasses use its private names."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._compute_scale(device), persistent=False)
        self.pos_idx_in_fp32, self._seq_len_cached = pos_idx_in_fp32, 0
        self._cos_cached = self._sin_cached = self._cos_k_cached = self._sin_k_cached = torch.empty(0)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return 1 / self.base ** (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim)

    def _compute_scale(self, device: Any) -> Tensor:
        return (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim + 0.4) / 1.4

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None) -> None:
        held = self._cos_cached
        usable = (held.device, held.dtype) == (device, dtype) and not (torch.is_grad_enabled() and held.is_inference())
        if seqlen > self._seq_len_cached or not usable:
            self._seq_len_cached, tables = seqlen, self._tables(seqlen, device, dtype)
            self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached = tables

    def _tables(self, seqlen: int, device: Any, dtype: torch.dtype | None) -> list[Tensor]:
        """Return cos and sin for the queries, and then for the keys."""
        rounded = self.pos_idx_in_fp32 and self.inv_freq.dtype != torch.float32
        frequencies = self._compute_inv_freq(device) if rounded else self.inv_freq
        positions = torch.arange(seqlen, device=device, dtype=frequencies.dtype)[:, None]
        angles = positions * frequencies.to(device)
        tables = [angles.cos(), angles.sin()]
        if self.scale_base is None:
            return [table.to(dtype) for table in tables] * 2
        decay = self._compute_scale(device) ** ((positions - seqlen // 2) / self.scale_base)
        return [(table * factor).to(dtype) for factor in (decay, 1 / decay) for table in tables]

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotate queries and keys in place, and return `qkv`, or `(qkv, kv)`.

        `qkv` is (batch, tokens, 3, heads, head size); or (batch, tokens, all heads, head size), with `num_heads_q`; or
        just the queries, beside a `kv` of (batch, tokens, 2, heads, head size).
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        plain = type(self)._update_cos_sin_cache is RotaryEmbedding._update_cos_sin_cache
        if max_seqlen is not None and plain and torch.compiler.is_compiling():  # so that no graph depends on the cache
            tables = self._tables(max_seqlen, qkv.device, qkv.dtype)
        else:
            if max_seqlen is not None:
                self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
            tables = [self._cos_cached, self._sin_cached]
            tables += tables if self.scale_base is None else [self._cos_k_cached, self._sin_k_cached]
        cos, sin, cos_k, sin_k = tables
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
