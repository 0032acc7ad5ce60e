"""Cross entropy with a z-loss, in PyTorch operators."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

__all__ = ["cross_entropy_loss"]


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and its term lse_square_scale * lse ** 2, which has no gradient of its own.

    Each rank of a `process_group` holds an equal slice of the classes. `precomputed_lse` and `inplace_backward` only
    save work, and are not used.
    """
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        shapes = f"{tuple(logits.shape)} and {tuple(labels.shape)}"
        raise ValueError(f"logits and labels have shapes {shapes}, but must be (rows, classes) and (rows,)")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if logit_scale == 1 else logits * logit_scale
    rank, ranks = (0, 1) if process_group is None else (process_group.rank(), process_group.size())
    classes, ignored = logits.shape[1], labels == ignore_index
    checked = labels.is_cpu and not torch.compiler.is_compiling()  # elsewhere it would wait for the device
    if checked and (stray := labels[~ignored & ((labels < 0) | (labels >= ranks * classes))]).numel():
        raise ValueError(f"labels holds {int(stray[0])}, but must hold {ignore_index} or 0 to {ranks * classes - 1}")
    own = labels.long() - rank * classes
    target = logits.gather(1, own.clamp(0, classes - 1)[:, None])[:, 0].where((own >= 0) & (own < classes), 0)
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing * logits.sum(1) / (ranks * classes)
    lse = logits.logsumexp(1)
    if ranks > 1:
        mine = torch.stack([lse, target])
        partials = [torch.empty_like(mine) for _ in range(ranks)]
        dist.all_gather(partials, mine.detach(), group=process_group)
        partials[rank] = mine  # every rank has the whole loss, and differentiates it by its own slice
        lses, targets = torch.stack(partials, 1)
        lse, target = lses.logsumexp(0), targets.sum(0)
    z_losses = (lse_square_scale * lse.square()).masked_fill(ignored, 0)
    return (lse - target + z_losses).masked_fill(ignored, 0), z_losses.detach()
