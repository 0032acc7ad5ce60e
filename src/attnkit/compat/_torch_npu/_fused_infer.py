"""FusedInferAttentionScore, under its two sets of names."""

import torch
from torch import Tensor

from attnkit.compat._errors import refuse
from attnkit.compat._torch_npu._arguments import MAX, Lengths
from attnkit.compat._torch_npu._inference import attend, joint_scales
from attnkit.compat._torch_npu._layouts import INFERENCE, layout_named
from attnkit.compat._torch_npu._registry import operator
from attnkit.compat._torch_npu._sparse_modes import inference_visibility
from attnkit.compat._torch_npu._storage import NAMES, length_names, storage

_V1 = NAMES | length_names("actual_seq_lengths", "actual_seq_lengths_kv")
_V1 |= {"softmax_scale": "scale", "return_softmax_lse": "softmax_lse_flag"}
_V2 = NAMES | length_names("actual_seq_qlen", "actual_seq_kvlen") | {"sinks": "learnable_sink"}
for _side in ("key", "value"):
    _V1 |= {f"{_side[0]}_{kind}": f"{_side}_antiquant_{kind}" for kind in ("scale", "offset")}
    _V2 |= {f"{_side[0]}_{kind}": f"dequant_{kind}_{_side}" for kind in ("scale", "offset")}
    _V1[f"{_side[0]}_quant_mode"], _V2[f"{_side[0]}_quant_mode"] = f"{_side}_antiquant_mode", f"{_side}_quant_mode"


@operator("npu", names=_V1)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Lengths = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention over padded, packed or paged keys. Returns `(out, lse)`; the second is empty without its flag."""
    refuse(dequant_scale1=dequant_scale1, quant_scale1=quant_scale1, dequant_scale2=dequant_scale2)
    refuse(quant_scale2=quant_scale2, quant_offset2=quant_offset2, key_rope_antiquant_scale=key_rope_antiquant_scale)
    refuse(query_padding_size=query_padding_size, kv_padding_size=kv_padding_size, key_shared_prefix=key_shared_prefix)
    refuse(value_shared_prefix=value_shared_prefix, actual_shared_prefix_len=actual_shared_prefix_len)
    layout, heads = layout_named(input_layout, INFERENCE), (num_heads, num_key_value_heads)
    lengths, ropes = (actual_seq_lengths, actual_seq_lengths_kv), (query_rope, key_rope)
    call = storage(layout.inputs, (query, key, value), heads, lengths, ropes, block_table, block_size)
    call |= inference_visibility(call, sparse_mode, atten_mask, pre_tokens, next_tokens)
    call.update(k_scale=key_antiquant_scale, k_offset=key_antiquant_offset, k_quant_mode=key_antiquant_mode)
    call.update(v_scale=value_antiquant_scale, v_offset=value_antiquant_offset, v_quant_mode=value_antiquant_mode)
    if antiquant_scale is not None or antiquant_offset is not None or antiquant_mode:
        separate = key_antiquant_scale, key_antiquant_offset, value_antiquant_scale, value_antiquant_offset
        if key_antiquant_mode or value_antiquant_mode or any(given is not None for given in separate):
            raise ValueError("antiquant_scale, antiquant_offset and antiquant_mode cannot go with key_antiquant_*")
        call |= joint_scales(antiquant_scale, antiquant_offset, antiquant_mode)
    call.update(softmax_scale=scale, attn_bias=pse_shift)
    return attend(call, layout, softmax_lse_flag)


@operator("npu", names=_V2)
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None,
    quant_offset_out: Tensor | None = None,
    quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: torch.dtype | None = None,
    key_dtype: torch.dtype | None = None,
    value_dtype: torch.dtype | None = None,
    query_rope_dtype: torch.dtype | None = None,
    key_rope_dtype: torch.dtype | None = None,
    key_shared_prefix_dtype: torch.dtype | None = None,
    value_shared_prefix_dtype: torch.dtype | None = None,
    dequant_scale_query_dtype: torch.dtype | None = None,
    dequant_scale_key_dtype: torch.dtype | None = None,
    dequant_scale_value_dtype: torch.dtype | None = None,
    dequant_scale_key_rope_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The same, with attention sinks."""
    refuse(dequant_scale_query=dequant_scale_query, query_quant_mode=query_quant_mode, quant_scale_p=quant_scale_p)
    refuse(quant_scale_out=quant_scale_out, quant_offset_out=quant_offset_out, query_dtype=query_dtype)
    refuse(key_dtype=key_dtype, value_dtype=value_dtype, dequant_scale_key_rope=dequant_scale_key_rope)
    refuse(query_rope_dtype=query_rope_dtype, key_rope_dtype=key_rope_dtype)
    refuse(key_shared_prefix_dtype=key_shared_prefix_dtype, value_shared_prefix_dtype=value_shared_prefix_dtype)
    refuse(dequant_scale_query_dtype=dequant_scale_query_dtype, dequant_scale_key_dtype=dequant_scale_key_dtype)
    refuse(
        dequant_scale_value_dtype=dequant_scale_value_dtype, dequant_scale_key_rope_dtype=dequant_scale_key_rope_dtype
    )
    layout, heads = layout_named(input_layout, INFERENCE), (num_query_heads, num_key_value_heads)
    lengths, ropes = (actual_seq_qlen, actual_seq_kvlen), (query_rope, key_rope)
    call = storage(layout.inputs, (query, key, value), heads, lengths, ropes, block_table, block_size)
    call |= inference_visibility(call, sparse_mode, atten_mask, pre_tokens, next_tokens)
    call.update(k_scale=dequant_scale_key, k_offset=dequant_offset_key, k_quant_mode=key_quant_mode)
    call.update(v_scale=dequant_scale_value, v_offset=dequant_offset_value, v_quant_mode=value_quant_mode)
    sinks = None if learnable_sink is None else learnable_sink.float()
    call.update(softmax_scale=softmax_scale, attn_bias=pse_shift, sinks=sinks, out_dtype=out_dtype)
    return attend(call, layout, return_softmax_lse)
