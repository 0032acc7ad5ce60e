"""PromptFlashAttention and IncreFlashAttention, which FusedInferAttentionScore replaced."""

from torch import Tensor

from attnkit.compat._torch_npu._arguments import MAX, Lengths, wrong_shape
from attnkit.compat._torch_npu._inference import add_joint_scales
from attnkit.compat._torch_npu._layouts import INFERENCE, layout_named
from attnkit.compat._torch_npu._registry import operator
from attnkit.compat._torch_npu._sparse_modes import inference_visibility
from attnkit.compat._torch_npu._storage import NAMES, length_names, query_rows, storage
from attnkit.ops.flash_attn import flash_attn

_NAMES = NAMES | {"softmax_scale": "scale_value"}
_NAMES |= {f"{side}_{kind}": f"antiquant_{kind}" for side in "kv" for kind in ("scale", "offset")}
_QUANTISED = ("quant_scale1", "quant_scale2", "quant_offset2")
_PADDED = {name: INFERENCE[name] for name in ("BSH", "BSND", "BNSD")}


@operator(
    "npu",
    names=_NAMES | length_names("actual_seq_lengths", "actual_seq_lengths_kv"),
    lacks=(*_QUANTISED, "deq_scale1", "deq_scale2"),
)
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
    """Prefill. Despite `next_tokens=0`, it is not causal without a mask."""
    layout, heads = layout_named(input_layout, INFERENCE), (num_heads, num_key_value_heads)
    call = storage(layout.inputs, (query, key, value), heads, (actual_seq_lengths, actual_seq_lengths_kv))
    call |= inference_visibility(call, sparse_mode, atten_mask, pre_tokens, next_tokens)
    return layout.output.result(flash_attn(**call, softmax_scale=scale_value, attn_bias=pse_shift))


@operator(
    "npu",
    names=_NAMES | {"seqused_kv": "actual_seq_lengths"},
    lacks=(*_QUANTISED, "dequant_scale1", "dequant_scale2", "kv_padding_size"),
)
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
    """Decode. `actual_seq_lengths` counts the keys."""
    layout, heads = layout_named(input_layout, _PADDED), (num_heads, num_key_value_heads)
    lengths = None, actual_seq_lengths
    call = storage(layout.inputs, (query, key, value), heads, lengths, block_table=block_table, block_size=block_size)
    if query_rows(call) != 1:
        raise wrong_shape("query", query, "that of one token for each sequence")
    call |= inference_visibility(call, 0, atten_mask, MAX, MAX)
    add_joint_scales(call, antiquant_scale, antiquant_offset)
    return layout.output.result(flash_attn(**call, softmax_scale=scale_value, attn_bias=pse_shift))
