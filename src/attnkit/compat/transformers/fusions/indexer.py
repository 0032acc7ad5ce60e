"""The indexers of sparse models, on `lightning_indexer`, which never holds the scores of all heads or all queries.

    score[i, j] = sum over h of weights[i, h] * relu(q[i, h] . k[j])

Key j stands for a *group* of real tokens: one in DeepSeek-V3.2, and a few that were pooled in Qwen 4, GLM-5 and
DeepSeek-V4. The mask holds `counts`, the running totals of real tokens, which jump where a packed text begins.
"""

import functools
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnkit.compat.transformers import fallback
from attnkit.compat.transformers.cache import lengthen_indexer_keys
from attnkit.compat.transformers.fusions.module import Arguments, Fused, Run, is_unobserved
from attnkit.compat.transformers.fusions.recognition import Code, code_of, find_original
from attnkit.ops.lightning_indexer import lightning_indexer

_SCORES_AT_ONCE = 1 << 22  # bounds the memory that `_break_ties` takes
SCORERS = {"deepseek_v4.DeepseekV4IndexerScorer": (0x765BF8B4, 0x096CA594)}
"""Modules that an indexer asks for its scores, with the checksums of their code."""


class _Budget(NamedTuple):
    tokens: int
    group_size: int = 1
    keeps_tail: bool = False
    """Whether a query also sees the tokens of its own group, while that is incomplete."""
    lists_groups: bool = False
    """Whether attention reads the pooled groups themselves, and not their tokens."""


class Indexer(Fused):
    """The part that all indexers share: from queries, keys and weights to each query's places in the KV cache."""

    _part = "fused indexer"
    _helps_autograd = True
    _least_recorded = 1  # checkpointing runs a layer with and without autograd, and must get the same keys

    def _takes(self, x: Tensor, arguments: Arguments) -> bool:
        required = (name for name in self._stock_code.parameters[1:] if name != "cache")
        return all(arguments.get(name) is not None for name in required)

    def _bind(self) -> Run:
        return self._select

    @abstractmethod
    def _project(
        self, x: Tensor, attention_mask: Tensor, cache: Any = None, **arguments: Any
    ) -> tuple[Tensor, Tensor, Tensor, _Budget]:
        """Update the cache. Return q, (B, S, H, D), all keys, (B, n, D), and the float32 weights, (B, S, H)."""

    def _stock(self, name: str) -> Any:
        """Return a function that the stock `forward` calls."""
        return self._stock_code.found[self._stock_code.names.index(name)]

    def _select(self, x: Tensor, arguments: Arguments) -> Tensor:
        q, k, weights, (budget, size, keeps_tail, lists_groups) = self._project(x, **arguments)
        totals = torch.atleast_2d(arguments["attention_mask"])
        counts = totals[:, -(x.shape[1] + 1) :, None]
        steps = counts.diff(dim=1)
        seen = counts[:, 1:].masked_fill(steps == 0, 0)
        text_starts = torch.where(steps > 1, seen - 1, 0).cummax(dim=1).values
        ranges = torch.cat([text_starts, seen], dim=-1) // size

        ranks = self._best(q.detach(), k.detach(), weights.detach(), ranges, budget // size)
        if lists_groups:
            return ranks
        if size > 1:
            offsets = torch.arange(size)
            ranks = (ranks[..., None] * size + offsets).flatten(-2).clamp_min(-1)
        ranks = functional.pad(ranks, (0, budget - ranks.shape[-1]), value=-1)
        if size > 1 and keeps_tail:
            tail = ranges[..., 1:] * size + offsets[:-1]
            ranks = torch.cat([ranks, tail.masked_fill(tail >= seen, -1)], dim=-1)
        return _places(ranks, totals, (k.shape[1] + 1) * size)

    def _best(self, q: Tensor, k: Tensor, weights: Tensor, ranges: Tensor, count: int) -> Tensor:
        """Return the best `count` keys in each query's range, or all if there are no more, filled up with -1."""
        if k.shape[1] <= count or not count:
            keys = ranges[..., :1] + torch.arange(min(count, k.shape[1]))
            return keys.masked_fill(keys >= ranges[..., 1:], -1)
        q, k = (q, k) if q.dtype == k.dtype else (q.float(), k.float())
        try:
            found = lightning_indexer(q, k[:, :, None], weights, topk=count + 1, key_ranges=ranges, return_scores=True)
            keys, scores = found[0][:, :, 0, :count].long(), found[1][:, :, 0]
            is_open = (scores[..., -1] == scores[..., -2]) & (found[0][:, :, 0, -1] >= 0)
        except fallback.REFUSALS as refusal:
            fallback.warn(self, str(refusal))
            keys, is_open = ranges.new_empty(*q.shape[:2], count), ranges.new_ones(q.shape[:2], dtype=torch.bool)
        if is_open.any():
            for sequence in zip(keys, is_open, q, k, weights, ranges, strict=True):
                _break_ties(*sequence)
        return keys


def _break_ties(keys: Tensor, is_open: Tensor, q: Tensor, k: Tensor, weights: Tensor, ranges: Tensor) -> None:
    """Choose the keys of a sequence's open rows as the stock code does.

    With few heads, relu leaves many scores at exactly 0, and `torch.topk` follows no rule among equals.
    """
    columns, k = torch.arange(len(k)), k.float()
    for rows in is_open.nonzero()[:, 0].split(max(1, _SCORES_AT_ONCE // (q.shape[1] * len(k)))):
        scores = (weights[rows, None] @ (q[rows].float() @ k.T).relu_())[:, 0]
        hidden = (columns < ranges[rows, :1]) | (columns >= ranges[rows, 1:])
        best, chosen = scores.masked_fill_(hidden, -torch.inf).topk(keys.shape[-1])
        keys[rows] = chosen.masked_fill(best == -torch.inf, -1)


def _places(ranks: Tensor, totals: Tensor, end: int) -> Tensor:
    """Turn ranks below `end` among the real tokens into places in the KV cache. -1 stays."""
    wanted = ranks.flatten(1)
    if wanted.shape[1] <= end:
        places = torch.searchsorted(totals, wanted.contiguous(), right=True, out_int32=True)
    else:  # each rank occurs many times, so it is looked for once
        every = torch.arange(-1, end).repeat(len(totals), 1)
        places = torch.searchsorted(totals, every, right=True, out_int32=True).gather(1, wanted + 1)
    return places.add_(int(totals[0, 0]) - 1).view_as(ranks)  # a static cache's totals start below 0


def _weights_of(indexer: Any, x: Tensor) -> Tensor:
    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)).float()
    return weights * (indexer.n_heads**-0.5 * indexer.softmax_scale)


class DeepseekIndexer(Indexer):
    _rope: ClassVar[str] = "apply_rotary_pos_emb"
    _rotates_last: ClassVar[bool] = False

    @torch.no_grad()
    def _project(
        self: Any, x: Tensor, attention_mask: Tensor, cache: Any = None, **arguments: Any
    ) -> tuple[Tensor, Tensor, Tensor, _Budget]:
        q, k = self._queries_and_keys(x, **arguments)
        k = self._stock("prepare_indexer_keys")(k.squeeze(2), attention_mask)
        if cache is not None:
            lengthen_indexer_keys(cache, self.layer_idx, attention_mask.shape[-1] - 1)
            k = cache.update_compressed_states(k, self.layer_idx, attention_mask, x.shape[1])
        return q, k, _weights_of(self, x), _Budget(self.index_topk)

    def _queries_and_keys(self: Any, x: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
        q = self.wq_b(arguments["q_resid"]).unflatten(-1, (self.n_heads, self.head_dim))
        return self._rotated(q, self._keys(x).unsqueeze(2), *arguments["position_embeddings"])

    def _keys(self: Any, x: Tensor) -> Tensor:
        return self.k_norm(self.wk(x))

    def _rotated(self: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        width, part = self.qk_rope_head_dim, int(self._rotates_last)
        sizes = [self.head_dim - width, width] if part else [width, self.head_dim - width]
        q_parts, k_parts = list(q.split(sizes, dim=-1)), list(k.split(sizes, dim=-1))
        q_parts[part], k_parts[part] = self._stock(self._rope)(q_parts[part], k_parts[part], cos, sin, unsqueeze_dim=2)
        return torch.cat(q_parts, dim=-1), torch.cat(k_parts, dim=-1)


class GlmIndexer(DeepseekIndexer):
    _rope = "apply_rotary_pos_emb_interleave"


class HyIndexer(GlmIndexer):
    _rotates_last = True

    def _keys(self: Any, x: Tensor) -> Tensor:
        return self.k_norm(self.wk(x).to(self.k_norm.weight.dtype)).to(x.dtype)


class MistralIndexer(GlmIndexer):
    def _queries_and_keys(self: Any, x: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
        q = self.wq_b(self.q_input_norm(x)).unflatten(-1, (self.n_heads, self.head_dim))
        q, k = self.softmax_scaling(q, arguments["position_ids"], head_dim_first=False), self._keys(x).unsqueeze(2)
        return self._rotated(q, k, *arguments["position_embeddings"]) if self.use_rope else (q, k)


class PoolingIndexer(Indexer):
    """An indexer whose keys are pooled from groups of tokens."""

    @abstractmethod
    def _pool(self, groups: Tensor) -> Tensor:
        """Turn (B, n, group size, channels) into keys, (B, n, D)."""

    def _pooled_keys(self: Any, states: Tensor, mask: Tensor, cache: Any, size: int) -> Tensor:
        tail = None if cache is None else cache.get_compression_tail(self.layer_idx)
        groups, tail = self._stock("prepare_compression_groups")(states, mask, group_size=size, tail=tail)
        if cache is None:
            return self._pool(groups)
        lengthen_indexer_keys(cache, self.layer_idx, (mask.shape[-1] + size - 2) // size)
        pooling = {"group_size": size, "tail": tail, "groups": groups}
        return cache.update_compressed_states(self._pool(groups), self.layer_idx, mask, states.shape[1], **pooling)


class Glm5Indexer(PoolingIndexer):
    @torch.no_grad()
    def _project(
        self: Any, x: Tensor, attention_mask: Tensor, cache: Any = None, **arguments: Any
    ) -> tuple[Tensor, Tensor, Tensor, _Budget]:
        q = self.wq_b(arguments["q_resid"]).unflatten(-1, (self.n_heads, self.head_dim))
        states = torch.cat([self.k_norm(self.wk(x)), functional.linear(x, self.index_kpool_compress_gate)], dim=-1)
        budget = _Budget(self.index_topk, self.index_kpool, self.index_kpool_always_select_tail)
        return q, self._pooled_keys(states, attention_mask, cache, self.index_kpool), _weights_of(self, x), budget

    def _pool(self: Any, groups: Tensor) -> Tensor:
        keys, gates = groups.split(self.head_dim, dim=-1)
        shares = (gates.float() + self.index_kpool_compress_ape.float()).softmax(dim=2)
        return (shares.to(keys.dtype) * keys).sum(dim=2)


class Qwen4Indexer(PoolingIndexer):
    def _project(
        self: Any, x: Tensor, attention_mask: Tensor, cache: Any = None, **arguments: Any
    ) -> tuple[Tensor, Tensor, Tensor, _Budget]:
        (cos, sin), heads, width = arguments["position_embeddings"], self.index_n_heads, self.index_head_dim
        q, k = self.index_qk_proj(x).split([heads * width, width], dim=-1)
        q = self.q_layernorm(q.unflatten(-1, (heads, width)))
        q = self._stock("apply_rotary_pos_emb")(q, cos=cos, sin=sin, unsqueeze_dim=2)
        states = torch.cat([k, cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)], dim=-1)
        k = self._pooled_keys(states, attention_mask, cache, self.compress_ratio)
        weights = q.new_ones(q.shape[:-1], dtype=torch.float32)
        return q, k, weights, _Budget(self.token_budget, self.compress_ratio, keeps_tail=True)

    def _pool(self: Any, groups: Tensor) -> Tensor:
        keys, (cos, sin) = groups[..., : self.index_head_dim], groups[:, :, 0, self.index_head_dim :].chunk(2, dim=-1)
        k = self.k_layernorm(keys.float().mean(dim=2).to(groups.dtype))
        return self._stock("apply_rotary_pos_emb")(k.unsqueeze(2), cos=cos, sin=sin, unsqueeze_dim=2).squeeze(2)


class DeepseekV4Indexer(Indexer):
    def _can_fuse(self) -> bool:
        kind: type = type(scorer := self._child("scorer"))
        code = _known_scorer(kind)
        return super()._can_fuse() and code is not None and code.is_current() and is_unobserved(scorer)

    def _project(
        self: Any, x: Tensor, attention_mask: Tensor, cache: Any = None, **arguments: Any
    ) -> tuple[Tensor, Tensor, Tensor, _Budget]:
        size, tail = self.compress_rate, None if cache is None else cache.get_compression_tail(self.layer_idx)
        k, positions, tail, groups = self._stock("compress_kv")(
            self.kv_proj(x), self.gate_proj(x), self.position_bias, attention_mask, tail=tail, overlap_groups=1
        )
        k = self._rotated(self.kv_norm(k).unsqueeze(2), positions).squeeze(2)
        if cache is not None:
            pooling = {"group_size": size, "tail": tail, "groups": groups}
            k = cache.update_compressed_states(k, self.layer_idx, attention_mask, x.shape[1], **pooling)
        q = self.q_b_proj(arguments["q_residual"]).unflatten(-1, (self.num_heads, self.head_dim))
        weights = self.scorer.weights_proj(x).float() * (self.scorer.weights_scaling * self.scorer.softmax_scale)
        budget = _Budget(self.index_topk * size, size, lists_groups=True)
        return self._rotated(q, arguments["position_ids"]), k, weights, budget

    def _rotated(self: Any, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self.rotary_emb(x, position_ids=positions, layer_type="compress")
        return self._stock("apply_rotary_pos_emb")(x, cos, sin, unsqueeze_dim=2)


@functools.cache
def _known_scorer(kind: type) -> Code | None:
    return code_of(kind) if find_original(kind, SCORERS) else None
