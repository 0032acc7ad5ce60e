"""PyTorch's own fused attention, its norm in eager mode, its matrix products, and transformers' MLA layer."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from attnkit.cli.bench.attention import Attention
from attnkit.cli.bench.libraries import sdpa
from attnkit.cli.bench.mla import MlaPreprocess, product_forms, quick_dtypes, token_codes
from attnkit.cli.bench.mla_layer import MlaLayer, stock_step
from attnkit.cli.bench.norm import EPS, LARGEST_CODE, Norm, Normed, NormInputs
from attnkit.cli.bench.workload import Call, Forms

_grouped = partial(scaled_dot_product_attention, enable_gqa=True)


def attention(work: Attention) -> Forms:
    return sdpa.forms(_grouped, work, work.dtype) | sdpa.forms(_grouped, work, torch.float32)


def norm(work: Norm) -> Forms:
    return {"eager": partial(_add_norm, work)} if work.residual else {"F.rms_norm": _norm}


def mla_preprocess(work: MlaPreprocess) -> Forms:
    forms = product_forms(work, "qlinear", _qlinear)
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # without it, this is a plain loop
        forms |= product_forms(work, "_int_mm", _int_mm)
    for name, dtype in quick_dtypes(work).items():
        forms |= product_forms(work, f"{name} linear", partial(_dequantised, dtype))
    return forms


def mla_layer(work: MlaLayer) -> Forms:
    return {"transformers": stock_step}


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


def _qlinear(v: Tensor, weight: Tensor, descale: Tensor) -> Call:
    """Unsigned codes, as signed ones take a reference kernel."""
    (codes, scale), middle = token_codes(v), LARGEST_CODE + 1
    packed, zeros = torch.ops.onednn.qlinear_prepack(weight, list(v.shape)), torch.zeros(len(weight), dtype=torch.long)
    operands = ((codes + middle).to(torch.uint8), 1.0, middle, packed, descale, zeros, None)
    run = partial(torch.ops.onednn.qlinear_pointwise, *operands, 1.0, 0, torch.float32, "none", [], "")
    return Call(run, lambda sums: sums * scale)


def _int_mm(v: Tensor, weight: Tensor, descale: Tensor) -> Call:
    codes, scale = token_codes(v)
    return Call(
        partial(torch._int_mm, codes.to(torch.int8), weight.T.contiguous()), lambda sums: sums * descale * scale
    )


def _dequantised(dtype: torch.dtype, v: Tensor, weight: Tensor, descale: Tensor) -> Call:
    return Call(partial(linear, v.to(dtype), weight.to(dtype)), lambda sums: sums * descale)
