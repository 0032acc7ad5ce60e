"""What graph capture calls: the `.out` forms of attention, and the operators that make their workspaces."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._torch_npu._arguments import Written, fill
from attnkit.compat._torch_npu._atb_attention import _npu_paged_attention
from attnkit.compat._torch_npu._fused_infer import npu_fused_infer_attention_score, npu_fused_infer_attention_score_v2
from attnkit.compat._torch_npu._registry import OPERATORS, operator

Pair = tuple[Tensor, Tensor]


def _add_out_form(attention: Callable[..., Pair], lse_flag: str) -> None:
    """Under `torch_npu` it takes its targets as a list, and under `torch.ops` as two keywords."""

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


def _workspace_operator(namespace: str, name: str, attention: Callable[..., Any]) -> Callable[..., Tensor]:
    signature = inspect.signature(attention).replace(return_annotation=Tensor)

    def workspace(*arguments: Any, **keywords: Any) -> Tensor:
        """Takes the operator's arguments. attnkit keeps its own scratch memory, so the workspace has no bytes."""
        return signature.bind(*arguments, **keywords).arguments["query"].new_empty(0, dtype=torch.uint8)

    workspace.__name__, vars(workspace)["__signature__"] = name, signature
    return operator(namespace)(workspace)


_add_out_form(npu_fused_infer_attention_score, "softmax_lse_flag")
_add_out_form(npu_fused_infer_attention_score_v2, "return_softmax_lse")
_npu_fused_infer_attention_score_get_max_workspace = _workspace_operator(
    "npu", "_npu_fused_infer_attention_score_get_max_workspace", npu_fused_infer_attention_score
)
_npu_fused_infer_attention_score_v2_get_max_workspace = _workspace_operator(
    "npu", "_npu_fused_infer_attention_score_v2_get_max_workspace", npu_fused_infer_attention_score_v2
)
_npu_paged_attention_get_workspace = _workspace_operator(
    "atb", "_npu_paged_attention_get_workspace", _npu_paged_attention
)
