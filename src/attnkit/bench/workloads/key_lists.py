"""The workload of DeepSeek's sparse attention: each query attends to a list of keys, drawn at random."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnkit.bench.workloads.attention import AttentionWorkload


@dataclass(frozen=True)
class ListedAttention(AttentionWorkload):
    """One sequence, without a mask. Its `flops` count the listed keys alone."""

    topk: int = 2048

    family = "listed_attention"

    @property
    def description(self) -> str:
        return f"{super().description}, lists of {self.topk}"

    @property
    def flops(self) -> int:
        return super().flops * self.topk // self.keys[0]

    def lists(self) -> Tensor:
        """Return the `key_indices` of several calls. A query's lists share no key, so no call finds its keys cached."""
        (queries,), (keys,) = self.queries, self.keys
        order = torch.rand(queries, keys, generator=torch.Generator().manual_seed(0)).argsort().int()
        return torch.stack(order.split(self.topk, -1)[: keys // self.topk])[:, None, :, None]

    def visible_pairs(self, positions: Tensor, keys: int) -> Tensor:
        """Return what the first call's queries see."""
        listed = self.lists()[0, 0, positions - (keys - self.queries[0]), 0]
        return torch.zeros(len(positions), keys, dtype=torch.bool).scatter(1, listed.long(), True)
