"""FusedInferAttentionScore, under its two sets of names."""

from torch import Tensor

from attnkit.compat._torch_npu._arguments import MAX, Lengths
from attnkit.compat._torch_npu._dtypes import Dtype
from attnkit.compat._torch_npu._inference import add_joint_scales, add_scales, attend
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
_NOT_IN_V1 = (
    *("dequant_scale1", "quant_scale1", "dequant_scale2", "quant_scale2", "quant_offset2", "key_rope_antiquant_scale"),
    *("query_padding_size", "kv_padding_size", "key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len"),
)
_NOT_IN_V2 = (
    *("dequant_scale_query", "query_quant_mode", "dequant_scale_key_rope"),
    *("quant_scale_p", "quant_scale_out", "quant_offset_out"),
    *(f"{name}_dtype" for name in ("query", "key", "value", "query_rope", "key_rope")),
    *(f"{name}_shared_prefix_dtype" for name in ("key", "value")),
    *(f"dequant_scale_{name}_dtype" for name in ("query", "key", "value", "key_rope")),
)


@operator("npu", names=_V1, lacks=_NOT_IN_V1)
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
    layout, heads = layout_named(input_layout, INFERENCE), (num_heads, num_key_value_heads)
    lengths, ropes = (actual_seq_lengths, actual_seq_lengths_kv), (query_rope, key_rope)
    call = storage(layout.inputs, (query, key, value), heads, lengths, ropes, block_table, block_size)
    call |= inference_visibility(call, sparse_mode, atten_mask, pre_tokens, next_tokens)
    add_scales(call, "k", key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
    add_scales(call, "v", value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    if antiquant_scale is not None or antiquant_offset is not None or antiquant_mode:
        if "k_scale" in call or "v_scale" in call:
            raise ValueError("antiquant_* cannot go with key_antiquant_* or value_antiquant_*")
        add_joint_scales(call, antiquant_scale, antiquant_offset, antiquant_mode)
    call["softmax_scale"], call["attn_bias"] = scale, pse_shift
    return attend(call, layout, softmax_lse_flag)


@operator("npu", names=_V2, lacks=_NOT_IN_V2)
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
    query_dtype: Dtype = None,
    key_dtype: Dtype = None,
    value_dtype: Dtype = None,
    query_rope_dtype: Dtype = None,
    key_rope_dtype: Dtype = None,
    key_shared_prefix_dtype: Dtype = None,
    value_shared_prefix_dtype: Dtype = None,
    dequant_scale_query_dtype: Dtype = None,
    dequant_scale_key_dtype: Dtype = None,
    dequant_scale_value_dtype: Dtype = None,
    dequant_scale_key_rope_dtype: Dtype = None,
    out_dtype: Dtype = None,
) -> tuple[Tensor, Tensor]:
    """The same, with attention sinks."""
    layout, heads = layout_named(input_layout, INFERENCE), (num_query_heads, num_key_value_heads)
    lengths, ropes = (actual_seq_qlen, actual_seq_kvlen), (query_rope, key_rope)
    call = storage(layout.inputs, (query, key, value), heads, lengths, ropes, block_table, block_size)
    call |= inference_visibility(call, sparse_mode, atten_mask, pre_tokens, next_tokens)
    add_scales(call, "k", dequant_scale_key, dequant_offset_key, key_quant_mode)
    add_scales(call, "v", dequant_scale_value, dequant_offset_value, value_quant_mode)
    sinks = None if learnable_sink is None else learnable_sink.float()
    call.update(softmax_scale=softmax_scale, attn_bias=pse_shift, sinks=sinks, out_dtype=out_dtype)
    return attend(call, layout, return_softmax_lse)
