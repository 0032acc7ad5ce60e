"""`sparse_mode`, its mask and its window, as arguments of `flash_attn`."""

from torch import Tensor

from attnkit.compat._errors import unimplemented
from attnkit.compat._top_left import top_left_band
from attnkit.compat._torch_npu._arguments import first_rows, integers, wrong_shape
from attnkit.compat._torch_npu._storage import TOKEN_AXIS, Call, query_rows
from attnkit.ops.flash_attn.compressed_mask import COMPRESSED_MASK, differs_from_triangle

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
    has_row_for_each_sequence = one_query and mask.dim() == 2 and mask.shape[0] >= call["q"].shape[0]
    if has_row_for_each_sequence and mode <= MASK and not _is_compressed(mask):
        mask = mask.unsqueeze(1)
    return visibility(call, mode, mask, before, after)


def visibility(call: Call, mode: int, mask: Tensor, before: int, after: int) -> Call:
    rows, device = query_rows(call), call["q"].device
    if mode <= MASK:
        if mask.dim() > 2 and call["layout_q"] != "TND":
            mask = first_rows(mask, call["q"].shape[0])
        if mode == MASK or (before >= rows and mask.dim() and after >= mask.shape[-1]):
            return {"attn_mask": mask}
        return {"attn_mask": mask, "key_ranges": top_left_band(rows, device, before, after)}
    if not _is_compressed(mask):
        raise wrong_shape("atten_mask", mask, f"{COMPRESSED_MASK} when sparse_mode is {mode}")
    # A band without bounds hides nothing, but lets flash_attn tell the triangle from a mask of 2048 tokens.
    return {"mask_mode": "band"} | _closed_form(call, mode, before, after) | _unless_triangle(call, mask)


def _unless_triangle(call: Call, mask: Tensor) -> Call:
    if query_rows(call) < mask.shape[-1]:
        return {}
    if mask.dim() > 2:
        distinct = any(size > 1 and stride for size, stride in zip(mask.shape[:-2], mask.stride(), strict=False))
        if distinct and query_rows(call) == call["k"].shape[TOKEN_AXIS[call["layout_q"]]] == mask.shape[-1]:
            return {"attn_mask": mask.bool() & differs_from_triangle(mask)}
        mask = mask[(0,) * (mask.dim() - 2)]
    return {"attn_mask": mask if mask.itemsize == 1 else mask != 0}


def _closed_form(call: Call, mode: int, before: int, after: int) -> Call:
    rows, device = query_rows(call), call["q"].device
    if mode == BOTTOM_RIGHT:
        return {"mask_mode": "causal"}
    if mode == TOP_LEFT:
        return {"key_ranges": top_left_band(rows, device)}
    if before >= 0 and after >= 0:
        return {"win_left": before, "win_right": after}
    # A band that misses the diagonal is none of flash_attn's.
    diagonals = _lengths(call, "kv", call["k"]) - _lengths(call, "q", call["q"])
    return {"key_ranges": top_left_band(rows, device, before, after) + diagonals.view(-1, 1, 1)}


def _is_compressed(mask: Tensor) -> bool:
    return mask.shape == COMPRESSED_MASK or mask.shape[-2:] == COMPRESSED_MASK  # slicing a shape is slow


def _lengths(call: Call, side: str, tensor: Tensor) -> Tensor:
    if f"seqused_{side}" in call:
        return call[f"seqused_{side}"]
    if f"cu_seqlens_{side}" in call:
        return call[f"cu_seqlens_{side}"].diff()
    return integers((tensor.shape[TOKEN_AXIS[call["layout_q"]]],), tensor)
