"""From the arguments of each forward norm to a `NormProblem`, and the results that the call returns."""

from collections.abc import Callable

import torch

from attnkit.ops.checks import FLOATS, INDICES, Specs, bad_shape, check_dtype, check_one_device, check_shape
from attnkit.ops.norm.operands import Results, check_parameter_dtype, parameter, prologue_of, shape_of
from attnkit.ops.norm.options import SCALINGS, Options
from attnkit.problem.norm import (
    Epilogue,
    Gather,
    Grid,
    NormProblem,
    NormShape,
    Prologue,
    QuantisedOutput,
    Scaling,
    Statistic,
)
from attnkit.problem.view import Spec

Lowered = tuple[NormProblem, list[Spec]]


def lower(name: str, specs: Specs, options: Options) -> Lowered:
    check_one_device(specs.values())
    return _LOWERINGS[name](specs, options)


def _plain(centred: bool) -> Callable[[Specs, Options], Lowered]:
    def lowering(specs: Specs, options: Options) -> Lowered:
        shape = shape_of(specs["x"], options.begin_norm_axis)
        results = Results(specs, shape)
        total = results.like_x("sum_out") if options.return_sum or "sum_out" in specs else None
        wanted = {"mean": options.return_mean, "variance": options.return_variance, "rstd": options.return_rstd}
        moments = [results.per_row(name, keep_axes=True) if wanted[name] else None for name in wanted]
        quantised = _quantised(specs, options, results)
        normed = (
            results.like_x("normed_out" if quantised else "out") if options.return_normed or not quantised else None
        )
        weight, bias = parameter(specs, "weight"), parameter(specs, "bias")
        epilogue = Epilogue(weight, options.gemma, bias, options.cast_before_weight, normed, quantised)
        prologue, statistic = prologue_of(specs, options.zoom_scale, total), Statistic(centred, options.eps, *moments)
        return NormProblem(shape, prologue, statistic, epilogue), results.in_order()

    return lowering


def _quantised(specs: Specs, options: Options, results: Results) -> QuantisedOutput | None:
    scaling = SCALINGS[options.quant] if options.quant else None
    for name in ("quant_scale", "quant_offset"):
        if name in specs and scaling is not Scaling.STATIC:
            raise ValueError(f"{name} is given, but must be None when quant is {options.quant!r}")
    if scaling is None:
        return None
    codes = results.like_x("out", torch.int8)
    if scaling is not Scaling.STATIC:
        offset = results.per_row("offset_out", keep_axes=False) if scaling is Scaling.ASYMMETRIC else None
        return QuantisedOutput(scaling, codes, results.per_row("scale_out", keep_axes=False), offset)
    if "quant_scale" not in specs:
        raise ValueError("quant_scale is None, but is required when quant is 'static'")
    scale = _one_element(specs["quant_scale"], (*FLOATS, torch.float64), len(codes.strides))
    offset = _one_element(specs["quant_offset"], (torch.int8,), len(codes.strides)) if "quant_offset" in specs else None
    return QuantisedOutput(scaling, codes, scale, offset)


def _one_element(spec: Spec, dtypes: tuple[torch.dtype, ...], axes: int) -> Grid:
    check_dtype(spec, dtypes)
    if any(size != 1 for size in spec.shape):
        raise bad_shape(spec, "a tensor of one element")
    return Grid.of(spec, axes)


def _adaptive(specs: Specs, options: Options) -> Lowered:
    """The batch and the positions each become two axes, and the parameters change along only the first."""
    x, scale = specs["x"], specs["scale"]
    if len(x.shape) != 3:
        raise bad_shape(x, "(B, S, D)")
    (batch, tokens, width), results = x.shape, Results(specs, shape_of(x, -1))
    groups, parts = scale.shape[0] if scale.shape else 0, scale.shape[1] if len(scale.shape) == 3 else 1
    if (
        len(scale.shape) not in (2, 3)
        or scale.shape[-1] != width
        or not (_divides(groups, batch) and _divides(parts, tokens))
    ):
        raise bad_shape(scale, f"(G, {width}) or (G, P, {width}), with G dividing {batch} and P dividing {tokens}")
    check_shape(specs["shift"], tuple(scale.shape), why=", like scale")
    shape = NormShape((groups, batch // max(groups, 1), parts, tokens // max(parts, 1)), (width,))

    def per_token(grid: Grid) -> Grid:
        b, s, d = grid.strides
        return grid._replace(strides=(b * shape.rows[1], b, s * shape.rows[3], s, d))

    def per_part(spec: Spec) -> Grid:
        check_parameter_dtype(spec, x)
        grid = Grid.of(spec, len(spec.shape))
        return grid._replace(
            strides=(grid.strides[0], 0, grid.strides[1] if len(spec.shape) == 3 else 0, 0, grid.strides[-1])
        )

    epilogue = Epilogue(per_part(scale), True, per_part(specs["shift"]), normed=per_token(results.like_x("out")))
    prologue = Prologue(per_token(Grid.of(x, 3)))
    return NormProblem(shape, prologue, Statistic(True, options.eps), epilogue), results.in_order()


def _divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part != 0 else whole == 0


def _gathering(specs: Specs, options: Options) -> Lowered:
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
    results, residual, by_row = Results(specs, shape), Grid.of(table, 2), Grid.of(indices, 1)
    gather = Gather(by_row._replace(strides=(*by_row.strides, 0)), table.shape[0], residual.strides[0])
    residual = residual._replace(strides=(0, residual.strides[1]))
    prologue = Prologue(Grid.of(x, 2), residual, gather=gather, sum=results.like_x("sum_out"))
    epilogue = Epilogue(parameter(specs, "weight"), normed=results.like_x("out", torch.float32))
    return NormProblem(shape, prologue, Statistic(False, options.eps), epilogue), results.in_order()


_LOWERINGS = {
    "rms_norm": _plain(centred=False),
    "layer_norm": _plain(centred=True),
    "ada_layer_norm": _adaptive,
    "gather_pre_rms_norm": _gathering,
}
