"""The weights of transformers' DeepSeek attention, as our layer takes them."""

from typing import Any

import torch
from torch import Tensor

from attnkit.nn._mla_preprocess import MLAPreprocess

_MODEL_TYPES = ("deepseek_v2", "deepseek_v3")


@torch.no_grad()
def layer_arguments(attention: Any) -> dict[str, Any]:
    config: Any = getattr(attention, "config", None)
    if getattr(config, "model_type", None) not in _MODEL_TYPES or not hasattr(attention, "scaling"):
        wanted = "transformers' DeepseekV2Attention or DeepseekV3Attention"
        raise ValueError(f"attention is a {type(attention).__name__}, but must be {wanted}")
    heads, nope, rotary = attention.num_heads, attention.qk_nope_head_dim, attention.qk_rope_head_dim
    compressed = attention.q_lora_rank is not None
    eps = attention.kv_a_layernorm.variance_epsilon
    if compressed and attention.q_a_layernorm.variance_epsilon != eps:
        raise ValueError(f"attention.q_a_layernorm must have the epsilon of attention.kv_a_layernorm, {eps}")
    for name, part in attention.named_children():
        if part._forward_hooks or part._forward_pre_hooks:
            raise ValueError(f"attention.{name} has a hook, which the layer would not run")
    w_down = _weight(attention, "kv_a_proj_with_mqa")
    w_uq = _weight(attention, "q_b_proj" if compressed else "q_proj").unflatten(0, (heads, -1))
    w_kv = _weight(attention, "kv_b_proj").unflatten(0, (heads, -1))
    if config.model_type == "deepseek_v2" or config.rope_interleave:
        w_down, w_uq = _paired_by_halves(w_down, rotary), _paired_by_halves(w_uq, rotary)
    preprocess = MLAPreprocess(
        w_down=torch.cat([w_down, _weight(attention, "q_a_proj")]) if compressed else w_down,
        q_norm_weight=attention.q_a_layernorm.weight if compressed else None,
        w_uq=w_uq.flatten(0, 1),
        kv_norm_weight=attention.kv_a_layernorm.weight,
        w_uk=w_kv[:, :nope],
        eps=eps,
        cache_mode="combined",
    )
    w_out = _weight(attention, "o_proj")
    return {"preprocess": preprocess, "w_uv": w_kv[:, nope:], "w_out": w_out, "softmax_scale": attention.scaling}


def _weight(attention: Any, name: str) -> Tensor:
    """A subclass may be quantised, or carry an adapter, and its weight would not say all that it does."""
    linear = getattr(attention, name)
    if type(linear) is not torch.nn.Linear:
        raise ValueError(f"attention.{name} is a {type(linear).__name__}, but must be a torch.nn.Linear")
    if linear.bias is not None:
        raise ValueError(f"attention.{name} has a bias, but attention_bias must be False")
    return linear.weight


def _paired_by_halves(weight: Tensor, rotary: int) -> Tensor:
    """Its last rows rotate in adjacent pairs. Queries and keys are reordered alike, so no score changes."""
    plain, pairs = weight[..., :-rotary, :], weight[..., -rotary:, :]
    return torch.cat([plain, pairs[..., 0::2, :], pairs[..., 1::2, :]], dim=-2)
