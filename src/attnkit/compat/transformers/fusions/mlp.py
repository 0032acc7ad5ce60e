"""The fused MLPs, and the halves of one that BERT has. The attributes name the stock classes' children."""

from typing import Any, ClassVar

from torch import Tensor

from attnkit.compat.transformers.fusions.module import Arguments, Fused
from attnkit.compat.transformers.fusions.projection import activate, project


class Mlp(Fused):
    """down(activation(up(x))) in two launches. The first can also norm x, and the second add a residual."""

    _part = "fused MLP"
    _up: ClassVar[tuple[str, ...]] = ("fc1",)
    _activation = "activation_fn"
    _down = "fc2"
    _gated = False

    def _can_fuse(self, x: Tensor, arguments: Arguments) -> bool:
        return not arguments and super()._can_fuse(x, arguments)

    def _fused(self, x: Tensor, arguments: Arguments, norm: Any = None, residual: Tensor | None = None) -> Tensor:
        hidden = activate(x, list(map(self._child, self._up)), self._child(self._activation), norm, gated=self._gated)
        return project(hidden, (self._child(self._down),), None, residual)


class LlamaMlp(Mlp):
    _up, _activation, _down, _gated = ("gate_proj", "up_proj"), "act_fn", "down_proj", True


class Phi3Mlp(Mlp):
    _up, _down, _gated = ("gate_up_proj",), "down_proj", True


class Gpt2Mlp(Mlp):
    _up, _activation, _down, _dropouts = ("c_fc",), "act", "c_proj", ("dropout",)


class DistilBertMlp(Mlp):
    _up, _activation, _down, _dropouts = ("lin1",), "activation", "lin2", ("dropout",)
    chunk_size_feed_forward: int

    def _can_fuse(self, x: Tensor, arguments: Arguments) -> bool:
        return not self.chunk_size_feed_forward and super()._can_fuse(x, arguments)


class BertIntermediate(Fused):
    """activation(dense(x))."""

    _part = "fused activation"

    def _can_fuse(self, x: Tensor, arguments: Arguments) -> bool:
        return not arguments and super()._can_fuse(x, arguments)

    def _fused(self, x: Tensor, arguments: Arguments) -> Tensor:
        return activate(x, (self._child("dense"),), self._child("intermediate_act_fn"))


class BertOutput(Fused):
    """norm(dense(x) + residual)."""

    _part, _dropouts = "fused residual", ("dropout",)

    def _can_fuse(self, x: Tensor, arguments: Arguments) -> bool:
        is_plain = len(arguments) == 1 and type(arguments.get("input_tensor")) is Tensor
        return is_plain and super()._can_fuse(x, arguments)

    def _fused(self, x: Tensor, arguments: Arguments) -> Tensor:
        return self._child("LayerNorm")(project(x, (self._child("dense"),), None, arguments["input_tensor"]))


def feed_forward(mlp: Any, x: Tensor, norm: Any = None, residual: Tensor | None = None) -> Tensor:
    """Return residual + mlp(norm(x)), for any module: a mixture of experts is called as it is."""
    if isinstance(mlp, Mlp) and mlp._can_fuse(x, {}):
        return mlp._fused(x, {}, norm, residual)
    out = mlp(x if norm is None else norm(x))
    return out if residual is None else residual + out
