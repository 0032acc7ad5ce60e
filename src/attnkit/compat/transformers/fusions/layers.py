"""The fused layers. Each hands its norms and residuals to the launches of its attention and its MLP."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from attnkit.compat.transformers.fusions import attention
from attnkit.compat.transformers.fusions.mlp import feed_forward
from attnkit.compat.transformers.fusions.module import Arguments, Fused, Run
from attnkit.compat.transformers.fusions.projection import Projection
from attnkit.compat.transformers.fusions.steps import Steps


class Layer(Fused):
    """x += attention(norm(x)), and then x += mlp(norm(x)), as Llama has it."""

    _part = "fused layer"
    _attends = "self_attn"
    _attention_kind: ClassVar[type[attention.Attention]] = attention.LlamaAttention
    _norms: ClassVar[tuple[str, ...]] = ("input_layernorm", "post_attention_layernorm")

    def _can_fuse(self) -> bool:
        child = self._modules.get(self._attends)
        return isinstance(child, self._attention_kind) and super()._can_fuse() and child._can_fuse()

    def _takes(self, x: Tensor, arguments: Arguments) -> bool:
        return self._modules[self._attends]._takes(x, arguments)

    def _bind(self) -> Run:
        first, second = map(self._child, self._norms)
        module = self._modules[self._attends]
        attend, mlp = module._bind(first), feed_forward(self._child("mlp"), second)

        def run(x: Tensor, arguments: Arguments) -> Tensor:
            x, _ = attend(x, arguments, x)
            return mlp(x, None, x)

        return Steps(module, run) if module._rotates else run


class Phi3Layer(Layer):
    _dropouts = ("resid_attn_dropout", "resid_mlp_dropout")


class VitLayer(Layer):
    _attends, _attention_kind = "attention", attention.Attention
    _norms, _dropouts = ("layernorm_before", "layernorm_after"), ("dropout",)


class Gpt2Layer(Layer):
    _attends, _attention_kind, _norms = "attn", attention.Gpt2Attention, ("ln_1", "ln_2")


class Gemma2Layer(Layer):
    """x += norm(attention(norm(x))), and then x += norm(mlp(norm(x)))."""

    _norms = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")

    def _bind(self) -> Run:
        before_attention, after_attention, before_mlp, after_mlp = map(self._child, self._norms)
        attend, mlp = self._modules[self._attends]._bind(before_attention), feed_forward(self._child("mlp"), before_mlp)

        def run(x: Tensor, arguments: Arguments) -> Tensor:
            x = x + after_attention(attend(x, arguments)[0])
            return x + after_mlp(mlp(x, None))

        return run


class PhiLayer(Layer):
    """x += attention(norm(x)) + mlp(norm(x)), with one norm for both."""

    _dropouts = ("resid_dropout",)

    def _bind(self) -> Run:
        norm, attend = self._child("input_layernorm"), self._modules[self._attends]._bind()
        mlp = feed_forward(self._child("mlp"))

        def run(x: Tensor, arguments: Arguments) -> Tensor:
            normed = norm(x)
            return mlp(normed, None, attend(normed, arguments)[0]) + x

        return run


class DistilBertLayer(Layer):
    """x = norm(x + attention(x)), and then x = norm(x + mlp(x))."""

    _attends, _attention_kind = "attention", attention.DistilBertAttention
    _norms = ("sa_layer_norm", "output_layer_norm")

    def _bind(self) -> Run:
        first, second = map(self._child, self._norms)
        attend, mlp = self._modules[self._attends]._bind(), feed_forward(self._child("ffn"))

        def run(x: Tensor, arguments: Arguments) -> Tensor:
            x = first(attend(x, arguments, x)[0])
            return second(mlp(x, None, x))

        return run


class WhisperLayer(Layer):
    """What Whisper's two layers share. They hold the MLP's linear layers themselves."""

    _attention_kind = attention.WhisperAttention
    dropout: float
    activation_dropout: float

    def _can_fuse(self) -> bool:
        return not (self.training and (self.dropout or self.activation_dropout)) and super()._can_fuse()

    def _bind_parts(self) -> tuple[Run, Run]:
        """Return the self-attention and the MLP, each with its norm and its residual."""
        attend = self._modules[self._attends]._bind(self._child("self_attn_layer_norm"))
        up = Projection([self._child("fc1")], self._child("final_layer_norm"), self._child("activation_fn"))
        down = Projection([self._child("fc2")])
        return lambda x, arguments: attend(x, arguments, x)[0], lambda x: down(up(x), x)


class WhisperEncoderLayer(WhisperLayer):
    def _bind(self) -> Run:
        (attend, mlp), limit = self._bind_parts(), torch.finfo(torch.float16).max - 1000

        def run(x: Tensor, arguments: Arguments) -> Tensor:
            x = mlp(attend(x, arguments))
            return x.clamp(-limit, limit) if x.dtype == torch.float16 else x

        return run


class WhisperDecoderLayer(WhisperLayer):
    def _can_fuse(self) -> bool:
        cross: Any = self._modules.get("encoder_attn")
        return isinstance(cross, self._attention_kind) and cross._can_fuse() and super()._can_fuse()

    def _bind(self) -> Run:
        attend, mlp = self._bind_parts()
        attend_across = self._modules["encoder_attn"]._bind(self._child("encoder_attn_layer_norm"))

        def run(x: Tensor, arguments: Arguments) -> Tensor:
            encoded, mask = arguments.pop("encoder_hidden_states", None), arguments.pop("encoder_attention_mask", None)
            arguments.pop("use_cache", None)
            across = arguments | {"key_value_states": encoded, "attention_mask": mask}
            x = attend(x, arguments)
            return mlp(x if encoded is None else attend_across(x, across, x)[0])

        return run
