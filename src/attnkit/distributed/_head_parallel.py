"""Head-parallel attention (Ulysses): ranks trade their tokens of all heads for all tokens of some heads, and back."""

from itertools import pairwise
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnkit.distributed._arguments import HEAD_PARALLEL, HeadParallelOptions, Keywords, agreed_prefill
from attnkit.distributed._collectives import exchange
from attnkit.distributed._sharding import Sharding
from attnkit.ops.flash_attn import flash_attn


# fmt: off
@overload
def head_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding,
    *, return_softmax_lse: Literal[False] = False, **options: Unpack[HeadParallelOptions],
) -> Tensor: ...
@overload
def head_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding,
    *, return_softmax_lse: Literal[True], **options: Unpack[HeadParallelOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def head_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding,
    *, return_softmax_lse: bool, **options: Unpack[HeadParallelOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def head_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Return what `ring_attention` does, by giving each rank some heads of all tokens. All ranks must call it.

    It also takes `attn_mask`, `attn_bias`, `alibi_slopes` and `batch_invariant`, but needs a query head for each rank.

    Args:
        q: This rank's shard of the queries, (B, tokens, Nq, D), or (tokens, Nq, D) in a packed batch.
        k: The same tokens' keys.
        v: Their values.
        sharding: Which rank holds which tokens.
        **options: Keywords of `flash_attn`, as for `ring_attention`.

    Returns:
        `out`, or `(out, lse)` with `return_softmax_lse`, for this rank's tokens.

    Raises:
        NotImplementedError: For an option that is not supported, which it names.
        ValueError: If this rank's arguments are wrong, or the ranks disagree.
        RuntimeError: If another rank's arguments are wrong.

    Example:
        ```python
        from attnkit.distributed import Sharding, head_parallel_attention

        sharding = Sharding(1000)
        q, k, v = (sharding.shard(x) for x in torch.randn(3, 1, 1000, 4, 64))
        out = head_parallel_attention(q, k, v, sharding, mask_mode="causal", alibi_slopes=torch.ones(4))
        ```
    """
    call = agreed_prefill("head_parallel_attention", q, k, v, sharding, options, HEAD_PARALLEL)
    heads, ranks = call.q.shape[2], sharding._group.size()
    if heads < ranks:
        raise ValueError(f"q has {heads} heads, but must have one for each of the {ranks} ranks: use ring_attention")
    edges = (heads * rank // ranks for rank in range(ranks + 1))
    ranges = [_HeadRange(*run, heads // call.k.shape[2]) for run in pairwise(edges)]
    own = ranges[sharding._group.rank()]

    whole = _to_heads([run.of([call.q, call.k, call.v]) for run in ranges], sharding)
    results = [
        _attend(run.of(whole, own.first), _options_of(run, call.options), sharding) for run in own.regular_runs()
    ]
    del whole
    outs, lses = zip(*results, strict=True)
    out, lse = _to_tokens("out", torch.cat(outs, 2), ranges, sharding), None
    if call.options["return_softmax_lse"]:
        lse = _to_tokens("lse", torch.cat(lses, 1).mT, ranges, sharding).mT.contiguous()
    return call.result(out, lse)


class _HeadRange(NamedTuple):
    """The query heads from `first` to `end`, of which each `group` shares a KV head."""

    first: int
    end: int
    group: int

    def of(self, tensors: list[Tensor], start: int = 0) -> list[Tensor]:
        """Slice these heads from q, k and v, which begin at query head `start`."""
        q, k, v = tensors
        kv = slice(self.first // self.group - start // self.group, -(-self.end // self.group) - start // self.group)
        return [q[:, :, self.first - start : self.end - start], k[:, :, kv], v[:, :, kv]]

    def regular_runs(self) -> list["_HeadRange"]:
        """Split the range so that one call serves each run: the whole groups, and a broken group at either end."""
        inner = [head for head in range(self.first, self.end + 1) if head % self.group == 0]
        return [
            _HeadRange(*run, self.group) for run in pairwise(sorted({self.first, *inner[:1], *inner[-1:], self.end}))
        ]


def _to_heads(sent: list[list[Tensor]], sharding: Sharding) -> list[Tensor]:
    """Send rank r the q, k and v in `sent[r]`, and return all the tokens of this rank's heads."""
    own = sent[sharding._group.rank()]
    shapes = [[(len(x), count, *x.shape[2:]) for x in own] for count in sharding._chunks.counts]
    received = exchange("head_parallel_attention's q, k and v", sent, shapes, sharding._group)
    return [sharding._joined(shards, 1) for shards in zip(*received, strict=True)]


def _to_tokens(name: str, whole: Tensor, ranges: list[_HeadRange], sharding: Sharding) -> Tensor:
    """Send each rank its tokens of this rank's heads, and return this rank's tokens of all heads."""
    count = sharding._chunks.counts[sharding._group.rank()]
    shapes = [[(len(whole), count, run.end - run.first, *whole.shape[3:])] for run in ranges]
    sent = [[shard] for shard in sharding._split(whole, 1)]
    received = exchange(f"head_parallel_attention's {name}", sent, shapes, sharding._group)
    return torch.cat([x for (x,) in received], 2)


def _options_of(heads: _HeadRange, options: Keywords) -> Keywords:
    run, options = slice(heads.first, heads.end), options | {"return_softmax_lse": True}
    for name in ("sinks", "alibi_slopes"):
        if options[name] is not None:
            options[name] = options[name][..., run]
    for name in ("attn_mask", "attn_bias"):
        if options[name] is not None and options[name].ndim == 4 and options[name].shape[1] > 1:
            options[name] = options[name][:, run]
    return options


def _attend(tensors: list[Tensor], options: Keywords, sharding: Sharding) -> tuple[Tensor, Tensor]:
    if not sharding._packed:
        out, lse = flash_attn(*tensors, **options)
        return out, lse
    starts = sharding._starts.to(tensors[0].device)
    out, lse = flash_attn(
        *(x[0] for x in tensors), layout_q="TND", cu_seqlens_q=starts, cu_seqlens_kv=starts, **options
    )
    return out[None], lse[None]
