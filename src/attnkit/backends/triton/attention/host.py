"""What a call holds on the host: some operators' lengths, and the addresses of tensor lists. One copy sends it all."""

from itertools import accumulate

import torch
from torch import Tensor

from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Operand
from attnkit.backends.triton.strided import Strided, alignment
from attnkit.problem.attention import AttentionProblem, Segment, Storage
from attnkit.problem.lengths import spans_of
from attnkit.problem.view import Addressing, Operands, Spec, View

SEGMENTS = "segments"
QUERIES_BEFORE = View.of(Spec.dense("queries before", torch.int64, (2,), torch.device("cpu")), "B")


def counts_queries_before(problem: AttentionProblem) -> bool:
    options = *vars(problem.scores).values(), problem.visibility.key_ranges
    return any(isinstance(view, View) and view.addressing is Addressing.PACKED for view in options)


def all_segments(storage: Storage) -> tuple[Segment, ...]:
    """Those that hold the keys and values of a call, be it only one."""
    return storage.segments if storage.listed else (Segment(storage.k, storage.v), *storage.segments)


def like_segments(storage: Storage, side: int, aligned: bool) -> Strided:
    """What the compiler may know of every segment's keys (side 0) or values (1). The table has the rest."""
    views = [segment[side] for segment in all_segments(storage)]
    views = [view for view in views if view.shape.token] or views  # an empty tensor may have any dtype
    strides = [stride for view in views for stride in view.strides[:3]] if aligned else [1]
    channel = 1 if all(view.strides.channel == 1 for view in views) else None
    return Strided(Operand(views[0].name), 0, 0, 0, channel, None, None, alignment(strides))


def _table_rows(problem: AttentionProblem) -> list[tuple[Segment, int]]:
    """With an index on the outer axis: beside prefixes, each sequence of a padded cache becomes a segment."""
    storage = problem.storage
    rows = [(segment, 0) for segment in storage.segments]
    if storage.prefixes and not storage.listed:
        return [(Segment(storage.k, storage.v), sequence) for sequence in range(problem.batch)] + rows
    return rows


class HostOperands:
    def __init__(self, problem: AttentionProblem, gpu: Gpu) -> None:
        storage, prefixes = problem.storage, problem.storage.prefixes
        self._problem, self._gpu, self._counts = problem, gpu, counts_queries_before(problem)
        views = [storage.queries.starts, storage.queries.lengths, storage.keys.starts, storage.keys.lengths]
        views += [prefixes.lengths, prefixes.chosen] if prefixes else []
        self._lengths = [view.name for view in views if view]
        self._entries = [(view, outer) for segment, outer in _table_rows(problem) for view in segment]

    def __call__(self, operands: Operands) -> dict[str, Tensor]:
        held = {name: operands[name] for name in self._lengths if not self._gpu.holds(operands[name])}
        if self._counts:
            spans = spans_of(self._problem.storage.queries, self._problem.batch, operands)
            held[QUERIES_BEFORE.name] = _words(list(accumulate((span.length for span in spans), initial=0)))
        if self._entries:
            held[SEGMENTS] = _words([word for view, outer in self._entries for word in _entry(view, outer, operands)])
        return self._gpu.upload(held) if held else held


def _entry(view: View, outer: int, operands: Operands) -> tuple[int, int, int, int]:
    start = operands[view.name].data_ptr() + outer * view.strides.outer * view.element.size
    return start, view.strides.head, view.strides.token, view.strides.channel


def _words(words: list[int]) -> Tensor:
    return torch.tensor(words, dtype=torch.int64, device="cpu")
