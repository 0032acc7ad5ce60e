"""`npu_dynamic_quant`, in PyTorch operators."""

import torch
from torch import Tensor

from attnkit.compat._errors import refuse, unimplemented
from attnkit.compat._torch_npu._arguments import integers, listed, wrong_shape
from attnkit.compat._torch_npu._dtypes import Dtype
from attnkit.compat._torch_npu._registry import operator

_LARGEST_CODE: dict[Dtype, int] = {None: 127, torch.int8: 127, torch.quint4x2: 7}


@operator("npu")
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Dtype = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns symmetric codes, in int8 or as eight int4 in an int32, and a float32 scale for each row."""
    refuse(dst_type_max=dst_type_max)
    if dst_type not in _LARGEST_CODE:
        raise unimplemented("dst_type", dst_type)
    if quant_mode != "pertoken":
        raise unimplemented("quant_mode", quant_mode)
    largest, per_item = _LARGEST_CODE[dst_type], 8 if dst_type == torch.quint4x2 else 1
    if not input.is_floating_point() or not input.dim() or not input.shape[-1] or input.shape[-1] % per_item:
        raise wrong_shape("input", input, f"a float tensor whose rows are a positive multiple of {per_item} long")

    z = input.float()
    if smooth_scales is not None or group_index is not None:
        z = z * _smoothing(input, smooth_scales, group_index)
    scale = z.abs().amax(-1, keepdim=True) / largest
    scale = scale.masked_fill(scale == 0, 1)
    codes = (z / scale).round_().clamp_(-largest - 1, largest).to(torch.int8)
    if per_item > 1:
        codes = (codes[..., ::2] & 15 | codes[..., 1::2] << 4).contiguous().view(torch.int32)
    return codes.contiguous(), scale.squeeze(-1)


def _smoothing(x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None) -> Tensor:
    if smooth_scales is None:
        raise ValueError("smooth_scales is None, but is required with group_index")
    totals = [] if group_index is None else list(listed("group_index", group_index))
    if smooth_scales.shape != (wanted := x.shape[-1:] if group_index is None else (len(totals), x.shape[-1])):
        raise wrong_shape("smooth_scales", smooth_scales, tuple(wanted))
    if group_index is None:
        return smooth_scales
    rows = x.numel() // x.shape[-1]
    if [0, *totals] != sorted([0, *totals]) or totals[-1:] != [rows]:
        raise ValueError(f"group_index is {totals}, but must be running totals that end at the {rows} rows of input")
    counts = integers((0, *totals), x).diff()
    return smooth_scales.repeat_interleave(counts, 0, output_size=rows).view(x.shape)
