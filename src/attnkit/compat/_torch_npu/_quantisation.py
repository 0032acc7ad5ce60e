"""torch_npu's static quantisation, and its two packed formats: eight int4 in an int32, and a scale in an int64."""

import torch
from torch import Tensor

from attnkit.compat._shared import refuse, wrong_shape
from attnkit.compat._torch_npu._operator import Dtype, as_dtype, check_float, operator
from attnkit.ops.checks import check_choice, check_dtype, integer
from attnkit.problem.view import Element, Spec

INT4_PER_WORD = Element.INT4.per_item
BIT_FIELDS = (torch.int64, torch.uint64)
"""A scale of such a dtype has the top 19 bits of a float32 in its low word, and a signed offset in bits 37 to 45."""
_CUT_BITS, _OFFSET_AT, _OFFSET_BITS, _MARK = 13, 37, 9, 1 << 46
_PLAIN: dict[Dtype, torch.dtype] = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_PLAIN |= {dtype: dtype for dtype in _PLAIN.values()}


@operator("npu")
def npu_quantize(
    self: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: Dtype, axis: int = 1, div_mode: bool = True
) -> Tensor:
    """Return round(x / scales + zero_points) as plain integers.

    Without `div_mode` it multiplies, gives int8 or packed int4, and reads any `axis` above -2 as the last.
    """
    dtype = as_dtype("dtype", dtype)
    check_choice("dtype", dtype, _PLAIN if div_mode else (torch.qint8, torch.int8, torch.quint4x2))
    check_float("self", self)
    rank = self.dim()

    def along_axis(name: str, values: Tensor) -> Tensor:
        if values.numel() == 1:
            return values.reshape(()).float()
        at = integer("axis", axis if div_mode or axis < -1 else -1, -rank, rank - 1) % rank
        if values.numel() != self.shape[at] or values.numel() not in values.shape:
            raise wrong_shape(name, values, f"({self.shape[at]},) along axis {at} of self, or (1,)")
        return values.reshape(-1, *[1] * (rank - 1 - at)).float()

    y = (torch.div if div_mode else torch.mul)(self.float(), along_axis("scales", scales))
    if zero_points is not None:
        y += along_axis("zero_points", zero_points)
    if dtype == torch.quint4x2:
        return packed_int4("self", y.round_().clamp_(-8, 7).to(torch.int8))
    return rounded(y, _PLAIN[dtype])


def rounded(x: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Round to the nearest integer, with ties to even, and clamp to the dtype's range."""
    limits = torch.iinfo(dtype)
    wide = x.double() if dtype == torch.int32 else x  # whose largest value is no float32
    return wide.round().clamp_(limits.min, limits.max).to(dtype)


@operator("npu")
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Pack an int32 matrix of int4 values along its last axis, eight in each int32."""
    refuse(inner_k_tiles=inner_k_tiles)
    if weight.dim() != 2 or weight.dtype != torch.int32:
        raise wrong_shape("weight", weight, "a matrix of int32")
    return packed_int4("weight", weight.to(torch.int8))


def packed_int4(name: str, values: Tensor) -> Tensor:
    """Pack int8 values along the last axis, the lowest nibble first."""
    if not values.dim() or values.shape[-1] % INT4_PER_WORD:
        raise wrong_shape(name, values, f"one whose rows are a multiple of {INT4_PER_WORD} long, for int4")
    return (values[..., ::2] & 15 | values[..., 1::2] << 4).contiguous().view(torch.int32)


def unpacked_int4(words: Tensor) -> Tensor:
    pairs = words.flatten().contiguous().view(torch.int8)
    return torch.stack([pairs << 4 >> 4, pairs >> 4], -1).view(*words.shape[:-1], words.shape[-1] * INT4_PER_WORD)


@operator("npu")
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None = None, round_mode: int = 0) -> Tensor:
    """Pack float32 scales and offsets in int64. `round_mode` 0 cuts a scale to 19 bits, and 1 rounds it to them."""
    check_choice("round_mode", round_mode, (0, 1))
    for name, values in (("scale", scale), ("offset", offset)):
        if values is not None and (values.dtype != torch.float32 or values.shape[:-1] not in ((), (1,))):
            raise wrong_shape(name, values, "float32, of (n,) or (1, n)")
    bits = scale.view(torch.int32).long() & 0xFFFFFFFF
    if round_mode:
        bits = bits + (1 << _CUT_BITS - 1) - 1 + (bits >> _CUT_BITS & 1)
    fields = bits >> _CUT_BITS << _CUT_BITS | _MARK
    if offset is None:
        return fields
    if 1 not in (offset.numel(), scale.numel()) and offset.numel() != scale.numel():
        raise wrong_shape("offset", offset, f"({scale.numel()},), like scale, or (1,)")
    end = 1 << _OFFSET_BITS - 1
    return fields | (offset.round().clamp(-end, end - 1).long() & 2 * end - 1) << _OFFSET_AT


def cut(scale: Tensor) -> Tensor:
    """Return what a bit field keeps of float32 scales, given as those or as their bits."""
    return (scale.view(torch.int32) >> _CUT_BITS << _CUT_BITS).view(torch.float32)


def scale_and_offset(name: str, fields: Tensor) -> tuple[Tensor, Tensor]:
    """Undo `npu_trans_quant_param`."""
    check_dtype(Spec.of(name, fields), BIT_FIELDS)
    bits = fields.view(torch.int64)
    return cut(bits.int()), (bits << 64 - _OFFSET_AT - _OFFSET_BITS >> 64 - _OFFSET_BITS).float()
