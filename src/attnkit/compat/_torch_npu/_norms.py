"""torch_npu's RMSNorms, with a residual and with quantised results, and its dynamic quantisation.

A norm covers as many trailing axes as gamma has. Scales and zero points for each channel are folded into its weight
and bias, so that one kernel does it all.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._shared import refuse, unimplemented, wrong_shape
from attnkit.compat._torch_npu._operator import OPERATORS, Dtype, as_tensor, as_tuple, operator
from attnkit.compat._torch_npu._quantisation import packed_int4
from attnkit.ops.checks import check_choice
from attnkit.ops.norm import rms_norm

_NAMES = {"weight": "gamma", "bias": "beta", "eps": "epsilon"}
_ADD_NAMES = _NAMES | {"x": "x1", "residual": "x2"}
_QUANT_MAX: dict[Dtype, int] = {None: 127, torch.int8: 127, torch.quint4x2: 7}

_Affine = tuple[Tensor, Tensor | None]


@operator("npu", names=_NAMES | {"x": "self"})
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return `(y, rstd)`."""
    return rms_norm(self, gamma, eps=epsilon, begin_norm_axis=_first_axis(self, gamma), return_rstd=True)


@operator("npu", names=_NAMES | {"x": "self"})
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return `(y, rstd)` for a weight of 1 + gamma."""
    return rms_norm(self, gamma, eps=epsilon, begin_norm_axis=_first_axis(self, gamma), gemma=True, return_rstd=True)


@operator("npu", names=_ADD_NAMES)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise x1 + x2, and return `(y, rstd, x1 + x2)`."""
    return _add_and_norm(x1, x2, gamma, None, epsilon)


@operator("_C_ascend", names=_ADD_NAMES)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise x1 + x2, and return `(y + beta, rstd, x1 + x2)`."""
    return _add_and_norm(x1, x2, gamma, beta, epsilon)


def _add_and_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    axis = _first_axis(x1, gamma)
    y, summed, rstd = rms_norm(
        x1, gamma, beta, residual=x2, eps=eps, begin_norm_axis=axis, return_sum=True, return_rstd=True
    )
    return y, rstd, summed


def _gemma_of_vllm_ascend(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return npu_gemma_rms_norm(x, gamma, epsilon)


OPERATORS["_C_ascend", "npu_gemma_rms_norm"] = _gemma_of_vllm_ascend


def _first_axis(x: Tensor, gamma: Tensor) -> int:
    """Return the first normalised axis, and refuse a gamma of another shape, which `rms_norm` would broadcast."""
    if not gamma.dim() or x.shape[-gamma.dim() :] != gamma.shape:
        raise wrong_shape("gamma", gamma, f"a trailing part of the input's shape, {tuple(x.shape)}")
    return -gamma.dim()


@operator("npu", names=_ADD_NAMES)
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: Dtype = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(y1, y2, x1 + x2)`, where each y is int8(norm / scales + zero_points). `scales2` defaults to 1."""
    if dst_type not in (None, torch.int8):
        raise unimplemented("dst_type", dst_type)
    if axis not in (-1, x1.dim() - 1):
        raise unimplemented("axis", axis)
    if scales2 is None and zero_points2 is not None:
        raise ValueError("scales2 is None, but is required with zero_points2")
    one = torch.ones(1, dtype=torch.float32, device=x1.device)
    options: dict[str, Any] = {"residual": x2, "eps": epsilon, "begin_norm_axis": _first_axis(x1, gamma)}
    options.update(quant="static", quant_scale=one)

    def affine(number: int, scales: Tensor, zero_points: Tensor | None) -> _Affine:
        weight, bias = _scaled(gamma, beta, f"scales{number}", scales, divide=div_mode)
        if zero_points is None:
            return weight, bias
        shift = _per_channel(f"zero_points{number}", zero_points, gamma)
        return weight, shift if bias is None else bias + shift

    y1, summed = rms_norm(x1, *affine(1, scales1, zero_points1), return_sum=True, **options)
    y2 = rms_norm(x1, *affine(2, one if scales2 is None else scales2, zero_points2), **options)
    return y1, y2, summed


@operator("npu", names=_ADD_NAMES)
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Sequence[bool] | None = None,
    y_dtype: Dtype = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return `(y1, y2, x1 + x2, scale1, scale2)`, with a scale for each row. An unwanted pair is two scalar zeros."""
    if y_dtype not in (None, torch.int8, torch.quint4x2):
        raise unimplemented("y_dtype", y_dtype)
    if _first_axis(x1, gamma) != -1:
        raise wrong_shape("gamma", gamma, "a vector")
    if not output_mask and smooth_scale1 is None and smooth_scale2 is not None:
        raise ValueError("smooth_scale1 is None, but is required with smooth_scale2 unless there is an output_mask")
    wanted = output_mask or (True, smooth_scale2 is not None)
    check_choice("the length of output_mask", len(wanted), (2,))

    def quantised(name: str, smooth: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        affine = (gamma, beta) if smooth is None else _scaled(gamma, beta, name, smooth, divide=False)
        if y_dtype == torch.quint4x2:  # which the norm's kernel does not write
            weights = (x if x is None else x.float() for x in affine)
            y, summed = rms_norm(x1.float(), *weights, residual=x2.float(), eps=epsilon, return_sum=True)
            return *npu_dynamic_quant(y, dst_type=y_dtype), summed.to(x1.dtype)
        y, scale, summed = rms_norm(x1, *affine, residual=x2, eps=epsilon, quant="dynamic_symmetric", return_sum=True)
        return y, scale, summed

    first = quantised("smooth_scale1", smooth_scale1) if wanted[0] else None
    second = quantised("smooth_scale2", smooth_scale2) if wanted[1] else None
    values, scale, summed = first or second or quantised("", None)
    (y1, scale1), (y2, scale2) = (x[:2] if x else (values.new_zeros(()), scale.new_zeros(())) for x in (first, second))
    return y1, y2, summed, scale1, scale2


def _scaled(gamma: Tensor, beta: Tensor | None, name: str, factors: Tensor, divide: bool) -> _Affine:
    """Return the weight and the bias, multiplied or divided by a factor for each channel."""
    factors, apply = _per_channel(name, factors, gamma), torch.div if divide else torch.mul
    if beta is not None and beta.shape != gamma.shape:
        raise wrong_shape("beta", beta, tuple(gamma.shape))
    return apply(gamma, factors), None if beta is None else apply(beta, factors)


def _per_channel(name: str, values: Tensor, gamma: Tensor) -> Tensor:
    if values.shape not in (gamma.shape, gamma.shape[-1:], (1,)):
        raise wrong_shape(name, values, f"{tuple(gamma.shape)}, like gamma, or (1,)")
    return values.float()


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
    """Quantise symmetrically, to int8 or to eight int4 in an int32. Return that, and a float32 scale for each row."""
    refuse(dst_type_max=dst_type_max)
    if dst_type not in _QUANT_MAX:
        raise unimplemented("dst_type", dst_type)
    if quant_mode != "pertoken":
        raise unimplemented("quant_mode", quant_mode)
    largest, per_item = _QUANT_MAX[dst_type], 8 if dst_type == torch.quint4x2 else 1
    if not input.is_floating_point() or not input.dim() or not input.shape[-1] or input.shape[-1] % per_item:
        raise wrong_shape("input", input, f"a float tensor whose rows are a positive multiple of {per_item} long")

    z = input.float()
    if smooth_scales is not None or group_index is not None:
        z = z * _smoothing(input, smooth_scales, group_index)
    scale = z.abs().amax(-1, keepdim=True) / largest
    scale = scale.masked_fill(scale == 0, 1)
    values = (z / scale).round_().clamp_(-largest - 1, largest).to(torch.int8)
    return packed_int4("input", values) if per_item > 1 else values.contiguous(), scale.squeeze(-1)


def _smoothing(x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None) -> Tensor:
    """Return the factors for x: one for each channel, and with `group_index` for each group of rows."""
    if smooth_scales is None:
        raise ValueError("smooth_scales is None, but is required with group_index")
    ends = [] if group_index is None else list(as_tuple("group_index", group_index))
    if smooth_scales.shape != (wanted := x.shape[-1:] if group_index is None else (len(ends), x.shape[-1])):
        raise wrong_shape("smooth_scales", smooth_scales, tuple(wanted))
    if group_index is None:
        return smooth_scales
    rows = x.numel() // x.shape[-1]
    if [0, *ends] != sorted([0, *ends]) or ends[-1:] != [rows]:
        raise ValueError(f"group_index is {ends}, but must be running totals that end at the {rows} rows of input")
    counts = as_tensor((0, *ends), x).diff()
    return smooth_scales.repeat_interleave(counts, 0, output_size=rows).view(x.shape)
