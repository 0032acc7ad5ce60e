"""The autograd rule of `norm_backward`, in PyTorch operators, which gives the norms their second derivatives.

    n = (s - mean) * rstd        g = grad_out * weight
    project(a) = a - n * mean(a * n) - mean(a)      the last term only for LayerNorm
    grad_sum = project(g) * rstd        grad_weight = the sum of grad_out * n over the rows
    grad_bias = the sum of grad_out over the rows, if the operator has that result

`mean` and `rstd` count as arguments. They are results of the forward operator, whose rule carries their gradients to s.
"""

from typing import Any

from torch import Tensor


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.row_axes, ctx.zoom, ctx.gemma = inputs
    ctx.save_for_backward(*tensors)


def _backward(
    ctx: Any, dgrad_sum: Tensor, dgrad_weight: Tensor, dgrad_bias: Tensor | int = 0
) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    widened: list[Any] = [t if t is None else t.float() for t in tensors]
    grad_out, x, rstd, mean, weight, residual, input_bias = widened
    axes, per_row = tuple(range(-ctx.row_axes, 0)), (*x.shape[: -ctx.row_axes], *[1] * ctx.row_axes)

    def trailing(parameter: Tensor) -> Tensor:
        return parameter.reshape(parameter.shape[-x.ndim :])

    def along_n(a: Tensor) -> Tensor:
        return (a * n).mean(axes, keepdim=True)

    def project(a: Tensor) -> Tensor:
        return a - n * along_n(a) - (0 if mean is None else a.mean(axes, keepdim=True))

    deviations = x if residual is None else x + ctx.zoom * residual
    deviations = deviations if input_bias is None else deviations + trailing(input_bias)
    deviations = deviations if mean is None else deviations - mean.reshape(per_row)
    rstd, factor = rstd.reshape(per_row), 1 if weight is None else trailing(weight) + int(ctx.gemma)
    n, g, u = deviations * rstd, grad_out * factor, dgrad_sum.float()

    dg = project(u) * rstd
    dn = dgrad_weight * grad_out - (u * along_n(g) + g * along_n(u)) * rstd
    ds = dn * rstd
    formulas = (
        lambda: dg * factor + dgrad_weight * n + dgrad_bias,
        lambda: ds,
        lambda: (u * project(g) + dn * deviations).sum(axes),
        lambda: -ds.sum(axes),
        lambda: (dg * grad_out).sum_to_size(trailing(weight).shape),
        lambda: ds * ctx.zoom,
        lambda: ds.sum_to_size(trailing(input_bias).shape).clone(),  # two inputs must not share their .grad
    )
    found = [
        formula().reshape(tensor.shape).to(tensor.dtype) if needed else None
        for formula, tensor, needed in zip(formulas, tensors, ctx.needs_input_grad, strict=False)
    ]
    return *found, None, None, None


RULE = _remember, _backward
