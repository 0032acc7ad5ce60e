"""The fastest ways to run attention with a function like `scaled_dot_product_attention`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from attnkit.cli.bench.attention import Attention, Inputs
from attnkit.cli.bench.workload import Call, Forms
from attnkit.cli.tensors import heads_first

Sdpa = Callable[..., Tensor]
"""Takes (B, N, S, D) tensors, with fewer heads in k and v than in q, and the keywords `is_causal` and `attn_mask`."""

_CHUNK_ROWS = 128


def forms(sdpa: Sdpa, work: Attention, dtype: torch.dtype) -> Forms:
    """Inputs are rearranged and converted to `dtype` outside the timing."""
    ways = {
        "SDPA": True,
        "per sequence": work.ragged,
        "folded": work.decode,
        "chunks": any(_needs_mask(work, *lengths) for lengths in work.lengths),
        str(dtype).removeprefix("torch."): dtype != work.dtype,
    }
    return {", ".join(way for way, taken in ways.items() if taken): partial(_form, sdpa, work, dtype)}


def _form(sdpa: Sdpa, work: Attention, dtype: torch.dtype, inputs: Inputs) -> Call:
    # The fused kernels need equal head sizes, so where V is a part of K they get all of K.
    tensors = [tokens.to(dtype) for tokens in inputs[: 2 if work.latent_size else 3]]
    if work.ragged:
        batches = [
            [x[None] for x in tokens.split(work.keys if i else work.queries)] for i, tokens in enumerate(tensors)
        ]
    else:
        batches = [[work.batched(tokens)] for tokens in tensors]
    calls = []
    for batch in zip(*batches, strict=True):
        q, *caches = map(heads_first, batch)
        calls += _calls(sdpa, work, q, caches[0], caches[-1])

    def joined(outs: list[Tensor]) -> Tensor:
        unfolded = [out.reshape(len(out), work.heads, -1, work.head_size) for out in outs]
        return torch.cat(unfolded, dim=2).transpose(1, 2)[..., : work.value_size]

    if len(calls) == 1:
        return Call(calls[0], lambda out: joined([out]))
    return Call(lambda: [call() for call in calls], joined)


def _needs_mask(work: Attention, queries: int, keys: int) -> bool:
    """`is_causal` has no window, and aligns the first query with the first key."""
    return work.causal and queries > 1 and (queries < keys or work.visible(keys - 1, keys).start > 0)


def _calls(sdpa: Sdpa, work: Attention, q: Tensor, k: Tensor, v: Tensor) -> list[partial[Tensor]]:
    """One, or with a mask one for each few rows, over only the keys that those see."""
    queries, keys = q.shape[2], k.shape[2]
    if queries > 1 and not _needs_mask(work, queries, keys):
        return [partial(sdpa, q, k, v, is_causal=work.causal)]
    calls = []
    for rows, positions in zip(
        q.split(_CHUNK_ROWS, 2), torch.arange(keys - queries, keys).split(_CHUNK_ROWS), strict=True
    ):
        seen = slice(work.visible(int(positions[0]), keys).start, int(positions[-1]) + 1)
        # The query heads of a group become rows, so that their keys are read once.
        folds = work.heads // work.kv_heads if queries <= _CHUNK_ROWS else 1
        options = {}
        if queries > 1:
            hidden = ~work.visible_pairs(positions, keys)[None, None, :, seen].repeat(1, 1, folds, 1)
            options["attn_mask"] = q.new_zeros(hidden.shape).masked_fill(hidden.to(q.device), -math.inf)
        folded = rows.unflatten(1, (-1, folds)).flatten(2, 3)
        calls.append(partial(sdpa, folded, k[:, :, seen], v[:, :, seen], **options))
    return calls
