"""The workloads of one linear layer, whose weight comes from main memory, as it does in a model."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.literals import WeightDtype
from attnkit.ops.linear.quantise import dequantised, quantise_weight
from attnkit.samples import DRAWS, dtype_name, repeated, spaced

GROUP_SIZE = 32
_FEW_ROWS = 16
_SAMPLED_ROWS = 8


class LinearInputs(NamedTuple):
    x: Tensor
    weight: Tensor
    scale: Tensor | None


@dataclass(frozen=True)
class LinearWorkload:
    rows: int
    channels: int
    outputs: int
    dtype: torch.dtype = torch.float32
    transposed: bool = False
    """Whether the weight is stored as (channels, outputs), as GPT-2's are."""
    quantised: WeightDtype | None = None

    family = "linear_layer"
    in_place = False
    written_bytes = 0

    @property
    def description(self) -> str:
        weights = self.quantised or dtype_name(self.dtype)
        return f"{self.rows}x{self.channels} to {self.outputs}, {weights}{', transposed' * self.transposed}"

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        return torch.float32 if self.quantised else self.dtype

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.channels * self.outputs

    @property
    def streamed_bytes(self) -> int:
        """The weight and its scales. In a model, the activations come from a cache."""
        numbers = self.channels * self.outputs
        if self.quantised == "int4":
            return numbers // 2 + numbers // GROUP_SIZE * self.dtype.itemsize
        return numbers + self.outputs * torch.float32.itemsize if self.quantised else numbers * self.dtype.itemsize

    @property
    def few_rows(self) -> bool:
        return self.rows <= _FEW_ROWS

    def inputs(self) -> LinearInputs:
        x, weight, scale = _drawn(self)
        return LinearInputs(x, weight.clone(), None if scale is None else scale.clone())

    def float32_weight(self) -> Tensor:
        """Return a new tensor of the numbers that the weight stands for."""
        _, weight, scale = _drawn(self)
        return weight.to(torch.float32, copy=True) if scale is None else dequantised(weight, scale)

    def sample(self, result: Tensor) -> Tensor:
        return result[spaced(self.rows, _SAMPLED_ROWS)]

    def exact_sample(self) -> Tensor:
        return self.sample(_drawn(self).x).double() @ self.float32_weight().double().T

    def rounded(self, exact: Tensor) -> Tensor:
        """In float32 the sums' own errors outweigh the last rounding, so theirs are those of adding one by one."""
        error = exact.to(self.dtype).double() - exact
        return exact + error * (self.channels**0.5 / 2 if self.dtype == torch.float32 else 1)


@lru_cache(maxsize=1)
def _drawn(work: LinearWorkload) -> LinearInputs:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(work.rows, work.channels, generator=generator).to(work.dtype)
    draws = (torch.randn(DRAWS, generator=generator) * work.channels**-0.5).to(work.dtype)
    if work.transposed:
        weight = repeated(draws, (work.channels, work.outputs)).T
    else:
        weight = repeated(draws, (work.outputs, work.channels))
    if work.quantised:
        return LinearInputs(x, *quantise_weight(weight, work.quantised, group_size=GROUP_SIZE))
    return LinearInputs(x, weight, None)
