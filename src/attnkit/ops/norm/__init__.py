"""The public norm functions. All the forward ones lower to one `NormProblem`, and so run one kernel."""

from functools import partial
from operator import itemgetter
from typing import Any, Generic, Literal, TypeVar, overload

import torch
from torch import Tensor
from typing_extensions import TypedDict, Unpack

from attnkit.backends import Choice
from attnkit.literals import NormQuant
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, every_result, present, register, specs_of, split
from attnkit.ops.norm.backward import DirectAutograd, NormCall, differentiate, gradient_rule
from attnkit.ops.norm.lower import PLAIN, RESULTS, NormOptions, asking_for, checked_options, lower, returned
from attnkit.ops.targets import fill_targets, may_need_gradient
from attnkit.problem.view import Specs

_TENSORS = {
    "rms_norm": ("x", "weight", "bias", "residual", "input_bias", "quant_scale", "quant_offset"),
    "layer_norm": ("x", "weight", "bias", "residual", "input_bias", "quant_scale", "quant_offset"),
    "ada_layer_norm": ("x", "scale", "shift"),
    "gather_pre_rms_norm": ("x", "residual", "indices", "weight"),
}
_IN_PLACE = ("x", "residual")
"""The inputs that `out` or `sum_out` may be."""
_RARER = ("input_bias", "quant_scale", "quant_offset", "out", "sum_out")

_Yes = Literal[True]
_No = Literal[False]
_NewScale = Literal["dynamic_symmetric", "dynamic_asymmetric"]
_NoNewScale = Literal["static"] | None
_Sum = TypeVar("_Sum")
_SumOut = TypeVar("_SumOut")
_Rstd = TypeVar("_Rstd")
_Other = TypeVar("_Other")


class _NormKeywords(TypedDict, Generic[_Sum, _SumOut, _Rstd, _Other], total=False):
    """The keywords of the two plain norms, for type checkers. It is generic in those that add a result.

    A norm's overloads are, in order, for: y alone; y and s; y and rstd; any other flags; a dynamic scale; and flags
    whose values only the run can tell.
    """

    eps: float
    begin_norm_axis: int
    residual: Tensor | None
    zoom_scale: float
    input_bias: Tensor | None
    quant_scale: Tensor | None
    quant_offset: Tensor | None
    return_normed: _Other
    return_sum: _Sum
    return_rstd: _Rstd
    out: Tensor | None
    sum_out: _SumOut


class _RmsNormKeywords(_NormKeywords[_Sum, _SumOut, _Rstd, _Other], total=False):
    gemma: bool
    cast_before_weight: bool


class _LayerNormKeywords(_NormKeywords[_Sum, _SumOut, _Rstd, _Other], total=False):
    return_mean: _Other
    return_variance: _Other


# fmt: off
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NoNewScale = None,
    **options: Unpack[_RmsNormKeywords[_No, None, _No, _No]],
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NoNewScale = None,
    **options: Unpack[_RmsNormKeywords[_Yes, Tensor, _No, _No]],
) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NoNewScale = None,
    **options: Unpack[_RmsNormKeywords[_No, None, _Yes, _No]],
) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NoNewScale = None,
    **options: Unpack[_RmsNormKeywords[_Yes, Tensor, _Yes, _Yes]],
) -> tuple[Tensor, ...]: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NewScale,
    **options: Unpack[_RmsNormKeywords[bool, Tensor | None, bool, bool]],
) -> tuple[Tensor, ...]: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: NormQuant | None = None,
    **options: Unpack[_RmsNormKeywords[bool, Tensor | None, bool, bool]],
) -> Tensor | tuple[Tensor, ...]: ...
# fmt: on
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
    quant: NormQuant | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    return_normed: bool = False,
    return_sum: bool = False,
    return_rstd: bool = False,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Compute y = s / sqrt(mean(s^2) + eps) * weight + bias, where s = x + zoom_scale * residual + input_bias.

    Args:
        x: float16, bfloat16 or float32, with any strides. A row is `x.shape[begin_norm_axis:]`.
        weight: Shaped like a trailing part of x, in x's dtype or float32.
        bias: Like `weight`.
        eps: Added under the square root; above 0.
        begin_norm_axis: The first axis of a row.
        residual: Like x.
        zoom_scale: Multiplies the residual.
        input_bias: Like `weight`.
        gemma: Multiply by 1 + weight.
        cast_before_weight: Round to x's dtype before the weight, as Llama does.
        quant: Return y quantised to int8: "static", "dynamic_symmetric" or "dynamic_asymmetric".
        quant_scale: One float, for "static": the result is round(y / quant_scale + quant_offset).
        quant_offset: One int8, for "static".
        return_normed: With `quant`, also return y.
        return_sum: Also return s.
        return_rstd: Also return 1 / sqrt(mean(s^2) + eps), in float32.
        out: Receives the first result. It may be x itself.
        sum_out: Receives s, and implies `return_sum`. It may be the residual itself.

    Returns:
        Those that apply of (y or its quantised values, dynamic scale, dynamic offset, y, s, rstd), or a bare tensor if
            only one does.

    Example:
        ```python
        hidden, residual, weight = torch.randn(10, 64), torch.randn(10, 64), torch.ones(64)
        hidden, residual = attnkit.rms_norm(hidden, weight, residual=residual, out=hidden, sum_out=residual)
        ```
    """
    tensors = _given(x, weight, bias, residual, input_bias, quant_scale, quant_offset, out, sum_out)
    flags = gemma, cast_before_weight, return_normed, return_sum, False, False, return_rstd
    return _call("rms_norm", tensors, (eps, begin_norm_axis, zoom_scale, quant, *flags))


# fmt: off
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NoNewScale = None,
    **options: Unpack[_LayerNormKeywords[_No, None, _No, _No]],
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NoNewScale = None,
    **options: Unpack[_LayerNormKeywords[_Yes, Tensor, _No, _No]],
) -> tuple[Tensor, Tensor]: ...
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NoNewScale = None,
    **options: Unpack[_LayerNormKeywords[_No, None, _Yes, _No]],
) -> tuple[Tensor, Tensor]: ...
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NoNewScale = None,
    **options: Unpack[_LayerNormKeywords[_Yes, Tensor, _Yes, _Yes]],
) -> tuple[Tensor, ...]: ...
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: _NewScale,
    **options: Unpack[_LayerNormKeywords[bool, Tensor | None, bool, bool]],
) -> tuple[Tensor, ...]: ...
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: NormQuant | None = None,
    **options: Unpack[_LayerNormKeywords[bool, Tensor | None, bool, bool]],
) -> Tensor | tuple[Tensor, ...]: ...
# fmt: on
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
    quant: NormQuant | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    return_normed: bool = False,
    return_sum: bool = False,
    return_mean: bool = False,
    return_variance: bool = False,
    return_rstd: bool = False,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Compute y = (s - mean) / sqrt(variance + eps) * weight + bias, where s = x + zoom_scale * residual + input_bias.

    Args:
        x: float16, bfloat16 or float32, with any strides. A row is `x.shape[begin_norm_axis:]`.
        weight: Shaped like a trailing part of x, in x's dtype or float32.
        bias: Like `weight`.
        eps: Added under the square root; above 0.
        begin_norm_axis: The first axis of a row.
        residual: Like x.
        zoom_scale: Multiplies the residual.
        input_bias: Like `weight`.
        quant: Return y quantised to int8: "static", "dynamic_symmetric" or "dynamic_asymmetric".
        quant_scale: One float, for "static": the result is round(y / quant_scale + quant_offset).
        quant_offset: One int8, for "static".
        return_normed: With `quant`, also return y.
        return_sum: Also return s.
        return_mean: Also return the mean of each row, in float32.
        return_variance: Also return its variance, without eps, in float32.
        return_rstd: Also return 1 / sqrt(variance + eps), in float32.
        out: Receives the first result. It may be x itself.
        sum_out: Receives s, and implies `return_sum`. It may be the residual itself.

    Returns:
        Those that apply of (y or its quantised values, dynamic scale, dynamic offset, y, s, mean, variance, rstd), or
            a bare tensor if only one does.

    Example:
        ```python
        x, weight, bias = torch.randn(10, 64), torch.ones(64), torch.zeros(64)
        y, mean, rstd = attnkit.layer_norm(x, weight, bias, return_mean=True, return_rstd=True)
        ```
    """
    tensors = _given(x, weight, bias, residual, input_bias, quant_scale, quant_offset, out, sum_out)
    flags = False, False, return_normed, return_sum, return_mean, return_variance, return_rstd
    return _call("layer_norm", tensors, (eps, begin_norm_axis, zoom_scale, quant, *flags))


def _given(
    x: Any, weight: Any, bias: Any, residual: Any, input_bias: Any, scale: Any, offset: Any, out: Any, sum_out: Any
) -> dict[str, Any]:
    """Name the tensors that are given. It is spelt out, because a loop would take a tenth of a small call's time."""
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
    """Compute adaptive LayerNorm: the LayerNorm of x, times 1 + scale, plus shift.

    Args:
        x: (B, S, D); float16, bfloat16 or float32.
        scale: (G, D) or (G, P, D), in x's dtype or float32. Each B / G consecutive sequences, and each S / P
            consecutive positions, share a row of it.
        shift: Shaped like `scale`.
        eps: Added under the square root; above 0.

    Returns:
        A tensor like x.

    Example:
        ```python
        y = attnkit.ada_layer_norm(torch.randn(4, 10, 64), torch.randn(4, 64), torch.randn(4, 64))
        ```
    """
    return _call("ada_layer_norm", {"x": x, "scale": scale, "shift": shift}, (eps,))


def gather_pre_rms_norm(
    x: Tensor, residual: Tensor, indices: Tensor, weight: Tensor, *, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """Compute the RMSNorm of s = x + residual[indices].

    Args:
        x: (N, D); float16, bfloat16 or float32.
        residual: (R, D), in x's dtype.
        indices: (N,) int32 or int64: the row of `residual` that is added to each row of x.
        weight: (D,) or (1, D), in x's dtype or float32.
        eps: Added under the square root; above 0.

    Returns:
        `(y, s)`, with y in float32 and s in x's dtype.

    Example:
        ```python
        x, residual, weight = torch.randn(3, 64), torch.randn(5, 64), torch.ones(64)
        y, s = attnkit.gather_pre_rms_norm(x, residual, torch.tensor([2, 0, 2]), weight)
        ```
    """
    return _call("gather_pre_rms_norm", {"x": x, "residual": residual, "indices": indices, "weight": weight}, (eps,))


def rms_norm_backward(grad_out: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the gradients of a plain `rms_norm(x, weight)` over the last `weight.dim()` axes.

    Args:
        grad_out: The gradient of the norm's result, like x.
        x: The norm's input.
        rstd: The float32 that `return_rstd` gave for each row.
        weight: The norm's weight, whose shape is that of a row.

    Returns:
        `(grad_x, grad_weight)`, with `grad_weight` in float32.

    Example:
        ```python
        x, weight = torch.randn(10, 64), torch.ones(64)
        y, rstd = attnkit.rms_norm(x, weight, return_rstd=True)
        grad_x, grad_weight = attnkit.rms_norm_backward(torch.ones_like(y), x, rstd, weight)
        ```
    """
    tensors = {"grad_out": grad_out, "x": x, "rstd": rstd, "weight": weight}
    check_tensors(tensors)
    if weight.dim() == 0 or weight.shape != x.shape[-weight.dim() :]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must be a trailing part of x's, {tuple(x.shape)}"
        )
    grad_x, grad_weight = differentiate(tensors, weight.dim(), zoom=1.0, gemma=False)
    return grad_x, grad_weight


def _call(name: str, tensors: dict[str, Any], options: tuple[Any, ...]) -> Any:
    """Run the norm `name`. Return a tensor if one result was asked for, and else a tuple."""
    trains = getattr(tensors["x"], "requires_grad", False) and torch.is_grad_enabled()  # to spare a vain look-up
    if not trains and (direct := _prepare.unless_watched(tensors, (name, *options))):
        return direct(tensors)
    recordable = name in PLAIN and "out" not in tensors and "sum_out" not in tensors
    if recordable and (direct := _prepare_for_autograd.unless_watched(tensors, (name, *options))):
        return direct(tensors)
    results = _run_registered(name, tensors, options)
    return results[0] if len(results) == 1 else tuple(results)


def _direct(specs: Specs, choice: Choice, name: str, *options: Any) -> Direct:
    problem, results = lower(name, specs, checked_options(options))
    run = choice.load(specs["x"].device).norm(problem) if problem.shape.row_count else lambda operands: None
    return direct_call(run, specs, results, in_place=_IN_PLACE)


def prepare_rms_norm(specs: Specs, choice: Choice, eps: float) -> Direct:
    return _direct(specs, choice, "rms_norm", eps)


def _recorded(specs: Specs, choice: Choice, name: str, *given: Any) -> Direct:
    """Prepare a call that autograd records. It also finds the statistics, which the backward pass reads."""
    asked = checked_options(given)
    options = asking_for(asked, total=False, mean=name == "layer_norm", rstd=True)
    results = returned(name, options)
    forward, pick = _direct(specs, choice, name, *options), itemgetter(*map(results.index, returned(name, asked)))
    call = NormCall.of(name, options, specs, choice)
    return lambda tensors: pick(DirectAutograd.apply(forward, call, *tensors.values()))


_prepare, _prepare_for_autograd = Prepared(_direct), Prepared(_recorded, for_autograd=True)


def _run_registered(name: str, tensors: dict[str, Tensor], given: tuple[Any, ...]) -> list[Tensor]:
    """Call `torch.ops.attnkit.<name>`, and return the results that were asked for."""
    check_tensors(tensors)
    asked = asking_for(checked_options(given), total="sum_out" in tensors, mean=False, rstd=False)
    for_backward = asking_for(asked, total=False, mean=name == "layer_norm", rstd=True)
    inputs = tensors
    if ("out" in tensors or "sum_out" in tensors) and any(may_need_gradient(x) for x in tensors.values()):
        # The backward pass needs the inputs as they were.
        inputs = {key: x.clone() if key in _IN_PLACE else x for key, x in tensors.items()}
    outputs = _OPERATORS[name](*[inputs.get(key) for key in _TENSORS[name]], *for_backward)
    results = fill_targets(tensors, dict(zip(RESULTS, outputs, strict=True)), _IN_PLACE)
    return [results[key] for key in returned(name, asked)]


def _real(name: str, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = split(_TENSORS[name], arguments)
    _prepare(tensors, (name, *options))(tensors)  # which adds the results to `tensors`
    return every_result(RESULTS, tensors, tensors["x"], torch.float32)


def _fake(name: str, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = split(_TENSORS[name], arguments)
    x, (_, results) = tensors["x"], lower(name, specs_of(tensors), checked_options(options))
    found = {spec.name: x.new_empty(spec.shape, dtype=spec.dtype) for spec in results}
    return every_result(RESULTS, found, x, torch.float32)


def _register(name: str) -> Any:
    """Register a norm. It changes no argument, and returns all of `RESULTS`: those not asked for are empty."""
    others = ", ".join(f"{'Tensor?' if name in PLAIN else 'Tensor'} {tensor}" for tensor in _TENSORS[name][1:])
    flags = ", ".join(f"bool {flag}" for flag in NormOptions._fields[4:])
    arguments = f"Tensor x, {others}, float eps, int begin_norm_axis, float zoom_scale, str? quant, {flags}"
    schema = f"({arguments}) -> ({', '.join('Tensor' for _ in RESULTS)})"
    rule = gradient_rule(name, _TENSORS[name]) if name in PLAIN else None
    return register(name, schema, partial(_real, name), partial(_fake, name), rule)


_OPERATORS = {name: _register(name) for name in _TENSORS}
