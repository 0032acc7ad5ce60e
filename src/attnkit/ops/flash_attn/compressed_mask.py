"""Ascend's compressed mask: a triangle of (2048, 2048) that goes with the causal and band modes at any length.

It carries no information, and is not read. But at 2048 tokens an explicit mask has the same shape, so there its
contents decide, at every call.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from attnkit.backends import Run, checks_contents
from attnkit.ops.checks import check_stored
from attnkit.ops.flash_attn.options import NO_MASK
from attnkit.problem.attention import AttentionProblem, Extents
from attnkit.problem.view import Operands, Spec, Specs, View

_SIZE = 2048
COMPRESSED_MASK = (_SIZE, _SIZE)
_TRIANGLE = np.lib.stride_tricks.sliding_window_view(np.arange(1 - _SIZE, _SIZE) > 0, _SIZE)[::-1]  # of 4 KB
_GATE = "the launch is wanted"


def has_compressed_shape(spec: Spec, mask_mode: int) -> bool:
    return mask_mode != NO_MASK and len(spec.shape) == 2 and tuple(spec.shape) == COMPRESSED_MASK


def may_be_explicit(problem: AttentionProblem, specs: Specs) -> bool:
    """Whether the call has a mask that `problem` leaves out, and room for lengths at which it would be read."""
    return (
        "attn_mask" in specs
        and problem.scores.hidden is None
        and problem.batch > 0
        and all(
            side.capacity == _SIZE or (side.capacity > _SIZE and bool(side.lengths or side.starts))
            for side in (problem.storage.queries, problem.storage.keys)
        )
    )


def by_contents(prepare: Callable[[AttentionProblem], Run], problem: AttentionProblem, mask: Spec) -> Run:
    """Run the problem with the mask if that turns out to be explicit. The triangle keeps the kernel without a mask."""
    problems = {False: problem, True: replace(problem, scores=replace(problem.scores, hidden=View.of(mask, "SD")))}
    gate = replace(problem.schedule, only_if=View.of(Spec(_GATE, torch.bool, (), (), mask.device), ""))

    @cache  # only once it is needed, as it may compile kernels
    def prepared(explicit: bool, gated: bool) -> Run:
        return prepare(replace(problems[explicit], schedule=gate) if gated else problems[explicit])

    def run(operands: Operands) -> None:
        explicit = is_explicit(problem, operands)
        if checks_contents(operands["attn_mask"]):
            prepared(bool(explicit), False)(operands)
        else:  # the host must not wait for the answer, so both are launched, and one does nothing
            prepared(False, True)({**operands, _GATE: ~explicit})
            prepared(True, True)({**operands, _GATE: explicit})

    return run


def is_explicit(problem: AttentionProblem, operands: Operands) -> Tensor:
    """Whether both lengths are 2048 and the mask is not the triangle, as a flag on the mask's device."""
    mask, storage = operands["attn_mask"], problem.storage
    check_stored("attn_mask", mask)
    fits = _has_the_length(storage.queries, operands) & _has_the_length(storage.keys, operands)
    if not mask.is_cpu:
        return differs_from_triangle(mask) & fits
    # NumPy compares booleans many times faster than PyTorch does on a CPU.
    differs = bool(fits) and not np.array_equal(mask.numpy().astype(bool, copy=False), _TRIANGLE)
    return mask.new_full((), differs, dtype=torch.bool)


def differs_from_triangle(mask: Tensor) -> Tensor:
    position = torch.arange(_SIZE, dtype=torch.int16, device=mask.device)
    return (mask.bool() != (position > position[:, None])).any()


def _has_the_length(side: Extents, operands: Operands) -> Tensor | bool:
    """Whether a side is padded to 2048 tokens, or its longest sequence has that many."""
    view = side.lengths or side.starts
    if view is None or (side.capacity == _SIZE and side.starts is None):
        return True
    check_stored(view.name, given := operands[view.name])
    return (given if side.lengths else given.diff()).max() == _SIZE
