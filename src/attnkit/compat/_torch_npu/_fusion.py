"""`npu_fusion_attention`, torch_npu's attention operator for training."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import cast

import torch
from torch import Tensor

from attnkit.compat._shared import refuse, wrong_shape
from attnkit.compat._torch_npu import _translate
from attnkit.compat._torch_npu._operator import MAX, Lengths, as_tuple, operator
from attnkit.compat._torch_npu._translate import NAMES, TRAINING, Keywords, TensorLayout, length_names
from attnkit.ops.checks import check_choice, finite
from attnkit.ops.flash_attn import flash_attn, flash_attn_with_statistics
from attnkit.problem.dropout import draw_seed

_NAMES = NAMES | length_names("actual_seq_qlen", "actual_seq_kvlen")
_NAMES |= {"attn_bias": "pse", "sinks": "sink", "softmax_scale": "scale"}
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

    The same `seed` and `offset` give the same mask. If `seed` is 0, PyTorch's generator draws one. A
    `dropout_mask` replaces them: it has a bit for each score, the lowest first, and 1 keeps it.
    """
    refuse(padding_mask=padding_mask, prefix=prefix)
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
    call.update(softmax_scale=scale, attn_bias=bias, sinks=sinks)
    if keep_prob < 1 and dropout_mask is None:
        dropout_seed, seed, offset = _dropout_seed(seed, offset)
        call.update(dropout_p=1 - keep_prob, dropout_seed=dropout_seed.to(query.device))
    out, statistics = flash_attn_with_statistics(**call)
    if keep_prob == 1:
        seed = offset = count = 0
    else:
        sizes = _sequence_sizes(call, ends)
        count = head_num * sum([queries * keys for queries, keys in sizes])
        if dropout_mask is not None:
            out = _over_kept_keys(call, _hiding_dropped(dropout_mask, head_num, sizes, out), keep_prob)

    if ends[0] is not None:
        statistics = _packed(statistics, ends[0], token_major=softmax_layout == "TND")
    repeated = statistics.expand(_REPEATS, *statistics.shape).transpose(0, -1)
    row_max, row_sum = repeated.contiguous().unbind()
    return axes.result(out), row_max, row_sum, out.new_empty(0), seed, offset, count


@operator("npu")
def npu_fusion_attention_v3(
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
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return `(out, row_max, row_sum, empty, seed, offset)`. The lengths and the last two are tensors on the CPU."""
    out, row_max, row_sum, empty, seed, offset, _ = npu_fusion_attention(
        query, key, value, head_num, input_layout, pse, padding_mask, atten_mask, scale, keep_prob, pre_tockens,
        next_tockens, inner_precise, prefix, actual_seq_qlen, actual_seq_kvlen, sparse_mode, gen_mask_parallel, sync,
        softmax_layout, sink,
    )  # fmt: skip
    numbers = [torch.full((1,), number, dtype=torch.int64, device="cpu") for number in (seed, offset)]
    return out, row_max, row_sum, empty, numbers[0], numbers[1]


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


def _sequence_sizes(call: Keywords, ends: tuple[_Ends, _Ends]) -> list[tuple[int, int]]:
    """Return the number of queries and of keys in each sequence."""
    if ends[0] is None or ends[1] is None:
        axis = call["layout_q"].index("S")
        return [(call["q"].shape[axis], call["k"].shape[axis])] * call["q"].shape[0]
    spans = zip(pairwise([0, *ends[0]]), pairwise([0, *ends[1]]), strict=True)
    return [(q_end - q_start, kv_end - kv_start) for (q_start, q_end), (kv_start, kv_end) in spans]


def _hiding_dropped(mask: Tensor, heads: int, sizes: list[tuple[int, int]], like: Tensor) -> Tensor:
    """Turn a `dropout_mask` into a bias of (B, N, Lq, Lk), which is -inf where a score is dropped."""
    counts = [heads * queries * keys for queries, keys in sizes]
    if mask.dtype != torch.uint8 or 8 * mask.numel() < sum(counts):
        raise wrong_shape("dropout_mask", mask, f"uint8, with a bit for each of the {sum(counts)} scores")
    bits = mask.reshape(-1, 1) >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
    most_queries, most_keys = map(max, zip((0, 0), *sizes, strict=True))
    bias = like.new_zeros(len(sizes), heads, most_queries, most_keys)
    for block, kept, (queries, keys) in zip(bias, bits.flatten()[: sum(counts)].split(counts), sizes, strict=False):
        block[:, :queries, :keys].masked_fill_(kept.view(heads, queries, keys) == 0, -math.inf)
    return bias


def _over_kept_keys(call: Keywords, hiding: Tensor, keep_prob: float) -> Tensor:
    """Apply a given dropout mask, which no kernel reads: attend to the kept keys, and scale that by their share."""
    if (bias := call["attn_bias"]) is not None:
        hiding = hiding + bias[..., : hiding.shape[2], : hiding.shape[3]]
    only_kept: Keywords = call | {"attn_bias": hiding}
    narrow: Keywords = call | {"v": call["v"][..., :1]}
    out, kept = flash_attn(**only_kept, return_softmax_lse=True)
    _, lse = flash_attn(**narrow, return_softmax_lse=True)  # unlike the statistics, it has a gradient
    share = (kept - lse).masked_fill(kept == math.inf, -math.inf).exp() / keep_prob
    return (out * (share if call["layout_q"] == "BNSD" else share.mT).unsqueeze(-1)).to(out.dtype)


def _packed(statistics: Tensor, ends: Sequence[int], token_major: bool) -> Tensor:
    """Turn (N, T, 2) into (T, N, 2). Unless `token_major`, each sequence stays a block of (N, Lq) in memory."""
    heads, tokens, _ = statistics.shape
    if token_major or not ends:
        return statistics.transpose(0, 1)
    if ends[0] != tokens:
        blocks = statistics.split([stop - start for start, stop in pairwise([0, *ends, tokens])], 1)
        statistics = torch.cat([block.flatten(0, 1) for block in blocks])
    return statistics.view(tokens, heads, 2)
