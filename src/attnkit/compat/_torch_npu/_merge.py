"""`npu_attention_update`, which joins results over parts of the keys."""

import math
from collections.abc import Sequence

from torch import Tensor

from attnkit.compat._torch_npu._arguments import check_choice
from attnkit.compat._torch_npu._registry import operator
from attnkit.ops.merge_attention_states import merge_attention_states


def as_merged(lse: Tensor) -> Tensor:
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
    return out.squeeze(1), as_merged(total.squeeze(0)) if update_type else None
