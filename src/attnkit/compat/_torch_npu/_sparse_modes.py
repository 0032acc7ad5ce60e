"""`sparse_mode`, its mask and its window, as arguments of `flash_attn`."""

import torch
from torch import Tensor

from attnkit.compat._errors import unimplemented
from attnkit.compat._torch_npu._arguments import MAX, first_rows, integers, wrong_shape
from attnkit.compat._torch_npu._storage import Call, query_rows

_COMPRESSED = (2048, 2048)  # a fixed triangle that helps the hardware, and tells nothing
MASK_AND_WINDOW, MASK, TOP_LEFT, BOTTOM_RIGHT, BAND = _MODES = range(5)


def check_mode(mode: int) -> None:
    if mode not in _MODES:
        raise unimplemented("sparse_mode", mode)


def inference_visibility(call: Call, mode: int, mask: Tensor | None, before: int, after: int) -> Call:
    check_mode(mode)
    one_query = call["layout_q"] != "TND" and query_rows(call) == 1
    if one_query and "q_rope" not in call:  # Ascend decodes with a kernel that knows only full masks
        if mask is None or (mode > MASK and _is_compressed(mask)):
            return {}
        mode = MASK
    if mask is None:
        if mode != MASK_AND_WINDOW:
            raise ValueError(f"atten_mask is None, but is required when sparse_mode is {mode}")
        return {}
    if (
        mode <= MASK
        and one_query
        and mask.dim() == 2
        and mask.shape[0] >= call["q"].shape[0]
        and not _is_compressed(mask)
    ):
        mask = mask.unsqueeze(1)  # a row for each sequence
    return visibility(call, mode, mask, before, after)


def visibility(call: Call, mode: int, mask: Tensor, before: int, after: int) -> Call:
    if mode <= MASK:
        if mask.dim() > 2 and call["layout_q"] != "TND":
            mask = first_rows(mask, call["q"].shape[0])
        if mode == MASK or (before >= query_rows(call) and mask.dim() and after >= mask.shape[-1]):
            return {"attn_mask": mask}
        return {"attn_mask": mask, "key_ranges": top_left_band(call, before, after)}
    if not _is_compressed(mask):
        raise wrong_shape("atten_mask", mask, f"{_COMPRESSED} when sparse_mode is {mode}")
    if mode == BOTTOM_RIGHT:
        return {"mask_mode": "causal"}
    if mode == TOP_LEFT:
        return {"key_ranges": top_left_band(call, MAX, 0)}
    if before >= 0 and after >= 0:
        return {"mask_mode": "band", "win_left": before, "win_right": after}
    # A band that misses the diagonal is none of flash_attn's.
    diagonals = _lengths(call, "kv", call["k"]) - _lengths(call, "q", call["q"])
    return {"key_ranges": top_left_band(call, before, after) + diagonals.view(-1, 1, 1)}


def _is_compressed(mask: Tensor) -> bool:
    return mask.shape == _COMPRESSED or mask.shape[-2:] == _COMPRESSED  # slicing a shape is slow


def top_left_band(call: Call, before: int, after: int) -> Tensor:
    """The `key_ranges` with which query i sees the keys from i - before to i + after."""
    reaches = integers((-min(before, MAX), min(after, MAX) + 1), call["q"])
    return torch.arange(query_rows(call), device=reaches.device).view(1, -1, 1) + reaches


def _lengths(call: Call, side: str, tensor: Tensor) -> Tensor:
    if f"seqused_{side}" in call:
        return call[f"seqused_{side}"]
    if f"cu_seqlens_{side}" in call:
        return call[f"cu_seqlens_{side}"].diff()
    return integers((tensor.shape[call["layout_q"].index("S")],), tensor)
