"""The self-test of `flex_attention`, which compiles a program and its derivative on this machine."""

from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.cli.selftest.steps import StepCase


def _arguments() -> dict[str, Any]:
    return {"x": torch.randn(4, 2, 3, 77, 40).bfloat16(), "table": torch.randn(3, 20)}


def _with_gradients(x: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """A softcap, and a learned bias for each power of two of the distance."""
    (*tokens, dout), table = x, table.detach().requires_grad_()
    query, key, value = (each.detach().requires_grad_() for each in tokens)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        bucket = ((i - j).abs() + 1).log2().long()
        return torch.where(j // 8 <= i // 8, 3 * torch.tanh(score / 3) + table[h, bucket], -torch.inf)

    out = attnkit.flex_attention(query, key, value, score_mod)
    return out.detach(), *(each.bfloat16() for each in torch.autograd.grad(out, (query, key, value, table), dout))


FLEX_CASES = (StepCase("flex_attention, with gradients", _with_gradients, _arguments),)
