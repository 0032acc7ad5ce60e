"""The backward pass, in PyTorch operators. Weights are recomputed from the lse, for a tile of rows at a time.

Tensors are (KV heads, group, rows, channels or keys), in float32. A tile has all the keys that its rows see, so the
weights can be normalised afresh and each row's gradients sum to what they must, whatever the forward pass rounded.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attnkit.problem.attention import AttentionProblem
from attnkit.problem.lengths import Span, checked_spans
from attnkit.problem.view import Operands, View

_TILE_SCORES = 1 << 20  # a few such tiles stay in the last-level cache
_MOST_POSITIONS = 128
_LEAST_ROWS = 64
_KNOWN_OPTIONS = ("scale", "softcap", "alibi", "bias", "hidden", "sinks")


@dataclass(frozen=True)
class Side:
    """A call's tensors; or, with the same names and shapes, their gradients. Those that nobody wants are absent."""

    problem: AttentionProblem
    operands: Operands


@dataclass(frozen=True)
class _Heads:
    """Some KV heads of one sequence, on one side."""

    side: Side
    index: int
    queries: Span
    keys: Span
    kv_heads: slice

    def per_query_head(self, view: View) -> Tensor:
        entry, group = self._entry(view), self.side.problem.group
        return entry[None] if view.shape.head == 1 else entry.unflatten(0, (-1, group))[self.kv_heads]

    def per_pair(self, view: View, rows: slice, keys: slice = slice(None)) -> Tensor:
        return self.per_query_head(view)[:, :, rows if view.shape.token > 1 else slice(None), keys]

    def of_queries(self, *views: View | None) -> list[Tensor]:
        return [self.per_query_head(view).narrow(2, *self.queries[:2]) for view in views if view]

    def of_keys(self, *views: View | None) -> list[Tensor]:
        return [self._entry(view)[self.kv_heads].narrow(1, *self.keys[:2]) for view in views if view]

    def _entry(self, view: View) -> Tensor:
        return view.on(self.side.operands)[self.index if view.shape.outer > 1 else 0, :, :, 0]


def accumulate_gradients(values: Side, gradients: Side) -> None:
    """Among the gradients, those of `out` and `lse` are given, and the others are zeros to be added to."""
    problem = values.problem
    if unknown := [name for name, given in vars(problem.scores).items() if given and name not in _KNOWN_OPTIONS]:
        raise NotImplementedError(f"attention has no backward pass with {unknown[0]}")
    for index, (queries, keys) in enumerate(checked_spans(problem, values.operands)):
        per_position = max(problem.group * keys.length, 1)
        positions = min(max(_TILE_SCORES // per_position, -(-_LEAST_ROWS // problem.group)), _MOST_POSITIONS)
        together = max(_TILE_SCORES // (per_position * min(positions, queries.length or 1)), 1)
        for head in range(0, problem.storage.k.shape.head if queries.length and keys.length else 0, together):
            place = index, queries, keys, slice(head, head + together)
            _differentiate(_Heads(values, *place), _Heads(gradients, *place), positions)


def _differentiate(given: _Heads, wanted: _Heads, positions: int) -> None:
    problem, (storage, targets) = given.side.problem, (x.side.problem.storage for x in (given, wanted))
    scale, cap = problem.scores.scale, problem.scores.softcap
    q, k = _joined(given.of_queries(storage.q, storage.q_rope)), _joined(given.of_keys(storage.k, storage.k_rope))
    v, (lse,) = _joined(given.of_keys(storage.v)), given.of_queries(storage.lse)
    of_out, of_lse = wanted.of_queries(targets.out, targets.lse)
    of_q, of_k, of_v = (x.new_zeros(x.shape) for x in (q, k, v))
    first, end = _visible_keys(given, q.device)
    finite_k = k.nan_to_num()  # a hidden key's NaN must not meet its gradient of 0; a visible one's is in the weights

    for start in range(0, given.queries.length, positions):
        rows = slice(start, min(start + positions, given.queries.length))
        seen = int(first[rows].min()), int(end[rows].max())
        keys = slice(min(seen), seen[1])
        scores = _product(q[:, :, rows], k[:, keys].mT).mul_(scale)
        if cap:
            capped = torch.tanh(scores / cap)
            scores = capped * cap
        _add_biases(scores, given, rows, keys)
        _hide_edges(scores, first[rows] - keys.start, end[rows] - keys.start)

        weights = scores.sub_(lse[:, :, rows]).exp_()
        sinks = (given.per_query_head(problem.scores.sinks) - lse[:, :, rows]).exp() if problem.scores.sinks else None
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks)
        share = total.reciprocal().where(total != 0, 0)
        of_sums = of_out[:, :, rows] * share
        of_scores = _product(of_sums, v[:, keys].mT).mul_(weights)
        of_total = (of_lse[:, :, rows] - of_scores.sum(-1, keepdim=True)) * share
        of_scores.addcmul_(weights, of_total)

        _add_to_options(wanted, rows, keys, of_scores, None if sinks is None else sinks * of_total)
        if cap:
            of_scores *= 1 - capped.square_().nan_to_num_()
        of_q[:, :, rows] = _product(of_scores, finite_k[:, keys])
        of_k[:, keys] += of_scores.flatten(1, 2).mT @ q[:, :, rows].flatten(1, 2)
        of_v[:, keys] += weights.flatten(1, 2).mT @ of_sums.flatten(1, 2)

    _store(of_q.mul_(scale), wanted.of_queries(targets.q, targets.q_rope))
    _store(of_k.mul_(scale), wanted.of_keys(targets.k, targets.k_rope))
    _store(of_v, wanted.of_keys(targets.v))


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=-1).float()


def _store(joined: Tensor, parts: list[Tensor]) -> None:
    for part, piece in zip(parts, joined.split([part.shape[-1] for part in parts], dim=-1), strict=True):
        part.copy_(piece)


def _product(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    return (per_query_head.flatten(1, 2) @ per_kv_head).unflatten(1, per_query_head.shape[1:3])


def _diagonal(heads: _Heads, device: torch.device) -> Tensor:
    return torch.arange(heads.keys.length - heads.queries.length, heads.keys.length, device=device)[:, None]


def _distances(heads: _Heads, rows: slice, keys: slice, device: torch.device) -> Tensor:
    return (_diagonal(heads, device)[rows] - torch.arange(keys.start, keys.stop, device=device)).abs()


def _visible_keys(heads: _Heads, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first and the end for each query, as columns."""
    visibility, diagonal = heads.side.problem.visibility, _diagonal(heads, device)
    first, end = diagonal - visibility.left, diagonal + (visibility.right + 1)
    if visibility.key_ranges:
        ranges = heads.per_pair(visibility.key_ranges, slice(heads.queries.length))[0, 0]
        first, end = first.maximum(ranges[:, :1]), end.minimum(ranges[:, 1:])
    return first.clamp(0, heads.keys.length), end.clamp(0, heads.keys.length)


def _add_biases(scores: Tensor, heads: _Heads, rows: slice, keys: slice) -> None:
    options = heads.side.problem.scores
    if options.alibi:
        scores -= heads.per_query_head(options.alibi.slopes) * _distances(heads, rows, keys, scores.device)
    if options.bias:
        bias = heads.per_pair(options.bias, rows, keys)
        scores.add_(bias).masked_fill_(bias.isneginf(), -math.inf)
    if options.hidden:
        scores.masked_fill_(heads.per_pair(options.hidden, rows, keys) != 0, -math.inf)


def _hide_edges(scores: Tensor, first: Tensor, end: Tensor) -> None:
    """Only the keys that some row does not see are looked at."""
    key = torch.arange(scores.shape[-1], device=scores.device)
    before, after = slice(int(first.max())), slice(max(int(end.min()), 0), None)
    scores[..., before].masked_fill_(key[before] < first, -math.inf)
    scores[..., after].masked_fill_(key[after] >= end, -math.inf)


def _add_to_options(wanted: _Heads, rows: slice, keys: slice, of_scores: Tensor, of_sinks: Tensor | None) -> None:
    def add(target: Tensor, gradient: Tensor) -> None:
        target += gradient.sum_to_size(target.shape)

    options = wanted.side.problem.scores
    if options.bias:
        add(wanted.per_pair(options.bias, rows, keys), of_scores)
    if options.alibi:
        add(wanted.per_query_head(options.alibi.slopes), of_scores * -_distances(wanted, rows, keys, of_scores.device))
    if options.sinks and of_sinks is not None:
        add(wanted.per_query_head(options.sinks), of_sinks)
