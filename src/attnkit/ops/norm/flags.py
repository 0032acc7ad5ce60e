"""`attnkit.norm`: the flags of Ascend's Norm operator pick one of the five functions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.literals import NormType
from attnkit.ops.checks import checked_epsilon, finite, flag, integer, one_of
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.norm import ada_layer_norm, gather_pre_rms_norm, layer_norm, rms_norm, rms_norm_backward

_TYPES = ("layer_norm", "rms_norm", "rms_norm_forward", "rms_norm_backward", "gather_pre_rms_norm")
"""The values of `norm_type`, which upstream numbers from 1."""


class _Row(NamedTuple):
    function: Callable[..., Any]
    inputs: str
    """The function's names for the inputs. One that ends in ? may be None or empty."""
    fixed: dict[str, Any]
    takes: tuple[str, ...] = ()
    """Those of `_TUNABLE` that may differ from their defaults."""


_FLAGS = (
    "in_beta",
    "in_res",
    "in_norm_bias",
    "out_mean",
    "out_variance",
    "out_res_quant",
    "out_res",
    "is_dynamic_quant",
)
_TUNABLE = {"zoom_scale": "zoom_scale_value", "cast_before_weight": "precision_mode", "gemma": "gemma_mode"}
_ZOOM, _PRECISION = ("zoom_scale",), ("cast_before_weight",)
_STATIC, _DYNAMIC, _SUM = {"quant": "static"}, {"quant": "dynamic"}, {"return_sum": True}
_STATIC_AND_NORMED = _STATIC | {"return_normed": True}
_QUANT = "quant_scale quant_offset"
_ROWS = {
    (1, ""): _Row(layer_norm, "x weight", {}),
    (1, "in_beta"): _Row(ada_layer_norm, "x scale shift", {}),
    (1, "in_beta out_mean out_variance"): _Row(
        layer_norm, "x weight bias", {"return_mean": True, "return_variance": True}
    ),
    (1, "in_beta out_res_quant"): _Row(layer_norm, f"x weight bias {_QUANT}", _STATIC),
    (1, "in_beta out_res_quant is_dynamic_quant"): _Row(layer_norm, "x weight bias", _DYNAMIC),
    (1, "in_beta in_res"): _Row(layer_norm, "x residual weight bias", {}, _ZOOM),
    (1, "in_beta in_res out_res"): _Row(layer_norm, "x residual weight bias", _SUM, _ZOOM),
    (1, "in_beta in_res out_res_quant"): _Row(
        layer_norm, f"x weight bias residual {_QUANT}", _STATIC_AND_NORMED, _ZOOM
    ),
    (2, ""): _Row(rms_norm, "x weight", {}, ("gemma", *_PRECISION)),
    (2, "in_beta"): _Row(rms_norm, f"x weight bias? {_QUANT}", _STATIC),
    (2, "in_beta is_dynamic_quant"): _Row(rms_norm, "x weight bias?", _DYNAMIC),
    (2, "in_beta in_res"): _Row(rms_norm, "x input_bias? residual weight", {}, _PRECISION),
    (2, "in_beta in_res out_res"): _Row(rms_norm, "x input_bias? residual weight", _SUM, _PRECISION),
    (2, "in_res out_res"): _Row(rms_norm, f"x residual weight {_QUANT}", _STATIC_AND_NORMED),
    (2, "in_res in_norm_bias out_res"): _Row(rms_norm, f"x residual weight bias {_QUANT}", _STATIC | _SUM),
    (3, ""): _Row(rms_norm, "x weight", {"return_rstd": True}),
    (4, ""): _Row(rms_norm_backward, "grad_out x rstd weight", {}),
    (5, ""): _Row(gather_pre_rms_norm, "x residual indices weight", {}),
}
"""The function for each type and each set of flags, besides `in_gamma`."""


def norm(
    inputs: Sequence[Tensor | None],
    *,
    norm_type: NormType,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 0,
    begin_params_axis: int = 0,
    ops_mode: int = 0,
    zoom_scale_value: float = 1.0,
    precision_mode: int = 0,
    gemma_mode: int = 0,
    in_gamma: bool = False,
    in_beta: bool = False,
    in_res: bool = False,
    in_norm_bias: bool = False,
    out_mean: bool = False,
    out_variance: bool = False,
    out_res_quant: bool = False,
    out_res: bool = False,
    is_dynamic_quant: bool = False,
    is_symmetric: bool = True,
) -> tuple[Tensor, ...]:
    """Run Ascend's Norm operator, for ported code: its type and flags pick one of the five norm functions.

    The manual's page on norms has the table of the flags that go together, with the inputs and results of each set.

    Args:
        inputs: The tensors, in the order that the table gives for these flags.
        norm_type: "layer_norm" (1), "rms_norm" (2), "rms_norm_forward" (3), "rms_norm_backward" (4) or
            "gather_pre_rms_norm" (5). Types 3 to 5 ignore the flags.
        epsilon: Added under the square root; above 0.
        begin_norm_axis: With `out_mean`, the first axis of a row.
        begin_params_axis: With `out_mean`, it must be an axis of x. It has no effect.
        ops_mode: 0 or 1. It has no effect.
        zoom_scale_value: Multiplies the residual of a LayerNorm.
        precision_mode: 1 rounds to x's dtype before the weight, as `cast_before_weight` does.
        gemma_mode: 1 multiplies by 1 + weight.
        in_gamma: The inputs include a weight. Types 1 and 2 need it.
        in_beta: The inputs include a bias. Alone, it picks adaptive LayerNorm in type 1, and quantises in type 2.
        in_res: The inputs include a residual.
        in_norm_bias: The inputs of an RMSNorm with a residual include a bias that is added after the norm.
        out_mean: Also return the mean. It goes with `out_variance`.
        out_variance: Also return the variance.
        out_res_quant: Quantise the result of a LayerNorm to int8.
        out_res: Return a second result: the sum with the residual or, on one line of the table, the unquantised y.
        is_dynamic_quant: Compute a scale and an offset for each row, and return them too.
        is_symmetric: Make that quantisation symmetric. The offsets are then zeros.

    Returns:
        The results that the table gives for these flags, always as a tuple.

    Example:
        ```python
        x, residual, gamma = torch.randn(10, 64), torch.randn(10, 64), torch.ones(64)
        y, total = attnkit.norm(
            [x, None, residual, gamma], norm_type="rms_norm", in_gamma=True, in_beta=True, in_res=True, out_res=True
        )
        ```
    """
    kind = _type_number(norm_type)
    flags = in_beta, in_res, in_norm_bias, out_mean, out_variance, out_res_quant, out_res, is_dynamic_quant
    row = _row(kind, in_gamma, dict(zip(_FLAGS, flags, strict=True)))
    tensors, options = _named(inputs, row.inputs.split()), dict(row.fixed)
    integer("ops_mode", ops_mode, 0, 1)
    tunable = {
        "zoom_scale": (finite("zoom_scale_value", zoom_scale_value), 1.0),
        "cast_before_weight": (integer("precision_mode", precision_mode, 0, 1), 0),
        "gemma": (integer("gemma_mode", gemma_mode, 0, 1), 0),
    }
    for name, (value, default) in tunable.items():
        if name in row.takes:
            options[name] = value
        elif value != default:
            raise ValueError(f"{_TUNABLE[name]} is {value}, but must be {default} with this norm_type and these flags")
    eps = checked_epsilon("epsilon", epsilon)
    if row.function is not rms_norm_backward:
        options["eps"] = eps
    if kind == 3:
        options["begin_norm_axis"] = -max(tensors["weight"].dim(), 1)
    if "return_mean" in options:
        _check_axes(tensors, begin_norm_axis, begin_params_axis)
        options["begin_norm_axis"] = begin_norm_axis
    dynamic = options.get("quant") == "dynamic"
    padded = flag("is_symmetric", is_symmetric) and dynamic
    if dynamic:
        options["quant"] = "dynamic_symmetric" if padded else "dynamic_asymmetric"

    results = row.function(**tensors, **options)
    results = results if isinstance(results, tuple) else (results,)
    return (*results, torch.zeros_like(results[1])) if padded else results


def _type_number(norm_type: Any) -> int:
    if isinstance(norm_type, str) and norm_type.lower() in _TYPES:
        return _TYPES.index(norm_type.lower()) + 1
    if isinstance(norm_type, int) and 1 <= norm_type <= len(_TYPES):
        return norm_type
    raise ValueError(f"norm_type is {norm_type!r}, but must be {one_of(_TYPES)}, or a number from 1 to {len(_TYPES)}")


def _row(kind: int, in_gamma: Any, flags: dict[str, Any]) -> _Row:
    if kind > 2:
        return _ROWS[kind, ""]
    if not flag("in_gamma", in_gamma):
        raise ValueError(f"in_gamma is False, but must be True when norm_type is {_TYPES[kind - 1]}")
    chosen = " ".join(name for name, value in flags.items() if flag(name, value))
    if (kind, chosen) not in _ROWS:
        allowed = one_of(f"[{names}]" for other, names in _ROWS if other == kind)
        raise ValueError(f"the flags besides in_gamma are [{chosen}], but for {_TYPES[kind - 1]} must be {allowed}")
    return _ROWS[kind, chosen]


def _named(inputs: Any, names: list[str]) -> dict[str, Tensor]:
    if not isinstance(inputs, (list, tuple)) or len(inputs) != len(names):
        held = f"has {len(inputs)} entries" if isinstance(inputs, (list, tuple)) else f"is a {type(inputs).__name__}"
        raise ValueError(f"inputs {held}, but with these flags must be a list of {', '.join(names)}")
    tensors = {}
    for index, (name, tensor) in enumerate(zip(names, inputs, strict=True)):
        if name.endswith("?") and (tensor is None or (isinstance(tensor, Tensor) and tensor.numel() == 0)):
            continue
        check_tensors({f"inputs[{index}]": tensor})
        tensors[name.rstrip("?")] = tensor
    return tensors


def _check_axes(tensors: dict[str, Tensor], begin_norm_axis: Any, begin_params_axis: Any) -> None:
    x, gamma = tensors["x"], tensors["weight"]
    integer("begin_params_axis", begin_params_axis, -x.dim(), x.dim() - 1)
    row = x.shape[integer("begin_norm_axis", begin_norm_axis, -x.dim(), x.dim() - 1) :]
    if gamma.shape != row:
        raise ValueError(f"gamma has shape {tuple(gamma.shape)}, but must be x's from begin_norm_axis on, {tuple(row)}")
