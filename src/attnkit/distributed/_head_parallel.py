"""Head-parallel attention: ranks trade their tokens of all heads for all tokens of some heads, and back."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.distributed._arguments import HEAD_PARALLEL, Options, agreed_prefill
from attnkit.distributed._collectives import exchange
from attnkit.distributed._sharding import Sharding
from attnkit.ops.flash_attn import flash_attn


class _Heads(NamedTuple):
    """A run of query heads, and the number of them that share a KV head."""

    first: int
    end: int
    group: int

    def of(self, tensors: list[Tensor], start: int = 0) -> list[Tensor]:
        """These heads of q, k and v, which begin at query head `start`."""
        q, k, v = tensors
        kv = slice(self.first // self.group - start // self.group, -(-self.end // self.group) - start // self.group)
        return [q[:, :, self.first - start : self.end - start], k[:, :, kv], v[:, :, kv]]

    def regular_runs(self) -> list["_Heads"]:
        """Whole groups, and part of a group at either end: each is fit for one call."""
        inner = [head for head in range(self.first, self.end + 1) if head % self.group == 0]
        return [_Heads(*run, self.group) for run in pairwise(sorted({self.first, *inner[:1], *inner[-1:], self.end}))]


def head_parallel_attention(q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, **options: Any) -> Any:
    """`ring_attention` by another way, which takes more options. There must be a query head for each rank.

    Example:
        out = head_parallel_attention(q, k, v, Sharding(16384), mask_mode="causal", alibi_slopes=slopes)
    """
    call = agreed_prefill("head_parallel_attention", q, k, v, sharding, options, HEAD_PARALLEL)
    heads, ranks = call.q.shape[2], sharding._group.size()
    if heads < ranks:
        raise ValueError(f"q has {heads} heads, but must have one for each of the {ranks} ranks: use ring_attention")
    edges = (heads * rank // ranks for rank in range(ranks + 1))
    shares = [_Heads(*run, heads // call.k.shape[2]) for run in pairwise(edges)]
    own = shares[sharding._group.rank()]

    whole = _to_heads([share.of([call.q, call.k, call.v]) for share in shares], sharding)
    parts = [_attend(run.of(whole, own.first), _options_of(run, call.options), sharding) for run in own.regular_runs()]
    del whole
    outs, lses = zip(*parts, strict=True)
    out, lse = _to_tokens("out", torch.cat(outs, 2), shares, sharding), None
    if call.options["return_softmax_lse"]:
        lse = _to_tokens("lse", torch.cat(lses, 1).mT, shares, sharding).mT.contiguous()
    return call.result(out, lse)


def _to_heads(sent: list[list[Tensor]], sharding: Sharding) -> list[Tensor]:
    own = sent[sharding._group.rank()]
    shapes = [[(len(x), count, *x.shape[2:]) for x in own] for count in sharding._chunks.counts]
    received = exchange("head_parallel_attention's q, k and v", sent, shapes, sharding._group)
    return [sharding._joined(shards, 1) for shards in zip(*received, strict=True)]


def _to_tokens(name: str, whole: Tensor, shares: list[_Heads], sharding: Sharding) -> Tensor:
    count = sharding._chunks.counts[sharding._group.rank()]
    shapes = [[(len(whole), count, share.end - share.first, *whole.shape[3:])] for share in shares]
    sent = [[shard] for shard in sharding._split(whole, 1)]
    received = exchange(f"head_parallel_attention's {name}", sent, shapes, sharding._group)
    return torch.cat([part for (part,) in received], 2)


def _options_of(heads: _Heads, options: Options) -> Options:
    run, options = slice(heads.first, heads.end), options | {"return_softmax_lse": True}
    for name in ("sinks", "alibi_slopes"):
        if options[name] is not None:
            options[name] = options[name][..., run]
    for name in ("attn_mask", "attn_bias"):
        if options[name] is not None and options[name].ndim == 4 and options[name].shape[1] > 1:
            options[name] = options[name][:, run]
    return options


def _attend(tensors: list[Tensor], options: Options, sharding: Sharding) -> tuple[Tensor, Tensor]:
    if not sharding._packed:
        out, lse = flash_attn(*tensors, **options)
        return out, lse
    starts = sharding._starts.to(tensors[0].device)
    out, lse = flash_attn(
        *(x[0] for x in tensors), layout_q="TND", cu_seqlens_q=starts, cu_seqlens_kv=starts, **options
    )
    return out[None], lse[None]
