"""The fused backward pass, as an operator. `rms_norm_backward` is its plainest case."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice, Run
from attnkit.ops.checks import bad_shape, check_dtype, check_one_device
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, present, register, signature, specs_of
from attnkit.ops.norm.operands import like_x, parameter, prologue_of, shape_of
from attnkit.problem.norm import Epilogue, Grid, NormGradientProblem, NormShape, Statistic
from attnkit.problem.view import Operands, Spec

_TENSORS = ("grad_out", "x", "rstd", "mean", "weight", "residual", "input_bias")


def differentiate(
    tensors: Mapping[str, Tensor | None], row_axes: int, zoom: float, gemma: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of x + zoom * residual + input_bias and of a weight one row wide; with a `mean`, LayerNorm's."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if direct := _prepare.unless_watched(given, (row_axes, zoom, gemma)):
        return direct(given)
    check_tensors(given)
    return _operator(*[given.get(name) for name in _TENSORS], row_axes, zoom, gemma)


@Prepared
def _prepare(signature: tuple[Any, ...], choice: Choice, *options: Any) -> Direct:
    problem, results = _lower(signature, *options)
    run = choice.load(results[0].device).norm_gradient(problem)
    return direct_call(partial(_run, run), specs_of(signature), results)


def _run(run: Run, operands: Operands) -> None:
    if operands["x"].numel():
        # One number for each row, in any shape: a copy, if it takes one, is cheap.
        run({**operands, **{name: operands[name].contiguous() for name in ("rstd", "mean") if name in operands}})
    else:
        operands["grad_weight"].zero_()


def _lower(
    signature: tuple[Any, ...], row_axes: int, zoom: float, gemma: bool
) -> tuple[NormGradientProblem, list[Spec]]:
    specs = specs_of(signature)
    check_one_device(specs.values())
    x, grad_out = specs["x"], like_x(specs, "grad_out")
    assert grad_out is not None
    shape = shape_of(x, -row_axes)
    results = [
        Spec.dense("grad_sum", x.dtype, tuple(x.shape), x.device),
        Spec.dense("grad_weight", torch.float32, shape.channels, x.device),
    ]
    mean, rstd = (_per_row(specs[name], shape) if name in specs else None for name in ("mean", "rstd"))
    parts = (
        prologue_of(specs, zoom),
        Statistic(mean is not None, mean=mean, rstd=rstd),
        Epilogue(parameter(specs, "weight"), gemma),
    )
    return NormGradientProblem(shape, *parts, grad_out, *(Grid.of(spec, len(x.shape)) for spec in results)), results


def _per_row(spec: Spec, shape: NormShape) -> Grid:
    check_dtype(spec, [torch.float32])
    if math.prod(spec.shape) != shape.row_count:
        raise bad_shape(spec, f"a tensor with one element for each of the {shape.row_count} rows")
    sizes = shape.rows + (1,) * len(shape.channels)
    return Grid.of(Spec.dense(spec.name, spec.dtype, sizes, spec.device), len(sizes))


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], tuple[Any, ...]]:
    return present(_TENSORS, arguments), arguments[len(_TENSORS) :]


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = _split(arguments)
    return _prepare(tensors, options)(tensors)


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _split(arguments)
    _, results = _lower(signature(tensors), *options)
    return tuple(tensors["x"].new_empty(spec.shape, dtype=spec.dtype) for spec in results)


_operator = register(
    "norm_backward",
    f"(Tensor grad_out, Tensor x, Tensor rstd, {', '.join(f'Tensor? {name}' for name in _TENSORS[3:])}, "
    "int row_axes, float zoom_scale, bool gemma) -> (Tensor, Tensor)",
    _real,
    _fake,
)
