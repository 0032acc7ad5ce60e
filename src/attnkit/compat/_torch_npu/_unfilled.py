"""The operators that make the results of an attention call beforehand, for its `.out` form to fill."""

import torch
from torch import Tensor

from attnkit.compat._errors import refuse
from attnkit.compat._torch_npu._layouts import INFERENCE, layout_named, page_axes
from attnkit.compat._torch_npu._registry import operator
from attnkit.ops.quantisation import QUANTISED_ELEMENTS


@operator("npu")
def _npu_fused_infer_attention_score_infer_output(
    query: Tensor,
    value: Tensor,
    *,
    input_layout: str = "BSH",
    quant_scale2: Tensor | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_lse_flag: bool = False,
    query_rope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """An unfilled `(out, lse)` for such a call."""
    refuse(quant_scale2=quant_scale2)
    return _unfilled(query, value, input_layout, block_table, num_heads, num_key_value_heads, softmax_lse_flag)


@operator("npu")
def _npu_fused_infer_attention_score_v2_infer_output(
    query: Tensor,
    value: Tensor,
    *,
    input_layout: str = "BSH",
    quant_scale_out: Tensor | None = None,
    block_table: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    return_softmax_lse: bool = False,
    query_rope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same, with the names of v2."""
    refuse(quant_scale_out=quant_scale_out)
    return _unfilled(query, value, input_layout, block_table, num_query_heads, num_key_value_heads, return_softmax_lse)


def _unfilled(
    query: Tensor, value: Tensor, layout: str, table: Tensor | None, heads: int, key_heads: int, with_lse: bool
) -> tuple[Tensor, Tensor]:
    inputs, output = layout_named(layout, INFERENCE)
    kv_axes = inputs if table is None else page_axes("value", value)
    q, v = inputs.view("query", query, heads), kv_axes.view("value", value, key_heads or heads)
    items = v.shape[-1] * (v.shape[2] if kv_axes.native == "PA_NZ" else 1)
    channels = items * (QUANTISED_ELEMENTS[v.dtype].per_item if v.dtype in QUANTISED_ELEMENTS else 1)
    sizes = dict(zip(inputs.native, q.shape, strict=True)) | {"D": channels, "H": heads * channels}
    lse_shape = [*(sizes[axis] for axis in ("TN" if "T" in sizes else "BNS")), 1] if with_lse else [0]
    return q.new_empty([sizes[axis] for axis in output.name]), q.new_empty(lse_shape, dtype=torch.float32)
