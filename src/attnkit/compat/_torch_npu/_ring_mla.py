"""`npu_ring_mla`: MLA prefill over keys that come in chunks."""

from itertools import accumulate

from torch import Tensor

from attnkit.compat._top_left import top_left_band
from attnkit.compat._torch_npu._arguments import Lengths, Written, check_choice, fill, listed, wrong_shape
from attnkit.compat._torch_npu._layouts import PACKED
from attnkit.compat._torch_npu._merge import as_merged
from attnkit.compat._torch_npu._registry import OPERATORS, operator
from attnkit.compat._torch_npu._storage import query_rows, storage
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.merge_attention_states import merge_attention_states

_NAMES = {"q": "q_nope", "query": "q_nope", "k": "k_nope", "key": "k_nope", "v": "value", "softmax_scale": "qk_scale"}
_NAMES |= {"query_rope": "q_rope", "key_rope": "k_rope", "outs": "(result, pre_out)", "lses": "(lse, prev_lse)"}
_NAMES |= {"cu_seqlens_q": "[0, *accumulate(seqlen)]", "cu_seqlens_kv": "[0, *accumulate(seqlen)]"}


@operator("atb", names=_NAMES)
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
    if mask_type == "mask_type_triu" and call["cu_seqlens_q"] is call["cu_seqlens_kv"]:  # equal lengths share a tensor
        call["mask_mode"] = "causal"  # the same, and quicker to say
    elif mask_type == "mask_type_triu":
        call["key_ranges"] = top_left_band(query_rows(call), q_nope.device)
    out, lse = flash_attn(**call, softmax_scale=qk_scale, return_softmax_lse=True)
    if calc_type == "calc_type_default":
        if pre_out is None or prev_lse is None:
            raise ValueError("pre_out and prev_lse are required when calc_type is 'calc_type_default'")
        out, lse = merge_attention_states([out, pre_out], [lse, prev_lse])
        lse = as_merged(lse)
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
