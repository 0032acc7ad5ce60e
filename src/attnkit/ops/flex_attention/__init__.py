"""`flex_attention`: PyTorch's function of that name, with its `score_mod` and `mask_mod` compiled into our kernels.

tracing       runs a function on stand-ins, and finds its program
values        the numbers and tables that the stand-ins stand for
operations    what PyTorch's operations mean in a program
block_mask    turns a `BlockMask` into a block map
operator      lowers a call whose functions are programs, in both passes
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnkit.backends import current_choice
from attnkit.ops.checks import FLOATS, finite, flag
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.flex_attention.block_mask import tiles_of
from attnkit.ops.flex_attention.operator import TOKENS, Options, attend, named
from attnkit.runtime.process import imported
from attnkit.runtime.threads import without_lost_pool
from attnkit.runtime.torch_internals import assume_constant_result, hide_from_dynamo, is_watched

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

_PYTORCH = "torch.nn.attention.flex_attention"
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: Literal[False] = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: None = None,
) -> Tensor: ...
@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: Literal[True] = True,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: Literal[False] = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest,
) -> tuple[Tensor, AuxOutput]: ...
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]:
    """Compute attention with any elementwise change to its scores and any mask, as PyTorch's `flex_attention` does.

    On the CPU it needs no C++ compiler, and has gradients, also for the tensors that `score_mod` captures. Those, and
    Python numbers, may change between calls without a new compile. CUDA tensors go to PyTorch's function.

    Args:
        query: (B, H, L, E); float16, bfloat16 or float32, with any strides.
        key: (B, Hkv, S, E). With a `block_mask` of B sequences, its batch size may be 1.
        value: (B, Hkv, S, Ev).
        score_mod: A function of (score, b, h, q_idx, kv_idx) that returns the new score. An index that it puts out of
            a tensor's range is wrapped if it is negative, as in Python, and then clamped.
        block_mask: PyTorch's `BlockMask`. Its `mask_mod` runs only on the blocks that are partly visible.
        scale: What q . k is multiplied by before `score_mod`; by default 1 / sqrt(E).
        enable_gqa: Let H be any multiple of Hkv.
        return_lse: Also return the lse.
        kernel_options: Tuning for PyTorch's kernels. The CPU's have no use for it.
        return_aux: PyTorch's `AuxRequest`, for the lse and for each row's largest score.

    Returns:
        `out`, which is (B, H, L, Ev) with its axes in the order of the query's in memory; or `(out, lse)`; or
        `(out, AuxOutput(lse, max_scores))`. Those two are float32 and (B, H, L), and the logarithm is natural. A row
        that sees no key has zeros in `out`, and -inf in both.

    Example:
        ```python
        from torch.nn.attention.flex_attention import create_block_mask

        query, key, value = torch.randn(3, 1, 4, 512, 64)
        slopes = torch.rand(4)
        causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, 512, 512, device="cpu")
        out = attnkit.flex_attention(query, key, value, lambda s, b, h, i, j: s + slopes[h] * (j - i), causal)
        ```
    """
    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    if isinstance(query, Tensor) and _is_pytorchs(query.device):
        from torch.nn.attention import flex_attention as pytorchs

        aux = {} if return_aux is None else {"return_aux": return_aux}  # older versions lack the argument
        return pytorchs.flex_attention(*arguments, **aux)  # type: ignore[call-overload]
    if is_dynamo_compiling():  # the functions are traced afresh at each call, which a graph would skip
        return torch.compiler.disable(_flex_attention)(*arguments, return_aux)
    return without_lost_pool(_flex_attention, *arguments, return_aux)


@assume_constant_result
def _is_pytorchs(device: torch.device) -> bool:
    return (current_choice().name or ("triton" if device.type == "cuda" else "")) == "triton"


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: Any,
    enable_gqa: Any,
    return_lse: Any,
    kernel_options: Any,
    return_aux: Any,
) -> Any:
    tensors = _checked_tokens(query, key, value, flag("enable_gqa", enable_gqa), block_mask)
    wants_lse, wants_max = _checked_request(flag("return_lse", return_lse), return_aux)
    if kernel_options is not None and not isinstance(kernel_options, Mapping):
        raise ValueError(f"kernel_options is {kernel_options!r}, but must be a dict or None")
    if _is_pytorchs_own(score_mod, "BlockMask"):
        raise ValueError("score_mod is a BlockMask, but must be a function or None. Pass the mask as block_mask=")
    score_text, captured = _traced("score_mod", score_mod, tensors)
    mask_text, height, width = "", 1, 1
    if block_mask is not None:
        mask_text, _ = _traced("mask_mod", block_mask.mask_mod, tensors)  # first, as a sliced mask's says what to do
        tensors["block_mask"], height, width = tiles_of(block_mask, query, key)
    scale = 1 / math.sqrt(max(query.shape[3], 1)) if scale is None else finite("scale", scale)
    options = Options(score_text, mask_text, captured, height, width, scale, wants_lse or wants_max)
    out, *rows = attend(tensors, options)
    if return_aux is None:
        return (out, rows[0]) if wants_lse else out
    return out, sys.modules[_PYTORCH].AuxOutput(rows[0] if wants_lse else None, rows[1] if wants_max else None)


hide_from_dynamo(_flex_attention)
hide_from_dynamo(without_lost_pool)


def _is_pytorchs_own(x: Any, name: str) -> bool:
    """Tell whether x is of that class in PyTorch's module, which is loaded if it is."""
    return isinstance(x, getattr(sys.modules.get(_PYTORCH), name, ()))


def _checked_tokens(query: Any, key: Any, value: Any, enable_gqa: bool, block_mask: Any) -> dict[str, Tensor]:
    """Check what PyTorch's function does before its operator, and apply autocast and a broadcast of the batch."""
    tensors = dict(zip(TOKENS, (query, key, value), strict=True))
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.is_nested or x.dim() != 4:
            check_tensors({name: x})
            raise NotImplementedError(f"{name} has shape {tuple(x.shape)}, but must be 4D: (B, H, S, E)")
    if block_mask is not None and not _is_pytorchs_own(block_mask, "BlockMask"):
        maker = ". torch.nn.attention.flex_attention.create_block_mask makes one from a mask_mod"
        raise ValueError(f"block_mask is of type {type(block_mask).__name__}, but must be a BlockMask or None{maker}")
    (batch, heads, _, size), (kv_batch, kv_heads, _, kv_size) = query.shape, key.shape
    if size != kv_size:
        raise ValueError(f"key has the embedding dimension {kv_size}, but query has {size}")
    if heads != kv_heads and not (enable_gqa and kv_heads and heads % kv_heads == 0):
        rule = "a multiple of that" if enable_gqa else "the same number of heads, unless enable_gqa=True"
        raise ValueError(f"key has {kv_heads} heads and query has {heads}, but query must have {rule}")
    if query.is_cpu and torch.is_autocast_enabled("cpu"):
        tensors = {
            name: x.to(torch.get_autocast_dtype("cpu")) if x.dtype in FLOATS else x for name, x in tensors.items()
        }
    if batch != kv_batch:
        if kv_batch != 1 or value.shape[0] != 1 or block_mask is None or block_mask.kv_num_blocks.shape[0] != batch:
            raise ValueError(
                f"key has batch size {kv_batch}, but must have the same batch size as query, {batch}, or 1 if "
                "block_mask has query's"
            )
        check_tensors(tensors)
        tensors |= {name: tensors[name].expand(batch, -1, -1, -1) for name in TOKENS[1:]}
    return tensors


def _checked_request(return_lse: bool, return_aux: Any) -> tuple[bool, bool]:
    if return_aux is None:
        return return_lse, False
    if not _is_pytorchs_own(return_aux, "AuxRequest"):
        raise ValueError(f"return_aux is {return_aux!r}, but must be an AuxRequest or None")
    if return_lse:
        raise ValueError("Cannot specify both return_lse and return_aux: ask for the lse with AuxRequest(lse=True)")
    return flag("return_aux.lse", return_aux.lse), flag("return_aux.max_scores", return_aux.max_scores)


def _traced(role: str, function: Any, tensors: dict[str, Tensor]) -> tuple[str, int]:
    """Add what the function captures to the operands. Return its program's text, and how many tensors it has."""
    if function is None:
        return "", 0
    text, captured, numbers = imported(f"{__name__}.tracing").trace(role, function, tensors["query"].device)
    if numbers and is_watched():  # a tracer must see where the tensor comes from
        tensors[f"{role}'s numbers"] = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    elif numbers:
        tensors[f"{role}'s numbers"] = torch.from_numpy(np.array(numbers, np.int64))
    tensors |= named(role, captured)
    return text, len(captured)
