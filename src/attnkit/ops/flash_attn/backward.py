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
from attnkit.ops.dispatch import missing_gradient, present, register, specs_of, split
from attnkit.ops.flash_attn.compressed_mask import is_explicit, may_be_explicit
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import ARGUMENTS, TENSORS, FlashAttnOptions, with_lse
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.lengths import Span, checked_spans
from attnkit.problem.view import Operands, View

_TILE_SCORES = 1 << 20  # a few such tiles stay in the last-level cache
_MOST_POSITIONS = 128
_LEAST_ROWS = 64
_KNOWN_OPTIONS = ("scale", "softcap", "alibi", "bias", "hidden", "sinks")
"""The fields of `Scores` that this pass follows. It refuses any other."""
_ALWAYS_FOUND = ("q", "k", "v", "q_rope", "k_rope")
_FOUND_IF_WANTED = ("sinks", "alibi_slopes", "attn_bias")
_GRADIENTS = (*_ALWAYS_FOUND, *_FOUND_IF_WANTED)
"""The results of the backward operator. Those not found are empty, as `vmap` cannot take a list."""

_Side = tuple[AttentionProblem, Operands]
"""A call's tensors; or, with the same names and shapes, their gradients. Those that nobody wants are absent."""


@dataclass(frozen=True)
class _HeadSlice:
    """Some KV heads of one sequence, in a call's tensors or in their gradients."""

    problem: AttentionProblem
    operands: Operands
    index: int
    queries: Span
    keys: Span
    kv_heads: slice

    def per_query_head(self, view: View) -> Tensor:
        entry, group = self._entry(view), self.problem.group
        return entry[None] if view.shape.head == 1 else entry.unflatten(0, (-1, group))[self.kv_heads]

    def per_pair(self, view: View, rows: slice, keys: slice = slice(None)) -> Tensor:
        return self.per_query_head(view)[:, :, rows if view.shape.token > 1 else slice(None), keys]

    def by_query(self, *views: View | None) -> list[Tensor]:
        return [self.per_query_head(view).narrow(2, *self.queries[:2]) for view in views if view]

    def by_key(self, *views: View | None) -> list[Tensor]:
        return [self._entry(view)[self.kv_heads].narrow(1, *self.keys[:2]) for view in views if view]

    def _entry(self, view: View) -> Tensor:
        return view.on(self.operands)[self.index if view.shape.outer > 1 else 0, :, :, 0]


def _accumulate_gradients(values: _Side, gradients: _Side) -> None:
    """Add to the gradients of the inputs, which start as zeros. Those of `out` and `lse` are given."""
    problem, operands = values
    if unknown := [name for name, given in vars(problem.scores).items() if given and name not in _KNOWN_OPTIONS]:
        raise NotImplementedError(f"attention has no backward pass with {unknown[0]}")
    for index, (queries, keys) in enumerate(checked_spans(problem, operands)):
        per_position = max(problem.group * keys.length, 1)
        positions = min(max(_TILE_SCORES // per_position, -(-_LEAST_ROWS // problem.group)), _MOST_POSITIONS)
        together = max(_TILE_SCORES // (per_position * min(positions, queries.length or 1)), 1)
        for head in range(0, problem.storage.k.shape.head if queries.length and keys.length else 0, together):
            kv_heads = slice(head, head + together)
            given, wanted = (_HeadSlice(*side, index, queries, keys, kv_heads) for side in (values, gradients))
            _differentiate(given, wanted, positions)


def _differentiate(given: _HeadSlice, wanted: _HeadSlice, positions: int) -> None:
    """Find the gradients of some KV heads of one sequence, in row blocks of so many `positions`."""
    problem, storage, targets = given.problem, given.problem.storage, wanted.problem.storage
    scale, cap = problem.scores.scale, problem.scores.softcap
    q, k = _joined(given.by_query(storage.q, storage.q_rope)), _joined(given.by_key(storage.k, storage.k_rope))
    v, (lse,) = _joined(given.by_key(storage.v)), given.by_query(storage.lse)
    dout, dlse = wanted.by_query(targets.out, targets.lse)
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    first, end = _visible_keys(given, q.device)
    finite_k = k.nan_to_num()  # a hidden key's NaN must not meet its gradient of 0; a visible one's is already in p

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

        # p stays undivided by row_sum: the division goes into dout and delta, which are much smaller.
        p = scores.sub_(lse[:, :, rows]).exp_()
        p_sink = (given.per_query_head(problem.scores.sinks) - lse[:, :, rows]).exp() if problem.scores.sinks else None
        row_sum = p.sum(-1, keepdim=True) + (0 if p_sink is None else p_sink)
        inverse = row_sum.reciprocal().where(row_sum != 0, 0)
        dacc = dout[:, :, rows] * inverse
        ds = _grouped_gemm(dacc, v[:, keys].mT).mul_(p)
        delta = (dlse[:, :, rows] - ds.sum(-1, keepdim=True)) * inverse
        ds.addcmul_(p, delta)

        _add_to_options(wanted, rows, keys, ds, None if p_sink is None else p_sink * delta)
        if cap:
            ds *= 1 - capped.square_().nan_to_num_()
        dq[:, :, rows] = _grouped_gemm(ds, finite_k[:, keys])
        dk[:, keys] += ds.flatten(1, 2).mT @ q[:, :, rows].flatten(1, 2)
        dv[:, keys] += p.flatten(1, 2).mT @ dacc.flatten(1, 2)

    _store(dq.mul_(scale), wanted.by_query(targets.q, targets.q_rope))
    _store(dk.mul_(scale), wanted.by_key(targets.k, targets.k_rope))
    _store(dv, wanted.by_key(targets.v))


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=-1).float()


def _store(joined: Tensor, parts: list[Tensor]) -> None:
    for part, columns in zip(parts, joined.split([part.shape[-1] for part in parts], dim=-1), strict=True):
        part.copy_(columns)


def _grouped_gemm(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    return (per_query_head.flatten(1, 2) @ per_kv_head).unflatten(1, per_query_head.shape[1:3])


def _diagonal(heads: _HeadSlice, device: torch.device) -> Tensor:
    return torch.arange(heads.keys.length - heads.queries.length, heads.keys.length, device=device)[:, None]


def _distances(heads: _HeadSlice, rows: slice, keys: slice, device: torch.device) -> Tensor:
    return (_diagonal(heads, device)[rows] - torch.arange(keys.start, keys.stop, device=device)).abs()


def _visible_keys(heads: _HeadSlice, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the first key that each query sees, and the end of those keys, as columns."""
    visibility, diagonal = heads.problem.visibility, _diagonal(heads, device)
    first, end = diagonal - visibility.left, diagonal + (visibility.right + 1)
    if visibility.key_ranges:
        ranges = heads.per_pair(visibility.key_ranges, slice(heads.queries.length))[0, 0]
        first, end = first.maximum(ranges[:, :1]), end.minimum(ranges[:, 1:])
    return first.clamp(0, heads.keys.length), end.clamp(0, heads.keys.length)


def _add_biases(scores: Tensor, heads: _HeadSlice, rows: slice, keys: slice) -> None:
    options = heads.problem.scores
    if options.alibi:
        scores -= heads.per_query_head(options.alibi.slopes) * _distances(heads, rows, keys, scores.device)
    if options.bias:
        bias = heads.per_pair(options.bias, rows, keys)
        scores.add_(bias).masked_fill_(bias.isneginf(), -math.inf)
    if options.hidden:
        scores.masked_fill_(heads.per_pair(options.hidden, rows, keys) != 0, -math.inf)


def _hide_edges(scores: Tensor, first: Tensor, end: Tensor) -> None:
    """Hide the keys outside each row's [first, end), touching only the columns that some row does not see."""
    key = torch.arange(scores.shape[-1], device=scores.device)
    before, after = slice(int(first.max())), slice(max(int(end.min()), 0), None)
    scores[..., before].masked_fill_(key[before] < first, -math.inf)
    scores[..., after].masked_fill_(key[after] >= end, -math.inf)


def _add_to_options(wanted: _HeadSlice, rows: slice, keys: slice, ds: Tensor, dsinks: Tensor | None) -> None:
    def add(target: Tensor, gradient: Tensor) -> None:
        target += gradient.sum_to_size(target.shape)

    options = wanted.problem.scores
    if options.bias:
        add(wanted.per_pair(options.bias, rows, keys), ds)
    if options.alibi:
        add(wanted.per_query_head(options.alibi.slopes), ds * -_distances(wanted, rows, keys, ds.device))
    if options.sinks and dsinks is not None:
        add(wanted.per_query_head(options.sinks), dsinks)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.options, ctx.out_shape = FlashAttnOptions(*inputs[len(TENSORS) :]), output[0].shape
    ctx.save_for_backward(*inputs[: len(TENSORS)], output[1])


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, lse = ctx.saved_tensors
    tensors, options = present(TENSORS, inputs), ctx.options
    wanted = [name for name, needed in zip(TENSORS, ctx.needs_input_grad, strict=False) if needed]
    if "block_table" in tensors or tensors["k"].dtype not in FLOATS:
        what, given = "flash_attn, with a paged or quantised cache,", dlse if dout is None else dout
        found = {name: missing_gradient(given, what, tensors[name].shape, tensors[name].dtype) for name in wanted}
    else:
        if not options.return_softmax_lse:  # as in a graph that was traced without gradients
            options, dlse = with_lse(options), None
            with torch.no_grad():
                _, lse = torch.ops.attnkit.flash_attn(*inputs, *options)
        dout = tensors["q"].new_zeros(()).expand(ctx.out_shape) if dout is None else dout
        dlse = lse.new_zeros(()).expand_as(lse) if dlse is None else dlse
        extras = [name in wanted for name in _FOUND_IF_WANTED]
        found = dict(zip(_GRADIENTS, _backward_operator(dout, dlse, lse, extras, *inputs, *options), strict=True))
    return (*(found[name] if name in wanted else None for name in TENSORS), *(None for _ in options))


def _found(tensors: dict[str, Tensor], extras: list[bool]) -> list[str]:
    names = (*_ALWAYS_FOUND, *(name for name, wanted in zip(_FOUND_IF_WANTED, extras, strict=True) if wanted))
    return [name for name in names if name in tensors]


def _real_backward(dout: Tensor, dlse: Tensor, lse: Tensor, extras: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = split(TENSORS, arguments)
    tensors.pop("metadata", None)
    problem, _ = _side(tensors, lse, options)
    if may_be_explicit(problem, specs_of(tensors)) and is_explicit(problem, tensors):
        tensors["attn_mask"] = tensors["attn_mask"][None]
    found = {
        name: lse.new_zeros(tensors[name].shape, dtype=None if name in _FOUND_IF_WANTED else tensors[name].dtype)
        for name in _found(tensors, extras)
    }
    gradients = {name: x for name, x in tensors.items() if name not in _FOUND_IF_WANTED} | found | {"out": dout}
    with torch.autocast(lse.device.type, enabled=False):
        _accumulate_gradients(_side(tensors, lse, options), _side(gradients, dlse, options))
    return _padded({name: gradient.to(tensors[name].dtype) for name, gradient in found.items()}, lse)


def _side(tensors: dict[str, Tensor], lse: Tensor, options: tuple[Any, ...]) -> _Side:
    problem, _ = lower(specs_of(tensors), FlashAttnOptions(*options))
    return problem, tensors | {"lse": lse.contiguous()}


def _fake_backward(dout: Tensor, dlse: Tensor, lse: Tensor, extras: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, _ = split(TENSORS, arguments)
    return _padded({name: tensors[name].new_empty(tensors[name].shape) for name in _found(tensors, extras)}, lse)


def _padded(found: dict[str, Tensor], lse: Tensor) -> tuple[Tensor, ...]:
    return tuple(found[name] if name in found else lse.new_empty(0) for name in _GRADIENTS)


_RESULTS = ", ".join("Tensor" for _ in _GRADIENTS)
_BACKWARD_SCHEMA = f"(Tensor of_out, Tensor of_lse, Tensor lse, bool[] extras, {ARGUMENTS}) -> ({_RESULTS})"
_backward_operator = register("_flash_attn_backward", _BACKWARD_SCHEMA, _real_backward, _fake_backward)
RULE = _remember, _backward
