"""The self-test of the backward pass of `flash_attn`. It holds dq, dk and dv to the same rule as the results."""

from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.cli.options import Target, run_on
from attnkit.cli.selftest.attention import AttentionCase, laid_out, largest_error, plain, seeded_normal


class GradientCase(AttentionCase):
    """One backward pass, for a random gradient of `out`."""

    @property
    def name(self) -> str:
        return f"{super().name}: gradients"

    def share_of_allowed_error(self, target: Target) -> float:
        """Return the worst of the three gradients' errors, as a share of what the rule allows."""
        dout = seeded_normal(4)(sum(self.queries), self.heads, self.value_size).to(self.dtype)
        arguments = self.stored(*self.tokens()) | self.options()
        found = run_on(target, _gradients, arguments | {"dout": laid_out(dout, self.queries, self.layout_q)})
        in_dtype, in_float64 = (self._plain_gradients(dout.to(dtype)) for dtype in (self.dtype, torch.float64))
        shares = []
        for gradient, rough, exact in zip(found, in_dtype, in_float64, strict=True):
            allowed = 2 * largest_error(rough, exact) + torch.finfo(self.dtype).eps * exact.abs().max()
            shares.append(largest_error(gradient, exact) / allowed)
        return torch.stack(shares).max().item()

    def _plain_gradients(self, dout: Tensor) -> list[Tensor]:
        """Return the gradients of plain PyTorch in the dtype of `dout`, in the case's layout."""
        (q, k, v), options = (x.to(dout.dtype).requires_grad_() for x in self.tokens()), self.options()
        sequences = zip(q.split(self.queries), k.split(self.keys), v.split(self.keys), strict=True)
        out = torch.cat([plain(*tokens, index, options)[0] for index, tokens in enumerate(sequences)])
        stored = self.stored(*torch.autograd.grad(out, (q, k, v), dout))
        return [stored[name] for name in "qkv"]


def _gradients(dout: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    inputs = [arguments[name].requires_grad_() for name in "qkv"]
    return torch.autograd.grad(attnkit.flash_attn(**arguments), inputs, dout)


GRADIENT_CASES = (
    GradientCase(torch.bfloat16, "BSND", "BSND", ("causal", "dropout"), 8, 2, 128, 128),
    GradientCase(torch.float16, "TND", "TND", ("band", "sinks", "softcap"), 3, 3, 72, 40),
    GradientCase(torch.float32, "BNSD", "BNSD", ("ALiBi", "bias", "mask", "dropout"), 2, 1, 33, 17),
    GradientCase(torch.bfloat16, "BSND", "BSND", ("lists", "causal"), 20, 1, 72, 40, (5, 3), (301, 45)),
    GradientCase(torch.bfloat16, "BSND", "BSND", ("documents",), 2, 1, 64, 64),
)
