"""Fused attention modules. A decode step is four launches: q, k and v; rotation and cache write; attention; output."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from transformers import EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnkit.compat.transformers.attention import attend, attend_to_buffers, precision_of
from attnkit.compat.transformers.cache import GrowingKV, growing_layer
from attnkit.compat.transformers.fallback import REFUSALS
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.fusions.module import Arguments, Fused, Run
from attnkit.compat.transformers.fusions.projection import Projection, norm_options
from attnkit.compat.transformers.model import IMPLEMENTATION
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.rope import fused_rope, rope
from attnkit.ops.rope.lower import RopeFusion
from attnkit.problem.rope import Pairing

Attended = tuple[Tensor, Tensor | None]
"""The result, and the attention weights if `eager` served the call."""
Tables = tuple[Tensor, Tensor]
Rotation = tuple[RopeFusion, dict[str, Tensor]]
"""The options of `fused_rope`, and the weights of the heads' norms."""


class Parts(NamedTuple):
    """An attention module's launches, but for the attention itself."""

    qkv: Callable[[Tensor], Any]
    """Returns q, k and v, each (B, S, N * D)."""
    rotation: Rotation | None
    output: Projection | None

    def finished(self, out: Tensor, weights: Tensor | None, residual: Tensor | None) -> Attended:
        out = out.flatten(2).contiguous()
        return self.output(out, residual) if self.output else out, weights


class Attention(Fused):
    """Self-attention as ViT has it. Its first launch can also norm x, and its last add a residual."""

    _part = "fused attention"
    _qkv: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")
    _output: ClassVar[str | None] = "o_proj"
    _head_size = "head_dim"
    _takes_cache = _rotates = False
    config: Any
    layer_idx: int
    scaling: float

    def _can_fuse(self) -> bool:
        return vars(self.config).get(IMPLEMENTATION) == NAME and super()._can_fuse()

    def _takes(self, x: Tensor, arguments: Arguments) -> bool:
        return x.ndim == 3 and ALL_ATTENTION_FUNCTIONS[NAME] is attend

    def _bind(self, norm: Any = None) -> Run:
        return partial(self._run, self._parts(norm))

    def _parts(self, norm: Any) -> Parts:
        output = Projection([self._child(self._output)]) if self._output else None
        return Parts(self._projection(norm), self._rotation(), output)

    def _run(self, parts: Parts, x: Tensor, arguments: Arguments, residual: Tensor | None = None) -> Attended:
        mask = arguments.pop("attention_mask", None)
        tables = arguments.pop("position_embeddings") if self._rotates else None
        kv_cache = arguments.pop("cache", None) if self._takes_cache else None
        if kv_cache is not None and isinstance(kv_cache, EncoderDecoderCache):
            kv_cache = kv_cache.self_attention_cache
        q, k, v = parts.qkv(x)

        buffers = None if kv_cache is None else growing_layer(kv_cache, self.layer_idx, x.shape[1])
        if buffers and (queries := self._appended(buffers, q, k, v, tables, parts.rotation)) is not None:
            if (out := attend_to_buffers(self, queries, buffers, mask, self._softcap(), arguments)) is not None:
                return parts.finished(out, None, residual)
            q, (k, v) = queries.transpose(1, 2), buffers.filled
        else:
            (q, k), v = self._queries_and_keys(q, k, tables, parts.rotation), self._heads(v)
            if kv_cache is not None:
                k, v = kv_cache.update(k, v, self.layer_idx, kwargs=arguments)
        return parts.finished(*self._attend(q, k, v, mask, arguments), residual)

    def _projection(self, norm: Any) -> Callable[[Tensor], Any]:
        return Projection(list(map(self._child, self._qkv)), norm)

    def _rotation(self) -> Rotation | None:
        """Return what `fused_rope` needs to know of this module, or None if it cannot serve."""
        return None

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, getattr(self, self._head_size))).transpose(1, 2)

    def _queries_and_keys(self, q: Tensor, k: Tensor, tables: Any, rotation: Rotation | None) -> Any:
        """Return q and k as attention takes them, (B, N, S, D)."""
        return self._heads(q), self._heads(k)

    def _appended(
        self, buffers: GrowingKV, q: Tensor, k: Tensor, v: Tensor, tables: Any, rotation: Rotation | None
    ) -> Tensor | None:
        """Write k and v into the cache and return the queries, (B, S, N, D). Or do nothing, and return None."""
        if not buffers.append(self._heads(k), self._heads(v)):
            return None
        return q.unflatten(-1, (-1, getattr(self, self._head_size)))

    def _attend(self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, arguments: Arguments) -> Attended:
        dropout = self._dropout() if self.training else 0.0
        return attend(self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **self._keywords(), **arguments)

    def _dropout(self: Any) -> float:
        return self.attention_dropout

    def _softcap(self) -> float | None:
        return None

    def _keywords(self) -> Arguments:
        """Return the further keywords that the stock class gives its attention function."""
        return {}


class BertAttention(Attention):
    _qkv, _head_size, _takes_cache = ("query", "key", "value"), "attention_head_size", True
    _output: ClassVar[str | None] = None

    def _dropout(self: Any) -> float:
        return self.dropout.p


class DistilBertAttention(BertAttention):
    _qkv, _output, _takes_cache = ("q_lin", "k_lin", "v_lin"), "out_lin", False


class Gpt2Attention(Attention):
    _output, _dropouts, _takes_cache = "c_proj", ("resid_dropout",), True

    def _takes(self, x: Tensor, arguments: Arguments) -> bool:
        return arguments.get("encoder_hidden_states") is None and super()._takes(x, arguments)

    def _run(self, parts: Parts, x: Tensor, arguments: Arguments, residual: Tensor | None = None) -> Attended:
        for unused in ("encoder_hidden_states", "encoder_attention_mask", "output_attentions"):
            arguments.pop(unused, None)
        return super()._run(parts, x, arguments, residual)

    def _projection(self: Any, norm: Any) -> Callable[[Tensor], Any]:
        joined = Projection([self._child("c_attn")], norm)
        return lambda x: joined(x).split(self.split_size, dim=2)

    def _dropout(self: Any) -> float:
        return self.attn_dropout.p


class WhisperAttention(Attention):
    """Self- or cross-attention. The scale goes to the softmax, where the stock class multiplies q by it."""

    _output, _takes_cache = "out_proj", True

    def _bind(self, norm: Any = None) -> Run:
        parts, queries = self._parts(norm), Projection([self._child("q_proj")], norm)

        def run(x: Tensor, arguments: Arguments, residual: Tensor | None = None) -> Attended:
            if (encoded := arguments.pop("key_value_states", None)) is None:
                return self._run(parts, x, arguments, residual)
            return parts.finished(*self._attend_across(self._heads(queries(x)), encoded, arguments), residual)

        return run

    def _attend_across(self, q: Tensor, encoded: Tensor, arguments: Arguments) -> Attended:
        mask, kv_cache, is_cached = arguments.pop("attention_mask", None), arguments.pop("cache", None), False
        if isinstance(kv_cache, EncoderDecoderCache):
            is_cached, kv_cache.is_updated[self.layer_idx] = kv_cache.is_updated.get(self.layer_idx, False), True
            kv_cache = kv_cache.cross_attention_cache
        if is_cached and kv_cache:
            k, v = kv_cache.layers[self.layer_idx].keys, kv_cache.layers[self.layer_idx].values
        else:
            both = Projection([self._child("k_proj"), self._child("v_proj")])(encoded)
            k, v = (self._heads(part.reshape(len(q), -1, part.shape[-1])) for part in both)
            if kv_cache is not None:
                k, v = kv_cache.update(k, v, self.layer_idx, kwargs=arguments)
        return self._attend(q, k, v, mask, arguments)

    def _dropout(self: Any) -> float:
        return self.dropout


class MpnetAttention(Fused):
    """MPNet has attention code of its own, which adds a bias and a mask to the scores."""

    _part, _dropouts = "fused attention", ("dropout",)
    attention_head_size: int

    def _takes(self, x: Tensor, arguments: Arguments) -> bool:
        return x.ndim == 3 and not arguments.get("output_attentions")

    def _bind(self) -> Run:
        return partial(self._run, Projection(list(map(self._child, "qkv"))), Projection([self._child("o")]))

    def _run(self: Any, qkv: Projection, output: Projection, x: Tensor, arguments: Arguments) -> tuple[Tensor]:
        terms = [term for name in ("position_bias", "attention_mask") if (term := arguments.get(name)) is not None]
        bias = sum(terms[1:], terms[0]) if terms else None
        q, k, v = (y.unflatten(-1, (-1, self.attention_head_size)) for y in qkv(x))
        try:
            out = flash_attn(q, k, v, attn_bias=bias, precision=precision_of(self, q, k, v))
        except REFUSALS:
            return self.forward(x, **arguments)
        return (output(out.flatten(2)),)


class LlamaAttention(Attention):
    """Self-attention with rotary embedding, which covers as many channels as its tables do."""

    _takes_cache = _rotates = _helps_autograd = True
    _head_norms: tuple[str, ...] = ()
    """The norms of q's heads and of k's."""
    head_dim: int

    def _takes(self, x: Tensor, arguments: Arguments) -> bool:
        tables = arguments.get("position_embeddings")
        if not isinstance(tables, tuple) or len(tables) != 2 or tables[0].dtype is not x.dtype:  # which would promote
            return False
        return tables[0].ndim == 3 and super()._takes(x, arguments)

    def _appended(
        self, buffers: GrowingKV, q: Tensor, k: Tensor, v: Tensor, tables: Tables, rotation: Rotation | None
    ) -> Tensor | None:
        start = buffers.make_room(count := q.shape[1])
        keys, values = buffers.whole
        tensors = {"q": q, "k": k, "v": v, "cos": tables[0], "sin": tables[1], "k_cache": keys, "v_cache": values}
        if (queries := _rotated(rotation, tensors, start)) is not None:
            buffers.show(start + count)
        return queries

    def _queries_and_keys(self, q: Tensor, k: Tensor, tables: Tables, rotation: Rotation | None) -> Any:
        cos, sin = tables
        if rotated := _rotated(rotation, {"q": q, "k": k, "cos": cos, "sin": sin}):
            return rotated[0].transpose(1, 2), rotated[1].transpose(1, 2)
        q, k = map(self._normed_heads, (q, k), self._head_norms) if self._head_norms else map(self._heads, (q, k))
        try:
            return rope(q, k, cos, sin, layout="BNSD")
        except REFUSALS:
            return (Pairing().rotated(heads, cos[:, None], sin[:, None]) for heads in (q, k))

    def _normed_heads(self, x: Tensor, norm: str) -> Tensor:
        return self._child(norm)(self._heads(x))

    def _rotation(self) -> Rotation | None:
        if not self._head_norms:
            return RopeFusion(self.head_dim), {}
        q_norm, k_norm = map(self._child, self._head_norms)
        if (options := norm_options(q_norm)) is None or options.centred or options != norm_options(k_norm):
            return None
        weights = {"q_norm_weight": q_norm._parameters["weight"], "k_norm_weight": k_norm._parameters["weight"]}
        return RopeFusion(self.head_dim, False, options.eps, options.weight_plus_one, options.round_first), weights


def _rotated(rotation: Rotation | None, tensors: dict[str, Tensor], start: int = 0) -> Any:
    """Return what `fused_rope` does, or None if it cannot serve."""
    if rotation is None:
        return None
    fusion, weights = rotation
    if weights and any(weight.dtype is not tensors["q"].dtype for weight in weights.values()):  # which may promote
        return None
    try:
        return fused_rope(tensors | weights, fusion, start)
    except REFUSALS:
        return None


class Qwen2Attention(LlamaAttention):
    def _keywords(self: Any) -> Arguments:
        return {"sliding_window": self.sliding_window}


class Qwen3Attention(Qwen2Attention):
    _head_norms = ("q_norm", "k_norm")

    def _normed_heads(self, x: Tensor, norm: str) -> Tensor:
        return self._child(norm)(x.unflatten(-1, (-1, self.head_dim))).transpose(1, 2)


class MistralAttention(LlamaAttention):
    def _keywords(self) -> Arguments:
        return {"sliding_window": getattr(self.config, "sliding_window", None)}


class Gemma2Attention(Qwen2Attention):
    def _softcap(self: Any) -> float | None:
        return self.attn_logit_softcapping

    def _keywords(self) -> Arguments:
        return super()._keywords() | {"softcap": self._softcap()}


class Gemma3Attention(Qwen2Attention):
    _head_norms = ("q_norm", "k_norm")


class PhiAttention(LlamaAttention):
    _output = "dense"

    @property
    def _head_norms(self: Any) -> tuple[str, ...]:  # type: ignore[override]
        return ("q_layernorm", "k_layernorm") if self.qk_layernorm else ()


class Phi3Attention(MistralAttention):
    def _projection(self: Any, norm: Any) -> Callable[[Tensor], Any]:
        queries, keys = self.config.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        joined = Projection([self._child("qkv_proj")], norm)
        return lambda x: joined(x).tensor_split((queries, queries + keys), dim=-1)
