"""`sparse_mode`, its mask and its window, as arguments of `flash_attn`."""

from enum import IntEnum

import torch
from torch import Tensor

from attnkit.compat._errors import unimplemented
from attnkit.compat._torch_npu._arguments import MAX, first_rows, integers, wrong_shape
from attnkit.compat._torch_npu._storage import Call, query_rows

_COMPRESSED = (2048, 2048)  # a fixed triangle that helps the hardware, and tells nothing


class Mode(IntEnum):
    MASK_AND_WINDOW = 0
    MASK = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3
    BAND = 4


_MODES = tuple(Mode)


def checked_mode(sparse_mode: int) -> Mode:
    if sparse_mode not in _MODES:
        raise unimplemented("sparse_mode", sparse_mode)
    return _MODES[sparse_mode]


def inference_visibility(call: Call, sparse_mode: int, mask: Tensor | None, before: int, after: int) -> Call:
    mode, one_query = checked_mode(sparse_mode), call["layout_q"] != "TND" and query_rows(call) == 1
    if one_query and "q_rope" not in call:  # Ascend decodes with a kernel that knows only full masks
        if mask is None or (mode > Mode.MASK and mask.shape[-2:] == _COMPRESSED):
            return {}
        mode = Mode.MASK
    if mask is None:
        if mode:
            raise ValueError(f"atten_mask is None, but is required when sparse_mode is {sparse_mode}")
        return {}
    if mode <= Mode.MASK and one_query and mask.dim() == 2 and mask.shape[0] == call["q"].shape[0]:
        mask = mask.unsqueeze(1)  # a row for each sequence
    return visibility(call, mode, mask, before, after)


def visibility(call: Call, mode: Mode, mask: Tensor, before: int, after: int) -> Call:
    if mode <= Mode.MASK:
        if mask.dim() > 2 and call["layout_q"] != "TND":
            mask = first_rows(mask, call["q"].shape[0])
        if mode is Mode.MASK or (before >= query_rows(call) and mask.dim() and after >= mask.shape[-1]):
            return {"attn_mask": mask}
        return {"attn_mask": mask, "key_ranges": top_left_band(call, before, after)}
    if mask.shape[-2:] != _COMPRESSED:
        raise wrong_shape("atten_mask", mask, f"{_COMPRESSED} when sparse_mode is {mode:d}")
    if mode is Mode.BOTTOM_RIGHT:
        return {"mask_mode": "causal"}
    if mode is Mode.TOP_LEFT:
        return {"key_ranges": top_left_band(call, MAX, 0)}
    if before >= 0 and after >= 0:
        return {"mask_mode": "band", "win_left": before, "win_right": after}
    # A band that misses the diagonal is none of flash_attn's.
    diagonals = _lengths(call, "kv", call["k"]) - _lengths(call, "q", call["q"])
    return {"key_ranges": top_left_band(call, before, after) + diagonals.view(-1, 1, 1)}


def top_left_band(call: Call, before: int, after: int) -> Tensor:
    """The `key_ranges` with which query i sees the keys from i - before to i + after."""
    device = call["q"].device
    reaches = integers([-min(before, MAX), min(after, MAX) + 1], device)
    return torch.arange(query_rows(call), device=device).view(1, -1, 1) + reaches


def _lengths(call: Call, side: str, tensor: Tensor) -> Tensor:
    if f"seqused_{side}" in call:
        return call[f"seqused_{side}"]
    if f"cu_seqlens_{side}" in call:
        return call[f"cu_seqlens_{side}"].diff()
    return integers([tensor.shape[call["layout_q"].index("S")]], tensor.device)
