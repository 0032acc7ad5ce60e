"""Masks aligned to the top left, which other libraries have and the modes of `flash_attn` do not."""

import torch
from torch import Tensor

from attnkit.problem.attention import MAX_LENGTH


def top_left_band(queries: int, device: torch.device, before: int = MAX_LENGTH, after: int = 0) -> Tensor:
    """The `key_ranges` with which query i sees the keys from i - before to i + after. By default that is causal."""
    first, end = -min(before, MAX_LENGTH), min(after, MAX_LENGTH) + 1
    return torch.stack([torch.arange(edge, edge + queries, device=device) for edge in (first, end)], -1)[None]
