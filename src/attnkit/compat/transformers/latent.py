"""DeepSeek's attention on the cached latents themselves, which the stock layer expands into keys at every step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from attnkit.compat.modules.mixins import Mixin
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.selection import NEGLIGIBLE
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.runtime.torch_internals import has_global_forward_hooks

_LAYERS = {
    **{"deepseek_v2": "DeepseekV2Attention", "deepseek_v3": "DeepseekV3Attention"},
    **{"deepseek_v32": "DeepseekV32Attention", "axk2": "AXK2Attention", "dots3_note": "Dots3NoteTextAttention"},
    **{"glm_moe_dsa": "GlmMoeDsaAttention", "glm5_next": "Glm5NextTextAttention", "hy_v4": "HYV4Attention"},
    **{"hy_v4_vl": "HYV4VLAttention", "mistral_large4": "MistralLarge4TextAttention"},
}
"""By family, those that expand as DeepSeek does, and only hand the result to the attention function."""
_CLASSES = {f"transformers.models.{family}.modeling_{family}.{name}" for family, name in _LAYERS.items()}


class AbsorbsLatents(Mixin):
    """A mixin that puts the expansion off until `attend`, which has the queries. It keeps no copy of a weight."""

    config: Any
    kv_b_proj: Linear
    qk_nope_head_dim: int
    v_head_dim: int

    def expand_kv(self, latents: Tensor, rotary_keys: Tensor) -> tuple[Tensor, Tensor]:
        if self.config._attn_implementation == NAME:
            return latents, rotary_keys
        return self.expand_now(latents, rotary_keys)

    def expand_now(self, latents: Tensor, rotary_keys: Tensor) -> tuple[Tensor, Tensor]:
        return super().expand_kv(latents, rotary_keys)  # type: ignore[misc]

    def attend_to_latents(
        self, attention: Callable[..., Tensor], query: Tensor, latents: Tensor, rotary_keys: Tensor, listed: int
    ) -> Tensor:
        """Attend with `attention`, which is `flash_attn` with its options, from (B, N, S, D) to (B, S, N, Dv).

        If each query has `listed` keys of its own, expanded heads would each have to gather them.
        """
        queries, keys = query.shape[2], latents.shape[2]
        shares_lists = listed and query.numel() * listed > NEGLIGIBLE and is_plain_linear(self.kv_b_proj)
        if shares_lists or self.absorbs(queries, keys, queries * keys):
            return self.attend_absorbed(attention, query, latents, rotary_keys)
        return attention(query, *self.expand_now(latents, rotary_keys))

    def attend_absorbed(
        self, attention: Callable[..., Tensor], query: Tensor, latents: Tensor, rotary_keys: Tensor
    ) -> Tensor:
        nope = self.qk_nope_head_dim
        w_uk, w_uv = self.kv_b_proj.weight.unflatten(0, (query.shape[1], -1)).split([nope, self.v_head_dim], dim=1)
        absorbed = torch.einsum("bhsn,hnl->bhsl", query[..., :nope], w_uk)
        rope = {"q_rope": query[..., nope:], "k_rope": rotary_keys} if rotary_keys.shape[-1] else {}
        mixed = attention(absorbed, latents, latents, **rope)
        return torch.einsum("bshl,hvl->bshv", mixed, w_uv)

    def absorbs(self, queries: int, keys: int, pairs: int) -> bool:
        """Absorbing projects the queries in place of the keys, but each pair of them takes a longer product."""
        if not is_plain_linear(self.kv_b_proj):
            return False
        latent, expanded = self.kv_b_proj.in_features, self.qk_nope_head_dim + self.v_head_dim
        return (keys - queries) * latent * expanded > pairs * (2 * latent - expanded)

    def costs_of_lists(self, query: Tensor, keys: int) -> tuple[int, tuple[int, int]]:
        """Return the `group` and the `widths` of `mask_is_faster`. Absorbed heads all share the keys of a list."""
        expanded = query.shape[-1] + self.v_head_dim
        if not is_plain_linear(self.kv_b_proj):
            return 1, (expanded, expanded)
        _, heads, queries, channels = query.shape
        absorbed = 2 * self.kv_b_proj.in_features + channels - self.qk_nope_head_dim
        expansion = self.kv_b_proj.weight.numel() * (keys - queries) // (heads * max(queries * keys, 1))
        return heads, (absorbed, min(absorbed, expanded + expansion))


def is_latent_attention(module: Module) -> bool:
    return hasattr(module, "kv_b_proj")


def obstacle(module: Any) -> str | None:
    """Why a layer of latent attention cannot absorb."""
    if f"{type(module).__module__}.{type(module).__name__}" not in _CLASSES or not hasattr(module, "expand_kv"):
        return "not absorbed, as it is not DeepSeek's own layer"
    if module.kv_lora_rank + module.qk_rope_head_dim > MAX_HEAD_SIZE:
        return f"not absorbed, as its latents are wider than {MAX_HEAD_SIZE}"
    if not is_plain_linear(module.kv_b_proj):
        return "not absorbed, as kv_b_proj is not a plain nn.Linear"
    return None


def is_plain_linear(module: Any) -> bool:
    """Whether its weight says all that it does: no adapter, quantisation, bias or hook."""
    if type(module) is not Linear or type(module.weight) is not torch.nn.Parameter or module.bias is not None:
        return False
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not (own or has_global_forward_hooks() or "forward" in module.__dict__)
