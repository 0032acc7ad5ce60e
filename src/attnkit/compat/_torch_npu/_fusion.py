"""`npu_fusion_attention`, torch_npu's attention operator for training."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import cast

import torch
from torch import Tensor

from attnkit.compat._shared import check_choice, refuse
from attnkit.compat._torch_npu import _translate
from attnkit.compat._torch_npu._operator import MAX, Lengths, as_tuple, operator
from attnkit.compat._torch_npu._translate import NAMES, TRAINING, Keywords, TensorLayout, length_names
from attnkit.ops.checks import finite
from attnkit.ops.flash_attn import flash_attn
from attnkit.problem.dropout import draw_seed

_NAMES = NAMES | length_names("actual_seq_qlen", "actual_seq_kvlen")
_NAMES |= {"attn_bias": "pse", "sinks": "sink", "softmax_scale": "scale"}
_SHARPNESS = 2.0**24
_REPEATS = 8  # Ascend stores each row's statistic eight times
_OFFSET_STEP = 0x9E3779B97F4A7C15  # odd, so each offset gives a seed another mask
_Ends = Sequence[int] | None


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
    """Return `(out, row_max, row_sum, empty, seed, offset, count)`. Without dropout, the last three are 0.

    The same `seed` and `offset` give the same mask. If `seed` is 0, PyTorch's generator draws one.
    """
    refuse(padding_mask=padding_mask, prefix=prefix, dropout_mask=dropout_mask)
    if not 0 < finite("keep_prob", keep_prob) <= 1:
        raise ValueError(f"keep_prob is {keep_prob!r}, but must be above 0 and at most 1")
    _translate.check_sparse_mode(sparse_mode)
    axes = _translate.layout_named(input_layout, TRAINING).inputs
    check_choice("softmax_layout", softmax_layout, ("", "TND") if axes.name == "TND" else ("",))
    ends = _sequence_ends(axes, actual_seq_qlen, actual_seq_kvlen)
    call = _translate.qkv_keywords(axes, (query, key, value), (head_num, _key_heads(axes, query, key, head_num)), ends)
    if atten_mask is not None:
        call |= _translate.mask_keywords(call, sparse_mode, atten_mask, pre_tockens, next_tockens)
    bias, sinks = None if pse is None else pse.float() * scale, None if sink is None else sink.float()
    call.update(softmax_scale=scale, attn_bias=bias, sinks=sinks, return_softmax_lse=True)
    if keep_prob == 1:
        out, lse = flash_attn(**call)
        seed = offset = count = 0
    else:
        dropout_seed, seed, offset = _dropout_seed(seed, offset)
        out, lse = flash_attn(**call, dropout_p=1 - keep_prob, dropout_seed=dropout_seed.to(query.device))
        count = lse.numel() * key.shape[axes.name.index("S")] if axes.name != "TND" else head_num * _pairs(*ends)

    with torch.no_grad():
        statistics = _row_max_and_sum(call, lse)
    if ends[0] is not None:
        statistics = _packed(statistics, ends[0], token_major=softmax_layout == "TND")
    row_max, row_sum = statistics.unsqueeze(-1).repeat_interleave(_REPEATS, -1)
    return axes.result(out), row_max, row_sum, out.new_empty(0), seed, offset, count


def _dropout_seed(seed: int, offset: int) -> tuple[Tensor, int, int]:
    """Return the `dropout_seed` of `flash_attn`, and the `seed` and `offset` that give it again."""
    for name, number in (("seed", seed), ("offset", offset)):
        if not isinstance(number, (int, Integral)):
            raise ValueError(f"{name} is {number!r}, but must be an integer")
    if seed == 0:
        drawn = draw_seed(torch.device("cpu"))  # so that reading it does not wait for a GPU
        return drawn, cast(int, drawn.item()), 0
    wrapped = (int(seed) + int(offset) * _OFFSET_STEP + 2**63) % 2**64 - 2**63
    return torch.tensor(wrapped, dtype=torch.int64), seed, offset


def _pairs(q_ends: _Ends, kv_ends: _Ends) -> int:
    """Count the pairs of a query and a key in packed sequences."""
    spans = zip(pairwise([0, *(q_ends or ())]), pairwise([0, *(kv_ends or ())]), strict=True)
    return sum([(q_end - q_start) * (kv_end - kv_start) for (q_start, q_end), (kv_start, kv_end) in spans])


def _key_heads(axes: TensorLayout, query: Tensor, key: Tensor, heads: int) -> int:
    """Infer the number of KV heads. If the shapes cannot tell it, any will do, as they are refused later."""
    if not query.dim() == key.dim() == len(axes.name):
        return heads
    return key.shape[axes.head_axis] * heads // max(query.shape[axes.head_axis], 1)


def _sequence_ends(axes: TensorLayout, q_lengths: Lengths, kv_lengths: Lengths) -> tuple[_Ends, _Ends]:
    """Return where each packed sequence of queries and of keys ends, without the zeros that pad those lists."""
    if axes.name != "TND":
        if q_lengths is not None or kv_lengths is not None:
            raise ValueError(f"actual_seq_qlen and actual_seq_kvlen must be None when input_layout is {axes.name}")
        return None, None
    queries, keys = as_tuple("actual_seq_qlen", q_lengths), as_tuple("actual_seq_kvlen", kv_lengths)
    while queries and keys and queries[-1] == keys[-1] == 0:
        queries, keys = queries[:-1], keys[:-1]
    return queries, keys


def _row_max_and_sum(call: Keywords, lse: Tensor) -> Tensor:
    """Recover the online softmax's `row_max` and `row_sum`, which `flash_attn` does not return, stacked.

    A second call with scores times a large c gives the first: lse(c * scores) / c is within ln(keys) / c of it.
    """
    scores = ("softmax_scale", "attn_bias", "sinks")
    sharp = {name: call[name] * _SHARPNESS for name in scores if call[name] is not None}
    row_max = flash_attn(**call | sharp | {"v": call["v"][..., :1]})[1].div(_SHARPNESS).minimum(lse)
    empty = lse == math.inf
    return torch.stack([row_max.masked_fill(empty, -math.inf), (lse - row_max).exp().masked_fill(empty, 0)])


def _packed(statistics: Tensor, ends: Sequence[int], token_major: bool) -> Tensor:
    """Turn (2, N, T) into (2, T, N). Unless `token_major`, each sequence stays a block of (N, Lq) in memory."""
    if token_major or not ends:
        return statistics.mT
    blocks = [statistics[..., start:stop].flatten(1) for start, stop in pairwise([0, *ends, statistics.shape[-1]])]
    return torch.cat(blocks, 1).view(statistics.mT.shape)
