"""Checking the arguments of each forward norm, and lowering them to a `NormProblem` and the results of the call."""

from typing import Any, NamedTuple

import torch

from attnkit.ops import checks
from attnkit.ops.checks import FLOATS, INDICES, bad_shape, check_dtype, check_shape, checked_epsilon
from attnkit.problem import norm
from attnkit.problem.norm import Epilogue, Grid, NormProblem, NormShape, Prologue, Statistic
from attnkit.problem.view import Spec, Specs

_SCALINGS = {
    "static": norm.Scaling.STATIC,
    "dynamic_symmetric": norm.Scaling.SYMMETRIC,
    "dynamic_asymmetric": norm.Scaling.ASYMMETRIC,
}
_MAX_DIMS = 2**16

_Lowered = tuple[NormProblem, list[Spec]]

PLAIN = ("rms_norm", "layer_norm")
"""The norms that have a backward pass, and need no tensor but x."""
RESULTS = ("out", "scale_out", "offset_out", "normed_out", "sum_out", "mean", "variance", "rstd")
"""The names of all the results that there can be, in the order in which they are returned."""


class NormOptions(NamedTuple):
    eps: float
    begin_norm_axis: int = -1
    zoom_scale: float = 1.0
    quant: str | None = None
    gemma: bool = False
    cast_before_weight: bool = False
    return_normed: bool = False
    return_sum: bool = False
    return_mean: bool = False
    return_variance: bool = False
    return_rstd: bool = False


def checked_options(given: tuple[Any, ...]) -> NormOptions:
    """Check what the caller passed for the first fields of `NormOptions`."""
    raw = NormOptions(*given)
    eps = checked_epsilon("eps", raw.eps)
    if raw.quant is not None and not (isinstance(raw.quant, str) and raw.quant in _SCALINGS):
        raise ValueError(f"quant is {raw.quant!r}, but must be None, {checks.one_of(map(repr, _SCALINGS))}")
    flags = [checks.flag(name, value) for name, value in zip(NormOptions._fields[4:], [*raw][4:], strict=True)]
    axis = checks.integer("begin_norm_axis", raw.begin_norm_axis, -_MAX_DIMS, _MAX_DIMS)
    options = NormOptions(eps, axis, checks.finite("zoom_scale", raw.zoom_scale), raw.quant, *flags)
    if options.return_normed and options.quant is None:
        raise ValueError("return_normed is True, but must be False when quant is None: the first result is the same")
    return options


def asking_for(options: NormOptions, total: bool, mean: bool, rstd: bool) -> NormOptions:
    """Return the options with those results too. It is spelt out, as PyTorch 2.6 cannot trace `_replace`."""
    *others, return_sum, return_mean, return_variance, return_rstd = options
    asked: list[Any] = [*others, return_sum or total, return_mean or mean, return_variance, return_rstd or rstd]
    return NormOptions(*asked)


def returned(name: str, options: NormOptions) -> list[str]:
    """Return the names of the results that the options ask for, in their order."""
    if name not in PLAIN:
        return ["out", "sum_out"] if name == "gather_pre_rms_norm" else ["out"]
    wanted = {
        "out": True,
        "scale_out": options.quant in ("dynamic_symmetric", "dynamic_asymmetric"),
        "offset_out": options.quant == "dynamic_asymmetric",
        "normed_out": options.return_normed,
        "sum_out": options.return_sum,
        "mean": options.return_mean,
        "variance": options.return_variance,
        "rstd": options.return_rstd,
    }
    return [result for result in RESULTS if wanted[result]]


class _NormResults:
    """Makes up the results of a call, or checks those that the caller gave."""

    def __init__(self, specs: Specs, shape: NormShape) -> None:
        self._specs, self._shape, self._made = specs, shape, dict[str, Spec]()

    def _add(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Spec:
        self._made[name] = Spec.dense(name, dtype, shape, self._specs["x"].device)
        if given := self._specs.get(name):
            checks.check_like(given, self._made[name], "the result")
        return given or self._made[name]

    def like_x(self, name: str, dtype: torch.dtype | None = None) -> Grid:
        x = self._specs["x"]
        return Grid.of(self._add(name, dtype or x.dtype, tuple(x.shape)), len(x.shape))

    def per_row(self, name: str, keep_axes: bool) -> Grid:
        rows, ones = self._shape.rows, (1,) * len(self._shape.channels)
        self._add(name, torch.float32, rows + ones if keep_axes else rows)
        return Grid.of(Spec.dense(name, torch.float32, rows + ones, self._specs["x"].device), len(rows + ones))

    def in_order(self) -> list[Spec]:
        return [self._made[name] for name in RESULTS if name in self._made]


def lower(name: str, specs: Specs, options: NormOptions) -> _Lowered:
    checks.check_one_device(specs.values())
    if name in PLAIN:
        return _plain(specs, options, centred=name == "layer_norm")
    return _adaptive(specs, options) if name == "ada_layer_norm" else _gathering(specs, options)


def _plain(specs: Specs, options: NormOptions, centred: bool) -> _Lowered:
    shape = shape_of(specs["x"], options.begin_norm_axis)
    results = _NormResults(specs, shape)
    total = results.like_x("sum_out") if options.return_sum or "sum_out" in specs else None
    wanted = {"mean": options.return_mean, "variance": options.return_variance, "rstd": options.return_rstd}
    moments = [results.per_row(name, keep_axes=True) if wanted[name] else None for name in wanted]
    quantised = _quantised(specs, options, results)
    normed = results.like_x("normed_out" if quantised else "out") if options.return_normed or not quantised else None
    weight, bias = parameter(specs, "weight"), parameter(specs, "bias")
    epilogue = Epilogue(weight, options.gemma, bias, options.cast_before_weight, normed, quantised)
    prologue, statistic = prologue_of(specs, options.zoom_scale, total), Statistic(centred, options.eps, *moments)
    return NormProblem(shape, prologue, statistic, epilogue), results.in_order()


def _quantised(specs: Specs, options: NormOptions, results: _NormResults) -> norm.QuantisedOutput | None:
    scaling = _SCALINGS[options.quant] if options.quant else None
    for name in ("quant_scale", "quant_offset"):
        if name in specs and scaling is not norm.Scaling.STATIC:
            raise ValueError(f"{name} is given, but must be None when quant is {options.quant!r}")
    if scaling is None:
        return None
    values = results.like_x("out", torch.int8)
    if scaling is not norm.Scaling.STATIC:
        offset = results.per_row("offset_out", keep_axes=False) if scaling is norm.Scaling.ASYMMETRIC else None
        return norm.QuantisedOutput(scaling, values, results.per_row("scale_out", keep_axes=False), offset)
    checks.required(specs, "quant_scale", " when quant is 'static'")
    for name, dtypes in (("quant_scale", (*FLOATS, torch.float64)), ("quant_offset", (torch.int8,))):
        if spec := specs.get(name):
            check_dtype(spec, dtypes)
            if any(size != 1 for size in spec.shape):
                raise bad_shape(spec, "a tensor of one element")
    offset = Grid.of(specs["quant_offset"], len(values.strides)) if "quant_offset" in specs else None
    return norm.QuantisedOutput(scaling, values, Grid.of(specs["quant_scale"], len(values.strides)), offset)


def _adaptive(specs: Specs, options: NormOptions) -> _Lowered:
    """Lower `ada_layer_norm`. The batch and the positions each become two axes; parameters change along the first."""
    x, scale = specs["x"], specs["scale"]
    if len(x.shape) != 3:
        raise bad_shape(x, "(B, S, D)")
    (batch, tokens, width), results = x.shape, _NormResults(specs, shape_of(x, -1))
    groups, parts = scale.shape[0] if scale.shape else 0, scale.shape[1] if len(scale.shape) == 3 else 1
    divides = _divides(groups, batch) and _divides(parts, tokens)
    if len(scale.shape) not in (2, 3) or scale.shape[-1] != width or not divides:
        raise bad_shape(scale, f"(G, {width}) or (G, P, {width}), with G dividing {batch} and P dividing {tokens}")
    check_shape(specs["shift"], tuple(scale.shape), why=", like scale")
    shape = NormShape((groups, batch // max(groups, 1), parts, tokens // max(parts, 1)), (width,))

    def per_token(grid: Grid) -> Grid:
        b, s, d = grid.strides
        return grid._replace(strides=(b * shape.rows[1], b, s * shape.rows[3], s, d))

    def per_part(spec: Spec) -> Grid:
        _check_parameter_dtype(spec, x)
        grid = Grid.of(spec, len(spec.shape))
        return grid._replace(
            strides=(grid.strides[0], 0, grid.strides[1] if len(spec.shape) == 3 else 0, 0, grid.strides[-1])
        )

    epilogue = Epilogue(per_part(scale), True, per_part(specs["shift"]), normed=per_token(results.like_x("out")))
    prologue = Prologue(per_token(Grid.of(x, 3)))
    return NormProblem(shape, prologue, Statistic(True, options.eps), epilogue), results.in_order()


def _divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part != 0 else whole == 0


def _gathering(specs: Specs, options: NormOptions) -> _Lowered:
    x, table, indices = specs["x"], specs["residual"], specs["indices"]
    if len(x.shape) != 2:
        raise bad_shape(x, "(N, D)")
    (rows, width), shape = x.shape, shape_of(x, -1)
    check_dtype(table, [x.dtype], ", like x")
    if len(table.shape) != 2 or table.shape[1] != width:
        raise bad_shape(table, f"(R, {width})")
    check_dtype(indices, INDICES)
    check_shape(indices, (rows,))
    check_shape(specs["weight"], (width,), (1, width))
    results, residual, by_row = _NormResults(specs, shape), Grid.of(table, 2), Grid.of(indices, 1)
    gather = norm.Gather(by_row._replace(strides=(*by_row.strides, 0)), table.shape[0], residual.strides[0])
    residual = residual._replace(strides=(0, residual.strides[1]))
    prologue = Prologue(Grid.of(x, 2), residual, gather=gather, sum=results.like_x("sum_out"))
    epilogue = Epilogue(parameter(specs, "weight"), normed=results.like_x("out", torch.float32))
    return NormProblem(shape, prologue, Statistic(False, options.eps), epilogue), results.in_order()


def shape_of(x: Spec, begin_norm_axis: int) -> NormShape:
    check_dtype(x, FLOATS)
    if not -len(x.shape) <= begin_norm_axis < len(x.shape):
        raise ValueError(f"begin_norm_axis is {begin_norm_axis}, but x has shape {tuple(x.shape)}")
    shape = NormShape(tuple(x.shape[:begin_norm_axis]), tuple(x.shape[begin_norm_axis:]))
    if any(size == 0 for size in shape.channels):
        raise bad_shape(x, "a tensor whose rows have at least one element")
    return shape


def prologue_of(specs: Specs, zoom: float, total: Grid | None = None) -> Prologue:
    x = Grid.of(specs["x"], len(specs["x"].shape))
    return Prologue(x, like_x(specs, "residual"), zoom, parameter(specs, "input_bias"), sum=total)


def like_x(specs: Specs, name: str) -> Grid | None:
    if (spec := specs.get(name)) is None:
        return None
    checks.check_like(spec, specs["x"])
    return Grid.of(spec, len(spec.shape))


def parameter(specs: Specs, name: str) -> Grid | None:
    if (spec := specs.get(name)) is None:
        return None
    x, sizes = specs["x"], list(spec.shape)
    _check_parameter_dtype(spec, x)
    while sizes and sizes[0] == 1:
        sizes.pop(0)
    if len(sizes) > len(x.shape) or sizes != list(x.shape[len(x.shape) - len(sizes) :]):
        raise bad_shape(spec, f"a trailing part of x's shape, {tuple(x.shape)}, after any leading 1s")
    return Grid.of(spec, len(x.shape))


def _check_parameter_dtype(spec: Spec, x: Spec) -> None:
    check_dtype(spec, dict.fromkeys((x.dtype, torch.float32)))
