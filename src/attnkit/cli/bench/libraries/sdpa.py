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
    if work.decode:
        name, form = "SDPA, folded", _folded
    elif work.window:
        name, form = "SDPA, chunks", _chunks
    elif work.ragged:
        name, form = "SDPA, per sequence", _per_sequence
    else:
        name, form = "SDPA", _whole
    suffix = "" if dtype == work.dtype else f", {str(dtype).removeprefix('torch.')}"
    return {name + suffix: lambda inputs: form(sdpa, work, Inputs(*(tokens.to(dtype) for tokens in inputs)))}


def _whole(sdpa: Sdpa, work: Attention, inputs: Inputs) -> Call:
    q, k, v = (heads_first(work.batched(tokens)) for tokens in inputs)
    return Call(partial(sdpa, q, k, v, is_causal=work.causal), lambda out: out.transpose(1, 2))


def _folded(sdpa: Sdpa, work: Attention, inputs: Inputs) -> Call:
    """The query heads of a group become rows, so that their keys are read once."""
    q = inputs.q.unflatten(1, (work.kv_heads, -1))
    k = heads_first(work.batched(inputs.k))
    v = k if work.latent_size else heads_first(work.batched(inputs.v))  # the fused kernels need equal head sizes
    return Call(partial(sdpa, q, k, v), lambda out: out[..., : work.value_size])


def _per_sequence(sdpa: Sdpa, work: Attention, inputs: Inputs) -> Call:
    sequences = zip(*(tokens.split(work.keys) for tokens in inputs), strict=True)
    return _joined([partial(sdpa, *(heads_first(t[None]) for t in qkv), is_causal=work.causal) for qkv in sequences])


def _chunks(sdpa: Sdpa, work: Attention, inputs: Inputs) -> Call:
    """A call for each few rows, over only the keys in their windows."""
    q, k, v = (heads_first(work.batched(tokens)) for tokens in inputs)
    length, calls = work.keys[0], []
    for start in range(0, length, _CHUNK_ROWS):
        rows = slice(start, min(start + _CHUNK_ROWS, length))
        windows = [work.visible(row, length) for row in range(length)[rows]]
        keys = slice(windows[0].start, windows[-1].stop)
        mask = q.new_full((1, 1, len(windows), keys.stop - keys.start), -math.inf)
        for row, window in zip(mask[0, 0], windows, strict=True):
            row[window.start - keys.start : window.stop - keys.start] = 0
        calls.append(partial(sdpa, q[:, :, rows], k[:, :, keys], v[:, :, keys], attn_mask=mask))
    return _joined(calls)


def _joined(calls: list[partial[Tensor]]) -> Call:
    return Call(lambda: [call() for call in calls], lambda outs: torch.cat(outs, dim=2).transpose(1, 2))
