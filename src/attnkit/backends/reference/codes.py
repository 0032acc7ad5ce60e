"""Stored codes as float64."""

import torch
from torch import Tensor

from attnkit.problem.element import Element

FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def decoded(stored: Tensor, element: Element) -> Tensor:
    """Packed elements make the last axis longer."""
    if element is Element.E8M0:
        return torch.exp2(stored.double() - 127)
    if element.per_item == 1:
        return stored.double()
    shifts = 4 * torch.arange(element.per_item, device=stored.device)
    nibbles = (stored.long()[..., None] >> shifts).flatten(-2) & 15
    values = FLOAT4_VALUES if element is Element.FLOAT4 else (*range(8), *range(-8, 0))
    return torch.tensor(values, dtype=torch.float64, device=stored.device)[nibbles]
