"""Attention over keys that come in parts."""

import math
from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from attnkit.compat._torch_npu._arguments import MAX, Lengths, Written, check_choice, fill, listed, wrong_shape
from attnkit.compat._torch_npu._layouts import PACKED
from attnkit.compat._torch_npu._registry import OPERATORS, operator
from attnkit.compat._torch_npu._sparse_modes import top_left_band
from attnkit.compat._torch_npu._storage import storage
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.merge_attention_states import merge_attention_states

_RING = {"q": "q_nope", "query": "q_nope", "k": "k_nope", "key": "k_nope", "v": "value", "softmax_scale": "qk_scale"}
_RING |= {"query_rope": "q_rope", "key_rope": "k_rope", "outs": "(result, pre_out)", "lses": "(lse, prev_lse)"}
_RING |= {"cu_seqlens_q": "[0, *accumulate(seqlen)]", "cu_seqlens_kv": "[0, *accumulate(seqlen)]"}


def _as_merged(lse: Tensor) -> Tensor:
    """After a merge, a row without keys has an lse of minus infinity."""
    return lse.nan_to_num(nan=math.nan, posinf=-math.inf)


@operator("npu", names={"outs": "local_out", "lses": "lse"})
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    """Joins parts of (rows, D) by their lse, (rows,). The joint lse is returned too if `update_type` is 1."""
    check_choice("update_type", update_type, (0, 1))
    for name, parts, axes in (("lse", lse, ("rows",)), ("local_out", local_out, ("rows", "D"))):
        for part in parts:
            if not isinstance(part, Tensor) or part.dim() != len(axes):
                raise ValueError(f"{name} must hold only tensors of shape ({', '.join(axes)})")
    out, total = merge_attention_states([part.unsqueeze(1) for part in local_out], [part.unsqueeze(0) for part in lse])
    return out.squeeze(1), _as_merged(total.squeeze(0)) if update_type else None


@operator("atb", names=_RING)
def npu_ring_mla(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seqlen: Tensor,
    head_num: int,
    kv_head_num: int,
    *,
    pre_out: Tensor | None = None,
    prev_lse: Tensor | None = None,
    qk_scale: float = 1,
    kernel_type: str | None = None,
    mask_type: str | None = None,
    input_layout: str | None = None,
    calc_type: str | None = None,
    output: Written | None = None,
    softmax_lse: Written | None = None,
) -> tuple[Tensor, Tensor]:
    """Packed MLA prefill over one chunk of keys, which "calc_type_default" joins with the chunks before."""
    check_choice("mask_type", mask_type, (None, "no_mask", "mask_type_triu"))
    check_choice("calc_type", calc_type, (None, "calc_type_first_ring", "calc_type_default"))
    call = storage(PACKED, (q_nope, k_nope, value), (head_num, kv_head_num), _totals(seqlen), (q_rope, k_rope))
    if mask_type == "mask_type_triu" and call["cu_seqlens_q"] is call["cu_seqlens_kv"]:
        call["mask_mode"] = "causal"  # the same, and quicker to say
    elif mask_type == "mask_type_triu":
        call["key_ranges"] = top_left_band(call, MAX, 0)
    out, lse = flash_attn(**call, softmax_scale=qk_scale, return_softmax_lse=True)
    if calc_type == "calc_type_default":
        if pre_out is None or prev_lse is None:
            raise ValueError("pre_out and prev_lse are required when calc_type is 'calc_type_default'")
        out, lse = merge_attention_states([out, pre_out], [lse, prev_lse])
        lse = _as_merged(lse)
    if output is not None or softmax_lse is not None:
        out, lse = fill(output=(output, out), softmax_lse=(softmax_lse, lse))
    return out, lse


OPERATORS["atb", "npu_ring_mla.out"] = npu_ring_mla


def _totals(seqlen: Tensor) -> tuple[Lengths, Lengths]:
    if not isinstance(seqlen, Tensor) or seqlen.dim() == 1:
        queries = keys = listed("seqlen", seqlen)
    elif seqlen.shape[:-1] == (2,):
        queries, keys = seqlen.tolist()
    else:
        raise wrong_shape("seqlen", seqlen, "(B,), or (2, B) for queries and for keys")
    return list(accumulate(queries)), list(accumulate(keys))
