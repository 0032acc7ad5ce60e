"""Which calls attnkit finishes sooner than PyTorch, even if their shape is new. `benchmarks/sdpa.py` times both sides.

A call's *work* is the multiplications of Q K^T. The limits depend on nothing that came before, so the same call always
gives the same bits, and a checkpoint draws the same dropout mask twice.
"""

import sys
from collections import defaultdict
from typing import NamedTuple

import torch

from attnkit.backends import current_choice
from attnkit.compat.modules.speed import SERVED, lacks_gemm, leads_in


class _Limits(NamedTuple):
    """The least work, on two threads, and the fewest keys that fill our micro-tiles."""

    decode: int
    prefill: int
    prefill_keys: int
    backward: int
    backward_tokens: int


_NATIVE = _Limits(decode=3 << 20, prefill=1 << 24, prefill_keys=64, backward=1 << 26, backward_tokens=128)
_WITHOUT_GEMM = {
    torch.bfloat16: _Limits(decode=1 << 16, prefill=1 << 23, prefill_keys=24, backward=1 << 21, backward_tokens=4),
    torch.float16: _Limits(decode=1 << 16, prefill=1 << 20, prefill_keys=4, backward=1 << 21, backward_tokens=4),
}
_WITH_LEAD = {
    torch.float32: _NATIVE._replace(decode=1 << 20, prefill=1 << 22),
    torch.bfloat16: _NATIVE._replace(decode=1 << 16, prefill=1 << 20, prefill_keys=32),
}
_LIMITS = {
    dtype: _WITHOUT_GEMM[dtype] if lacks_gemm(dtype) else _WITH_LEAD[dtype] if leads_in(dtype) else _NATIVE
    for dtype in SERVED
}
_WIDEST_BACKWARD_HEAD = 512

LEAST_WORK = defaultdict(lambda: sys.maxsize, {dtype: least.decode for dtype, least in _LIMITS.items()})
"""No smaller call is served, in any pass. One look here is all that most small calls pay for."""

# The math kernel's time goes with the scores that it stores. Ours takes half a millisecond for a new shape.
_LEAST_UNFUSED_SCORES, _LEAST_DROPPED_SCORES = 1 << 19, 1 << 17
_LEAST_UNFUSED_DECODE, _LEAST_UNFUSED_KEYS = 1 << 22, 24


def _repays(amount: int, least: int) -> bool:
    """More threads shorten both sides' kernels, but not our time in Python."""
    return amount >= least and 2 * amount >= least * torch.get_num_threads() and current_choice().name in (None, "cpu")


def is_faster(dtype: torch.dtype, work: int, queries: int, keys: int, masked: bool) -> bool:
    if not (least := _LIMITS.get(dtype)):
        return False
    if queries == 1:
        return _repays(work, least.decode)
    return _repays(work, least.prefill) and keys >= least.prefill_keys * (2 if masked else 1)


def is_faster_backward(dtype: torch.dtype, work: int, queries: int, keys: int, channels: int) -> bool:
    if not (least := _LIMITS.get(dtype)) or (channels > _WIDEST_BACKWARD_HEAD and not lacks_gemm(dtype)):
        return False
    return min(queries, keys) >= least.backward_tokens and _repays(work, least.backward)


def is_faster_unfused(dtype: torch.dtype, work: int, queries: int, keys: int, channels: int, drops: bool) -> bool:
    if dtype not in _LIMITS or keys < _LEAST_UNFUSED_KEYS:
        return False
    if queries == 1:
        return _repays(work, _LEAST_UNFUSED_DECODE)
    return _repays(work // channels, _LEAST_DROPPED_SCORES if drops else _LEAST_UNFUSED_SCORES)
