"""A running merge whose error does not grow with the number of parts, and its gradient."""

import torch
from torch import Tensor

from attnkit.ops.merge_attention_states import merge_attention_states

State = tuple[Tensor, Tensor]
"""A float32 BSND result and its lse. Or their gradients."""


def merged(running: State, part: State) -> State:
    """The running lse is float64. Both are measured from the larger, where float32 has far more digits to spare."""
    lses = torch.stack([running[1], part[1].double()])
    origin = lses.where(lses.isfinite(), -torch.inf).amax(0).nan_to_num(neginf=0)
    out, lse = merge_attention_states([running[0], part[0]], (lses - origin).float().unbind())
    return out, origin + lse


def gradient_of_part(part: State, whole: State, gradient: State) -> State:
    (part_out, part_lse), (out, lse), (of_out, of_lse) = part, whole, gradient
    weight = (part_lse - lse).exp().float().where(~part_lse.isinf(), 0)
    return of_out * weight.mT[..., None], weight * (of_lse + (of_out * (part_out - out)).sum(-1).mT)
