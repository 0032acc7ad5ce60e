"""`cross_entropy_loss` as a module."""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat._flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from attnkit.ops.checks import check_choice

__all__ = ["CrossEntropyLoss"]


class CrossEntropyLoss(torch.nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale, self.return_z_loss = logit_scale, lse_square_scale, return_z_loss
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        settings = self.label_smoothing, self.logit_scale, self.lse_square_scale, self.ignore_index
        loss, z_loss = cross_entropy_loss(input, target, precomputed_lse, *settings, process_group=self.process_group)
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            loss, z_loss = loss.sum() / count, z_loss.sum() / count
        return (loss, z_loss) if self.return_z_loss else loss
