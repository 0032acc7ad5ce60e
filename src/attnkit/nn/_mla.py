"""Multi-head Latent Attention (MLA) as modules: its preprocessing, and a whole layer over a paged cache of latents."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnkit.backends import checks_contents
from attnkit.literals import MlaCacheMode, MlaQuantMode
from attnkit.ops import checks
from attnkit.ops.checks import FLOATS, INDICES, bad_shape, check_dtype, check_one_device, check_shape
from attnkit.ops.dispatch import after, check_tensors, present, specs_of
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.layouts import block_table_view, view_in
from attnkit.ops.mla_preprocess import CACHES, PER_TOKEN, SCALES, WEIGHTS, call, used_tensors
from attnkit.ops.mla_preprocess.lower import (
    CacheMode,
    MlaPreprocessOptions,
    checked_options,
    hidden_size,
    lower_weights,
)
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.view import Spec

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODEL_TYPES = ("deepseek_v2", "deepseek_v3")


class MLAPreprocess(torch.nn.Module):
    """`attnkit.mla_preprocess` as a module, which holds that function's weights and options.

    It checks the weights, and keeps copies in the layout that the kernels read fastest: plain and contiguous. These
    are buffers, under the arguments' names. Casting the module leaves the dtypes of scales as they are.

    Args:
        eps: The epsilon of all the RMS norms.
        quant_mode: How both projections quantise their input.
        cache_mode: The layout of the caches.
        return_q_latent: Also return the queries' latent.
        **weights: The weights, biases, scales and offsets, by their names in `attnkit.mla_preprocess`.

    Example:
        ```python
        N, E, H, Dn, Lkv, R = 10, 256, 4, 32, 128, 16
        w_down, w_uq, w_uk = torch.randn(Lkv + R, E), torch.randn(H * (Dn + R), E), torch.randn(H, Dn, Lkv)
        x, cos, sin, slots = torch.randn(N, E), torch.ones(N, R), torch.zeros(N, R), torch.arange(N)
        caches = torch.zeros(8, 16, 1, Lkv), torch.zeros(8, 16, 1, R)  # 8 pages of 16 slots
        module = attnkit.nn.MLAPreprocess(w_down=w_down, w_uq=w_uq, kv_norm_weight=torch.ones(Lkv), w_uk=w_uk)
        q_nope, q_rope = module(x, cos, sin, slots, *caches)
        ```
    """

    w_down: Tensor
    w_uq: Tensor
    w_uk: Tensor

    def __init__(
        self,
        *,
        eps: float = 1e-6,
        quant_mode: MlaQuantMode = "none",
        cache_mode: MlaCacheMode = "split",
        return_q_latent: bool = False,
        **weights: Tensor | None,
    ) -> None:
        super().__init__()
        if name := next((name for name in weights if name not in WEIGHTS), None):
            raise ValueError(f"{name} is not an argument of MLAPreprocess, whose tensors are {', '.join(WEIGHTS)}")
        self._options = checked_options(eps, quant_mode, cache_mode, return_q_latent)
        tensors = used_tensors(weights, self._options)
        check_tensors(tensors)
        specs = specs_of(tensors)
        like_x = checks.required(specs, "kv_norm_weight")
        check_dtype(like_x, FLOATS)
        check_one_device(specs.values())
        lowered = lower_weights(specs, self._options, like_x.dtype, hidden_size(specs))
        for view in (lowered.down.weight, lowered.up.weight, lowered.absorbed):
            plain = view.on(tensors).detach().flatten(-2)[0]
            tensors[view.name] = plain if view is lowered.absorbed else plain[0]
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().clone(memory_format=torch.contiguous_format))
        self._names = tuple(tensors)

    def forward(
        self,
        x: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        slot_mapping: Tensor,
        kv_cache: Tensor,
        rope_cache: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """Cache the tokens and return their queries, with the arguments and results of `attnkit.mla_preprocess`."""
        given = present((*PER_TOKEN, *CACHES), (x, cos, sin, slot_mapping, kv_cache, rope_cache))
        return call({**given, **{name: getattr(self, name) for name in self._names}}, self._options)

    if TYPE_CHECKING:  # PyTorch's own `__call__` returns Any
        __call__ = forward

    def __getstate__(self) -> dict[str, Any]:
        """Save the options as a plain tuple, so that a pickle names no private class."""
        return super().__getstate__() | {"_options": tuple(self._options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_options": MlaPreprocessOptions(*state["_options"])})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MLAPreprocess":
        """Keep the scales' dtypes in a cast, by showing them to it as integers, which it leaves alone."""
        scales = [getattr(self, name) for name in self._names if name in SCALES]

        def apply(tensor: Tensor) -> Tensor:
            if any(tensor is scale for scale in scales):
                return fn(tensor.view(_INTEGERS[tensor.element_size()])).view(tensor.dtype)
            return fn(tensor)

        return super()._apply(apply, recurse)


class MLAAttention(torch.nn.Module):
    """An MLA layer for inference: preprocessing, causal attention on the cached latents, and both projections.

    Args:
        preprocess: The preprocessing, in cache mode "combined". Its weights may be quantised.
        w_uv: (H, Dv, Lkv), from each head's latent to its value.
        w_out: (E, H * Dv), the output projection.
        softmax_scale: The model's own scale, which is based on Dn + R.

    Example:
        ```python
        from transformers import DeepseekV3Config
        from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

        config = DeepseekV3Config(hidden_size=256, num_attention_heads=4, num_key_value_heads=4, q_lora_rank=96)
        layer = attnkit.nn.MLAAttention.from_transformers(DeepseekV3Attention(config, layer_idx=0))
        x, positions = torch.randn(1, 10, 256), torch.arange(10)[None]  # in page 0, a position is also its slot
        rotation = DeepseekV3RotaryEmbedding(config)(x, positions)
        cache = layer.new_cache(pages=64, page_size=16)
        out = layer(x, rotation, positions, cache, block_table=torch.tensor([[0]]), seqused_kv=torch.tensor([10]))
        ```
    """

    w_uv: Tensor
    w_out: Tensor

    def __init__(self, preprocess: MLAPreprocess, w_uv: Tensor, w_out: Tensor, softmax_scale: float) -> None:
        super().__init__()
        options = preprocess._options if isinstance(preprocess, MLAPreprocess) else None
        if options is None or options.cache_mode != CacheMode.COMBINED or options.return_q_latent:
            raise ValueError("preprocess must be an MLAPreprocess with cache_mode='combined' and no return_q_latent")
        weights = {"w_uv": w_uv, "w_out": w_out}
        check_tensors(weights)
        _check_projections(Spec.of("w_uk", preprocess.w_uk), *map(Spec.of, weights, weights.values()))
        self.preprocess, self.softmax_scale = preprocess, checks.finite("softmax_scale", softmax_scale)
        heads, nope, latent = preprocess.w_uk.shape
        self._width = latent + len(preprocess.w_uq) // heads - nope
        if self._width > MAX_HEAD_SIZE:
            raise ValueError(f"preprocess has Lkv + R = {self._width}, but attention takes at most {MAX_HEAD_SIZE}")
        for name, weight in weights.items():
            self.register_buffer(name, weight.detach().clone(memory_format=torch.contiguous_format))

    @classmethod
    def from_transformers(cls, attention: torch.nn.Module) -> "MLAAttention":
        """Make a layer with copies of the weights of a `DeepseekV2Attention` or a `DeepseekV3Attention`."""
        return cls(**_deepseek_arguments(attention))

    def new_cache(self, pages: int, page_size: int) -> Tensor:
        """Return a cache of (pages, page_size, 1, Lkv + R) zeros, with the layer's dtype and device."""
        return self.w_uv.new_zeros(
            checks.integer("pages", pages, 1), checks.integer("page_size", page_size, 1), 1, self._width
        )

    def forward(
        self,
        x: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | Tensor | None,
        slot_mapping: Tensor,
        cache: Tensor,
        *,
        block_table: Tensor,
        seqused_kv: Tensor,
        cu_seqlens_q: Tensor | None = None,
        first_keys: Tensor | None = None,
    ) -> Tensor:
        """Cache the new tokens, which are the last of their sequences, and return the layer's output for them.

        Args:
            x: (B, S, E), or (T, E) with `cu_seqlens_q`.
            position_embeddings: What the model's rotary embedding returns for these tokens: `(cos, sin)`, or
                DeepSeek-V2's complex tensor. None for no rotation.
            slot_mapping: (B, S) or (T,): page * page size + offset. A negative slot writes nothing.
            cache: What `new_cache` returned. It is changed in place.
            block_table: (B, W) pages of each sequence.
            seqused_kv: (B,) tokens of each sequence, the new ones included.
            cu_seqlens_q: (B + 1,) where each sequence starts in x.
            first_keys: (B,) the first key that each sequence sees, to hide left padding.

        Returns:
            (B, S, E) or (T, E), like x.
        """
        tensors = {"x": x, "slot_mapping": slot_mapping, "cache": cache}
        tensors.update({"block_table": block_table, "seqused_kv": seqused_kv})
        self._check({**tensors, **present(["cu_seqlens_q", "first_keys"], [cu_seqlens_q, first_keys])})
        lengths: dict[str, Any] = {"block_table": block_table, "seqused_kv": seqused_kv, "cu_seqlens_q": cu_seqlens_q}
        lengths.update({"layout_q": "BSND" if cu_seqlens_q is None else "TND", "layout_kv": "PA_BBND"})
        if first_keys is not None:
            lengths["key_ranges"] = torch.stack([first_keys, seqused_kv], -1)[:, None]
        if checks_contents(cache):  # by attention for no queries, while the cache is still as it was
            no_queries, keys = torch.zeros_like(seqused_kv), cache.detach()[..., :1]
            zeros = flash_attn(x.detach()[..., None, :1], keys, keys, seqused_q=no_queries, **lengths)
            slot_mapping = after(zeros, slot_mapping)

        latent = self.w_uv.shape[-1]
        cos, sin = _tables(position_embeddings, x, self._width - latent)
        q: Any = self.preprocess(x.flatten(0, -2), cos, sin, slot_mapping.flatten(), cache)
        q = q.unflatten(0, x.shape[:-1])
        attended = flash_attn(
            q, cache, cache[..., :latent], softmax_scale=self.softmax_scale, mask_mode="causal", **lengths
        )
        values = torch.bmm(attended.flatten(0, -3).transpose(0, 1), self.w_uv.mT).transpose(0, 1)
        return torch.nn.functional.linear(values.reshape(*x.shape[:-1], self.w_out.shape[1]), self.w_out)

    if TYPE_CHECKING:  # PyTorch's own `__call__` returns Any
        __call__ = forward

    def _check(self, tensors: dict[str, Tensor]) -> None:
        """Check what the operators would refuse under other names, or only after the cache is written."""
        check_tensors(tensors)
        specs = specs_of(tensors)
        x, cache, table, starts = specs["x"], specs["cache"], specs["block_table"], specs.get("cu_seqlens_q")
        hidden = self.preprocess.w_down.shape[1]
        check_one_device([Spec.of("the layer", self.w_uv), *specs.values()])
        for spec in (x, cache):
            check_dtype(spec, [self.w_uv.dtype], ", like the layer")
        if len(x.shape) != (2 if starts else 3) or x.shape[-1] != hidden:
            raise bad_shape(x, f"(B, S, {hidden}), or (T, {hidden}) with cu_seqlens_q")
        if starts and (len(starts.shape) != 1 or starts.shape[0] == 0):
            raise bad_shape(starts, "(B + 1,)")
        if tuple(cache.shape[2:]) != (1, self._width):
            raise bad_shape(cache, f"(pages, page size, 1, {self._width})")
        check_shape(specs["slot_mapping"], tuple(x.shape[:-1]), why=", one for each token")
        batch = tensors["cu_seqlens_q"].numel() - 1 if starts else x.shape[0]
        for spec in filter(None, map(specs.get, ("seqused_kv", "first_keys"))):
            check_shape(spec, (batch,), why=", one for each sequence")
        block_table_view(table, cache, view_in("PA_BBND", cache), batch)
        for spec in filter(None, map(specs.get, ("seqused_kv", "first_keys", "cu_seqlens_q"))):
            check_dtype(spec, INDICES)


def _check_projections(w_uk: Spec, w_uv: Spec, w_out: Spec) -> None:
    heads, _, latent = w_uk.shape
    check_one_device((w_uk, w_uv, w_out))
    for spec in (w_uv, w_out):
        check_dtype(spec, [w_uk.dtype], ", like w_uk")
    if len(w_uv.shape) != 3 or (w_uv.shape[0], w_uv.shape[2]) != (heads, latent):
        raise bad_shape(w_uv, f"({heads}, Dv, {latent})")
    if len(w_out.shape) != 2 or w_out.shape[1] != heads * w_uv.shape[1]:
        raise bad_shape(w_out, f"(E, {heads * w_uv.shape[1]})")


def _tables(angles: tuple[Tensor, Tensor] | Tensor | None, x: Tensor, rotary: int) -> list[Tensor | None]:
    """Return cos and sin with a row for each token. transformers gives one sequence's if the batch shares them."""
    if angles is None:
        return [None, None]
    if isinstance(angles, Tensor) and angles.is_complex() and angles.dim():
        angles = torch.cat([angles.real] * 2, -1), torch.cat([angles.imag] * 2, -1)
    if not isinstance(angles, (tuple, list)) or len(angles) != 2 or not all(isinstance(t, Tensor) for t in angles):
        raise ValueError(
            f"position_embeddings is a {type(angles).__name__}, but must be (cos, sin) or a complex tensor"
        )
    for table in angles:
        check_dtype(Spec.of("position_embeddings", table), dict.fromkeys((x.dtype, torch.float32)))
        check_shape(Spec.of("position_embeddings", table), (*x.shape[:-1], rotary), (1, x.shape[-2], rotary))
    return [table.expand(x.shape[0] if x.ndim == 3 else 1, -1, -1).flatten(0, 1) for table in angles]


@torch.no_grad()
def _deepseek_arguments(attention: Any) -> dict[str, Any]:
    """Return the arguments of `MLAAttention` for one of transformers' DeepSeek attention layers."""
    config: Any = getattr(attention, "config", None)
    if getattr(config, "model_type", None) not in _MODEL_TYPES or not hasattr(attention, "scaling"):
        wanted = "transformers' DeepseekV2Attention or DeepseekV3Attention"
        raise ValueError(f"attention is a {type(attention).__name__}, but must be {wanted}")
    heads, nope, rotary = attention.num_heads, attention.qk_nope_head_dim, attention.qk_rope_head_dim
    compressed = attention.q_lora_rank is not None
    eps = attention.kv_a_layernorm.variance_epsilon
    if compressed and attention.q_a_layernorm.variance_epsilon != eps:
        raise ValueError(f"attention.q_a_layernorm must have the epsilon of attention.kv_a_layernorm, {eps}")
    for name, child in attention.named_children():
        if child._forward_hooks or child._forward_pre_hooks:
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
    """Return a plain linear layer's weight. A subclass may be quantised or adapted, which the weight hides."""
    linear = getattr(attention, name)
    if type(linear) is not torch.nn.Linear:
        raise ValueError(f"attention.{name} is a {type(linear).__name__}, but must be a torch.nn.Linear")
    if linear.bias is not None:
        raise ValueError(f"attention.{name} has a bias, but attention_bias must be False")
    return linear.weight


def _paired_by_halves(weight: Tensor, rotary: int) -> Tensor:
    """Reorder the rotary rows from adjacent pairs to halves. That is done to q and k alike, so no score changes."""
    plain, pairs = weight[..., :-rotary, :], weight[..., -rotary:, :]
    return torch.cat([plain, pairs[..., 0::2, :], pairs[..., 1::2, :]], dim=-2)
