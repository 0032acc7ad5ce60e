"""AMD's zentorch."""

from typing import Any

import torch
import zentorch  # noqa: F401  (registers the operators)
from torch import Tensor

from attnkit.cli.bench.attention import Attention
from attnkit.cli.bench.libraries import sdpa
from attnkit.cli.bench.workload import Forms

_operator = torch.ops.zentorch.zentorch_sdpa


def attention(work: Attention) -> Forms:
    return sdpa.forms(_without_lse, work, work.dtype)


def _without_lse(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return _operator(q, k, v, **options)[0]
