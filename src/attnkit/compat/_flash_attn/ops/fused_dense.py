"""Linear layers on one device, in PyTorch operators. `checkpoint_lvl` and `heuristic` only tune upstream's kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from attnkit.compat._flash_attn.ops.activations import fast_gelu_impl, sqrelu_fwd
from attnkit.compat._shared import refuse
from attnkit.ops.checks import check_choice

__all__ = ["FusedDense", "FusedMLP", "fused_dense_func"]
_ACTIVATIONS: dict[str, Any] = {"gelu_approx": fast_gelu_impl, "relu": torch.relu, "sqrelu": sqrelu_fwd}


def fused_dense_func(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    return_residual: bool = False,
    process_group: Any = None,
    sequence_parallel: bool = True,
) -> Any:
    refuse(process_group=process_group)
    out = nn.functional.linear(x, weight, bias)
    return (out, x) if return_residual else out


class FusedDense(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


class FusedMLP(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, _ACTIVATIONS)
        self.activation, self.return_residual = activation, return_residual
        self.checkpoint_lvl, self.heuristic = checkpoint_lvl, heuristic
        self.fc1 = nn.Linear(in_features, hidden_features or 4 * in_features, bias1, device, dtype)
        self.fc2 = nn.Linear(self.fc1.out_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        refuse(process_group=process_group)
        out = self.fc2(_ACTIVATIONS[self.activation](self.fc1(x)))
        return (out, x) if self.return_residual else out
