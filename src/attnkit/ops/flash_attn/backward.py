"""The backward pass of `flash_attn`: its autograd rule, and the gradients in PyTorch operators.

As in FlashAttention, the probabilities are recomputed from the saved lse, for a row block at a time:

    s = scores(q @ k^T)                 in the order that `problem.attention.Scores` states
    p = exp(s - lse) / row_sum
    dv += p^T @ dout
    dp = dout @ v^T
    ds = p * (dp - sum(p * dp) + dlse)
    dq = ds @ k * scale
    dk += ds^T @ q * scale

A row block takes all the keys that its rows see at once. So row_sum, which would be 1 in exact arithmetic, is summed
afresh, and each row's gradients add up to what they must, whatever the forward pass rounded. Tensors are float32, of
shape (KV heads, group, rows, channels or keys). The pass is an operator of its own, as its loops depend on the lengths.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.checks import FLOATS
from attnkit.ops.dispatch import GradientRule, missing_gradient, present, register, signature, specs_of
from attnkit.ops.flash_attn.compressed_mask import is_explicit, may_be_explicit
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import ARGUMENTS, TENSORS, FlashAttnOptions, split, with_lse
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.lengths import Span, checked_spans
from attnkit.problem.view import Operands, View

_TILE_SCORES = 1 << 20  # a few such tiles stay in the last-level cache
_MOST_POSITIONS = 128
_LEAST_ROWS = 64
_KNOWN_OPTIONS = ("scale", "softcap", "alibi", "bias", "hidden", "sinks")
_ALWAYS_FOUND = ("q", "k", "v", "q_rope", "k_rope")
_FOUND_IF_WANTED = ("sinks", "alibi_slopes", "attn_bias")
_GRADIENTS = (*_ALWAYS_FOUND, *_FOUND_IF_WANTED)
"""The results of the backward operator. Those not found are empty, as `vmap` cannot take a list."""


@dataclass(frozen=True)
class _Side:
    """A call's tensors; or, with the same names and shapes, their gradients. Those that nobody wants are absent."""

    problem: AttentionProblem
    operands: Operands


@dataclass(frozen=True)
class _HeadSlice:
    """Some KV heads of one sequence, on one side."""

    side: _Side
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


def _accumulate_gradients(values: _Side, gradients: _Side) -> None:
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
            _differentiate(_HeadSlice(values, *place), _HeadSlice(gradients, *place), positions)


def _differentiate(given: _HeadSlice, wanted: _HeadSlice, positions: int) -> None:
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
        scores = _grouped_gemm(q[:, :, rows], k[:, keys].mT).mul_(scale)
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
        of_scores = _grouped_gemm(of_sums, v[:, keys].mT).mul_(weights)
        of_total = (of_lse[:, :, rows] - of_scores.sum(-1, keepdim=True)) * share
        of_scores.addcmul_(weights, of_total)

        _add_to_options(wanted, rows, keys, of_scores, None if sinks is None else sinks * of_total)
        if cap:
            of_scores *= 1 - capped.square_().nan_to_num_()
        of_q[:, :, rows] = _grouped_gemm(of_scores, finite_k[:, keys])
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


def _grouped_gemm(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    return (per_query_head.flatten(1, 2) @ per_kv_head).unflatten(1, per_query_head.shape[1:3])


def _diagonal(heads: _HeadSlice, device: torch.device) -> Tensor:
    return torch.arange(heads.keys.length - heads.queries.length, heads.keys.length, device=device)[:, None]


def _distances(heads: _HeadSlice, rows: slice, keys: slice, device: torch.device) -> Tensor:
    return (_diagonal(heads, device)[rows] - torch.arange(keys.start, keys.stop, device=device)).abs()


def _visible_keys(heads: _HeadSlice, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first and the end for each query, as columns."""
    visibility, diagonal = heads.side.problem.visibility, _diagonal(heads, device)
    first, end = diagonal - visibility.left, diagonal + (visibility.right + 1)
    if visibility.key_ranges:
        ranges = heads.per_pair(visibility.key_ranges, slice(heads.queries.length))[0, 0]
        first, end = first.maximum(ranges[:, :1]), end.minimum(ranges[:, 1:])
    return first.clamp(0, heads.keys.length), end.clamp(0, heads.keys.length)


def _add_biases(scores: Tensor, heads: _HeadSlice, rows: slice, keys: slice) -> None:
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


def _add_to_options(wanted: _HeadSlice, rows: slice, keys: slice, of_scores: Tensor, of_sinks: Tensor | None) -> None:
    def add(target: Tensor, gradient: Tensor) -> None:
        target += gradient.sum_to_size(target.shape)

    options = wanted.side.problem.scores
    if options.bias:
        add(wanted.per_pair(options.bias, rows, keys), of_scores)
    if options.alibi:
        add(wanted.per_query_head(options.alibi.slopes), of_scores * -_distances(wanted, rows, keys, of_scores.device))
    if options.sinks and of_sinks is not None:
        add(wanted.per_query_head(options.sinks), of_sinks)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.options, ctx.out_shape = FlashAttnOptions(*inputs[len(TENSORS) :]), output[0].shape
    ctx.save_for_backward(*inputs[: len(TENSORS)], output[1])


def _backward(ctx: Any, of_out: Tensor | None, of_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, lse = ctx.saved_tensors
    tensors, options = present(TENSORS, inputs), ctx.options
    wanted = [name for name, needed in zip(TENSORS, ctx.needs_input_grad, strict=False) if needed]
    if "block_table" in tensors or tensors["k"].dtype not in FLOATS:
        what, given = "flash_attn, with a paged or quantised cache,", of_lse if of_out is None else of_out
        found = {name: missing_gradient(given, what, tensors[name].shape, tensors[name].dtype) for name in wanted}
    else:
        if not options.return_softmax_lse:  # as in a graph that was traced without gradients
            options, of_lse = with_lse(options), None
            with torch.no_grad():
                _, lse = torch.ops.attnkit.flash_attn(*inputs, *options)
        of_out = tensors["q"].new_zeros(()).expand(ctx.out_shape) if of_out is None else of_out
        of_lse = lse.new_zeros(()).expand_as(lse) if of_lse is None else of_lse
        extras = [name in wanted for name in _FOUND_IF_WANTED]
        found = dict(zip(_GRADIENTS, _backward_operator(of_out, of_lse, lse, extras, *inputs, *options), strict=True))
    return (*(found[name] if name in wanted else None for name in TENSORS), *(None for _ in options))


def _found(tensors: dict[str, Tensor], extras: list[bool]) -> list[str]:
    names = (*_ALWAYS_FOUND, *(name for name, wanted in zip(_FOUND_IF_WANTED, extras, strict=True) if wanted))
    return [name for name in names if name in tensors]


def _real_backward(
    of_out: Tensor, of_lse: Tensor, lse: Tensor, extras: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    tensors, options = split(arguments)
    tensors.pop("metadata", None)
    problem = _side(tensors, lse, options).problem
    if may_be_explicit(problem, specs_of(signature(tensors))) and is_explicit(problem, tensors):
        tensors["attn_mask"] = tensors["attn_mask"][None]
    found = {
        name: lse.new_zeros(tensors[name].shape, dtype=None if name in _FOUND_IF_WANTED else tensors[name].dtype)
        for name in _found(tensors, extras)
    }
    gradients = {name: x for name, x in tensors.items() if name not in _FOUND_IF_WANTED} | found | {"out": of_out}
    with torch.autocast(lse.device.type, enabled=False):
        _accumulate_gradients(_side(tensors, lse, options), _side(gradients, of_lse, options))
    return _padded({name: gradient.to(tensors[name].dtype) for name, gradient in found.items()}, lse)


def _side(tensors: dict[str, Tensor], lse: Tensor, options: tuple[Any, ...]) -> _Side:
    problem, _ = lower(signature(tensors), FlashAttnOptions(*options))
    return _Side(problem, tensors | {"lse": lse.contiguous()})


def _fake_backward(
    of_out: Tensor, of_lse: Tensor, lse: Tensor, extras: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    tensors, _ = split(arguments)
    return _padded({name: tensors[name].new_empty(tensors[name].shape) for name in _found(tensors, extras)}, lse)


def _padded(found: dict[str, Tensor], lse: Tensor) -> tuple[Tensor, ...]:
    return tuple(found[name] if name in found else lse.new_empty(0) for name in _GRADIENTS)


_RESULTS = ", ".join("Tensor" for _ in _GRADIENTS)
_BACKWARD_SCHEMA = f"(Tensor of_out, Tensor of_lse, Tensor lse, bool[] extras, {ARGUMENTS}) -> ({_RESULTS})"
_backward_operator = register("_flash_attn_backward", _BACKWARD_SCHEMA, _real_backward, _fake_backward)
RULE = GradientRule(_remember, _backward)
