"""The formulas of transformers' norms, on the fused kernels. Each keeps the stock result's dtype and roundings."""

from abc import abstractmethod

import torch
from torch import Tensor

from attnkit.compat.transformers.fallback import REFUSALS, why_not_for
from attnkit.compat.transformers.mixins import Mixin
from attnkit.ops.norm import layer_norm, rms_norm


class Norm(Mixin):
    """The stock module has the attributes that its formula reads."""

    weight: Tensor
    variance_epsilon: float
    normalized_shape: tuple[int, ...]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = args or kwargs.values()  # each stock class has its own name for it
        if why_not_for(x) is None:
            try:
                return self.fused(x)
            except REFUSALS:
                pass
        return super().forward(x)  # type: ignore[misc]

    @abstractmethod
    def fused(self, x: Tensor) -> Tensor: ...


class LlamaNorm(Norm):
    """Rounds to the input's dtype before the weight, which then promotes the result."""

    def fused(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != x.dtype:
            return weight * rms_norm(x, eps=self.variance_epsilon)
        rounds = weight.dtype != torch.float32  # without the option, a leaner kernel runs
        return rms_norm(x, weight, eps=self.variance_epsilon, cast_before_weight=rounds)


class T5Norm(LlamaNorm):
    """Rounds to the weight's dtype instead."""

    def fused(self, x: Tensor) -> Tensor:
        if self.weight.dtype != x.dtype:
            return self.weight * rms_norm(x.float(), eps=self.variance_epsilon).to(self.weight.dtype)
        return super().fused(x)


class GemmaNorm(Norm):
    eps: float

    def fused(self, x: Tensor) -> Tensor:
        return rms_norm(x, _for(x, self.weight), eps=self.eps, gemma=True)


class PlainNorm(Norm):
    """Rounds once. Some have no weight."""

    def fused(self, x: Tensor) -> Tensor:
        return rms_norm(x, _for(x, getattr(self, "weight", None)), eps=self.variance_epsilon)


class CohereNorm(Norm):
    """Centred, with no bias. The weight may have a row for each head."""

    def fused(self, x: Tensor) -> Tensor:
        return layer_norm(x, _for(x, self.weight), eps=self.variance_epsilon)


class OlmoNorm(Norm):
    """Centred, with no weight."""

    def fused(self, x: Tensor) -> Tensor:
        return layer_norm(x, eps=1e-5, begin_norm_axis=-len(self.normalized_shape))


class TorchNorm(Norm):
    """`torch.nn.RMSNorm`, which on a CPU is several operations."""

    eps: float | None

    def fused(self, x: Tensor) -> Tensor:
        eps = self.eps if self.eps is not None else torch.finfo(torch.float32).eps
        return rms_norm(x, _for(x, self.weight), eps=eps, begin_norm_axis=-len(self.normalized_shape))


def _for(x: Tensor, weight: Tensor | None) -> Tensor | None:
    """The kernels take a weight in x's dtype or in float32."""
    return weight if weight is None or weight.dtype in (x.dtype, torch.float32) else weight.float()
