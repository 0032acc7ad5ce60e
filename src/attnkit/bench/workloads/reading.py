"""The yardstick for decode: `torch.sum` over as many bytes as the cache has, which does little but read them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnkit.samples import repeated

SUM = "torch.sum"


@dataclass(frozen=True)
class Reading:
    streamed_bytes: int

    family = "reading"
    description = SUM
    arithmetic_dtype = torch.float32
    written_bytes = 0
    in_place = False

    @property
    def flops(self) -> int:
        return self.streamed_bytes // torch.float32.itemsize

    def inputs(self) -> Tensor:
        return repeated(torch.linspace(0, 1, 1000), (self.flops,))

    def sample(self, result: Tensor) -> Tensor:
        return result[None]

    def exact_sample(self) -> Tensor:
        return self.sample(self.inputs().sum(dtype=torch.float64))

    def rounded(self, exact: Tensor) -> Tensor:
        return exact * (1 + torch.finfo(torch.float16).eps)  # as for float32 attention
