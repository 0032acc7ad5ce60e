"""The self-test of `flex_attention`, which compiles two programs and a derivative on this machine."""

from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.cli.selftest.steps import StepCase


def _arguments() -> dict[str, Any]:
    return {"x": torch.randn(4, 2, 3, 77, 40).bfloat16(), "table": torch.randn(3, 20)}


def _causal_by_eights() -> Any:
    """Return a mask of three blocks by three, with edge blocks on the diagonal and full ones below it."""
    from torch.nn.attention.flex_attention import BlockMask  # which brings Dynamo with it in older versions

    rows = torch.arange(3, dtype=torch.int32).view(1, 1, 3)
    edge = torch.ones_like(rows), rows[..., None].repeat(1, 1, 1, 3)
    full = rows, rows.repeat(1, 1, 3, 1)
    return BlockMask.from_kv_blocks(*edge, *full, 32, lambda b, h, i, j: j // 8 <= i // 8, (77, 77))


def _with_gradients(x: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """A softcap, and a learned bias for each power of two of the distance."""
    (*tokens, dout), table = x, table.detach().requires_grad_()
    query, key, value = (each.detach().requires_grad_() for each in tokens)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        bucket = ((i - j).abs() + 1).log2().long()
        return 3 * torch.tanh(score / 3) + table[h, bucket]

    out = attnkit.flex_attention(query, key, value, score_mod, _causal_by_eights())
    return out.detach(), *(each.bfloat16() for each in torch.autograd.grad(out, (query, key, value, table), dout))


FLEX_CASES = (StepCase("flex_attention, with gradients", _with_gradients, _arguments),)
