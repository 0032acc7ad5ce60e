"""`npu_fusion_attention`, the operator for training."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from attnkit.compat._shared import refuse, unimplemented
from attnkit.compat._torch_npu._operator import MAX, Lengths, check_choice, listed, operator
from attnkit.compat._torch_npu._translate import (
    NAMES,
    TRAINING,
    Axes,
    Call,
    check_mode,
    layout_named,
    length_names,
    storage,
    visibility,
)
from attnkit.ops.flash_attn import flash_attn

_NAMES = NAMES | length_names("actual_seq_qlen", "actual_seq_kvlen")
_NAMES |= {"attn_bias": "pse", "sinks": "sink", "softmax_scale": "scale"}
_SHARPNESS = 2.0**24
_REPEATS = 8


@operator("npu", names=_NAMES)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = MAX,
    next_tockens: int = MAX,
    inner_precise: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Returns `(out, row_max, row_sum, empty, seed, offset, count)`. The last three describe dropout, so they are 0."""
    refuse(padding_mask=padding_mask, prefix=prefix, dropout_mask=dropout_mask)
    if keep_prob != 1:
        raise unimplemented("keep_prob", keep_prob)
    check_mode(sparse_mode)
    axes = layout_named(input_layout, TRAINING).inputs
    check_choice("softmax_layout", softmax_layout, ("", "TND") if axes.name == "TND" else ("",))
    totals = _totals(axes, actual_seq_qlen, actual_seq_kvlen)
    call = storage(axes, (query, key, value), (head_num, _key_heads(axes, query, key, head_num)), totals)
    if atten_mask is not None:
        call |= visibility(call, sparse_mode, atten_mask, pre_tockens, next_tockens)
    bias, sinks = None if pse is None else pse.float() * scale, None if sink is None else sink.float()
    call.update(softmax_scale=scale, attn_bias=bias, sinks=sinks, return_softmax_lse=True)
    out, lse = flash_attn(**call)

    with torch.no_grad():
        statistics = _maxima_and_sums(call, lse)
    if totals[0] is not None:
        statistics = _packed(statistics, totals[0], token_major=softmax_layout == "TND")
    row_max, row_sum = statistics.unsqueeze(-1).repeat_interleave(_REPEATS, -1)
    return axes.result(out), row_max, row_sum, out.new_empty(0), 0, 0, 0


def _key_heads(axes: Axes, query: Tensor, key: Tensor, heads: int) -> int:
    """If the shapes cannot tell, any count will do: they are refused later."""
    if not query.dim() == key.dim() == len(axes.name):
        return heads
    return key.shape[axes.head_axis] * heads // max(query.shape[axes.head_axis], 1)


def _totals(axes: Axes, of_queries: Lengths, of_keys: Lengths) -> tuple[Sequence[int] | None, Sequence[int] | None]:
    """Without the trailing zeros that pad them."""
    if axes.name != "TND":
        if of_queries is not None or of_keys is not None:
            raise ValueError(f"actual_seq_qlen and actual_seq_kvlen must be None when input_layout is {axes.name}")
        return None, None
    queries, keys = listed("actual_seq_qlen", of_queries), listed("actual_seq_kvlen", of_keys)
    while queries and keys and queries[-1] == keys[-1] == 0:
        queries, keys = queries[:-1], keys[:-1]
    return queries, keys


def _maxima_and_sums(call: Call, lse: Tensor) -> Tensor:
    """`flash_attn` keeps a row's maximum to itself. But lse(c * scores) / c exceeds it by at most ln(keys) / c."""
    sharp = {
        name: call[name] * _SHARPNESS for name in ("softmax_scale", "attn_bias", "sinks") if call[name] is not None
    }
    maxima = flash_attn(**call | sharp | {"v": call["v"][..., :1]})[1].div(_SHARPNESS).minimum(lse)
    empty = lse == math.inf
    return torch.stack([maxima.masked_fill(empty, -math.inf), (lse - maxima).exp().masked_fill(empty, 0)])


def _packed(statistics: Tensor, totals: Sequence[int], token_major: bool) -> Tensor:
    """From (2, N, T) to (2, T, N). Unless `token_major`, only in shape: each sequence stays a block of (N, Lq)."""
    if token_major or not totals:
        return statistics.mT
    blocks = [statistics[..., start:stop].flatten(1) for start, stop in pairwise([0, *totals, statistics.shape[-1]])]
    return torch.cat(blocks, 1).view(statistics.mT.shape)
