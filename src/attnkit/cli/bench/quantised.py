"""A decode over a quantised cache as a workload."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.cli.bench.attention import SCORE_SPREAD, Attention
from attnkit.cli.quantised import Format, Quantised


class QuantisedInputs(NamedTuple):
    q: Tensor
    k: Quantised
    v: Quantised


@dataclass(frozen=True)
class QuantisedDecode:
    base: Attention
    """A paged decode, which gives the sizes."""
    format: Format

    family = "quantised_decode"
    written_bytes = 0
    in_place = False

    @property
    def description(self) -> str:
        return f"{self.base.description}, {self.format.name}"

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def flops(self) -> int:
        return self.base.flops

    @property
    def streamed_bytes(self) -> int:
        return 2 * sum(self.base.keys) * self.base.kv_heads * self.format.bytes_per_head(self.base.head_size)

    def inputs(self) -> QuantisedInputs:
        base = self.base
        q = torch.randn(base.batch, base.heads, base.head_size, generator=torch.Generator().manual_seed(0))
        k, v = (self.format.drawn(sum(base.keys), base.kv_heads, base.head_size, seed) for seed in (1, 2))
        return QuantisedInputs((q * SCORE_SPREAD).to(base.dtype), k, v)

    def sample(self, result: Tensor) -> Tensor:
        return self.base.sample(result)

    def exact_sample(self) -> Tensor:
        q, *caches = self.inputs()
        k, v = (map(self.format.real, *(part.split(self.base.keys) for part in cache)) for cache in caches)
        return torch.cat(list(map(self.base.exact_rows, q.double().split(1), k, v)))

    def rounded(self, exact: Tensor) -> Tensor:
        return self.base.rounded(exact)
