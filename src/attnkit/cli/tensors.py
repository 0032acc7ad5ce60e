"""Arranges sequences of (tokens, heads, channels) the ways that callers hold them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

DRAWS = 1_000_003
"""Drawing every element of a cache would take longer than timing it. A prime, so that no two tokens are alike."""


def repeated(draws: Tensor, shape: Sequence[int]) -> Tensor:
    size = math.prod(shape)
    return draws.repeat(-(-size // len(draws)))[:size].view(*shape)


def spaced(rows: int, most: int) -> list[int]:
    """Evenly spaced indices, from the first row to the last."""
    return torch.linspace(0, rows - 1, min(rows, most)).round().int().tolist()


def int32(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths: Sequence[int]) -> Tensor:
    """Where each of some sequences starts when they lie back to back, and where the last ends."""
    return int32([0, *accumulate(lengths)])


class Pages(NamedTuple):
    """The places of some sequences in a cache whose pages are handed out in random order."""

    size: int
    total: int
    of_sequence: tuple[Tensor, ...]
    slots: Tensor
    """page * size + offset for each token."""

    @classmethod
    def shuffled(cls, lengths: Sequence[int], size: int) -> "Pages":
        counts = [-(-length // size) for length in lengths]
        owned = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).split(counts)
        slots = [(pages[:, None] * size + torch.arange(size)).flatten() for pages in owned]
        return cls(size, sum(counts), owned, torch.cat([s[:n] for s, n in zip(slots, lengths, strict=True)]))

    @property
    def table(self) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(self.of_sequence), batch_first=True).int()

    def cache(self, tokens: Tensor) -> Tensor:
        """(pages, page size, heads, channels)"""
        slots = tokens.new_zeros(self.total * self.size, *tokens.shape[1:])
        return slots.index_copy_(0, self.slots.to(tokens.device), tokens).unflatten(0, (self.total, self.size))


def heads_first(tensor: Tensor) -> Tensor:
    """From (outer, tokens, heads, channels) to a dense (outer, heads, tokens, channels)."""
    return tensor.transpose(1, 2).contiguous()


def moved(tensors: Any, device: torch.device) -> Any:
    """Copies of the tensors at any depth in tuples, lists and dictionaries."""
    if isinstance(tensors, dict):
        return {name: moved(item, device) for name, item in tensors.items()}
    if isinstance(tensors, (list, tuple)):
        return getattr(tensors, "_make", type(tensors))([moved(item, device) for item in tensors])
    return tensors.to(device, copy=True) if isinstance(tensors, Tensor) else tensors
