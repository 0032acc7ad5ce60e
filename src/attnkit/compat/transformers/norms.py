"""The formulas of transformers' norms, on the fused kernels. Each keeps the stock result's dtype and roundings."""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat.transformers.mixins import Mixin
from attnkit.ops.norm import layer_norm, rms_norm


class Norm(Mixin):
    weight: Tensor
    variance_epsilon: float

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return self._normalise(*args, *kwargs.values())  # the stock classes have three names for their one argument

    def _normalise(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class LlamaNorm(Norm):
    """Rounds to x's dtype before the weight, which then promotes the result."""

    def _normalise(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != x.dtype:
            return weight * rms_norm(x, eps=self.variance_epsilon)
        return rms_norm(x, weight, eps=self.variance_epsilon, cast_before_weight=True)


class T5Norm(LlamaNorm):
    """Rounds to the weight's dtype instead."""

    def _normalise(self, x: Tensor) -> Tensor:
        if self.weight.dtype != x.dtype:
            return self.weight * rms_norm(x.float(), eps=self.variance_epsilon).to(self.weight.dtype)
        return super()._normalise(x)


class GemmaNorm(Norm):
    eps: float

    def _normalise(self, x: Tensor) -> Tensor:
        return rms_norm(x, _for(x, self.weight), eps=self.eps, gemma=True)


class PlainNorm(Norm):
    """Rounds once. Some have no weight."""

    def _normalise(self, x: Tensor) -> Tensor:
        return rms_norm(x, _for(x, getattr(self, "weight", None)), eps=self.variance_epsilon)


class CohereNorm(Norm):
    """Centred, with no bias. The weight may have a row for each head."""

    def _normalise(self, x: Tensor) -> Tensor:
        return layer_norm(x, _for(x, self.weight), eps=self.variance_epsilon)


class OlmoNorm(Norm):
    normalized_shape: Any

    def _normalise(self, x: Tensor) -> Tensor:
        return layer_norm(x, eps=1e-5, begin_norm_axis=-len(self.normalized_shape))


def _for(x: Tensor, weight: Tensor | None) -> Tensor | None:
    """The kernels take a weight in x's dtype or in float32."""
    return weight if weight is None or weight.dtype in (x.dtype, torch.float32) else weight.float()
