"""The adapter for AMD's zentorch."""

from functools import partial
from typing import Any

import torch
import zentorch  # noqa: F401  (registers the operators)
from torch import Tensor

from attnkit.bench.peers.torch import linear_forms, sdpa_forms
from attnkit.bench.workloads import Forms, TimedCall
from attnkit.bench.workloads.attention import AttentionWorkload
from attnkit.bench.workloads.linear import LinearWorkload
from attnkit.bench.workloads.mla import MlaPreprocessWorkload, gemm_forms
from attnkit.bench.workloads.norm import EPS, Normed, NormInputs, NormWorkload

_ops = torch.ops.zentorch
_sdpa = _ops.zentorch_sdpa


def release() -> None:
    """Forget the weights that it has packed. It knows them by their addresses, which the next workload's may have."""
    _ops.zentorch_clear_weight_cache()


def attention(work: AttentionWorkload) -> Forms:
    return sdpa_forms(_without_lse, work, work.dtype)


def norm(work: NormWorkload) -> Forms:
    if work.quantised:
        return {}
    return {"in place": _add_norm} if work.residual else {"rms_norm": _norm}


def linear_layer(work: LinearWorkload) -> Forms:
    return linear_forms("linear_unary", lambda x, weight: partial(_ops.zentorch_linear_unary.default, x, weight), work)


def mla_preprocess(work: MlaPreprocessWorkload) -> Forms:
    runs = torch.cpu.get_capabilities().get("avx512_vnni")  # without it, it returns NaN or dies
    return gemm_forms(work, "dynamic_qlinear", _qlinear) if runs else {}


def _without_lse(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return _sdpa(q, k, v, **options)[0]


def _norm(inputs: NormInputs) -> TimedCall:
    return TimedCall(partial(_ops.zentorch_rms_norm.default, inputs.x, inputs.weight, EPS), Normed)


def _add_norm(inputs: NormInputs) -> TimedCall:
    x, residual, weight = inputs
    run = partial(_ops.zentorch_add_rms_norm_.default, x, weight, residual, EPS)
    return TimedCall(run, lambda _: Normed(x, residual))


def _qlinear(v: Tensor, weight: Tensor, descale: Tensor) -> TimedCall:
    return TimedCall(partial(_ops.zentorch_dynamic_qlinear, v.bfloat16(), weight, descale))
