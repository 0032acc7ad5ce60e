"""FlashAttention's Triton norms. Its other norms are spellings of `layer_norm_fn`."""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat._flash_attn import _plain
from attnkit.compat._flash_attn._translate import dropout_rate
from attnkit.ops.checks import check_shape
from attnkit.ops.norm import layer_norm, rms_norm
from attnkit.problem.view import Spec

__all__ = ["RMSNorm", "layer_norm_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Return the norm of dropout(x * rowscale) + dropout(x1) + residual.

    After it come a second norm if there is a `weight1`, the sum if `prenorm`, and the two masks if they are asked for.
    """
    for name, target in (("x1", x1), ("out", out), ("residual_out", residual_out)):
        if target is not None:
            check_shape(Spec.of(name, target), tuple(x.shape), why=", like x")
    sum_dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    out_dtype = out_dtype or x.dtype
    masks: list[Any] = [None, None]
    if dropout_p or rowscale is not None or x1 is not None:
        x, masks = _drop_and_add(x, x1, rowscale, dropout_rate(dropout_p))
    normed, summed = _add_and_norm(x, residual, weight, bias, eps, zero_centered_weight, is_rms_norm, out_dtype)
    second = []
    if weight1 is not None:
        second = [_add_and_norm(x, residual, weight1, bias1, eps, zero_centered_weight, is_rms_norm, out_dtype)[0]]
    if residual_out is not None:
        summed = residual_out.copy_(summed)
    results: list[Tensor | None] = [normed.to(out_dtype) if out is None else out.copy_(normed)]
    results += [normed.to(out_dtype) for normed in second]
    results += ([summed.to(sum_dtype)] if prenorm else []) + (masks if return_dropout_mask else [])
    return tuple(results) if len(results) > 1 else results[0]


def _drop_and_add(x: Tensor, x1: Tensor | None, rowscale: Tensor | None, rate: float) -> tuple[Tensor, list[Any]]:
    """Return dropout(x * rowscale) + dropout(x1) in float32 at least, and each dropout's mask or None."""

    def dropout(term: Tensor) -> tuple[Tensor, Tensor | None]:
        term = term.to(torch.promote_types(term.dtype, torch.float32))
        return torch.native_dropout(term, rate, True) if rate else (term, None)

    x, mask = dropout(x)
    if rowscale is not None:
        x = x * rowscale.reshape(*x.shape[:-1], 1)
    if x1 is None:
        return x, [mask, None]
    x1, mask1 = dropout(x1)
    return x + x1, [mask, mask1]


def _add_and_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    zero_centered: bool,
    is_rms_norm: bool,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the norm of x + residual, and that sum. Where dtypes differ, both are in float32 at least."""
    acc_dtype = torch.promote_types(x.dtype, torch.float32)
    weight = weight.to(acc_dtype) + 1 if zero_centered else weight
    if what := _plain.unserved(x):
        _plain.announce("norms", what)
        summed = x.to(acc_dtype) if residual is None else x.to(acc_dtype) + residual
        return _plain.norm(summed, weight, bias, eps, is_rms_norm), summed
    dtype = x.dtype if x.dtype == out_dtype and (residual is None or residual.dtype == x.dtype) else acc_dtype
    weights = (p if p is None or p.dtype == dtype else p.float() for p in (weight, bias))
    added: dict[str, Any] = {} if residual is None else {"residual": residual.to(dtype), "return_sum": True}
    results = (rms_norm if is_rms_norm else layer_norm)(x.to(dtype), *weights, eps=eps, **added)
    return (results, x) if residual is None else results


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    return layer_norm_fn(
        *(x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32),
        *(zero_centered_weight, True, return_dropout_mask, out_dtype, out, residual_out),
    )


class RMSNorm(torch.nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.dropout_p, self.zero_centered_weight = eps, dropout_p, zero_centered_weight
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        options: dict[str, Any] = {"prenorm": prenorm, "residual_in_fp32": residual_in_fp32, "eps": self.eps}
        options["dropout_p"] = self.dropout_p if self.training else 0.0
        return rms_norm_fn(x, self.weight, None, residual, zero_centered_weight=self.zero_centered_weight, **options)
