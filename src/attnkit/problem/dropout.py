"""Attention's dropout. Its mask is a function of the seed and the indices, so it is never stored.

    words = Philox4x32(counter = (key // 8, query, head, sequence), key = the seed's low and high halves)
    draw  = the 16 bits number key % 8 of those four words, the lowest first
    p     = p * factor where draw >= threshold, and 0 elsewhere

Queries and keys are counted from the start of their sequence, so no layout, tile, thread or backend changes the mask.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.problem.view import View

ROUNDS = 7
"""The fewest with which Philox passes BigCrush (Salmon et al., 2011)."""
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
DRAW_BITS = 16
KEYS_PER_COUNTER = 4 * 32 // DRAW_BITS
_WORD = 0xFFFFFFFF


class Dropout(NamedTuple):
    probability: float
    seed: View
    """One int64."""

    @property
    def threshold(self) -> int:
        return threshold_of(self.probability)

    @property
    def factor(self) -> float:
        return 1 / (1 - self.probability) if self.threshold < 1 << DRAW_BITS else 0.0


def draw_seed(device: torch.device) -> Tensor:
    """Draw from the device's generator, with an operator that `torch.compile` and checkpointing replay."""
    return torch.randint((1 << 63) - 1, (), dtype=torch.int64, device=device)


def threshold_of(probability: float) -> int:
    return round(probability * (1 << DRAW_BITS))


def kept(probability: float, seed: Tensor, sequences: Tensor | int, heads: int, queries: Tensor, keys: int) -> Tensor:
    """Return the mask, of shape (*sequences.shape, heads, len(queries), keys), in PyTorch operators."""
    device, seed = queries.device, seed.reshape(())
    c0, c1 = torch.arange(-(-keys // KEYS_PER_COUNTER), device=device), queries.long()[:, None]
    c2 = torch.arange(heads, device=device)[:, None, None]
    c3 = torch.as_tensor(sequences, device=device).long()[..., None, None, None]
    for index in range(ROUNDS):
        k0, k1 = (half + index * step for half, step in zip((seed, seed >> 32), KEY_STEPS, strict=True))
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]  # they may wrap, which keeps all 64 bits
        c0, c1, c2, c3 = (word & _WORD for word in (second >> 32 ^ c1 ^ k0, second, first >> 32 ^ c3 ^ k1, first))
    draws = [word >> shift & (1 << DRAW_BITS) - 1 for word in (c0, c1, c2, c3) for shift in range(0, 32, DRAW_BITS)]
    return torch.stack([draw >= threshold_of(probability) for draw in draws], -1).flatten(-2)[..., :keys]
