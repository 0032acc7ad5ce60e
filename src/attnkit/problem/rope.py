"""Rotary embedding, with what comes before it in some models. For each head x of a token:

    h      = rms_norm(x), rounded to x's dtype     if it has a weight
    out[a] = h[a] * cos[a] - h[b] * sin[a]         for each pair (a, b) among the first `rotary` channels
    out[b] = h[b] * cos[b] + h[a] * sin[b]
    out[c] = h[c]                                  for the other channels

The pairs are (2i, 2i + 1) if they are `interleaved`, and otherwise (i, i + rotary / 2). The gradient of h is the
`transposed` map, in which -sin[b] stands for sin[a], and -sin[a] for sin[b].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.problem.view import Operands, View


class Heads(NamedTuple):
    """The queries, the keys or the values of a call."""

    x: View
    out: View
    rotary: int
    """The problem's `rotary` channels, or 0 for a plain copy."""
    norm_weight: View | None = None


class HeadNorm(NamedTuple):
    """RMSNorm's options, with the meanings of `problem.norm`."""

    eps: float = 0.0
    weight_plus_one: bool = False
    round_first: bool = False


class Pairing(NamedTuple):
    """How the channels pair up, and which entries of the tables each takes."""

    interleaved: bool = False
    half_tables: bool = False
    """Whether the tables have one entry for each pair, which both its channels take."""
    transposed: bool = False

    def turned(self, x: Tensor) -> Tensor:
        """Turn each pair (a, b) into (-b, a)."""
        first, second = self.members(x)
        return self.joined(-second, first)

    def members(self, x: Tensor) -> tuple[Tensor, Tensor]:
        half = x.shape[-1] // 2
        return (x[..., ::2], x[..., 1::2]) if self.interleaved else (x[..., :half], x[..., half:])

    def joined(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], -1).flatten(-2) if self.interleaved else torch.cat([first, second], -1)

    def rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate in PyTorch operators, by tables that broadcast."""
        if self.half_tables:
            cos, sin = self.joined(cos, cos), self.joined(sin, sin)
        pairs, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        crossed = -self.turned(pairs * sin) if self.transposed else self.turned(pairs) * sin
        return torch.cat([pairs * cos + crossed, rest], -1)


@dataclass(frozen=True)
class RopeProblem:
    """No part is empty, and all have the same element, sequences and tokens."""

    parts: tuple[Heads, ...]
    cos: View
    sin: View
    """They broadcast to the heads. With `positions`, those index their token axis."""
    positions: View | None
    pairing: Pairing
    norm: HeadNorm

    @property
    def rotary(self) -> int:
        return self.cos.channels * (1 + self.pairing.half_tables)


def check_positions(problem: RopeProblem, operands: Operands) -> None:
    if problem.positions:
        rows, (least, most) = problem.cos.shape.token, map(int, problem.positions.on(operands).aminmax())
        if least < 0 or most >= rows:
            wanted = f"from 0 to {rows - 1}, as cos and sin have {rows} rows"
            raise ValueError(f"positions run from {least} to {most}, but must be {wanted}")
