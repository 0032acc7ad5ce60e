"""The workloads of `flex_attention`: the usual patterns, with the same functions and `BlockMask` for each library."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from attnkit.bench.workloads import Forms, TimedCall
from attnkit.bench.workloads.attention import AttentionInputs, AttentionWorkload
from attnkit.bench.workloads.masks import document_of
from attnkit.samples import dtype_name, heads_first, spaced

Pattern = Literal["documents", "prefix LM", "sliding window", "neighbourhood", "ALiBi", "softcap", "relative table"]
_WINDOW, _REACH, _CAP, _SAMPLED_ROWS = 256, 6, 30.0, 24


@dataclass(frozen=True)
class FlexWorkload(AttentionWorkload):
    """Every pattern is causal, but for the neighbourhood and the table. Decode has the last query."""

    pattern: Pattern = "documents"

    family = "flex_attention"

    @property
    def description(self) -> str:
        return f"{self.pattern}, {super().description.removeprefix('non-causal, ')}, {dtype_name(self.dtype)}"

    @property
    def flops(self) -> int:
        keys = self.keys[0]
        pairs = int(self.visible_pairs(torch.arange(keys - self.queries[0], keys), keys).sum())
        return 4 * pairs * self.batch * self.heads * self.head_size

    def mask_mod(self) -> Callable[..., Tensor] | None:
        tokens = self.keys[0]
        document, prefix, side = document_of(tokens), tokens // 4, math.isqrt(tokens)
        masks = {
            "documents": lambda b, h, i, j: (document[i] == document[j]) & (i >= j),
            "prefix LM": lambda b, h, i, j: (j < prefix) | (i >= j),
            "sliding window": lambda b, h, i, j: (i >= j) & (i - j < _WINDOW),
            "neighbourhood": lambda b, h, i, j: (
                ((i // side - j // side).abs() <= _REACH) & ((i % side - j % side).abs() <= _REACH)
            ),
            "relative table": None,
        }
        return None if self.decode else masks.get(self.pattern, lambda b, h, i, j: i >= j)

    def score_mod(self) -> Callable[..., Tensor] | None:
        last, first = self.keys[0] - 1, self.keys[0] - self.queries[0]
        slopes = torch.exp2(-8 * torch.arange(1, self.heads + 1) / self.heads)
        table = torch.randn(self.heads, 2 * last + 1, generator=torch.Generator().manual_seed(0))
        mods = {
            "ALiBi": lambda score, b, h, i, j: score + slopes[h] * (j - (i + first)),
            "softcap": lambda score, b, h, i, j: _CAP * torch.tanh(score / _CAP),
            "relative table": lambda score, b, h, i, j: score + table[h, i - j + last],
        }
        return mods.get(self.pattern)

    def visible_pairs(self, positions: Tensor, keys: int) -> Tensor:
        if mask_mod := self.mask_mod():
            return mask_mod(0, 0, positions[:, None], torch.arange(keys))
        return torch.ones(len(positions), keys, dtype=torch.bool)

    def exact_rows(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, group = torch.tensor(spaced(len(q), _SAMPLED_ROWS)), self.heads // self.kv_heads
        scores = torch.einsum("ind,jnd->nij", q[rows], k.repeat_interleave(group, 1)) * self.scale
        if score_mod := self.score_mod():
            scores = score_mod(scores, 0, torch.arange(self.heads)[:, None, None], rows[:, None], torch.arange(len(k)))
        probs = scores.where(self.visible_pairs(rows, len(k)), -math.inf).softmax(-1)
        return torch.einsum("nij,jnd->ind", probs, v.repeat_interleave(group, 1))

    def forms(self, name: str, flex_attention: Callable[..., Any]) -> Forms:
        """The block mask is made outside the timing, as a model makes it once for all its layers."""
        from torch.nn.attention.flex_attention import create_block_mask

        def form(inputs: AttentionInputs) -> TimedCall:
            mask_mod, lengths = self.mask_mod(), (self.queries[0], self.keys[0])
            blocks = create_block_mask(mask_mod, None, None, *lengths, device="cpu") if mask_mod else None
            tensors = [heads_first(self.batched(tokens)) for tokens in inputs]
            run = partial(flex_attention, *tensors, self.score_mod(), blocks, enable_gqa=self.heads > self.kv_heads)
            return TimedCall(run, lambda out: out.transpose(1, 2))

        return {name: form}
