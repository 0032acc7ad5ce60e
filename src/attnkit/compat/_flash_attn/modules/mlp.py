"""Feed-forward layers, with the parameter names that checkpoints hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnkit.compat._flash_attn.ops.activations import gated
from attnkit.compat._flash_attn.ops.fused_dense import FusedMLP

__all__ = ["FusedMLP", "GatedMlp", "Mlp"]


class Mlp(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = nn.functional.gelu,
        bias1: bool = True,
        bias2: bool = True,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation, self.return_residual = activation, return_residual
        self.fc1 = nn.Linear(in_features, hidden_features or 4 * in_features, bias1, device, dtype)
        self.fc2 = nn.Linear(self.fc1.out_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        out = self.fc2(self.activation(self.fc1(x)))
        return (out, x) if self.return_residual else out


class GatedMlp(nn.Module):
    """The gate is the second half of `fc1`. The hidden size is rounded up to a `multiple_of`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = nn.functional.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = -(-(hidden_features or 8 * in_features // 3) // multiple_of) * multiple_of
        self.activation, self.return_residual = activation, return_residual
        self.fc1 = nn.Linear(in_features, 2 * hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        up, gate = self.fc1(x).chunk(2, dim=-1)
        out = self.fc2(gated(self.activation, gate, up))
        return (out, x) if self.return_residual else out
