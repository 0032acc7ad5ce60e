"""Attention and its gradients, by sequence, and the merge of attention states. Tensors are (heads, tokens, channels).

S   = options(Q K^T), and -inf where a key is not visible
P   = softmax(S)
out = P V,   lse = log(sum(exp(S)))

A query that sees no key gets an `out` of 0. The columns of S are all the sequence's keys, or each query's listed ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit.backends.reference.cache_write import from_element
from attnkit.backends.reference.programs import evaluate
from attnkit.problem import attention
from attnkit.problem.attention import (
    AttentionGradientProblem,
    AttentionProblem,
    BlockMap,
    Frames,
    MergeProblem,
    Scores,
    Segment,
    Storage,
    Tile,
    Visibility,
)
from attnkit.problem.dropout import kept
from attnkit.problem.lengths import Span, checked_spans, checked_spans_by_head
from attnkit.problem.program import derivative
from attnkit.problem.view import GROUP_CHANNELS, Addressing, Operands, Quantisation, Varies, View

_ROWS_AT_ONCE, _SCORES_AT_ONCE = 256, 1 << 24  # they bound the memory that scores take
_CHAIN = 256  # the most terms that one GEMM sums
_KEY_BLOCK = 128  # matters only to int8 probabilities


def attend(problem: AttentionProblem, operands: Operands, dtype: torch.dtype) -> None:
    """Run attention. If KV heads have lengths of their own, each takes a pass, of which only its rows are kept."""
    storage, passes = problem.storage, checked_spans_by_head(problem, operands)
    heads = storage.q.shape.head // len(passes)
    for kv_head, spans in enumerate(passes):
        queries_before = 0
        for index, (queries, keys) in enumerate(spans):
            sequence = SequenceOperands(problem, operands, dtype, index, queries, keys, queries_before)
            _attend_sequence(problem, sequence, slice(kv_head * heads, (kv_head + 1) * heads))
            queries_before += queries.length


def _attend_sequence(problem: AttentionProblem, sequence: SequenceOperands, heads: slice) -> None:
    storage, integers, queries, keys = problem.storage, problem.integers, sequence.queries, sequence.keys
    out = sequence.result(storage.out)[heads].zero_()
    lse = sequence.result(storage.lse)[heads].fill_(math.inf) if storage.lse else None
    if lse is not None and lse.shape[-1] == 2:
        lse[..., 0], lse[..., 1] = -math.inf, 0
    if queries.length == 0 or keys.length == 0:
        return
    q, k, v = sequence.q(), sequence.k(), sequence.v()
    for positions in sequence.row_blocks():
        columns = sequence.columns(positions)
        scores = columns.dot(q[:, positions], k)
        if integers:
            scores = scores * sequence.per_head(integers.score_scales)
        scores = _masked_scores(scores, problem, sequence, positions, columns)
        probs, row_lse = _softmax(scores, problem.scores.sinks, sequence)
        probs = probs * _dropout_factors(problem, sequence, positions)
        if integers and integers.prob_steps:
            probs = _quantised_probs(scores, sequence.per_head(integers.prob_steps).abs())
        if integers:
            probs = probs * sequence.per_head(integers.value_scales)
        empty = scores.isneginf().all(-1, keepdim=True)
        out[:, positions] = columns.mix(probs, v).masked_fill(empty, 0)[heads].to(out.dtype)
        if lse is not None and lse.shape[-1] == 2:
            lse[:, positions] = _max_and_sum(scores, problem.scores.sinks, sequence)[heads].float()
        elif lse is not None:
            lse[:, positions] = row_lse.masked_fill(row_lse.isneginf(), math.inf)[heads].float()


def differentiate_attention(problem: AttentionGradientProblem, operands: Operands, dtype: torch.dtype) -> None:
    for index, (queries, keys) in enumerate(checked_spans(problem.forward, operands)):
        sequence = SequenceOperands(problem.forward, operands, dtype, index, queries, keys, 0)
        _differentiate_sequence(problem, sequence)


def _differentiate_sequence(problem: AttentionGradientProblem, sequence: SequenceOperands) -> None:
    forward, options = problem.forward, problem.forward.scores
    q, k, v, dout = sequence.q(), sequence.k(), sequence.v(), sequence.result(problem.dout).to(sequence.dtype)
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    finite_k = k.nan_to_num(0, 0, 0)
    for positions in sequence.row_blocks():
        columns = sequence.columns(positions)
        products = columns.dot(q[:, positions], k)
        scores = _masked_scores(products, forward, sequence, positions, columns)
        probs, lse = _softmax(scores, options.sinks, sequence)
        probs, factors = probs.masked_fill(lse.isneginf(), 0), _dropout_factors(forward, sequence, positions)
        dprobs = (columns.dot(dout[:, positions], v) * factors).masked_fill(scores.isneginf(), 0)
        dlse = sequence.result(problem.dlse)[:, positions].masked_fill(lse.isneginf(), 0) if problem.dlse else 0.0
        delta = (probs * dprobs).sum(-1, keepdim=True) - dlse
        dscores = probs * (dprobs - delta)
        _add_option_gradients(problem, sequence, positions, columns, scores, probs, dscores, delta, dlse)
        if mod := options.score_mod:
            backward = derivative(mod.program, [slot for slot, spec in enumerate(problem.dcaptured) if spec])
            inputs = sequence.pairs(positions, columns) | {"score": products * options.scale, "dscore": dscores}
            dscores = evaluate(backward, mod, inputs, sequence.operands, sequence.dtype, problem.dcaptured)
            dscores = dscores.expand_as(probs)
        if options.softcap:
            dscores *= (1 - torch.tanh(products * options.scale / options.softcap).square()).nan_to_num()
        dq[:, positions] = columns.mix(dscores * options.scale, finite_k)
        columns.add_to_keys(dk, dscores * options.scale, q[:, positions])
        columns.add_to_keys(dv, probs * factors, dout[:, positions])
    sequence.store(dq, sequence.queries, problem.dq, problem.dq_rope)
    sequence.store(dk, sequence.keys, problem.dk, problem.dk_rope)
    sequence.store(dv, sequence.keys, problem.dv)


def _add_option_gradients(
    problem: AttentionGradientProblem,
    sequence: SequenceOperands,
    positions: Tensor,
    columns: _Columns,
    scores: Tensor,
    probs: Tensor,
    dscores: Tensor,
    delta: Tensor,
    dlse: Tensor | float,
) -> None:
    sinks, dsinks = problem.forward.scores.sinks, torch.zeros_like(delta)
    if sinks:
        logits = _with_sinks(scores, sinks, sequence)
        dsinks = -delta * logits.softmax(-1)[..., -1:].masked_fill(logits[..., -1:].isneginf(), 0)
    if problem.dsinks:
        sequence.result(problem.dsinks)[:, positions] = dsinks.float()
    if problem.dslopes:  # -sum(ds * reach). As sum(ds) = dlse - dsinks, the mean reach can be taken out first
        reach = sequence.distances(positions, columns).abs()
        origin = (probs * reach).sum(-1, keepdim=True)
        dslopes = (dscores * (origin - reach)).sum(-1, keepdim=True) - origin * (dlse - dsinks)
        sequence.result(problem.dslopes)[:, positions] = dslopes.float()
    if problem.dbias:
        dbias = sequence.entry(problem.dbias).flatten(-2)
        rows = dbias.narrow(1, int(positions[0]), len(positions)) if dbias.shape[1] > 1 else dbias
        columns.add_to_pairs(rows, dscores)


def _masked_scores(
    products: Tensor, problem: AttentionProblem, sequence: SequenceOperands, positions: Tensor, columns: _Columns
) -> Tensor:
    tiles = _tiles(problem.visibility.block_map, sequence, positions)
    scores = _apply_score_options(products, problem.scores, sequence, positions, columns, tiles < Tile.WHOLE)
    scores = scores.masked_fill(tiles == Tile.HIDDEN, -math.inf)
    return scores.where(visible_pairs(problem.visibility, sequence, positions, columns), -math.inf)


def _tiles(blocks: BlockMap | None, sequence: SequenceOperands, positions: Tensor) -> Tensor:
    """Return the `Tile` that each pair lies in. Without a map, the mask decides everywhere."""
    if blocks is None:
        return positions.new_full((), Tile.EDGE)
    keys = torch.arange(sequence.keys.length, device=positions.device)
    return sequence.rows(blocks.tiles, positions // blocks.queries)[..., keys // blocks.keys]


def _dropout_factors(problem: AttentionProblem, sequence: SequenceOperands, positions: Tensor) -> Tensor | float:
    if not (dropout := problem.dropout):
        return 1.0
    seed, heads = dropout.seed.on(sequence.operands), problem.storage.q.shape.head
    mask = kept(dropout.probability, seed, sequence.index, heads, positions, sequence.keys.length)
    return mask.to(sequence.dtype) * dropout.factor


def _grouped(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Pack the rows of the query heads that share a KV head."""
    return per_query_head.reshape(len(per_kv_head), -1, per_query_head.shape[-1])


def _gqa_matmul(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Multiply each query head's matrix by that of its KV head. Sums go in two levels, or float32's would drift."""
    left, right = _grouped(per_query_head, per_kv_head).split(_CHAIN, -1), per_kv_head.split(_CHAIN, -2)
    parts = [a @ b for a, b in zip(left, right, strict=True)]
    return (torch.stack(parts).sum(0) if parts[1:] else parts[0]).view(*per_query_head.shape[:2], -1)


@dataclass(frozen=True)
class _Columns:
    """The keys that a row block's scores stand for: all those of the sequence."""

    key: Tensor
    """Each column's position in the sequence, or -1 for none."""

    def dot(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """Return rows @ tokens^T, as in Q K^T."""
        return _gqa_matmul(rows, tokens.mT)

    def mix(self, scores: Tensor, tokens: Tensor) -> Tensor:
        """Return scores @ tokens, as in P V."""
        return _gqa_matmul(scores, tokens)

    def add_to_keys(self, gradient: Tensor, scores: Tensor, rows: Tensor) -> None:
        """Add scores^T @ rows to a gradient of the sequence's keys or values."""
        gradient += _grouped(scores, gradient).mT @ _grouped(rows, gradient)

    def of(self, pairs: Tensor) -> Tensor:
        """Return these columns of a mask or a bias."""
        return pairs[..., : len(self.key)]

    def add_to_pairs(self, gradient: Tensor, scores: Tensor) -> None:
        columns = self.of(gradient)
        columns += scores.sum_to_size(columns.shape)


@dataclass(frozen=True)
class _ListedColumns(_Columns):
    """The keys of each query's list: `key` is (heads, rows, topk). A query's KV head is multiplied as a head apart."""

    kv_heads: int

    def dot(self, rows: Tensor, tokens: Tensor) -> Tensor:
        return self._swapped(_gqa_matmul(self._swapped(rows), self._gathered(tokens).mT))

    def mix(self, scores: Tensor, tokens: Tensor) -> Tensor:
        return self._swapped(_gqa_matmul(self._swapped(scores), self._gathered(tokens)))

    def add_to_keys(self, gradient: Tensor, scores: Tensor, rows: Tensor) -> None:
        head, lists = self._lists()
        terms = (self._swapped(scores).mT @ self._swapped(rows)).masked_fill(lists[..., None] < 0, 0)
        places = head * gradient.shape[1] + lists.clamp(min=0)
        _add_at(gradient.view(-1, gradient.shape[-1]), places.flatten(), terms.flatten(0, 1))

    def of(self, pairs: Tensor) -> Tensor:
        return pairs.expand(*self.key.shape[:2], -1).gather(-1, self.key.clamp(min=0))

    def add_to_pairs(self, gradient: Tensor, scores: Tensor) -> None:
        heads, rows = (torch.arange(size, device=scores.device) for size in gradient.shape[:2])
        places = (heads[:, None, None] * len(rows) + rows[:, None]) * gradient.shape[2] + self.key.clamp(min=0)
        sums = scores.new_zeros(gradient.numel())
        _add_at(sums, places.flatten(), scores.flatten())
        gradient += sums.view(gradient.shape)

    def _lists(self) -> tuple[Tensor, Tensor]:
        """Return the KV head and the keys of each list."""
        lists = self.key[:: len(self.key) // self.kv_heads].flatten(0, 1)
        return torch.arange(len(lists), device=lists.device)[:, None] // self.key.shape[1], lists

    def _gathered(self, tokens: Tensor) -> Tensor:
        head, lists = self._lists()
        return tokens[head, lists].masked_fill(lists[..., None] < 0, 0)

    def _swapped(self, x: Tensor) -> Tensor:
        """Turn (KV heads * group, rows, n) into (KV heads * rows, group, n), or back."""
        return x.unflatten(0, (self.kv_heads, -1)).transpose(1, 2).flatten(0, 1)


def _add_at(target: Tensor, places: Tensor, terms: Tensor) -> None:
    """Add terms whose places may repeat, by the operator that is deterministic on the device."""
    if target.is_cpu:
        target.index_add_(0, places, terms)
    else:
        target.index_put_((places,), terms, accumulate=True)


def _apply_score_options(
    scores: Tensor, options: Scores, sequence: SequenceOperands, positions: Tensor, columns: _Columns, edges: Tensor
) -> Tensor:
    """Apply each option that is set, in the order of the fields of `Scores`. The tests hold every backend to this."""
    distance = sequence.distances(positions, columns)
    for field in fields(Scores):
        option = getattr(options, field.name)
        match field.name:
            case "scale":
                scores = scores * option
            case name if not option or name == "sinks":  # sinks are further scores, which `_softmax` adds
                pass
            case "factors":
                scores = scores * sequence.rows(option, positions)
            case "score_mod":
                inputs = sequence.pairs(positions, columns) | {"score": scores}
                scores = evaluate(option.program, option, inputs, sequence.operands, scores.dtype).expand_as(scores)
            case "mask_mod":
                inputs = sequence.pairs(positions, columns)
                seen = evaluate(option.program, option, inputs, sequence.operands, scores.dtype)
                scores = scores.masked_fill(~seen & edges, -math.inf)
            case "clamp":
                scores = scores.clamp(*option)
            case "softcap":
                scores = option * torch.tanh(scores / option)
            case "alibi":
                reach = distance.abs().to(scores.dtype)
                reach = reach.sqrt() if option.root else reach
                scores = scores + option.sign * sequence.per_head(option.slopes) * reach
            case "distance_bias":
                scores = _add_bias(scores, sequence.entry(option).flatten(1)[:, (-distance).clamp(min=0)])
            case "bias":
                scores = _add_bias(scores, columns.of(sequence.rows(option, positions)))
            case "hidden":
                scores = scores.masked_fill((columns.of(sequence.rows(option, positions)) != 0) & edges, -math.inf)
            case name:
                raise NotImplementedError(f"the reference backend has no formula for the score option {name}")
    return scores


def _add_bias(scores: Tensor, bias: Tensor) -> Tensor:
    """Add a bias, of which -inf hides a key even if its score is NaN."""
    return (scores + bias.to(scores.dtype)).masked_fill(bias.isneginf(), -math.inf)


def visible_pairs(visibility: Visibility, sequence: SequenceOperands, positions: Tensor, columns: _Columns) -> Tensor:
    """Tell which keys each query sees."""
    key, distance = columns.key, sequence.distances(positions, columns)
    visible = (key >= 0) & (-visibility.left <= distance) & (distance <= visibility.right)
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


def _softmax(scores: Tensor, sinks: View | None, sequence: SequenceOperands) -> tuple[Tensor, Tensor]:
    """Return the keys' probabilities and the lse."""
    logits = _with_sinks(scores, sinks, sequence) if sinks else scores
    return logits.softmax(-1)[..., : scores.shape[-1]], logits.logsumexp(-1, keepdim=True)


def _max_and_sum(scores: Tensor, sinks: View | None, sequence: SequenceOperands) -> Tensor:
    logits = _with_sinks(scores, sinks, sequence) if sinks else scores
    row_max = logits.amax(-1, keepdim=True)
    row_sum = (logits - row_max).exp().sum(-1, keepdim=True).masked_fill(row_max.isneginf(), 0)
    return torch.cat([row_max, row_sum], -1)


def _with_sinks(scores: Tensor, sinks: View, sequence: SequenceOperands) -> Tensor:
    """A sink is one more score, which has no value."""
    return torch.cat([scores, sequence.per_head(sinks).expand(*scores.shape[:2], 1)], dim=-1)


def _quantised_probs(scores: Tensor, step: Tensor) -> Tensor:
    """Round exp(score - running maximum) to multiples of `step`, as an online softmax in int8 would."""
    keys = scores.shape[-1]
    blocks = pad(scores, (0, -keys % _KEY_BLOCK), value=-math.inf).unflatten(-1, (-1, _KEY_BLOCK))
    running_max = blocks.amax(-1).cummax(-1).values.repeat_interleave(_KEY_BLOCK, -1)[..., :keys]
    quantised = ((scores - running_max).exp() / step).round().clamp(max=attention.LARGEST_PROB)
    row_sum = (scores - running_max[..., -1:]).exp().sum(-1, keepdim=True)
    return (quantised * step * (running_max - running_max[..., -1:]).exp() / row_sum).masked_fill(scores.isneginf(), 0)


@dataclass(frozen=True)
class SequenceOperands:
    """The part of each operand that belongs to one sequence, gathered and dequantised."""

    problem: AttentionProblem
    operands: Operands
    dtype: torch.dtype
    index: int
    queries: Span
    keys: Span
    queries_before: int

    @property
    def storage(self) -> Storage:
        return self.problem.storage

    def entry(self, view: View) -> Tensor:
        return view.on(self.operands)[self.index if view.shape.outer > 1 else 0]

    def row_blocks(self) -> tuple[Tensor, ...]:
        """Return the queries' positions, a block at a time; none if there are no scores."""
        q, scores_per_row = self.storage.q.on(self.operands), self.storage.q.shape.head * self.keys.length
        if (lists := self.problem.visibility.key_indices) and scores_per_row:  # the gathered keys count too
            gathered = self.storage.k.shape.head * max(self.storage.key_channels, self.storage.v.channels)
            scores_per_row = (self.storage.q.shape.head + gathered) * max(lists.channels, 1)
        if not (self.queries.length and scores_per_row):
            return ()
        rows = min(max(_SCORES_AT_ONCE // scores_per_row, 1), _ROWS_AT_ONCE)
        return torch.arange(self.queries.length, device=q.device).split(rows)

    def per_head(self, view: View) -> Tensor:
        return self.entry(view)[..., 0].to(self.dtype)

    def rows(self, view: View, positions: Tensor) -> Tensor:
        """Return the rows for these queries, of a tensor that has one for each."""
        entry = self.entry(view).flatten(-2)
        first = {Addressing.PACKED: self.queries_before, Addressing.DIAGONAL: self.keys.length - self.queries.length}
        return entry[:, first.get(view.addressing, 0) + positions] if view.shape.token > 1 else entry

    def result(self, view: View) -> Tensor:
        return self.entry(view)[:, self.queries.start : self.queries.start + self.queries.capacity, 0]

    def store(self, tokens: Tensor, span: Span, *parts: View | None) -> None:
        """Write the tokens in use, whose channels are those of one view after another."""
        views = [view for view in parts if view]
        for view, part in zip(views, tokens.split([view.channels for view in views], -1), strict=True):
            self.entry(view)[:, span.start : span.start + span.length, 0] = part

    def columns(self, positions: Tensor) -> _Columns:
        if not (view := self.problem.visibility.key_indices):
            return _Columns(torch.arange(self.keys.length, device=positions.device))
        lists = self.result(view)[:, positions].long()
        lists = lists if view.channels else pad(lists, (0, 1), value=attention.END_OF_LIST)
        lists = lists.masked_fill((lists == attention.END_OF_LIST).cumsum(-1) > 0, -1)
        by_head = lists[:, None].expand(-1, self.storage.q.shape.head // len(lists), -1, -1).flatten(0, 1)
        return _ListedColumns(by_head, self.storage.k.shape.head)

    def distances(self, positions: Tensor, columns: _Columns) -> Tensor:
        """Return how far each key lies after each query's diagonal."""
        diagonal = positions + self.keys.length - self.queries.length
        return columns.key - diagonal[:, None]

    def pairs(self, positions: Tensor, columns: _Columns) -> dict[str, Tensor]:
        """Return the positions that a program takes."""
        heads = torch.arange(self.storage.q.shape.head, device=positions.device)[:, None, None]
        return {
            "sequence": heads.new_full((), self.index),
            "head": heads,
            "query": positions[:, None],
            "key": columns.key,
        }

    def q(self) -> Tensor:
        storage = self.storage
        return self._tokens(storage.q, self.queries, storage.q_scales, storage.q_rope)

    def k(self) -> Tensor:
        storage = self.storage
        return torch.cat(
            [self._tokens(k, span, storage.k_scales, storage.k_rope) for (k, _), span in self._segments()], 1
        )

    def v(self) -> Tensor:
        return torch.cat([self._tokens(v, span, self.storage.v_scales) for (_, v), span in self._segments()], 1)

    def _segments(self) -> list[tuple[Segment, Span]]:
        """List where the keys are: in any shared prefix, and then in the sequence's own storage."""
        storage, prefixes = self.storage, self.storage.prefixes
        own = storage.listed[self.index] if storage.listed else Segment(storage.k, storage.v)
        if prefixes is None or (chosen := int(self.entry(prefixes.chosen))) < 0:
            return [(own, self.keys)]
        shared = int(prefixes.lengths.on(self.operands)[chosen])
        rest = self.keys._replace(length=self.keys.length - shared)
        return [(prefixes.segments[chosen], Span(0, shared, shared)), (own, rest)]

    def _tokens(self, view: View, span: Span, scales: Quantisation | None, rope: View | None = None) -> Tensor:
        tokens = self._stored(view, span)
        if scales:
            offset = self._scale(scales.offset, scales, span) if scales.offset else 0
            tokens = (tokens + offset) * self._scale(scales.scale, scales, span)
        return torch.cat([tokens, self._stored(rope, span)], dim=-1) if rope else tokens

    def _stored(self, view: View, span: Span, tokens_per_entry: int = 1) -> Tensor:
        stored = view.on(self.operands)
        tensor = stored.view(torch.int8) if stored.itemsize == 1 else stored  # PyTorch 2.6 cannot index float8
        positions = torch.arange(span.length, device=tensor.device)
        if view.addressing is Addressing.PAGED:
            assert self.storage.block_table is not None
            pages = self.entry(self.storage.block_table).flatten()[positions // view.shape.token].long()
            tokens = tensor[pages, :, positions % view.shape.token].transpose(0, 1)
        else:
            tokens = self.entry(view).view(tensor.dtype)[:, (span.start + positions) // tokens_per_entry]
        return from_element(tokens.view(stored.dtype).flatten(-2), view.element, self.dtype)

    def _scale(self, view: View, scales: Quantisation, span: Span) -> Tensor:
        """Return a scale or an offset, ready to broadcast over the span's tokens."""
        if scales.varies is Varies.BY_CHANNEL:
            return self.entry(view).flatten(-2).to(self.dtype)
        by_token = self._stored(view, span, scales.tokens_per_scale)
        return by_token.repeat_interleave(GROUP_CHANNELS, -1) if scales.varies is Varies.BY_GROUP else by_token


def merge_states(problem: MergeProblem, operands: Operands, dtype: torch.dtype) -> None:
    """Merge partial results: out = sum(softmax(lse) * out) and lse = log(sum(exp(lse))), over the partials."""
    outs = torch.stack([partial.out.on(operands).to(dtype) for partial in problem.partials])
    lses = torch.stack([partial.lse.on(operands).to(dtype) for partial in problem.partials])
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -math.inf)
    problem.result.out.on(operands).copy_((lses.softmax(0) * outs).masked_fill(empty, 0).sum(0))
    problem.result.lse.on(operands).copy_(lses.logsumexp(0).masked_fill(empty.all(0), math.inf))
