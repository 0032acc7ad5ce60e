"""The fused MLPs, and the halves of one that BERT has. The attributes name the stock classes' children."""

from typing import Any, ClassVar

from torch import Tensor

from attnkit.compat.transformers.fusions.module import Arguments, Fused, Run
from attnkit.compat.transformers.fusions.projection import Projection


class Mlp(Fused):
    """down(activation(up(x))) in two launches. The first can also norm x, and the second add a residual."""

    _part = "fused MLP"
    _up: ClassVar[tuple[str, ...]] = ("fc1",)
    _activation = "activation_fn"
    _down = "fc2"
    _gated = False

    def _bind(self, norm: Any = None) -> Run:
        up = Projection(list(map(self._child, self._up)), norm, self._child(self._activation), gated=self._gated)
        down = Projection([self._child(self._down)])
        return lambda x, arguments, residual=None: down(up(x), residual)


class LlamaMlp(Mlp):
    _up, _activation, _down = ("gate_proj", "up_proj"), "act_fn", "down_proj"
    _gated = _helps_autograd = True


class Phi3Mlp(Mlp):
    _up, _down = ("gate_up_proj",), "down_proj"
    _gated = _helps_autograd = True


class Gpt2Mlp(Mlp):
    _up, _activation, _down, _dropouts = ("c_fc",), "act", "c_proj", ("dropout",)


class DistilBertMlp(Mlp):
    _up, _activation, _down, _dropouts = ("lin1",), "activation", "lin2", ("dropout",)
    chunk_size_feed_forward: int

    def _can_fuse(self) -> bool:
        return not self.chunk_size_feed_forward and super()._can_fuse()


class BertIntermediate(Fused):
    """activation(dense(x))."""

    _part = "fused activation"

    def _bind(self) -> Run:
        dense = Projection([self._child("dense")], None, self._child("intermediate_act_fn"))
        return lambda x, arguments: dense(x)


class BertOutput(Fused):
    """norm(dense(x) + residual)."""

    _part, _dropouts = "fused residual", ("dropout",)

    def _takes(self, x: Tensor, arguments: Arguments) -> bool:
        return len(arguments) == 1 and type(arguments.get("input_tensor")) is Tensor

    def _bind(self) -> Run:
        dense, norm = Projection([self._child("dense")]), self._child("LayerNorm")
        return lambda x, arguments: norm(dense(x, arguments["input_tensor"]))


def feed_forward(mlp: Any, norm: Any = None) -> Run:
    """Bind residual + mlp(norm(x)), for any module: a mixture of experts is called as it is."""
    if isinstance(mlp, Mlp) and mlp._can_fuse():
        return mlp._bind(norm)

    def run(x: Tensor, arguments: Arguments, residual: Tensor | None = None) -> Tensor:
        out = mlp(x if norm is None else norm(x))
        return out if residual is None else residual + out

    return run
