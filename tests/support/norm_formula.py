"""The norms in plain PyTorch. Each returns its results by name, in their order.

With `precision` left at float64 they are exact. In x's dtype they are the "plain PyTorch" of the error rule.
Quantised values are returned as floats, saturated but not rounded.
"""

import torch


def _normalised(centred, x, weight=None, bias=None, *, precision=torch.float64, **options):
    given, axis = options.get, options.get("begin_norm_axis", -1)
    axes, wide = tuple(range(axis % x.ndim, x.ndim)), torch.promote_types(precision, torch.float32)

    def read(tensor):
        return 0 if tensor is None else tensor.to(wide).reshape(tensor.shape[-x.ndim :])

    s = read(x) + given("zoom_scale", 1.0) * read(given("residual")) + read(given("input_bias"))
    mean = s.mean(axes, keepdim=True) if centred else 0
    variance = (s - mean).square().mean(axes, keepdim=True)
    rstd = (variance + given("eps", 1e-5)).rsqrt()
    n = (s - mean) * rstd
    if given("cast_before_weight"):
        n = n.to(x.dtype).to(wide)
    y = n * (1 if weight is None else read(weight) + given("gemma", False)) + read(bias)

    results = _quantised(y, axes, **options) if given("quant") else {}
    if not results or given("return_normed"):
        results["y"] = y.to(precision)
    if given("return_sum") or given("sum_out") is not None:
        results["sum"] = s.to(precision)
    moments = {"mean": mean, "variance": variance, "rstd": rstd}
    return results | {name: value for name, value in moments.items() if given(f"return_{name}")}


def _quantised(y, axes, quant, quant_scale=None, quant_offset=None, **_):
    if quant == "static":
        scale, offset, per_row = quant_scale.item(), 0 if quant_offset is None else quant_offset.item(), {}
    else:
        high, low, symmetric = y.amax(axes, keepdim=True), y.amin(axes, keepdim=True), quant == "dynamic_symmetric"
        scale = y.abs().amax(axes, keepdim=True) / 127 if symmetric else (high - low) / 255
        scale = torch.where(scale == 0, 1, scale)
        offset = 0 if symmetric else -(high + low) / (2 * scale)
        per_row = {"scale": scale} if symmetric else {"scale": scale, "offset": offset}
    return {"quantised": (y / scale + offset).clamp(-128, 127)} | {name: x.squeeze(axes) for name, x in per_row.items()}


def rms_norm(*tensors, **arguments):
    return _normalised(False, *tensors, **arguments)


def layer_norm(*tensors, **arguments):
    return _normalised(True, *tensors, **arguments)


def ada_layer_norm(x, scale, shift, *, eps=1e-5, precision=torch.float64):
    def per_token(rows):
        rows = rows.double() if rows.ndim == 3 else rows.double()[:, None]
        return rows.repeat_interleave(len(x) // len(rows), 0).repeat_interleave(x.shape[1] // rows.shape[1], 1)

    return layer_norm(x, 1 + per_token(scale), per_token(shift), eps=eps, precision=precision)


def gather_pre_rms_norm(x, residual, indices, weight, *, eps=1e-5, precision=torch.float64):
    wide = torch.promote_types(precision, torch.float32)
    results = rms_norm(x, weight, residual=residual[indices], eps=eps, return_sum=True, precision=wide)
    return {"wide y": results["y"], "sum": results["sum"].to(precision)}


def rms_norm_backward(grad_out, x, rstd, weight, *, precision=torch.float64):
    wide, shape = torch.promote_types(precision, torch.float32), x.shape
    grad_out, x = (tensor.to(wide).reshape(-1, weight.numel()) for tensor in (grad_out, x))
    rstd = rstd.to(wide).reshape(-1, 1)
    n, g = x * rstd, grad_out * weight.to(wide).flatten()
    grad_x = (g - n * (g * n).mean(1, keepdim=True)) * rstd
    return {"grad_x": grad_x.reshape(shape).to(precision), "grad_weight": (grad_out * n).sum(0).view(weight.shape)}


def dtype_of(result, x):
    return torch.int8 if result == "quantised" else x.dtype if result in ("y", "sum", "grad_x") else torch.float32
