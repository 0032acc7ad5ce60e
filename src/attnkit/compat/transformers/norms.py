"""The formulas of transformers' norms, on the fused kernels. Each keeps the stock result's dtype and roundings."""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat.transformers.mixins import Mixin
from attnkit.nn import RMSNorm
from attnkit.ops.norm import layer_norm, rms_norm


class Norm(Mixin):
    weight: Tensor
    variance_epsilon: float


class LlamaNorm(Norm):
    """Rounds to x's dtype before the weight, which then promotes the result."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != hidden_states.dtype:
            return weight * rms_norm(hidden_states, eps=self.variance_epsilon)
        return rms_norm(hidden_states, weight, eps=self.variance_epsilon, cast_before_weight=True)


class T5Norm(LlamaNorm):
    """Rounds to the weight's dtype instead."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.weight.dtype != hidden_states.dtype:
            return self.weight * rms_norm(hidden_states.float(), eps=self.variance_epsilon).to(self.weight.dtype)
        return super().forward(hidden_states)


class GemmaNorm(Norm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, _for(x, self.weight), eps=self.eps, gemma=True)


class PlainNorm(Norm):
    """Rounds once. Some have no weight."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, _for(hidden_states, getattr(self, "weight", None)), eps=self.variance_epsilon)


class CohereNorm(Norm):
    """Centred, with no bias. The weight may have a row for each head."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(hidden_states, _for(hidden_states, self.weight), eps=self.variance_epsilon)


class OlmoNorm(Norm):
    normalized_shape: Any

    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(hidden_states, eps=1e-5, begin_norm_axis=-len(self.normalized_shape))


class TorchNorm(Norm):
    """`torch.nn.RMSNorm`, which on a CPU is several operations."""

    def forward(self, x: Tensor) -> Tensor:
        return RMSNorm.forward(self, x)  # type: ignore[arg-type]


def _for(x: Tensor, weight: Tensor | None) -> Tensor | None:
    """The kernels take a weight in x's dtype or in float32."""
    return weight if weight is None or weight.dtype in (x.dtype, torch.float32) else weight.float()
