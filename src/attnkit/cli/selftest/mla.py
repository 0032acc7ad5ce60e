"""The MLA preprocessing calls of the self-test, and when they are right."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnkit
from attnkit.cli.mla import MlaSizes
from attnkit.cli.selftest.target import Target, run_on

_EVEN, _ODD = MlaSizes(1664, 3, 64, 32, 128, 32), MlaSizes(333, 5, 45, 21, 77, 10)
_ROUNDINGS = 2  # a result and the reference round alike, but for numbers so near a tie that they go either way
_FLOAT32_ARITHMETIC = 2**-19
_MOVED_CODES = 2**-7  # the same goes for an activation's code, which then moves a whole row


class MlaCase(NamedTuple):
    dtype: torch.dtype
    quant_mode: str
    tokens: int
    sizes: MlaSizes

    @property
    def name(self) -> str:
        shape = f"{self.tokens}x{self.sizes.hidden}"
        return f"{str(self.dtype).removeprefix('torch.'):8}  {'MLA':12}  {shape:12}  mla_preprocess, {self.quant_mode}"


MLA_CASES = (
    MlaCase(torch.bfloat16, "per_token_symm", 23, _EVEN),
    MlaCase(torch.float16, "per_token_asymm", 3, _ODD),
    MlaCase(torch.bfloat16, "none", 1, _EVEN),
    MlaCase(torch.float32, "none", 23, _ODD),
)


def share_of_allowed_mla_error(case: MlaCase, target: Target) -> float:
    """At most 1 if the queries and both caches are right."""
    arguments = partial(case.sizes.arguments, case.tokens, case.dtype, case.quant_mode)
    results = run_on(target, _results, arguments())
    with attnkit.backend("reference"):
        expected = _results(**arguments())
    allowed = _ROUNDINGS * torch.finfo(case.dtype).eps + (
        _FLOAT32_ARITHMETIC if case.quant_mode == "none" else _MOVED_CODES
    )
    errors = [(result - exact).norm() / exact.norm() for result, exact in zip(results, expected, strict=True)]
    return torch.stack(errors).max().item() / allowed


def _results(**call: Any) -> list[Tensor]:
    return [x.double() for x in (*attnkit.mla_preprocess(**call), call["kv_cache"], call["rope_cache"])]
