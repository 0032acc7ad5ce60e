"""The RMSNorm workloads, with or without a residual and int8 quantisation."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.samples import DRAWS, INT8_MAX, repeated, spaced

EPS = 1e-5
"""The epsilon is attnkit's default, so that its smallest call needs no keyword."""
_DTYPE = torch.bfloat16
_SPREAD = 0.5  # the sums, checked with the normalised rows, then neither equal nor outweigh them
_SAMPLED_ROWS, _SAMPLED_ELEMENTS = 24, 1 << 18


class NormInputs(NamedTuple):
    x: Tensor
    residual: Tensor
    weight: Tensor


class Normed(NamedTuple):
    out: Tensor
    """The normalised rows, which may be quantised to int8."""
    sum: Tensor | None = None
    scale: Tensor | None = None
    """The scale of each row, if they are quantised."""


@dataclass(frozen=True)
class NormWorkload:
    rows: int
    width: int
    residual: bool = True
    """Whether to add a residual first. The sum replaces it, and the result replaces x unless it is quantised."""
    quantised: bool = False
    """Whether the result is int8, with a symmetric scale for each row. This needs a residual."""
    resident: bool = False
    """Whether to leave the inputs in the CPU's caches, to time the call itself."""

    family = "norm"
    arithmetic_dtype = torch.float32

    @property
    def description(self) -> str:
        return f"{'add + ' * self.residual}RMSNorm{' + int8' * self.quantised}, {self.rows}x{self.width}"

    @property
    def in_place(self) -> bool:
        return self.residual

    @property
    def flops(self) -> int:
        """Each element takes a square, a sum and two multiplications; a residual adds one, and quantising two."""
        return self.rows * self.width * (4 + self.residual + 2 * self.quantised)

    @property
    def streamed_bytes(self) -> int:
        read = (self.rows * (1 + self.residual) + 1) * self.width * _DTYPE.itemsize
        return 0 if self.resident else read + self.written_bytes

    @property
    def written_bytes(self) -> int:
        row = self.width * _DTYPE.itemsize
        result = self.width + torch.float32.itemsize if self.quantised else row
        return 0 if self.resident else self.rows * (result + row * self.residual)

    def inputs(self) -> NormInputs:
        generator = torch.Generator().manual_seed(0)
        draws = (torch.randn(2, min(self.rows * self.width, DRAWS), generator=generator) * _SPREAD).to(_DTYPE)
        x, residual = (repeated(values, (self.rows, self.width)) for values in draws)
        # Near 1 and positive: over many calls in place the sum then grows slowly, and nothing decays to a denormal.
        weight = torch.empty(self.width).uniform_(0.75, 1.25, generator=generator)
        return NormInputs(x, residual, weight.to(_DTYPE))

    def sample(self, result: Normed) -> Tensor:
        """Return (1 or 2, rows, width): the normalised rows, and then the sums if there is a residual."""
        rows = self._sampled_rows()
        normed = result.out[rows].double()
        if result.scale is not None:
            normed *= result.scale.view(-1, 1)[rows]
        return torch.stack([normed] if result.sum is None else [normed, result.sum[rows].double()])

    def exact_sample(self) -> Tensor:
        (x, residual, weight), rows = self.inputs(), self._sampled_rows()
        summed = x[rows].double() + residual[rows] * self.residual
        normed = summed * (summed.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight
        return torch.stack([normed, summed] if self.residual else [normed])

    def rounded(self, exact: Tensor) -> Tensor:
        nearest = exact.to(_DTYPE).double()
        if self.quantised:
            scale = exact[0].abs().amax(-1, keepdim=True) / INT8_MAX
            nearest[0] = (exact[0] / scale).round() * scale
        return nearest

    def _sampled_rows(self) -> list[int]:
        return spaced(self.rows, max(2, min(_SAMPLED_ROWS, _SAMPLED_ELEMENTS // self.width)))
