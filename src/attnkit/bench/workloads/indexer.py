"""The workloads of DeepSeek's lightning indexer: the last queries of one sequence, under a causal mask."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.samples import dtype_name, spaced

_SAMPLED_ROWS = 4
_PLAIN_PRODUCTS = 1 << 22  # so many stay in the last-level cache


class IndexerInputs(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor


@dataclass(frozen=True)
class IndexerWorkload:
    queries: int
    keys: int
    heads: int = 64
    head_size: int = 128
    topk: int = 2048
    dtype: torch.dtype = torch.bfloat16
    plain: bool = False
    """Whether PyTorch's operators run it, as the baseline."""

    family = "indexer"
    in_place = False
    written_bytes = 0

    @property
    def description(self) -> str:
        sizes = f"{self.queries} queries, {self.heads} heads of {self.head_size}, {dtype_name(self.dtype)}"
        return f"best {self.topk} of {self.keys} keys for {sizes}"

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def flops(self) -> int:
        return (2 * self.keys - self.queries + 1) * self.queries * self.heads * self.head_size

    @property
    def streamed_bytes(self) -> int:
        return self.keys * self.head_size * self.dtype.itemsize if self.queries == 1 else 0

    def inputs(self) -> IndexerInputs:
        generator, rows = torch.Generator().manual_seed(0), (1, self.queries, self.heads)
        shapes = (*rows, self.head_size), (1, self.keys, 1, self.head_size), rows
        return IndexerInputs(*(torch.randn(shape, generator=generator).to(self.dtype) for shape in shapes))

    def in_pytorch(self, inputs: IndexerInputs) -> Tensor:
        """Return the indices by matmul, relu, a second matmul and topk, for a few queries and their keys at a time."""
        indices = torch.full((1, self.queries, 1, self.topk), -1, dtype=torch.int32)
        rows = max(_PLAIN_PRODUCTS // (self.heads * self.keys), 1)
        for first in range(0, self.queries, rows):
            scores = self._scores(inputs, slice(first, min(first + rows, self.queries)))
            best, keys = scores.topk(min(self.topk, scores.shape[1]))
            indices[0, first : first + rows, 0, : keys.shape[1]] = keys.masked_fill_(best.isneginf(), -1)
        return indices

    def sample(self, indices: Tensor) -> Tensor:
        """Return the exact scores of the listed keys, as rounding may swap keys whose scores are close."""
        lists = indices[0, spaced(self.queries, _SAMPLED_ROWS), 0].long()
        return torch.cat([scores[keys[keys >= 0]] for scores, keys in zip(self._exact(), lists, strict=True)])

    def exact_sample(self) -> Tensor:
        return torch.cat([scores.sort(descending=True).values[: self.topk] for scores in self._exact()])

    def rounded(self, exact: Tensor) -> Tensor:
        return exact * (1 + torch.finfo(self.dtype if self.plain else torch.float32).eps)

    def _exact(self) -> list[Tensor]:
        q, k, weights = self.inputs()
        rows = spaced(self.queries, _SAMPLED_ROWS)
        seen = (k[0, : self.keys - self.queries + row + 1, 0].double() for row in rows)
        return [weights[0, row].double() @ (q[0, row].double() @ x.T).relu() for row, x in zip(rows, seen, strict=True)]

    def _scores(self, inputs: IndexerInputs, rows: slice) -> Tensor:
        q, weights, end = inputs.q[0, rows], inputs.weights[0, rows, None], self.keys - self.queries + rows.stop
        scores = (weights @ (q @ inputs.k[0, :end, 0].T).relu_())[:, 0]
        scores[:, -len(q) :].masked_fill_(torch.ones(len(q), len(q), dtype=torch.bool).triu(1), -math.inf)
        return scores
