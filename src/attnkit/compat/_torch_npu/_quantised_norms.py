"""Add, RMSNorm and int8. Factors and zero points for each channel are folded into the norm's weight and bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._errors import unimplemented
from attnkit.compat._torch_npu._arguments import check_choice, wrong_shape
from attnkit.compat._torch_npu._dtypes import Dtype
from attnkit.compat._torch_npu._norms import ADD_NAMES, first_axis
from attnkit.compat._torch_npu._quantise import npu_dynamic_quant
from attnkit.compat._torch_npu._registry import operator
from attnkit.ops.norm import rms_norm

Affine = tuple[Tensor, Tensor | None]


@operator("npu", names=ADD_NAMES)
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
    """Returns `(y1, y2, x1 + x2)`, with codes of y / scales + zero_points. `scales2` defaults to 1."""
    if dst_type not in (None, torch.int8):
        raise unimplemented("dst_type", dst_type)
    if axis not in (-1, x1.dim() - 1):
        raise unimplemented("axis", axis)
    if scales2 is None and zero_points2 is not None:
        raise ValueError("scales2 is None, but is required with zero_points2")
    one = torch.ones(1, dtype=torch.float32, device=x1.device)
    options: dict[str, Any] = {"residual": x2, "eps": epsilon, "begin_norm_axis": first_axis(x1, gamma)}
    options.update(quant="static", quant_scale=one)

    def affine(number: int, scales: Tensor, zero_points: Tensor | None) -> Affine:
        weight, bias = _scaled(gamma, beta, f"scales{number}", scales, divide=div_mode)
        if zero_points is None:
            return weight, bias
        shift = _per_channel(f"zero_points{number}", zero_points, gamma)
        return weight, shift if bias is None else bias + shift

    y1, total = rms_norm(x1, *affine(1, scales1, zero_points1), return_sum=True, **options)
    y2 = rms_norm(x1, *affine(2, one if scales2 is None else scales2, zero_points2), **options)
    return y1, y2, total


@operator("npu", names=ADD_NAMES)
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
    """Returns `(y1, y2, x1 + x2, scale1, scale2)`, with a scale for each row. An unwanted pair is two scalar zeros."""
    if y_dtype not in (None, torch.int8, torch.quint4x2):
        raise unimplemented("y_dtype", y_dtype)
    if first_axis(x1, gamma) != -1:
        raise wrong_shape("gamma", gamma, "a vector")
    if not output_mask and smooth_scale1 is None and smooth_scale2 is not None:
        raise ValueError("smooth_scale1 is None, but is required with smooth_scale2 unless there is an output_mask")
    wanted = output_mask or (True, smooth_scale2 is not None)
    check_choice("the length of output_mask", len(wanted), (2,))

    def quantised(name: str, smooth: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        affine = (gamma, beta) if smooth is None else _scaled(gamma, beta, name, smooth, divide=False)
        if y_dtype == torch.quint4x2:  # which the norm's kernel does not write
            weights = (x if x is None else x.float() for x in affine)
            y, total = rms_norm(x1.float(), *weights, residual=x2.float(), eps=epsilon, return_sum=True)
            return *npu_dynamic_quant(y, dst_type=y_dtype), total.to(x1.dtype)
        return rms_norm(x1, *affine, residual=x2, eps=epsilon, quant="dynamic_symmetric", return_sum=True)

    first = quantised("smooth_scale1", smooth_scale1) if wanted[0] else None
    second = quantised("smooth_scale2", smooth_scale2) if wanted[1] else None
    codes, scale, total = first or second or quantised("", None)
    (y1, scale1), (y2, scale2) = (x[:2] if x else (codes.new_zeros(()), scale.new_zeros(())) for x in (first, second))
    return y1, y2, total, scale1, scale2


def _scaled(gamma: Tensor, beta: Tensor | None, name: str, factors: Tensor, divide: bool) -> Affine:
    factors, apply = _per_channel(name, factors, gamma), torch.div if divide else torch.mul
    if beta is not None and beta.shape != gamma.shape:
        raise wrong_shape("beta", beta, tuple(gamma.shape))
    return apply(gamma, factors), None if beta is None else apply(beta, factors)


def _per_channel(name: str, values: Tensor, gamma: Tensor) -> Tensor:
    if values.shape not in (gamma.shape, gamma.shape[-1:], (1,)):
        raise wrong_shape(name, values, f"{tuple(gamma.shape)}, like gamma, or (1,)")
    return values.float()
