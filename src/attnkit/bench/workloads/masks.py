"""The workloads with a dense mask: self-attention whose heads share one, alone or with its backward pass."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from attnkit.bench.workloads.attention import AttentionWorkload
from attnkit.bench.workloads.training import AttentionTraining
from attnkit.samples import dtype_name

Pattern = Literal["documents", "nothing hidden", "random", "padding"]
_DOCUMENTS = (540, 95, 330, 450, 61, 263, 490, 198, 327, 246)  # their squares add up to about an eighth of all pairs


def document_of(tokens: int) -> Tensor:
    """Return the number of each token's document."""
    ends = torch.tensor(_DOCUMENTS).cumsum(0) * tokens // sum(_DOCUMENTS)
    return torch.bucketize(torch.arange(tokens), ends, right=True)


@lru_cache(1)
def visible(pattern: Pattern, tokens: int) -> Tensor:
    """Return a mask that is true where a query sees a key. That of "padding" has one row for all queries."""
    key = torch.arange(tokens)
    if pattern == "documents":
        document = document_of(tokens)
        return document[:, None] == document
    if pattern == "random":
        return (torch.rand(tokens, tokens, generator=torch.Generator().manual_seed(0)) < 0.5) | (key[:, None] == key)
    return key[None] >= tokens // 2 if pattern == "padding" else torch.ones(tokens, tokens, dtype=torch.bool)


@dataclass(frozen=True)
class MaskedAttention(AttentionWorkload):
    """Its `flops` count hidden pairs too, so that a speed-up over no mask is a ratio of times."""

    pattern: Pattern = "documents"
    additive: bool = False
    """Whether the mask is a bias of 0 and -inf."""

    family = "masked_attention"

    @property
    def description(self) -> str:
        return f"{super().description}, {dtype_name(self.dtype)}, {self.pattern}"

    def visible_pairs(self, positions: Tensor, keys: int) -> Tensor:
        return visible(self.pattern, keys).expand(keys, keys)[positions]


@dataclass(frozen=True)
class MaskedTraining(AttentionTraining):
    """Its `flops` count hidden pairs too."""

    pattern: Pattern = "documents"

    family = "masked_training"

    def hidden(self) -> Tensor:
        return ~visible(self.pattern, self.tokens)
