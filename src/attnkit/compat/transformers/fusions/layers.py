"""The fused layers. Each hands its norms and residuals to the launches of its attention and its MLP."""

from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled

from attnkit.compat.transformers.fusions import attention
from attnkit.compat.transformers.fusions.mlp import feed_forward
from attnkit.compat.transformers.fusions.module import Arguments, Fused
from attnkit.compat.transformers.fusions.projection import activate, project


class Layer(Fused):
    """x += attention(norm(x)), and then x += mlp(norm(x)), as Llama has it."""

    _part = "fused layer"
    _attends = "self_attn"
    _attention_kind: ClassVar[type[attention.Attention]] = attention.LlamaAttention
    _norms: ClassVar[tuple[str, ...]] = ("input_layernorm", "post_attention_layernorm")

    def _can_fuse(self, x: Tensor, arguments: Arguments) -> bool:
        if is_grad_enabled():  # the stock call does the gradient checkpointing
            return False
        child = self._modules.get(self._attends)
        return (
            isinstance(child, self._attention_kind)
            and super()._can_fuse(x, arguments)
            and child._can_fuse(x, arguments)
        )

    def _fused(self, x: Tensor, arguments: Arguments) -> Tensor:
        first, second = map(self._child, self._norms)
        x, _ = self._modules[self._attends]._fused(x, arguments, first, x)
        return feed_forward(self._child("mlp"), x, second, x)


class Phi3Layer(Layer):
    _dropouts = ("resid_attn_dropout", "resid_mlp_dropout")


class VitLayer(Layer):
    _attends, _attention_kind = "attention", attention.Attention
    _norms, _dropouts = ("layernorm_before", "layernorm_after"), ("dropout",)


class Gpt2Layer(Layer):
    _attends, _attention_kind, _norms = "attn", attention.Gpt2Attention, ("ln_1", "ln_2")


class Gemma2Layer(Layer):
    """It also norms each result before adding it."""

    _norms = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")

    def _fused(self, x: Tensor, arguments: Arguments) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = map(self._child, self._norms)
        x = x + after_attention(self._modules[self._attends]._fused(x, arguments, before_attention)[0])
        return x + after_mlp(feed_forward(self._child("mlp"), x, before_mlp))


class PhiLayer(Layer):
    """Its attention and its MLP take the same input."""

    _dropouts = ("resid_dropout",)

    def _fused(self, x: Tensor, arguments: Arguments) -> Tensor:
        normed = self._child("input_layernorm")(x)
        attended, _ = self._modules[self._attends]._fused(normed, arguments)
        return feed_forward(self._child("mlp"), normed, None, attended) + x


class DistilBertLayer(Layer):
    """It norms each sum."""

    _attends, _attention_kind, _norms = (
        "attention",
        attention.DistilBertAttention,
        ("sa_layer_norm", "output_layer_norm"),
    )

    def _fused(self, x: Tensor, arguments: Arguments) -> Tensor:
        first, second = map(self._child, self._norms)
        x = first(self._modules[self._attends]._fused(x, arguments, None, x)[0])
        return second(feed_forward(self._child("ffn"), x, None, x))


class WhisperLayer(Layer):
    """Its MLP is no module of its own."""

    _attention_kind = attention.WhisperAttention
    dropout: float
    activation_dropout: float

    def _can_fuse(self, x: Tensor, arguments: Arguments) -> bool:
        return not (self.training and (self.dropout or self.activation_dropout)) and super()._can_fuse(x, arguments)

    def _self_attention(self, x: Tensor, arguments: Arguments) -> Tensor:
        return self._modules[self._attends]._fused(x, arguments, self._child("self_attn_layer_norm"), x)[0]

    def _mlp(self, x: Tensor) -> Tensor:
        hidden = activate(x, (self._child("fc1"),), self._child("activation_fn"), self._child("final_layer_norm"))
        return project(hidden, (self._child("fc2"),), None, x)


class WhisperEncoderLayer(WhisperLayer):
    def _fused(self, x: Tensor, arguments: Arguments) -> Tensor:
        x, limit = self._mlp(self._self_attention(x, arguments)), torch.finfo(torch.float16).max - 1000
        return x.clamp(-limit, limit) if x.dtype == torch.float16 else x


class WhisperDecoderLayer(WhisperLayer):
    def _can_fuse(self, x: Tensor, arguments: Arguments) -> bool:
        cross: Any = self._modules.get("encoder_attn")
        return (
            isinstance(cross, self._attention_kind)
            and cross._can_fuse(x, arguments)
            and super()._can_fuse(x, arguments)
        )

    def _fused(self, x: Tensor, arguments: Arguments) -> Tensor:
        encoded, mask = arguments.pop("encoder_hidden_states", None), arguments.pop("encoder_attention_mask", None)
        arguments.pop("use_cache", None)
        across = arguments | {"key_value_states": encoded, "attention_mask": mask}
        x = self._self_attention(x, arguments)
        if encoded is not None:
            x, _ = self._modules["encoder_attn"]._fused(x, across, self._child("encoder_attn_layer_norm"), x)
        return self._mlp(x)
