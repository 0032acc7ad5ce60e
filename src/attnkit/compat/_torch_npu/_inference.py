"""torch_npu's attention operators for inference, and the merge of their partial results.

FusedInferAttentionScore, under two sets of names, replaced PromptFlashAttention and IncreFlashAttention.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.compat._shared import wrong_shape
from attnkit.compat._torch_npu import _translate
from attnkit.compat._torch_npu._operator import MAX, Dtype, Lengths, operator
from attnkit.compat._torch_npu._translate import INFERENCE, NAMES, InputLayout, Keywords, TensorLayout, length_names
from attnkit.ops.checks import check_choice, check_dtype
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.merge_attention_states import merge_attention_states
from attnkit.ops.quantisation import ScaleMode
from attnkit.problem.view import Spec

_V1 = NAMES | length_names("actual_seq_lengths", "actual_seq_lengths_kv")
_V1 |= {"softmax_scale": "scale", "return_softmax_lse": "softmax_lse_flag"}
_V2 = NAMES | length_names("actual_seq_qlen", "actual_seq_kvlen") | {"sinks": "learnable_sink"}
_V2 |= {"q_scale": "dequant_scale_query", "q_quant_mode": "query_quant_mode"}
for _side in ("key", "value"):
    _V1 |= {f"{_side[0]}_{kind}": f"{_side}_antiquant_{kind}" for kind in ("scale", "offset")}
    _V2 |= {f"{_side[0]}_{kind}": f"dequant_{kind}_{_side}" for kind in ("scale", "offset")}
    _V1[f"{_side[0]}_quant_mode"], _V2[f"{_side[0]}_quant_mode"] = f"{_side}_antiquant_mode", f"{_side}_quant_mode"
_NOT_IN_V1 = (
    *("quant_scale2", "quant_offset2", "key_rope_antiquant_scale"),
    *("query_padding_size", "kv_padding_size", "key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len"),
)
_NOT_IN_V2 = (
    *("dequant_scale_key_rope", "quant_scale_p", "quant_scale_out", "quant_offset_out"),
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
    """Attend to padded, packed or paged keys, and return `(out, lse)`. The lse is empty without its flag."""
    layout, heads = _translate.layout_named(input_layout, INFERENCE), (num_heads, num_key_value_heads)
    lengths, ropes = (actual_seq_lengths, actual_seq_lengths_kv), (query_rope, key_rope)
    call = _translate.qkv_keywords(layout.inputs, (query, key, value), heads, lengths, ropes, block_table, block_size)
    call |= _translate.inference_mask_keywords(call, sparse_mode, atten_mask, pre_tokens, next_tokens)
    _add_scales(call, "k", key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
    _add_scales(call, "v", value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    if antiquant_scale is not None or antiquant_offset is not None or antiquant_mode:
        if "k_scale" in call or "v_scale" in call:
            raise ValueError("antiquant_* cannot go with key_antiquant_* or value_antiquant_*")
        _add_joint_scales(call, antiquant_scale, antiquant_offset, antiquant_mode)
    _add_product_scales(call, dequant_scale1=dequant_scale1, quant_scale1=quant_scale1, dequant_scale2=dequant_scale2)
    call["softmax_scale"], call["attn_bias"] = scale, pse_shift
    return _attend(call, layout, softmax_lse_flag)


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
    """Do what `npu_fused_infer_attention_score` does, under other names and with attention sinks."""
    layout, heads = _translate.layout_named(input_layout, INFERENCE), (num_query_heads, num_key_value_heads)
    lengths, ropes = (actual_seq_qlen, actual_seq_kvlen), (query_rope, key_rope)
    call = _translate.qkv_keywords(layout.inputs, (query, key, value), heads, lengths, ropes, block_table, block_size)
    call |= _translate.inference_mask_keywords(call, sparse_mode, atten_mask, pre_tokens, next_tokens)
    _add_scales(call, "k", dequant_scale_key, dequant_offset_key, key_quant_mode)
    _add_scales(call, "v", dequant_scale_value, dequant_offset_value, value_quant_mode)
    if dequant_scale_query is not None or query_quant_mode:
        _add_query_scale(call, layout.inputs, dequant_scale_query, query_quant_mode, num_query_heads)
        out_dtype = out_dtype or result_dtype(query, query_rope)
    sinks = None if learnable_sink is None else learnable_sink.float()
    call.update(softmax_scale=softmax_scale, attn_bias=pse_shift, sinks=sinks, out_dtype=out_dtype)
    return _attend(call, layout, return_softmax_lse)


def _attend(call: Keywords, layout: InputLayout, with_lse: bool) -> tuple[Tensor, Tensor]:
    if not with_lse:
        out = flash_attn(**call)
        return layout.output.result(out), out.new_empty(0, dtype=torch.float32)
    out, lse = flash_attn(**call, return_softmax_lse=with_lse)
    lse = lse.unsqueeze(-1)
    return layout.output.result(out), torch.permute_copy(lse, (1, 0, 2)) if lse.dim() == 3 else lse


_OLDER = NAMES | {"softmax_scale": "scale_value"}
_OLDER |= {f"{side}_{kind}": f"antiquant_{kind}" for side in "kv" for kind in ("scale", "offset")}
_NOT_IN_PROMPT = ("quant_scale2", "quant_offset2")
_NOT_IN_INCRE = (*_NOT_IN_PROMPT, "kv_padding_size")
_PADDED = {name: INFERENCE[name] for name in ("BSH", "BSND", "BNSD")}


@operator("npu", names=_OLDER | length_names("actual_seq_lengths", "actual_seq_lengths_kv"), lacks=_NOT_IN_PROMPT)
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    deq_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    deq_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = MAX,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Lengths = None,
    sparse_mode: int = 0,
) -> Tensor:
    """Run prefill attention. Despite `next_tokens=0`, it is not causal without a mask."""
    layout, heads = _translate.layout_named(input_layout, INFERENCE), (num_heads, num_key_value_heads)
    lengths = actual_seq_lengths, actual_seq_lengths_kv
    call = _translate.qkv_keywords(layout.inputs, (query, key, value), heads, lengths)
    call |= _translate.inference_mask_keywords(call, sparse_mode, atten_mask, pre_tokens, next_tokens)
    _add_product_scales(call, deq_scale1=deq_scale1, quant_scale1=quant_scale1, deq_scale2=deq_scale2)
    return layout.output.result(flash_attn(**call, softmax_scale=scale_value, attn_bias=pse_shift))


@operator("npu", names=_OLDER | {"seqused_kv": "actual_seq_lengths"}, lacks=_NOT_IN_INCRE)
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """Run decode attention, for one query in each sequence. `actual_seq_lengths` counts the keys."""
    layout, heads = _translate.layout_named(input_layout, _PADDED), (num_heads, num_key_value_heads)
    tensors, lengths = (query, key, value), (None, actual_seq_lengths)
    call = _translate.qkv_keywords(layout.inputs, tensors, heads, lengths, (None, None), block_table, block_size)
    if _translate.query_rows(call) != 1:
        raise wrong_shape("query", query, "that of one token for each sequence")
    call |= _translate.inference_mask_keywords(call, 0, atten_mask, MAX, MAX)
    _add_joint_scales(call, antiquant_scale, antiquant_offset)
    _add_product_scales(call, dequant_scale1=dequant_scale1, quant_scale1=quant_scale1, dequant_scale2=dequant_scale2)
    return layout.output.result(flash_attn(**call, softmax_scale=scale_value, attn_bias=pse_shift))


def _add_scales(call: Keywords, side: str, scale: Tensor | None, offset: Tensor | None, mode: int) -> None:
    """Add the scale and the offset of quantised keys or values. `flash_attn` numbers the modes as torch_npu does."""
    if scale is not None or offset is not None or mode:
        call |= {f"{side}_scale": scale, f"{side}_offset": offset, f"{side}_quant_mode": mode}


def _add_joint_scales(call: Keywords, scale: Tensor | None, offset: Tensor | None, mode: int = 0) -> None:
    """Add scales and offsets in their older form, in which one tensor holds those of the keys and of the values."""
    for name, both in (("antiquant_scale", scale), ("antiquant_offset", offset)):
        if both is not None and both.shape[:1] != (2,):
            raise wrong_shape(name, both, "(2, ...): for the keys, and for the values")
    for i, side in enumerate("kv"):
        _add_scales(call, side, None if scale is None else scale[i], None if offset is None else offset[i], mode)


def result_dtype(query: Tensor, query_rope: Tensor | None) -> torch.dtype:
    if query.itemsize > 1:
        return query.dtype
    return torch.float16 if query_rope is None else query_rope.dtype


def _add_query_scale(call: Keywords, axes: TensorLayout, scale: Tensor | None, mode: int, heads: int) -> None:
    """A scale for each token and head is laid out like the query, without D."""
    if scale is not None and mode == ScaleMode.TOKEN_HEAD:
        scale = axes.view("dequant_scale_query", scale if axes.name[-1] == "H" else scale[..., None], heads).squeeze(-1)
    call.update(q_scale=scale, q_quant_mode=mode)


def _add_product_scales(call: Keywords, **scales: Tensor | None) -> None:
    """Add the scales of int8 q, k and v in their older form: of Q K^T, of the probabilities, and of P V.

    Ascend multiplies the probabilities by the second, and rounds them. Here they stay exact, so it moves to V.
    """
    q = call["q"]
    if q.dtype != torch.int8:
        for name, scale in scales.items():
            if scale is not None:
                raise ValueError(f"{name} is given, but must be None unless query is int8")
        return
    if "k_scale" in call or "v_scale" in call:
        raise ValueError("query is int8, and so cannot go with antiquant_*, key_antiquant_* or value_antiquant_*")
    of_scores, of_probs, of_result = (_one_scale(name, scale) for name, scale in scales.items())
    call.update(q_scale=of_scores, k_scale=torch.ones_like(of_scores), v_scale=of_probs * of_result)
    call["out_dtype"] = result_dtype(q, call.get("q_rope"))


def _one_scale(name: str, scale: Tensor | None) -> Tensor:
    """Return one float32. In Ascend's packed form it is the low half of 64 bits."""
    if scale is None:
        raise ValueError(f"{name} is None, but is required when query is int8")
    if scale.numel() != 1:
        raise wrong_shape(name, scale, "(1,)")
    check_dtype(Spec.of(name, scale), (torch.float32, torch.int64, torch.uint64))
    return scale.reshape(1).view(torch.float32)[:1]


@operator("npu", names={"outs": "local_out", "lses": "lse"})
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    """Merge partial results of (rows, D) by their lse, (rows,). The merged lse is None unless `update_type` is 1."""
    check_choice("update_type", update_type, (0, 1))
    for name, partials, axes in (("lse", lse, ("rows",)), ("local_out", local_out, ("rows", "D"))):
        for partial in partials:
            if not isinstance(partial, Tensor) or partial.dim() != len(axes):
                raise ValueError(f"{name} must hold only tensors of shape ({', '.join(axes)})")
    out, merged = merge_attention_states([x.unsqueeze(1) for x in local_out], [x.unsqueeze(0) for x in lse])
    return out.squeeze(1), merged_lse(merged.squeeze(0)) if update_type else None


def merged_lse(lse: Tensor) -> Tensor:
    """Give rows without keys an lse of minus infinity, as torch_npu does after a merge."""
    return lse.nan_to_num(nan=math.nan, posinf=-math.inf)
