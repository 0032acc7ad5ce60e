"""Runs `key_indices` as a dense mask, where that is faster than to gather.

Only the heads of one query share a list. With few heads for each KV head, a gathered key therefore meets few rows, and
a pair costs up to 16 times what it does in dense prefill. So if many queries list a good part of their keys, a call
marks the lists in a mask, and the dense kernels run. The choice depends on shapes and contents, never on timing.
"""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

import torch

from attnkit.backends import Run
from attnkit.backends.cpu.planner import describe_plan
from attnkit.backends.cpu.planner.key_lists import attach_lists, list_of, position_of, read_lists
from attnkit.backends.cpu.planner.records import PlannerArgs, SequenceRecord
from attnkit.backends.cpu.planner.sequences import read_sequences, row_in, visible_keys
from attnkit.problem.attention import AttentionGradientProblem, AttentionProblem
from attnkit.problem.view import Element, Operands, Spec, View
from attnkit.runtime.instructions import pointer
from attnkit.runtime.kernel import load
from attnkit.runtime.language import Target, constant, step
from attnkit.runtime.record import Record, pointer_to
from attnkit.runtime.strided import Bindings, Strided, row_address
from attnkit.runtime.threads import Buffers, reentrant, without_lost_pool

_MASK = "the mask of key_indices"
_BYTE = constant(Element.UINT8)
_LEAST_QUERIES = 64  # of a sequence. Fewer would not repay packing every key
_MOST_PENALTY, _PENALTY_ROWS = 12, 24
"""A gathered pair costs as much as `_PENALTY_ROWS` / group dense ones, up to the first; twice that going backward."""
_MOST_BYTES = 128 << 20  # of a mask, unless the lists themselves are larger
_Problem = AttentionProblem | AttentionGradientProblem


class _MarkingArgs(Record):
    plan: PlannerArgs
    hidden: Strided
    """The call's own mask, which the new one replaces."""
    mask: Strided
    penalty: int
    marked: int
    """Whether `mask` now stands for the lists."""


def gathered_or_masked(prepare: Callable[[Any], Run], problem: _Problem) -> Run:
    """Prepare a problem with `key_indices`, or its backward pass."""
    forward = problem if isinstance(problem, AttentionProblem) else problem.forward
    penalty = min(_PENALTY_ROWS // forward.group, _MOST_PENALTY) * (1 if forward is problem else 2)
    if not _suits(forward, penalty):
        return prepare(problem)
    storage, is_packed = forward.storage, forward.storage.queries.starts is not None
    shape = 1 if is_packed else forward.batch, storage.queries.capacity, storage.keys.capacity
    mask = View.of(Spec.dense(_MASK, torch.uint8, shape, torch.device("cpu")), "BSD", storage.q.addressing)
    visibility, scores = replace(forward.visibility, key_indices=None), replace(forward.scores, hidden=mask)
    dense: Any = replace(forward, visibility=visibility, scores=scores)
    problems = {False: problem, True: dense if forward is problem else replace(problem, forward=dense)}
    prepared = cache(lambda is_dense: prepare(problems[is_dense]))  # only once it is needed, as it compiles kernels
    return reentrant(partial(_Chooser, forward, mask, penalty, forward is problem), prepared)


def _suits(problem: AttentionProblem, penalty: int) -> bool:
    """Tell from the shapes whether a mask can win, and is small enough."""
    storage, scores, lists = problem.storage, problem.scores, problem.visibility.key_indices
    assert lists is not None
    if problem.schedule.batch_invariant or lists.shape.head > 1 or (scores.hidden and scores.hidden.shape.head > 1):
        return False
    if storage.queries.starts and scores.bias:  # its rows and the mask's would be addressed differently
        return False
    queries, keys = lists.shape.outer * lists.shape.token, storage.keys.capacity
    stored = prod(size for size, stride in zip(lists.shape, lists.strides, strict=True) if stride) * lists.element.size
    if queries * keys > max(_MOST_BYTES, stored):
        return False
    return queries >= _LEAST_QUERIES * problem.batch > 0 and penalty > 1 and 0 < keys <= penalty * lists.channels


class _Chooser:
    def __init__(
        self, problem: AttentionProblem, mask: View, penalty: int, is_forward: bool, prepared: Callable[[bool], Run]
    ) -> None:
        self._args, self._bindings, self._prepared = _MarkingArgs(penalty=penalty), Bindings(), prepared
        self._mask, self._out = mask, problem.storage.out if is_forward else None
        describe_plan(self._args.plan, problem, self._bindings)
        self._bindings.describe(self._args.hidden, problem.scores.hidden)
        self._bindings.describe(self._args.mask, mask)
        self._mark = load(_mark, Target())

    def run(self, operands: Operands, buffers: Buffers) -> None:
        plan = self._args.plan
        with_mask = {**operands, _MASK: torch.empty(self._mask.shape, dtype=torch.uint8, device="cpu")}
        self._bindings.bind(with_mask)
        plan.sequences = pointer_to(buffers.of_call["tables"].reserve(plan.batch * SequenceRecord.size))
        attach_lists(plan, buffers.of_call["lists"])
        self._mark.run(ctypes.addressof(self._args))
        if self._args.marked:
            self._prepared(True)(with_mask)
            # An unlisted value's NaN meets its probability of 0. The backward pass keeps those out by itself.
            if not (self._out and without_lost_pool(_has_nan, operands[self._out.name])):
                return
        self._prepared(False)(operands)  # which also words any error


def _has_nan(x: torch.Tensor) -> bool:
    return bool(x.isnan().any())


@step
def _mark(args: _MarkingArgs) -> None:
    plan, args.marked = args.plan, False
    plan.valid = read_sequences(plan)
    if plan.valid:
        read_lists(plan)
    if not (plan.valid and _mask_is_faster(plan, args.penalty)):
        return
    longest = 0
    for index in range(plan.batch):
        longest = max(longest, plan.sequences[index].keys.length)
    for index in range(plan.batch):
        for position in range(plan.sequences[index].queries.length):
            if not _mark_row(args, plan.sequences[index], position, longest):
                return
    args.marked = True


@step
def _mask_is_faster(plan: PlannerArgs, penalty: int) -> bool:
    gain = 0
    for index in range(plan.batch):
        sequence = plan.sequences[index]
        for position in range(sequence.queries.length):
            first, end = visible_keys(plan, sequence, position)
            gain += penalty * list_of(plan, sequence, 0, position).count - (end - first)
    return gain > 0


@step
def _mark_row(args: _MarkingArgs, sequence: SequenceRecord, position: int, longest: int) -> bool:
    """Hide all but a query's listed keys. Return False if one is repeated, which a mask cannot say.

    Packed sequences share tiles of the block map, so the scan may read a row as far as the `longest` sequence's keys.
    """
    own, hidden = list_of(args.plan, sequence, 0, position), args.hidden
    row = pointer(row_address(args.mask, sequence.index, 0, row_in(args.mask, sequence, position)), _BYTE)
    given, stride, fresh = pointer(row_address(hidden, sequence.index, 0, position), _BYTE), hidden.channel_stride, 1
    for key in range(longest):
        row[key] = 1
    for entry in range(own.count):
        key = position_of(own.positions, entry)
        fresh &= row[key]
        row[key] = min(given[key * stride], 1) if hidden.address else 0
    return fresh != 0
