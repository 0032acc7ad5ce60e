"""The backward pass of the norms: the fused kernel as an operator, and the autograd rule around it.

The kernel gives the gradients of the sum s and of a weight one row wide; `rms_norm_backward` is its plainest case. The
rule of `rms_norm` and `layer_norm` derives all the other gradients from those, in PyTorch operators.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice, Run
from attnkit.ops import dispatch
from attnkit.ops.checks import bad_shape, check_dtype, check_one_device
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.norm import second_derivative
from attnkit.ops.norm.lower import RESULTS, NormOptions, like_x, parameter, prologue_of, shape_of
from attnkit.problem.norm import Epilogue, Grid, NormGradientProblem, NormShape, Statistic
from attnkit.problem.view import Operands, Spec, Specs

_TENSORS = ("grad_out", "x", "rstd", "mean", "weight", "residual", "input_bias")
DIFFERENTIABLE = ("x", "weight", "bias", "residual", "input_bias")
"""The arguments that have gradients. They come first in `rms_norm` and `layer_norm`."""


def differentiate(
    tensors: Mapping[str, Tensor | None], row_axes: int, zoom: float, gemma: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradients of s and of a weight one row wide: LayerNorm's if there is a `mean`, and else RMSNorm's."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if direct := _prepare.unless_watched(given, (row_axes, zoom, gemma)):
        return direct(given)
    dispatch.check_tensors(given)
    return _operator(*[given.get(name) for name in _TENSORS], row_axes, zoom, gemma)


@Prepared
def _prepare(specs: Specs, choice: Choice, *options: Any) -> Direct:
    problem, results = _lower(specs, *options)
    run = choice.load(results[0].device).norm_gradient(problem)
    return direct_call(partial(_run, run), specs, results)


def _run(run: Run, operands: Operands) -> None:
    if operands["x"].numel():
        # One number for each row, in any shape: a copy, if it takes one, is cheap.
        run({**operands, **{name: operands[name].contiguous() for name in ("rstd", "mean") if name in operands}})
    else:
        operands["grad_weight"].zero_()


def _lower(specs: Specs, row_axes: int, zoom: float, gemma: bool) -> tuple[NormGradientProblem, list[Spec]]:
    check_one_device(specs.values())
    x, grad_out = specs["x"], like_x(specs, "grad_out")
    assert grad_out is not None
    shape = shape_of(x, -row_axes)
    results = [
        Spec.dense("grad_sum", x.dtype, tuple(x.shape), x.device),
        Spec.dense("grad_weight", torch.float32, shape.channels, x.device),
    ]
    mean, rstd = (_per_row(specs[name], shape) if name in specs else None for name in ("mean", "rstd"))
    prologue, statistic = prologue_of(specs, zoom), Statistic(mean is not None, mean=mean, rstd=rstd)
    epilogue = Epilogue(parameter(specs, "weight"), gemma)
    gradients = [Grid.of(spec, len(x.shape)) for spec in results]
    return NormGradientProblem(shape, prologue, statistic, epilogue, grad_out, *gradients), results


def _per_row(spec: Spec, shape: NormShape) -> Grid:
    check_dtype(spec, [torch.float32])
    if math.prod(spec.shape) != shape.row_count:
        raise bad_shape(spec, f"a tensor with one element for each of the {shape.row_count} rows")
    sizes = shape.rows + (1,) * len(shape.channels)
    return Grid.of(Spec.dense(spec.name, spec.dtype, sizes, spec.device), len(sizes))


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = dispatch.split(_TENSORS, arguments)
    return _prepare(tensors, options)(tensors)


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = dispatch.split(_TENSORS, arguments)
    return dispatch.fake_results(tensors["x"], _lower(dispatch.specs_of(tensors), *options)[1])


_operator = dispatch.register(
    "norm_backward",
    f"(Tensor grad_out, Tensor x, Tensor rstd, {', '.join(f'Tensor? {name}' for name in _TENSORS[3:])}, "
    "int row_axes, float zoom_scale, bool gemma) -> (Tensor, Tensor)",
    _real,
    _fake,
    second_derivative.RULE,
)


def gradient_rule(name: str, tensor_count: int) -> dispatch.GradientRule:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.options, results = NormOptions(*inputs[tensor_count:]), dict(zip(RESULTS, output, strict=True))
        ctx.save_for_backward(*inputs[:tensor_count], results["mean"], results["rstd"])

    return remember, partial(_backward, name)


def _backward(name: str, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, mean, rstd = ctx.saved_tensors
    given = {result: gradient for result, gradient in zip(RESULTS, gradients, strict=True) if gradient is not None}
    needed = {index: tensor for index, tensor in enumerate(inputs) if ctx.needs_input_grad[index] and given}
    options, centred = ctx.options, name == "layer_norm"
    if options.quant or not options.return_rstd or centred != options.return_mean:
        what = f"{name}, with quant or without its statistics,"
        found = {
            index: dispatch.missing_gradient(next(iter(given.values())), what, x.shape, x.dtype)
            for index, x in needed.items()
        }
    else:
        tensors: dict[str, Any] = dict(zip(DIFFERENTIABLE, inputs, strict=False))
        tensors |= {"mean": mean if centred else None, "rstd": rstd}
        in_float32 = DIFFERENTIABLE.index("input_bias") in needed and tensors["input_bias"].dtype != tensors["x"].dtype
        # A result that was not asked for is an empty stand-in, but a tracer may still pass a gradient for it.
        asked = {"out": True, "sum_out": options.return_sum, "mean": centred, "variance": options.return_variance}
        given = {result: gradient for result, gradient in given.items() if asked.get(result, result == "rstd")}
        formulas = _Gradients(tensors, given, options, in_float32)
        found = {index: formulas.of(DIFFERENTIABLE[index]) for index in needed}
    return tuple(found.get(index) for index in range(len(ctx.needs_input_grad)))


class _Gradients:
    def __init__(
        self, tensors: dict[str, Any], given: dict[str, Tensor], options: NormOptions, in_float32: bool
    ) -> None:
        """`in_float32` is for a float32 input_bias, as the kernel would round the gradient of s to x's dtype."""
        x = tensors["x"]
        self._tensors, self._options, self._row = tensors, options, x.shape[options.begin_norm_axis :]
        self._grad_out = given["out"] if "out" in given else x.new_zeros(()).expand_as(x)
        arguments = {name: tensor for name, tensor in tensors.items() if name != "bias"} | {"grad_out": self._grad_out}
        if in_float32:
            arguments = {name: None if tensor is None else tensor.float() for name, tensor in arguments.items()}
        self._grad_sum, self._grad_weight_row = differentiate(
            arguments, len(self._row), options.zoom_scale, options.gemma
        )

        width, rstd = math.prod(self._row), tensors["rstd"]
        through_other_results = {
            "sum_out": lambda gradient: gradient,
            "mean": lambda gradient: gradient / width,
            "variance": lambda gradient: gradient * self._deviations() * (2 / width),
            "rstd": lambda gradient: self._deviations() * rstd * (gradient / -width) * rstd * rstd,
        }
        for result, formula in through_other_results.items():
            if result in given:
                self._grad_sum = self._grad_sum + formula(given[result])

    def _deviations(self) -> Tensor:
        """Return s - mean, in float32."""
        deviations = self._tensors["x"].float()
        for name, factor in (("residual", self._options.zoom_scale), ("input_bias", 1), ("mean", -1)):
            if self._tensors[name] is not None:
                deviations = deviations + factor * self._tensors[name].float()
        return deviations

    def of(self, name: str) -> Tensor:
        tensor, zoom = self._tensors[name], self._options.zoom_scale
        if name == "weight" and all(size == 1 for size in tensor.shape[: -len(self._row)]):
            gradient = self._grad_weight_row
        elif name == "weight":  # it differs from row to row
            gradient = self._grad_out * self._deviations() * self._tensors["rstd"]
        elif name == "bias":
            gradient = self._grad_out
        else:
            gradient = self._grad_sum * zoom if name == "residual" and zoom != 1 else self._grad_sum
        return _summed_to(gradient, tensor)


def _summed_to(gradient: Tensor, tensor: Tensor) -> Tensor:
    """Undo the broadcast of a tensor whose shape, but for leading 1s, is a trailing part of the gradient's."""
    sizes = (1,) * gradient.dim() + tuple(tensor.shape)
    if axes := [axis for axis in range(-gradient.dim(), 0) if sizes[axis] == 1 and gradient.shape[axis] != 1]:
        gradient = gradient.sum(axes, dtype=torch.float32)
    elif gradient.shape == tensor.shape:
        return gradient.to(tensor.dtype)  # not a view: autograd would let two inputs keep the same memory as .grad
    return gradient.reshape(tensor.shape).to(tensor.dtype, copy=True)
