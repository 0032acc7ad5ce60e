"""Attention layers, with the parameter names that checkpoints hold. All run on attnkit, even the non-flash ones."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attnkit.compat._flash_attn import bert_padding
from attnkit.compat._flash_attn import flash_attn_interface as interface
from attnkit.compat._flash_attn._translate import Window, unpacked
from attnkit.compat._flash_attn.layers.rotary import RotaryEmbedding
from attnkit.compat._shared import refuse

__all__ = [
    "MHA",
    "CrossAttention",
    "FlashCrossAttention",
    "FlashSelfAttention",
    "SelfAttention",
    "get_alibi_slopes",
]


def get_alibi_slopes(nheads: int) -> list[float]:
    """Return a geometric series for the largest power of two of heads, then every other term of the next series."""
    power = 2 ** int(math.log2(nheads))
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (nheads - power), 2)]
    return [2 ** (-4 * step / power) for step in steps]


class _InnerAttention(nn.Module):
    alibi_slopes: Tensor | None

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        *,
        window_size: Window = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale, self.drop = causal, softmax_scale, nn.Dropout(attention_dropout)
        self.window_size, self.deterministic = window_size, deterministic
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)

    def _options(self, causal: bool | None) -> dict[str, Any]:
        return {
            "dropout_p": self.drop.p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "causal": self.causal if causal is None else causal,
            "window_size": self.window_size,
            "alibi_slopes": None if self.alibi_slopes is None else self.alibi_slopes.float(),
        }


class FlashSelfAttention(_InnerAttention):
    def forward(
        self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Tensor | None = None, max_seqlen: Any = None
    ) -> Tensor:
        if cu_seqlens is None:
            return interface.flash_attn_qkvpacked_func(qkv, **self._options(causal))
        return interface.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **self._options(causal))


class FlashCrossAttention(_InnerAttention):
    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None,
        cu_seqlens_k: Any = None,
        max_seqlen_k: Any = None,
    ) -> Tensor:
        if cu_seqlens is None:
            return interface.flash_attn_kvpacked_func(q, kv, **self._options(causal))
        lengths = cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k
        return interface.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **self._options(causal))


class SelfAttention(_InnerAttention):
    """Self-attention that hides the keys that are False in `key_padding_mask`. If causal, their own rows are 0."""

    def forward(self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None) -> Tensor:
        options = self._options(causal)
        if key_padding_mask is None:
            return interface.flash_attn_qkvpacked_func(qkv, **options)
        if not options["causal"]:
            return _to_unpadded_keys(unpacked("qkv", qkv, 3, 5)[0], qkv[:, :, 1:], key_padding_mask, options)
        rows, indices, starts, longest, _ = bert_padding.unpad_input(qkv, key_padding_mask)
        out = interface.flash_attn_varlen_qkvpacked_func(rows, starts, longest, **options)
        return bert_padding.pad_input(out, indices, *qkv.shape[:2])


class CrossAttention(_InnerAttention):
    def forward(
        self, q: Tensor, kv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        if key_padding_mask is None:
            return interface.flash_attn_kvpacked_func(q, kv, **self._options(causal))
        return _to_unpadded_keys(q, kv, key_padding_mask, self._options(causal))


def _to_unpadded_keys(q: Tensor, kv: Tensor, kept: Tensor, options: dict[str, Any]) -> Tensor:
    (batch, length), (keys, _, starts, longest, _) = q.shape[:2], bert_padding.unpad_input(kv, kept)
    lengths = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length, starts, length, longest
    return interface.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), keys, *lengths, **options).view(q.shape)


class MHA(nn.Module):
    """Projections, rotary embedding and attention: self or cross, with grouped heads and a cache for generation."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: Window = (-1, -1),
        fused_bias_fc: bool = False,
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        refuse(dwconv=dwconv)
        self.embed_dim, self.num_heads, self.num_heads_kv = embed_dim, num_heads, num_heads_kv or num_heads
        if embed_dim % num_heads or num_heads % self.num_heads_kv:
            wanted = f"divide embed_dim, {embed_dim}, and be a multiple of num_heads_kv, {self.num_heads_kv}"
            raise ValueError(f"num_heads is {num_heads}, but must {wanted}")
        self.head_dim, self.cross_attn, self.causal = embed_dim // num_heads, cross_attn, causal
        self.layer_idx, self.dwconv, self.rotary_emb_dim = layer_idx, dwconv, rotary_emb_dim
        self.use_flash_attn, self.return_residual, self.checkpointing = use_flash_attn, return_residual, checkpointing
        if rotary_emb_dim:
            settings = rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base
            self.rotary_emb = RotaryEmbedding(rotary_emb_dim, *settings, device)
        kv_dim = 2 * self.num_heads_kv * self.head_dim
        if cross_attn:
            self.Wq = nn.Linear(embed_dim, embed_dim, qkv_proj_bias, device, dtype)
            self.Wkv = nn.Linear(embed_dim, kv_dim, qkv_proj_bias, device, dtype)
        else:
            self.Wqkv = nn.Linear(embed_dim, embed_dim + kv_dim, qkv_proj_bias, device, dtype)
        slopes = torch.tensor(get_alibi_slopes(num_heads), device=device) if use_alibi else None
        kinds = (FlashSelfAttention, FlashCrossAttention) if use_flash_attn else (SelfAttention, CrossAttention)
        self.inner_attn, self.inner_cross_attn = (
            kind(causal, softmax_scale, dropout, window_size=window_size, alibi_slopes=slopes) for kind in kinds
        )
        self.out_proj = nn.Linear(embed_dim, embed_dim, out_proj_bias, device, dtype)

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.out_proj.weight.new_empty(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        x_kv: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        mixer_subset: Any = None,
        inference_params: Any = None,
        **keywords: Any,
    ) -> Any:
        """Attend over x of (batch, tokens, embed_dim), or packed with `cu_seqlens`, which needs `use_flash_attn`."""
        given = {"key_padding_mask": key_padding_mask, "cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
        keywords |= {name: value for name, value in given.items() if value is not None}
        if self.cross_attn:
            q, kv = self.Wq(x if mixer_subset is None else x[:, mixer_subset]), self.Wkv(x if x_kv is None else x_kv)
        else:
            qkv = self.Wqkv(x)
            q, kv = qkv[..., : self.embed_dim], qkv[..., self.embed_dim :]
        q, kv = q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))
        held = _cached_lengths(inference_params, len(x))
        if self.rotary_emb_dim:
            longest = getattr(inference_params, "max_seqlen", None)
            q, kv = self.rotary_emb(q, kv, seqlen_offset=held, max_seqlen=longest)

        if inference_params is not None:
            out = self._attend_to_cache(q, kv, held, inference_params)
        else:
            inner, inputs = self.inner_cross_attn, (q, kv)
            if not self.cross_attn and self.num_heads_kv == self.num_heads:  # q and kv were rotated inside qkv
                inner, inputs = self.inner_attn, (qkv.unflatten(-1, (3, -1, self.head_dim)),)  # type: ignore[assignment]
            elif not self.cross_attn and cu_seqlens is not None:
                keywords = {"cu_seqlens_k": cu_seqlens, "max_seqlen_k": max_seqlen} | keywords
            if self.checkpointing:
                out = checkpoint(inner, *inputs, use_reentrant=False, **keywords)
            else:
                out = inner(*inputs, **keywords)
        out = self.out_proj(out.flatten(-2))
        return (out, x) if self.return_residual else out

    def _attend_to_cache(self, q: Tensor, kv: Tensor, held: int | Tensor, state: Any) -> Tensor:
        if self.layer_idx is None:
            raise ValueError("layer_idx is None, but is required with inference_params")
        caches = state.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(state.max_batch_size, state.max_seqlen, kv.dtype)
        cache, options = caches[self.layer_idx][state.batch_size_offset :], self.inner_cross_attn._options(None)
        del options["dropout_p"]
        tensors = cache[:, :, 0], cache[:, :, 1], kv[:, :, 0].detach(), kv[:, :, 1].detach()
        return interface.flash_attn_with_kvcache(q, *tensors, cache_seqlens=held, **options)


def _cached_lengths(state: Any, batch: int) -> int | Tensor:
    """Return how many tokens each sequence has in the cache."""
    if state is None or state.seqlen_offset == 0:
        return 0
    return state.seqlen_offset if state.lengths_per_sample is None else state.lengths_per_sample[:batch]
