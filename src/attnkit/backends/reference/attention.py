"""Attention, one sequence at a time. Tensors are (heads, tokens, channels)."""

import math

import torch
from torch import Tensor

from attnkit.backends.reference.codes import decoded
from attnkit.problem.attention import AttentionProblem, Scores, Visibility
from attnkit.problem.lengths import Span, checked_spans
from attnkit.problem.quantisation import GROUP_CHANNELS, Quantisation, Varies
from attnkit.problem.view import Addressing, Operands, View

_ROWS_AT_ONCE = 256  # bounds the memory that scores take


class _Sequence:
    """The part of each operand that belongs to one sequence."""

    def __init__(self, problem: AttentionProblem, operands: Operands, index: int) -> None:
        self.block_table, self.operands, self.index = problem.storage.block_table, operands, index

    def entry(self, view: View) -> Tensor:
        return view.on(self.operands)[self.index if view.shape.outer > 1 else 0]

    def rows(self, view: View, positions: Tensor) -> Tensor:
        """Rows of a mask, a bias or the key ranges."""
        entry = self.entry(view).flatten(-2)
        return entry[:, positions] if view.shape.token > 1 else entry

    def result(self, view: View, span: Span) -> Tensor:
        return self.entry(view)[:, span.start : span.start + span.capacity, 0]

    def stored(self, view: View, span: Span, tokens_per_entry: int = 1) -> Tensor:
        tensor = view.on(self.operands)
        positions = torch.arange(span.length, device=tensor.device)
        if view.addressing is Addressing.PAGED:
            assert self.block_table is not None
            pages = self.entry(self.block_table).flatten()[positions // view.shape.token].long()
            tokens = tensor[pages, :, positions % view.shape.token].transpose(0, 1)
        else:
            tokens = self.entry(view)[:, (span.start + positions) // tokens_per_entry]
        return decoded(tokens.flatten(-2), view.element)

    def scale(self, view: View, scales: Quantisation, span: Span) -> Tensor:
        """A scale or an offset, ready to broadcast."""
        if scales.varies is Varies.BY_CHANNEL:
            return self.entry(view).flatten(-2).double()
        by_token = self.stored(view, span, scales.tokens_per_scale)
        return by_token.repeat_interleave(GROUP_CHANNELS, -1) if scales.varies is Varies.BY_GROUP else by_token

    def tokens(self, view: View, span: Span, scales: Quantisation | None, rope: View | None = None) -> Tensor:
        tokens = self.stored(view, span)
        if scales:
            offset = self.scale(scales.offset, scales, span) if scales.offset else 0
            tokens = (tokens + offset) * self.scale(scales.scale, scales, span)
        return torch.cat([tokens, self.stored(rope, span)], dim=-1) if rope else tokens


def attend(problem: AttentionProblem, operands: Operands) -> None:
    storage = problem.storage
    for index, (queries, keys) in enumerate(checked_spans(problem, operands)):
        sequence = _Sequence(problem, operands, index)
        out = sequence.result(storage.out, queries).zero_()
        lse = sequence.result(storage.lse, queries).fill_(math.inf) if storage.lse else None
        if queries.length == 0 or keys.length == 0:
            continue
        q = sequence.tokens(storage.q, queries, storage.q_scales, storage.q_rope)
        k = sequence.tokens(storage.k, keys, storage.k_scales, storage.k_rope)
        v = sequence.tokens(storage.v, keys, storage.v_scales)
        for positions in torch.arange(queries.length, device=q.device).split(_ROWS_AT_ONCE):
            diagonal = positions + keys.length - queries.length
            distance = torch.arange(keys.length, device=q.device) - diagonal[:, None]
            scores = _grouped_product(q[:, positions], k.mT)
            scores = _modified(scores, problem.scores, sequence, positions, distance)
            scores = scores.where(_visible(problem.visibility, sequence, positions, distance), -math.inf)
            weights, log_total = _softmax(scores, problem.scores.sinks, sequence)
            empty = scores.isneginf().all(-1, keepdim=True)
            out[:, positions] = _grouped_product(weights, v).masked_fill(empty, 0).to(out.dtype)
            if lse is not None:
                lse[:, positions] = log_total.masked_fill(log_total.isneginf(), math.inf).float()


def _grouped_product(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    heads, rows, depth = per_query_head.shape
    return (per_query_head.reshape(len(per_kv_head), -1, depth) @ per_kv_head).view(heads, rows, -1)


def _modified(scores: Tensor, options: Scores, sequence: _Sequence, positions: Tensor, distance: Tensor) -> Tensor:
    keys = scores.shape[-1]
    scores = scores * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.alibi_slopes:
        scores = scores - sequence.entry(options.alibi_slopes)[..., 0].double() * distance.abs()
    if options.bias:
        bias = sequence.rows(options.bias, positions)[..., :keys]
        scores = (scores + bias).masked_fill(bias.isneginf(), -math.inf)
    if options.hidden:
        scores = scores.masked_fill(sequence.rows(options.hidden, positions)[..., :keys] != 0, -math.inf)
    return scores


def _visible(visibility: Visibility, sequence: _Sequence, positions: Tensor, distance: Tensor) -> Tensor:
    visible = (-visibility.left <= distance) & (distance <= visibility.right)
    if visibility.key_ranges:
        first, end = sequence.rows(visibility.key_ranges, positions).split(1, dim=-1)
        key = torch.arange(distance.shape[-1], device=distance.device)
        visible = visible & (first <= key) & (key < end)
    return visible


def _softmax(scores: Tensor, sinks: View | None, sequence: _Sequence) -> tuple[Tensor, Tensor]:
    """The weights of the keys, and the log of the sum that they were divided by."""
    keys = scores.shape[-1]
    if sinks:
        scores = torch.cat([scores, sequence.entry(sinks)[..., 0].expand(*scores.shape[:2], 1)], dim=-1)
    return scores.softmax(-1)[..., :keys], scores.logsumexp(-1, keepdim=True)
