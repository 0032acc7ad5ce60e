"""Which products attnkit computes faster than PyTorch. `benchmarks/patch.py` times both sides of each limit."""

import sys

import torch
from torch import Tensor

from attnkit.backends import current_choice
from attnkit.ops.checks import FLOATS
from attnkit.problem.view import Element
from attnkit.runtime.process import imported
from attnkit.runtime.torch_internals import assume_constant_result, has_amx, has_avx512_bf16, is_amd

_LEAST_WORK = 1 << 18  # with fewer multiplications, PyTorch is done before Python has launched our kernel
_LEAST_WEIGHTS = 1 << 18  # with fewer, or for one row fewer than twice that, the launch costs more than it saves
_LEAST_WIDTH = 128  # a narrower weight leaves our micro-tiles short of work
_MOST_NATIVE_ROWS = 128  # beyond them, both sides run at the rate of the CPU's arithmetic
_LEAST_RECORDED_WORK = 1 << 22  # pays for the dispatcher and for a backward pass in Python
_LEAST_RECORDED_ROWS = 64  # they are the depth of the GEMM for the weight's gradient
_LEAST_AUTOCAST_ROWS = 32  # pay for casting the weight, which PyTorch does only once
_LEAST_RECORDED_ATTENTION = 1 << 21  # multiplications in Q K^T, which pay for a backward pass in Python
_LEAST_AMX_QUERIES = 64  # from here on, PyTorch's attention packs its keys for oneDNN's AMX kernels
_HAS_AMX = has_amx()


def _dtypes() -> tuple[frozenset[torch.dtype], frozenset[torch.dtype]]:
    if sys.platform == "darwin" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return frozenset(), frozenset()  # Accelerate, or Arm's matrix instructions
    if has_amx():  # and with it, AVX-512 FP16
        return frozenset([torch.float32]), frozenset()
    return frozenset(FLOATS), frozenset([torch.float16] if has_avx512_bf16() else [torch.float16, torch.bfloat16])


SERVED, _EMULATED = _dtypes()
"""The dtypes for which PyTorch has no hardware that our kernels lack; and those for which it has no fast GEMM."""


def _leads() -> tuple[dict[torch.dtype, int], dict[torch.dtype, int]]:
    if not (SERVED and is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return {}, {}
    if not torch.backends.mkl.is_available():  # another BLAS may well use the whole width
        return {}, {}
    return {torch.float32: 1 << 22, torch.bfloat16: _LEAST_WORK}, {torch.float32: 1 << 26}


_LEAD_FROM, _RECORDED_LEAD_FROM = _leads()
"""On AMD with AVX-512, MKL's float32 GEMM has about half the rate of ours, and oneDNN's bfloat16 is slow to start.

From this much work on, ours leads with any number of rows: where autograd does not record it, and where it does.
"""


@assume_constant_result
def _runs_the_best_isa() -> bool:
    return current_choice().isa is None


def _has_lead(least: dict[torch.dtype, int], work: int, dtype: torch.dtype) -> bool:
    return dtype in least and work >= least[dtype] and _runs_the_best_isa()


def leads_in(dtype: torch.dtype) -> bool:
    return dtype in _LEAD_FROM


def lacks_gemm(dtype: torch.dtype) -> bool:
    return dtype in _EMULATED


def is_plainly_slower(x: Tensor, weight: Tensor, outputs: int) -> bool:
    """A quick answer for the layers on which a microsecond more of choosing would show."""
    if (work := x.numel() * outputs) < _LEAST_WORK:
        return True
    if weight.dtype in _EMULATED or torch.is_autocast_enabled("cpu"):
        return False
    if min(weight.shape) < _LEAST_WIDTH:
        return True
    if weight.requires_grad and torch.is_grad_enabled():
        return not _has_lead(_RECORDED_LEAD_FROM, work, weight.dtype)
    return _is_small(work, weight.numel()) and not _has_lead(_LEAD_FROM, work, weight.dtype)


def _is_small(work: int, weights: int) -> bool:
    return weights < _LEAST_WEIGHTS or work < 2 * _LEAST_WEIGHTS


def is_faster(rows: int, outputs: int, channels: int, dtype: torch.dtype) -> bool:
    """For a product that autograd does not record."""
    weights = outputs * channels
    if dtype in _EMULATED:
        return rows * weights >= _LEAST_WORK
    if min(outputs, channels) < _LEAST_WIDTH or dtype not in SERVED:
        return False
    is_bound_by_reading = rows <= _MOST_NATIVE_ROWS and not _is_small(rows * weights, weights)
    return is_bound_by_reading or _has_lead(_LEAD_FROM, rows * weights, dtype)


def is_faster_in_training(rows: int, outputs: int, channels: int, dtype: torch.dtype) -> bool:
    work = rows * outputs * channels
    if dtype in _EMULATED:
        return work >= _LEAST_RECORDED_WORK
    is_wide = min(outputs, channels) >= _LEAST_WIDTH and rows >= _LEAST_RECORDED_ROWS
    return is_wide and _has_lead(_RECORDED_LEAD_FROM, work, dtype)


def is_small_attention(query: Tensor, keys: int) -> bool:
    """Whether PyTorch's attention is faster than ours, for a call that autograd records."""
    is_native = query.dtype is torch.float32 and query.is_cpu and not torch.is_autocast_enabled("cpu")
    return is_native and query.numel() * keys < _LEAST_RECORDED_ATTENTION


def attends_slower(query: Tensor, queries: int) -> bool:
    """Whether PyTorch's attention would multiply in AMX's tiles where ours would not, as in any backward pass."""
    if not (_HAS_AMX and query.is_cpu and queries >= _LEAST_AMX_QUERIES):
        return False
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    return dtype == torch.bfloat16 and (query.requires_grad or not _has_tiles())


@assume_constant_result
def _has_tiles() -> bool:
    chosen = imported("attnkit.backends.cpu.isa").select(current_choice().isa)
    return chosen.tile_gemm(Element.BFLOAT16, Element.BFLOAT16) is not None


def is_faster_under_autocast(rows: int, outputs: int, channels: int) -> bool:
    dtype = torch.get_autocast_dtype("cpu")
    return rows >= _LEAST_AUTOCAST_ROWS and is_faster_in_training(rows, outputs, channels, dtype)
