"""The part of each operand that belongs to one sequence. Tensors are (heads, tokens, channels)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnkit.backends.reference.codes import decoded
from attnkit.problem.attention import Segment, Storage
from attnkit.problem.lengths import Span
from attnkit.problem.view import GROUP_CHANNELS, Addressing, Operands, Quantisation, Varies, View


@dataclass(frozen=True)
class Sequence:
    storage: Storage
    operands: Operands
    index: int
    queries: Span
    keys: Span
    queries_before: int

    def entry(self, view: View) -> Tensor:
        return view.on(self.operands)[self.index if view.shape.outer > 1 else 0]

    def per_head(self, view: View) -> Tensor:
        return self.entry(view)[..., 0].double()

    def rows(self, view: View, positions: Tensor) -> Tensor:
        """Of a tensor that has a row for each query."""
        entry = self.entry(view).flatten(-2)
        first = {Addressing.PACKED: self.queries_before, Addressing.DIAGONAL: self.keys.length - self.queries.length}
        return entry[:, first.get(view.addressing, 0) + positions] if view.shape.token > 1 else entry

    def result(self, view: View) -> Tensor:
        return self.entry(view)[:, self.queries.start : self.queries.start + self.queries.capacity, 0]

    def q(self) -> Tensor:
        storage = self.storage
        return self._tokens(storage.q, self.queries, storage.q_scales, storage.q_rope)

    def k(self) -> Tensor:
        storage = self.storage
        return torch.cat([self._tokens(k, span, storage.k_scales, storage.k_rope) for (k, _), span in self._runs()], 1)

    def v(self) -> Tensor:
        return torch.cat([self._tokens(v, span, self.storage.v_scales) for (_, v), span in self._runs()], 1)

    def _runs(self) -> list[tuple[Segment, Span]]:
        """Where the keys are: any shared prefix, and then the sequence's own."""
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
        return decoded(tokens.view(stored.dtype).flatten(-2), view.element)

    def _scale(self, view: View, scales: Quantisation, span: Span) -> Tensor:
        """A scale or an offset, ready to broadcast."""
        if scales.varies is Varies.BY_CHANNEL:
            return self.entry(view).flatten(-2).double()
        by_token = self._stored(view, span, scales.tokens_per_scale)
        return by_token.repeat_interleave(GROUP_CHANNELS, -1) if scales.varies is Varies.BY_GROUP else by_token
