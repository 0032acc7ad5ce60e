"""`torch.nn.functional.scaled_dot_product_attention`, on `flash_attn`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnkit.compat._sdpa_direct import prepare
from attnkit.compat._shared import top_left_band, unexpanded
from attnkit.ops.checks import FLOATS, one_of
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.flash_attn import flash_attn


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute what PyTorch's function of this name does, with gradients, in float16, bfloat16 or float32.

    Args:
        query: (..., Nq, L, E). Leading axes broadcast against those of key and value.
        key: (..., Nkv, S, E).
        value: (..., Nkv, S, Ev).
        attn_mask: Broadcasts to (..., Nq, L, S). Boolean, where True is visible, or added to the scores; or a
            `torch.nn.attention.bias.CausalBias`.
        dropout_p: The chance that a probability is zeroed. The others are divided by 1 - dropout_p.
        is_causal: Query i sees the keys up to i: aligned to the top left.
        scale: 1 / sqrt(E) if None.
        enable_gqa: Let Nq be any multiple of Nkv.

    Returns:
        A tensor of shape (..., Nq, L, Ev).

    Example:
        ```python
        torch.nn.functional.scaled_dot_product_attention = attnkit.scaled_dot_product_attention
        ```
    """
    tensors = {"q": query, "k": key, "v": value}
    if attn_mask is not None:
        tensors["attn_mask"] = attn_mask
    direct = prepare.unless_watched(tensors, (dropout_p, is_causal, scale, enable_gqa))
    if direct and not torch.is_autocast_enabled("cpu"):
        return direct(tensors)
    return _translated(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _translated(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Check any call, and express it as one of `flash_attn`."""
    for name, option in (("dropout_p", dropout_p), ("is_causal", is_causal), ("enable_gqa", enable_gqa)):
        if isinstance(option, (Tensor, np.ndarray)) and math.prod(option.shape) != 1:
            raise ValueError(f"{name} has shape {tuple(option.shape)}, but must be a scalar")
    tensors, mask_mode = {"query": query, "key": key, "value": value}, "none"
    is_bias = type(attn_mask).__name__ == "CausalBias"  # importing the class would import Dynamo
    if attn_mask is not None and not is_bias:
        tensors["attn_mask"] = attn_mask
    check_tensors(tensors)
    if not query.is_meta and torch.is_autocast_enabled(device := query.device.type):
        lower = torch.get_autocast_dtype(device)
        tensors = {name: x.to(lower) if x.dtype in FLOATS else x for name, x in tensors.items()}
    _check_tensors(tensors)
    if is_bias:
        is_causal, mask_mode = _causal_bias(attn_mask, is_causal, query, key)

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(tensors[name], max(rank, 4)) for name in ("query", "key", "value"))
    batch, heads = _leading_axes(q, k, v, enable_gqa)
    shape = (*batch, heads, q.shape[-2], v.shape[-1])
    options = _mask(tensors["attn_mask"], (*shape[:-1], k.shape[-2]), rank) if "attn_mask" in tensors else {}
    if heads == 0:  # flash_attn takes no sequences, but needs a head
        return (q[..., :0] @ (k[..., :0].mT @ v)).reshape(shape[-rank:])
    if is_causal:
        options["key_ranges"] = top_left_band(q.shape[-2], q.device)
    q, k, v = _flat(q, batch, heads), _flat(k, batch, k.shape[-3]), _flat(v, batch, v.shape[-3])
    options.update({"layout_q": "BNSD", "softmax_scale": scale, "mask_mode": mask_mode})
    if dropout_p:
        options["dropout_p"] = dropout_p.item() if isinstance(dropout_p, (Tensor, np.ndarray)) else dropout_p
    if rank == 4 and q.stride(2) > q.stride(1) > 0:  # like PyTorch's, the result is laid out as the query is
        return flash_attn(q, k, v, layout_out="BSND", **options).transpose(1, 2)
    return flash_attn(q, k, v, **options).view(shape[-rank:])


def _causal_bias(bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> tuple[bool, str]:
    """Return the `is_causal` and the `mask_mode` that a `CausalBias` stands for."""
    if is_causal:
        raise ValueError("is_causal is True, but must be False when attn_mask is a CausalBias")
    given, wanted = (bias.seq_len_q, bias.seq_len_kv), (query.shape[-2], key.shape[-2])
    if bias.variant.name == "LOWER_RIGHT" and given == wanted:
        return False, "causal"
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:  # PyTorch then ignores its lengths
        return True, "none"
    raise ValueError(f"attn_mask is a CausalBias for lengths {given}, but those of query and key are {wanted}")


def _check_tensors(tensors: dict[str, Tensor]) -> None:
    query = tensors["query"]
    if query.dtype not in FLOATS:
        raise NotImplementedError(f"query has dtype {one_of([query.dtype])}, but attnkit runs {one_of(FLOATS)}")
    for name, tensor in tensors.items():
        allowed = [query.dtype, torch.bool, torch.float32] if name == "attn_mask" else [query.dtype]
        if tensor.dtype not in allowed:
            raise ValueError(f"{name} has dtype {one_of([tensor.dtype])}, but must be {one_of(allowed)}")
        if tensor.dim() < 2 and name != "attn_mask":
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be (..., tokens, channels)")


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() >= rank else tensor[(None,) * (rank - tensor.dim())]


def _leading_axes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[list[int], int]:
    """Return the batch axes of the result, and its number of heads."""
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if v.shape[-3] != kv_heads:
        raise NotImplementedError(f"value has {v.shape[-3]} heads, but attnkit needs as many as key has, {kv_heads}")
    if not enable_gqa and heads != kv_heads and heads != 1 and kv_heads != 1:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}, which needs enable_gqa=True")
    batch = []
    for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        batch.append([*(size for size in sizes if size != 1), 1][0])
        if any(size != 1 and size != batch[-1] for size in sizes):
            shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
            raise ValueError(f"query, key and value have shapes {shapes}, whose leading axes do not broadcast")
    if torch.jit.is_tracing():  # a size that is 1 now need not be in later calls
        batch = list(torch.broadcast_tensors(*(x[..., :0, :0, :0] for x in (q, k, v)))[0].shape[:-3])
    return batch, kv_heads if heads == 1 and not enable_gqa else heads


def _flat(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    """Give a tensor exactly one batch axis. It is copied only if several cannot be merged."""
    if not torch.jit.is_tracing() and tensor.dim() == 4 and tensor.shape[0] == batch[0] and tensor.shape[1] == heads:
        return tensor
    return tensor.expand(*batch, heads, -1, -1).reshape(math.prod(batch), heads, *tensor.shape[-2:])


def _mask(given: Tensor, scores: tuple[int, ...], rank: int) -> dict[str, Any]:
    """Return the argument of `flash_attn` that stands for PyTorch's `attn_mask`."""
    mask = _with_rank(given, len(scores))
    if given.dim() > rank or any(size != 1 and size != full for size, full in zip(mask.shape, scores, strict=True)):
        raise ValueError(f"attn_mask has shape {tuple(given.shape)}, but must broadcast to {scores[-rank:]}")
    if mask.dtype == torch.bool:  # True is visible here, and hidden for flash_attn. What was expanded stays small.
        mask = ~(mask if torch.jit.is_tracing() else unexpanded(mask))  # a trace's later masks need not be expanded
    mask = _flat(mask, list(scores[:-3]), mask.shape[-3]).expand(-1, -1, -1, scores[-1])
    return {"attn_mask" if mask.dtype == torch.bool else "attn_bias": mask}
