"""AMD's zentorch."""

from functools import partial
from typing import Any

import torch
import zentorch  # noqa: F401  (registers the operators)
from torch import Tensor

from attnkit.cli.bench.attention import Attention
from attnkit.cli.bench.libraries import sdpa
from attnkit.cli.bench.mla import MlaPreprocess, product_forms
from attnkit.cli.bench.norm import EPS, Norm, Normed, NormInputs
from attnkit.cli.bench.workload import Call, Forms

_ops = torch.ops.zentorch
_sdpa = _ops.zentorch_sdpa


def attention(work: Attention) -> Forms:
    return sdpa.forms(_without_lse, work, work.dtype)


def norm(work: Norm) -> Forms:
    if work.quantised:
        return {}
    return {"in place": _add_norm} if work.residual else {"rms_norm": _norm}


def mla_preprocess(work: MlaPreprocess) -> Forms:
    runs = torch.cpu.get_capabilities().get("avx512_vnni")  # without it, it returns NaN or dies
    return product_forms(work, "dynamic_qlinear", _qlinear) if runs else {}


def _without_lse(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return _sdpa(q, k, v, **options)[0]


def _norm(inputs: NormInputs) -> Call:
    return Call(partial(_ops.zentorch_rms_norm.default, inputs.x, inputs.weight, EPS), Normed)


def _add_norm(inputs: NormInputs) -> Call:
    x, residual, weight = inputs
    return Call(partial(_ops.zentorch_add_rms_norm_.default, x, weight, residual, EPS), lambda _: Normed(x, residual))


def _qlinear(v: Tensor, weight: Tensor, descale: Tensor) -> Call:
    return Call(partial(_ops.zentorch_dynamic_qlinear, v.bfloat16(), weight, descale), lambda sums: sums)
