"""The public norm functions. All the forward ones lower to one `NormProblem`, and so run one kernel."""

from typing import Any

from torch import Tensor

from attnkit.ops.dispatch import check_tensors, present
from attnkit.ops.norm.backward import differentiate
from attnkit.ops.norm.operator import call

_RARER = ("input_bias", "quant_scale", "quant_offset", "out", "sum_out")


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    begin_norm_axis: int = -1,
    residual: Tensor | None = None,
    zoom_scale: float = 1.0,
    input_bias: Tensor | None = None,
    gemma: bool = False,
    cast_before_weight: bool = False,
    quant: str | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    return_normed: bool = False,
    return_sum: bool = False,
    return_rstd: bool = False,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> Any:
    """y = s / sqrt(mean(s^2) + eps) * weight + bias, where s = x + zoom_scale * residual + input_bias.

    Args:
        x: float16, bfloat16 or float32, with any strides. A row is `x.shape[begin_norm_axis:]`.
        weight: Shaped like a trailing part of x, in x's dtype or float32.
        bias: Likewise.
        eps: Above 0.
        begin_norm_axis: The first axis of a row.
        residual: Like x.
        zoom_scale: Multiplies the residual.
        input_bias: Like `weight`.
        gemma: Multiply by 1 + weight.
        cast_before_weight: Round to x's dtype before the weight, as Llama does.
        quant: Return int8 codes: "static", "dynamic_symmetric" or "dynamic_asymmetric".
        quant_scale: One float, for "static": codes are round(y / quant_scale + quant_offset).
        quant_offset: One int8.
        return_normed: With `quant`, also return y.
        return_sum: Also return s.
        return_rstd: Also return 1 / sqrt(mean(s^2) + eps), in float32.
        out: Receives the first result. It may be x itself.
        sum_out: Receives s, and implies `return_sum`. It may be the residual itself.

    Returns:
        Those that apply of (y or its codes, dynamic scale, dynamic offset, y, s, rstd); a bare tensor if only one does.

    Example:
        hidden, residual = attnkit.rms_norm(hidden, weight, residual=residual, out=hidden, sum_out=residual)
    """
    tensors = _given(x, weight, bias, residual, input_bias, quant_scale, quant_offset, out, sum_out)
    flags = gemma, cast_before_weight, return_normed, return_sum, False, False, return_rstd
    return call("rms_norm", tensors, (eps, begin_norm_axis, zoom_scale, quant, *flags))


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    begin_norm_axis: int = -1,
    residual: Tensor | None = None,
    zoom_scale: float = 1.0,
    input_bias: Tensor | None = None,
    quant: str | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    return_normed: bool = False,
    return_sum: bool = False,
    return_mean: bool = False,
    return_variance: bool = False,
    return_rstd: bool = False,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> Any:
    """y = (s - mean) / sqrt(variance + eps) * weight + bias, where s = x + zoom_scale * residual + input_bias.

    The arguments are those of `rms_norm`. `return_mean` and `return_variance` (without eps) add those statistics, in
    float32, before rstd.

    Example:
        y, mean, rstd = attnkit.layer_norm(x, weight, bias, return_mean=True, return_rstd=True)
    """
    tensors = _given(x, weight, bias, residual, input_bias, quant_scale, quant_offset, out, sum_out)
    flags = False, False, return_normed, return_sum, return_mean, return_variance, return_rstd
    return call("layer_norm", tensors, (eps, begin_norm_axis, zoom_scale, quant, *flags))


def _given(
    x: Any, weight: Any, bias: Any, residual: Any, input_bias: Any, scale: Any, offset: Any, out: Any, sum_out: Any
) -> dict[str, Any]:
    """Spelt out, because a loop would take a tenth of a small call's time."""
    tensors = {"x": x}
    if weight is not None:
        tensors["weight"] = weight
    if bias is not None:
        tensors["bias"] = bias
    if residual is not None:
        tensors["residual"] = residual
    if not (input_bias is scale is offset is out is sum_out is None):
        tensors.update(present(_RARER, (input_bias, scale, offset, out, sum_out)))
    return tensors


def ada_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, *, eps: float = 1e-5) -> Tensor:
    """LayerNorm of x, (B, S, D), times 1 + scale, plus shift.

    `scale` and `shift` are (G, D) or (G, P, D). Each B / G consecutive sequences, and each S / P consecutive positions,
    share a row of them.

    Example:
        y = attnkit.ada_layer_norm(torch.randn(4, 10, 64), torch.randn(4, 64), torch.randn(4, 64))
    """
    return call("ada_layer_norm", {"x": x, "scale": scale, "shift": shift}, (eps,))


def gather_pre_rms_norm(
    x: Tensor, residual: Tensor, indices: Tensor, weight: Tensor, *, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """RMSNorm of s = x + residual[indices], for x (N, D), residual (R, D) and indices (N,). Returns (y in float32, s).

    Example:
        y, s = attnkit.gather_pre_rms_norm(x, residual, torch.tensor([2, 0, 2]), weight)
    """
    return call("gather_pre_rms_norm", {"x": x, "residual": residual, "indices": indices, "weight": weight}, (eps,))


def rms_norm_backward(grad_out: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x and, in float32, of the weight, for plain `rms_norm(x, weight)` over `weight.dim()` axes.

    Example:
        y, rstd = attnkit.rms_norm(x, weight, return_rstd=True)
        grad_x, grad_weight = attnkit.rms_norm_backward(torch.ones_like(y), x, rstd, weight)
    """
    tensors = {"grad_out": grad_out, "x": x, "rstd": rstd, "weight": weight}
    check_tensors(tensors)
    if weight.dim() == 0 or weight.shape != x.shape[-weight.dim() :]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must be a trailing part of x's, {tuple(x.shape)}"
        )
    return differentiate(tensors, weight.dim(), zoom=1.0, gemma=False)
