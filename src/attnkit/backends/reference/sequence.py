"""One sequence of an `AttentionProblem`: its tokens from any storage, and the keys that each of its queries sees.

Attention and the indexer share it. Tensors are (heads, tokens, channels).
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit.backends.reference.elements import from_element
from attnkit.problem import attention
from attnkit.problem.attention import AttentionProblem, Frames, Segment, Storage, Visibility
from attnkit.problem.lengths import Span
from attnkit.problem.view import GROUP_CHANNELS, Addressing, Operands, Quantisation, Varies, View

_ROWS_AT_ONCE, _SCORES_AT_ONCE = 256, 1 << 24  # they bound the memory that scores take
_CHAIN = 256  # the most terms that one GEMM sums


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

    def columns(self, positions: Tensor) -> Columns:
        if not (view := self.problem.visibility.key_indices):
            return Columns(torch.arange(self.keys.length, device=positions.device))
        lists = self.result(view)[:, positions].long()
        lists = lists if view.channels else pad(lists, (0, 1), value=attention.END_OF_LIST)
        lists = lists.masked_fill((lists == attention.END_OF_LIST).cumsum(-1) > 0, -1)
        by_head = lists[:, None].expand(-1, self.storage.q.shape.head // len(lists), -1, -1).flatten(0, 1)
        return _ListedColumns(by_head, self.storage.k.shape.head)

    def distances(self, positions: Tensor, columns: Columns) -> Tensor:
        """Return how far each key lies after each query's diagonal."""
        diagonal = positions + self.keys.length - self.queries.length
        return columns.key - diagonal[:, None]

    def pairs(self, positions: Tensor, columns: Columns) -> dict[str, Tensor]:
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


def visible_pairs(visibility: Visibility, sequence: SequenceOperands, positions: Tensor, columns: Columns) -> Tensor:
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


@dataclass(frozen=True)
class Columns:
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
class _ListedColumns(Columns):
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


def _grouped(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Pack the rows of the query heads that share a KV head."""
    return per_query_head.reshape(len(per_kv_head), -1, per_query_head.shape[-1])


def _gqa_matmul(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Multiply each query head's matrix by that of its KV head. Sums go in two levels, or float32's would drift."""
    left, right = _grouped(per_query_head, per_kv_head).split(_CHAIN, -1), per_kv_head.split(_CHAIN, -2)
    parts = [a @ b for a, b in zip(left, right, strict=True)]
    return (torch.stack(parts).sum(0) if parts[1:] else parts[0]).view(*per_query_head.shape[:2], -1)
