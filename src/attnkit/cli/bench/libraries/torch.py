"""PyTorch's own fused attention, and its norm in eager mode."""

from functools import partial

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from attnkit.cli.bench.attention import Attention
from attnkit.cli.bench.libraries import sdpa
from attnkit.cli.bench.norm import EPS, LARGEST_CODE, Norm, Normed, NormInputs
from attnkit.cli.bench.workload import Call, Forms

_grouped = partial(scaled_dot_product_attention, enable_gqa=True)


def attention(work: Attention) -> Forms:
    return sdpa.forms(_grouped, work, work.dtype) | sdpa.forms(_grouped, work, torch.float32)


def norm(work: Norm) -> Forms:
    return {"eager": partial(_add_norm, work)} if work.residual else {"F.rms_norm": _norm}


def _norm(inputs: NormInputs) -> Call:
    return Call(partial(rms_norm, inputs.x, tuple(inputs.weight.shape), inputs.weight, EPS), Normed)


def _add_norm(work: Norm, inputs: NormInputs) -> Call:
    """Only the sum is in place: `rms_norm` has no such form, and a copy into x would be extra work."""
    x, residual, weight = inputs

    def run() -> Normed:
        normed = rms_norm(residual.add_(x), weight.shape, weight, EPS)
        if not work.quantised:
            return Normed(normed, residual)
        scale = normed.abs().amax(-1, keepdim=True).float() / LARGEST_CODE
        return Normed((normed / scale).round_().to(torch.int8), residual, scale)

    return Call(run, lambda result: result)
