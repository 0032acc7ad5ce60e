"""What graph capture calls: the `.out` forms of attention, and the operators that make their workspaces and outputs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._shared import refuse
from attnkit.compat._torch_npu._atb_attention import _npu_paged_attention
from attnkit.compat._torch_npu._inference import (
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
    result_dtype,
)
from attnkit.compat._torch_npu._operator import OPERATORS, Written, fill, operator
from attnkit.compat._torch_npu._translate import INFERENCE, layout_named, page_axes
from attnkit.ops.quantisation import QUANTISED_ELEMENTS

Pair = tuple[Tensor, Tensor]


def _add_out_form(attention: Callable[..., Pair], lse_flag: str) -> None:
    """Give an operator its `.out` form, whose targets are a list under `torch_npu` and keywords under `torch.ops`."""

    def with_list(*tensors: Tensor, out: Sequence[Tensor], workspace: Tensor | None = None, **options: Any) -> Any:
        if not (isinstance(out, (list, tuple)) and len(out) == 2 and all(map(torch.is_tensor, out))):
            raise ValueError(f"out is of type {type(out).__name__}, but must be a list of two tensors, [out, lse]")
        result, lse = attention(*tensors, **options)
        if options.get(lse_flag):
            return fill(attention_out=(out[0], result), softmax_lse=(out[1], lse))
        return *fill(attention_out=(out[0], result)), out[1]

    def with_keywords(*tensors: Tensor, attention_out: Tensor, softmax_lse: Tensor, **options: Any) -> Pair:
        return with_list(*tensors, out=(attention_out, softmax_lse), **options)

    signature, keyword = inspect.signature(attention), inspect.Parameter.KEYWORD_ONLY
    workspace = inspect.Parameter("workspace", keyword, default=None, annotation=Tensor | None)
    targets = [inspect.Parameter(name, keyword, annotation=Written) for name in ("attention_out", "softmax_lse")]
    parameters = [*signature.parameters.values(), workspace, *targets]
    vars(with_keywords)["__signature__"] = signature.replace(parameters=parameters)
    vars(attention)["out"], OPERATORS["npu", f"{attention.__name__}.out"] = with_list, with_keywords


def _add_workspace(namespace: str, name: str, attention: Callable[..., Any]) -> None:
    signature = inspect.signature(attention).replace(return_annotation=Tensor)

    def workspace(*arguments: Any, **keywords: Any) -> Tensor:
        """Return an empty workspace for the operator's arguments, as attnkit keeps its own scratch memory."""
        return signature.bind(*arguments, **keywords).arguments["query"].new_empty(0, dtype=torch.uint8)

    workspace.__name__, vars(workspace)["__signature__"] = name, signature
    operator(namespace)(workspace)


_add_out_form(npu_fused_infer_attention_score, "softmax_lse_flag")
_add_out_form(npu_fused_infer_attention_score_v2, "return_softmax_lse")
_add_workspace("npu", "_npu_fused_infer_attention_score_get_max_workspace", npu_fused_infer_attention_score)
_add_workspace("npu", "_npu_fused_infer_attention_score_v2_get_max_workspace", npu_fused_infer_attention_score_v2)
_add_workspace("atb", "_npu_paged_attention_get_workspace", _npu_paged_attention)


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
) -> Pair:
    """Return an uninitialised `(out, lse)` for the `.out` form of `npu_fused_infer_attention_score` to fill."""
    refuse(quant_scale2=quant_scale2)
    heads, dtype = (num_heads, num_key_value_heads), result_dtype(query, query_rope)
    return _allocate(query, value, input_layout, block_table, *heads, softmax_lse_flag, dtype)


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
) -> Pair:
    """Return an uninitialised `(out, lse)` for the `.out` form of `npu_fused_infer_attention_score_v2` to fill."""
    refuse(quant_scale_out=quant_scale_out)
    heads, dtype = (num_query_heads, num_key_value_heads), result_dtype(query, query_rope)
    return _allocate(query, value, input_layout, block_table, *heads, return_softmax_lse, dtype)


def _allocate(
    query: Tensor,
    value: Tensor,
    layout: str,
    table: Tensor | None,
    heads: int,
    key_heads: int,
    with_lse: bool,
    dtype: torch.dtype,
) -> Pair:
    inputs, output = layout_named(layout, INFERENCE)
    kv_axes = inputs if table is None else page_axes("value", value)
    q, v = inputs.view("query", query, heads), kv_axes.view("value", value, key_heads or heads)
    items = v.shape[-1] * (v.shape[2] if kv_axes.native == "PA_NZ" else 1)
    channels = items * (QUANTISED_ELEMENTS[v.dtype].per_item if v.dtype in QUANTISED_ELEMENTS else 1)
    sizes = dict(zip(inputs.native, q.shape, strict=True)) | {"D": channels, "H": heads * channels}
    lse_shape = [*(sizes[axis] for axis in ("TN" if "T" in sizes else "BNS")), 1] if with_lse else [0]
    return q.new_empty([sizes[axis] for axis in output.name], dtype=dtype), q.new_empty(lse_shape, dtype=torch.float32)
