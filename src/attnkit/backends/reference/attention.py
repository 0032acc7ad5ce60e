"""Attention, one sequence at a time. Tensors are (heads, tokens, channels)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit.backends.reference.sequence import Sequence
from attnkit.problem.attention import LARGEST_PROB, AttentionProblem, Frames, Scores, Visibility
from attnkit.problem.lengths import checked_spans_by_head
from attnkit.problem.view import Operands, View

_ROWS_AT_ONCE = 256  # bounds the memory that scores take
_WEIGHT_BLOCK = 128


def attend(problem: AttentionProblem, operands: Operands) -> None:
    """If KV heads have lengths of their own, each length takes a pass, of which only that head's rows are kept."""
    storage, passes = problem.storage, checked_spans_by_head(problem, operands)
    heads = storage.q.shape.head // len(passes)
    for turn, spans in enumerate(passes):
        queries_before = 0
        for index, (queries, keys) in enumerate(spans):
            sequence = Sequence(storage, operands, index, queries, keys, queries_before)
            _attend_sequence(problem, sequence, slice(turn * heads, (turn + 1) * heads))
            queries_before += queries.length


def _attend_sequence(problem: AttentionProblem, sequence: Sequence, kept: slice) -> None:
    storage, integers, queries, keys = problem.storage, problem.integers, sequence.queries, sequence.keys
    out = sequence.result(storage.out)[kept].zero_()
    lse = sequence.result(storage.lse)[kept].fill_(math.inf) if storage.lse else None
    if queries.length == 0 or keys.length == 0:
        return
    q, k, v = sequence.q(), sequence.k(), sequence.v()
    for positions in torch.arange(queries.length, device=q.device).split(_ROWS_AT_ONCE):
        diagonal = positions + keys.length - queries.length
        distance = torch.arange(keys.length, device=q.device) - diagonal[:, None]
        scores = _grouped_product(q[:, positions], k.mT)
        if integers:
            scores = scores * sequence.per_head(integers.score_scales)
        scores = _modified(scores, problem.scores, sequence, positions, distance)
        scores = scores.where(_visible(problem.visibility, sequence, positions, distance), -math.inf)
        weights, log_total = _softmax(scores, problem.scores.sinks, sequence)
        if integers and integers.prob_steps:
            weights = _rounded_weights(scores, sequence.per_head(integers.prob_steps).abs())
        if integers:
            weights = weights * sequence.per_head(integers.value_scales)
        empty = scores.isneginf().all(-1, keepdim=True)
        out[:, positions] = _grouped_product(weights, v).masked_fill(empty, 0)[kept].to(out.dtype)
        if lse is not None:
            lse[:, positions] = log_total.masked_fill(log_total.isneginf(), math.inf)[kept].float()


def _grouped_product(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    heads, rows, depth = per_query_head.shape
    return (per_query_head.reshape(len(per_kv_head), -1, depth) @ per_kv_head).view(heads, rows, -1)


def _modified(scores: Tensor, options: Scores, sequence: Sequence, positions: Tensor, distance: Tensor) -> Tensor:
    keys = scores.shape[-1]
    scores = scores * options.scale
    if options.factors:
        scores = scores * sequence.rows(options.factors, positions)
    if options.clamp:
        scores = scores.clamp(*options.clamp)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if alibi := options.alibi:
        reach = distance.abs().double()
        scores = scores + alibi.sign * sequence.per_head(alibi.slopes) * (reach.sqrt() if alibi.root else reach)
    if options.distance_bias:
        scores = _biased(scores, sequence.entry(options.distance_bias).flatten(1)[:, (-distance).clamp(min=0)])
    if options.bias:
        scores = _biased(scores, sequence.rows(options.bias, positions)[..., :keys])
    if options.hidden:
        scores = scores.masked_fill(sequence.rows(options.hidden, positions)[..., :keys] != 0, -math.inf)
    return scores


def _biased(scores: Tensor, bias: Tensor) -> Tensor:
    return (scores + bias).masked_fill(bias.isneginf(), -math.inf)


def _visible(visibility: Visibility, sequence: Sequence, positions: Tensor, distance: Tensor) -> Tensor:
    visible = (-visibility.left <= distance) & (distance <= visibility.right)
    key = torch.arange(distance.shape[-1], device=distance.device)
    if visibility.key_ranges:
        first, end = sequence.rows(visibility.key_ranges, positions).split(1, dim=-1)
        visible = visible & (first <= key) & (key < end)
    if visibility.frames:
        visible = visible & _visible_in_frames(visibility.frames, positions[:, None], key)
    return visible


def _visible_in_frames(frames: Frames, query: Tensor, key: Tensor) -> Tensor:
    tiles_apart = key % frames.length // frames.tile - query % frames.length // frames.tile
    near = (-frames.before <= tiles_apart) & (tiles_apart <= frames.after)
    return near | (query >= frames.query_frames * frames.length) | (key >= frames.key_frames * frames.length)


def _softmax(scores: Tensor, sinks: View | None, sequence: Sequence) -> tuple[Tensor, Tensor]:
    """The weights of the keys, and the log of the sum that they were divided by."""
    keys = scores.shape[-1]
    if sinks:
        scores = torch.cat([scores, sequence.per_head(sinks).expand(*scores.shape[:2], 1)], dim=-1)
    return scores.softmax(-1)[..., :keys], scores.logsumexp(-1, keepdim=True)


def _rounded_weights(scores: Tensor, step: Tensor) -> Tensor:
    """Each is rounded against the peak of the blocks up to its own."""
    keys = scores.shape[-1]
    blocks = pad(scores, (0, -keys % _WEIGHT_BLOCK), value=-math.inf).unflatten(-1, (-1, _WEIGHT_BLOCK))
    peak = blocks.amax(-1).cummax(-1).values.repeat_interleave(_WEIGHT_BLOCK, -1)[..., :keys]
    codes = ((scores - peak).exp() / step).round().clamp(max=LARGEST_PROB)
    total = (scores - peak[..., -1:]).exp().sum(-1, keepdim=True)
    return (codes * step * (peak - peak[..., -1:]).exp() / total).masked_fill(scores.isneginf(), 0)
