"""The backward pass of the norms: the fused kernel as operators, and the autograd rules around them.

The kernel gives the gradients of the sum s, and of a weight and a bias one row wide. `rms_norm_backward` is its
plainest case. The other gradients of `rms_norm` and `layer_norm` come from those, in PyTorch operators. In eager mode
`DirectAutograd` goes straight to the backend.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.backends import Choice, chosen, current_choice
from attnkit.ops import dispatch
from attnkit.ops.checks import bad_shape, check_dtype, check_one_device
from attnkit.ops.direct import Direct, Prepared, direct_call, on_copies
from attnkit.ops.norm import second_derivative
from attnkit.ops.norm.lower import RESULTS, NormOptions, like_x, parameter, prologue_of, returned, shape_of
from attnkit.problem.norm import Epilogue, Grid, NormGradientProblem, NormShape, Statistic
from attnkit.problem.view import Operands, Spec, Specs

_TENSORS = ("grad_out", "x", "rstd", "mean", "weight", "residual", "input_bias")


def differentiate(
    tensors: dict[str, Tensor], row_axes: int, zoom: float, gemma: bool, with_bias: bool = False
) -> tuple[Tensor, ...]:
    """Return the gradients of s and of a weight one row wide: LayerNorm's if there is a `mean`, and else RMSNorm's.

    With `with_bias`, that of a bias one row wide follows.
    """
    if direct := _prepare.unless_watched(tensors, (row_axes, zoom, gemma, with_bias)):
        return direct(tensors)
    dispatch.check_tensors(tensors)
    return _OPERATORS[with_bias](*[tensors.get(name) for name in _TENSORS], row_axes, zoom, gemma)


@Prepared
def _prepare(specs: Specs, choice: Choice, *options: Any) -> Direct:
    problem, results = _lower(specs, *options)
    run = choice.load(results[0].device).norm_gradient(problem)
    if not problem.shape.row_count:
        return direct_call(partial(_clear, results), specs, results)
    strided = [name for name in ("rstd", "mean") if name in specs and not _is_contiguous(specs[name])]
    return direct_call(on_copies(run, strided), specs, results)


def _is_contiguous(spec: Spec) -> bool:
    dense, rank = Spec.dense(spec.name, spec.dtype, spec.shape, spec.device), len(spec.shape)
    return Grid.of(spec, rank) == Grid.of(dense, rank)


def _clear(results: list[Spec], operands: Operands) -> None:
    for spec in results:
        operands[spec.name].zero_()


def _lower(
    specs: Specs, row_axes: int, zoom: float, gemma: bool, with_bias: bool
) -> tuple[NormGradientProblem, list[Spec]]:
    check_one_device(specs.values())
    x, grad_out = specs["x"], like_x(specs, "grad_out")
    assert grad_out is not None
    shape = shape_of(x, -row_axes)
    sums = ("grad_weight", "grad_bias") if with_bias else ("grad_weight",)
    results = [Spec.dense("grad_sum", x.dtype, tuple(x.shape), x.device)]
    results += [Spec.dense(name, torch.float32, shape.channels, x.device) for name in sums]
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


def _real(with_bias: bool, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = dispatch.split(_TENSORS, arguments)
    return _prepare(tensors, (*options, with_bias))(tensors)


def _fake(with_bias: bool, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, (row_axes, zoom, gemma) = dispatch.split(_TENSORS, arguments)
    return dispatch.fake_results(tensors["x"], _lower(dispatch.specs_of(tensors), row_axes, zoom, gemma, with_bias)[1])


def _register(name: str, with_bias: bool) -> Any:
    others = ", ".join(f"Tensor? {tensor}" for tensor in _TENSORS[3:])
    arguments = f"Tensor grad_out, Tensor x, Tensor rstd, {others}, int row_axes, float zoom_scale, bool gemma"
    schema = f"({arguments}) -> (Tensor, Tensor{', Tensor' * with_bias})"
    return dispatch.register(name, schema, partial(_real, with_bias), partial(_fake, with_bias), second_derivative.RULE)


_OPERATORS = _register("norm_backward", False), _register("_norm_backward_with_bias", True)
"""There are two, because a released schema cannot gain a result."""


class NormCall(NamedTuple):
    """What `DirectAutograd` must know of a call, besides its tensors."""

    name: str
    options: NormOptions
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    choice: Choice
    kernel_options: tuple[Any, ...] | None
    """Those of `differentiate`, if the kernel's results are the gradients of all the inputs, in their order."""

    @staticmethod
    def of(name: str, options: NormOptions, specs: Specs, choice: Choice) -> "NormCall":
        row, parameters = specs["x"].shape[options.begin_norm_axis :], tuple(specs)[1:]
        plain = parameters in (("weight",), ("weight", "bias")) and all(specs[key].shape == row for key in parameters)
        kernel_options = (len(row), 1.0, options.gemma, "bias" in specs) if plain and not options.quant else None
        return NormCall(name, options, tuple(specs), tuple(returned(name, options)), choice, kernel_options)


class DirectAutograd(torch.autograd.Function):
    """A plain norm for autograd alone. The dispatcher's way takes several times as long as a small call's kernels."""

    @staticmethod
    def forward(ctx: Any, run: Direct, call: NormCall, *inputs: Tensor) -> Any:
        tensors = dict(zip(call.inputs, inputs, strict=True))
        results, ctx.call = run(tensors), call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, tensors.get("mean"), tensors["rstd"])
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        name, options, inputs, results, choice, kernel_options = ctx.call
        saved, given = ctx.saved_tensors, dispatch.present(results, gradients)
        if kernel_options and len(given) == 1 and "out" in given and choice == current_choice():
            # The usual call skips `_gradients`, a tenth of its time if it is small. Autograd rounds the float32 sums.
            tensors = {"grad_out": given["out"], "x": saved[0], "weight": saved[1], "rstd": saved[-1]}
            if options.return_mean:
                tensors["mean"] = saved[-2]
            if direct := _prepare.unless_watched(tensors, kernel_options):
                return None, None, *direct(tensors)
        tensors = dispatch.present((*inputs, "mean", "rstd"), saved)
        with chosen(choice):  # autograd may call from another thread
            found = _gradients(name, tensors, given, options, list(compress(inputs, ctx.needs_input_grad[2:])))
        return None, None, *map(found.get, inputs)


def gradient_rule(name: str, names: Sequence[str]) -> dispatch.GradientRule:
    """Return the rule of a registered norm, whose tensor arguments have these `names`."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.options, results = NormOptions(*inputs[len(names) :]), dict(zip(RESULTS, output, strict=True))
        ctx.save_for_backward(*inputs[: len(names)], results["mean"], results["rstd"])

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, options = dispatch.present((*names, "mean", "rstd"), ctx.saved_tensors), ctx.options
        # A result that was not asked for is an empty stand-in, but a tracer may still pass a gradient for it.
        asked = returned(name, options)
        given = {key: gradient for key, gradient in dispatch.present(RESULTS, gradients).items() if key in asked}
        if "mean" not in asked:
            del tensors["mean"]
        found = _gradients(name, tensors, given, options, list(compress(names, ctx.needs_input_grad)))
        return *map(found.get, names), *[None] * (len(ctx.needs_input_grad) - len(names))

    return remember, backward


def _gradients(
    name: str, tensors: dict[str, Tensor], given: dict[str, Tensor], options: NormOptions, wanted: list[str]
) -> dict[str, Tensor]:
    """Return the gradients of the `wanted` inputs, from those `given` for the results."""
    if not given:
        return {}
    if options.quant or not options.return_rstd or (name == "layer_norm") != options.return_mean:
        what, first = f"{name}, with quant or without its statistics,", next(iter(given.values()))
        return {key: dispatch.missing_gradient(first, what, tensors[key].shape, tensors[key].dtype) for key in wanted}
    formulas = _Gradients(tensors, given, options, wanted)
    return {key: formulas.of(key) for key in wanted}


class _Gradients:
    def __init__(
        self, tensors: dict[str, Tensor], given: dict[str, Tensor], options: NormOptions, wanted: list[str]
    ) -> None:
        x = tensors["x"]
        self._tensors, self._options, self._row_axes = tensors, options, -options.begin_norm_axis % x.ndim or x.ndim
        self._grad_out = given["out"] if "out" in given else x.new_zeros(()).expand_as(x)
        arguments = {**tensors, "grad_out": self._grad_out}
        arguments.pop("bias", None)
        if "input_bias" in wanted and tensors["input_bias"].dtype != x.dtype:
            # The kernel would round the gradient of s to x's dtype.
            arguments = {name: tensor.float() for name, tensor in arguments.items()}
        self._grad_sum, *sums = differentiate(
            arguments, self._row_axes, options.zoom_scale, options.gemma, "bias" in wanted
        )
        self._summed_over_rows = dict(zip(("weight", "bias"), sums, strict=False))
        for result, gradient in given.items():
            if result != "out":
                self._grad_sum = self._grad_sum + self._through(result, gradient)

    def _through(self, result: str, gradient: Tensor) -> Tensor:
        """Return what a result other than y adds to the gradient of s."""
        width, rstd = math.prod(self._grad_sum.shape[-self._row_axes :]), self._tensors["rstd"]
        formulas = {
            "sum_out": lambda: gradient,
            "mean": lambda: gradient / width,
            "variance": lambda: gradient * self._deviations() * (2 / width),
            "rstd": lambda: self._deviations() * rstd * (gradient / -width) * rstd * rstd,
        }
        return formulas[result]()

    def _deviations(self) -> Tensor:
        """Return s - mean, in float32."""
        deviations = self._tensors["x"].float()
        for name, factor in (("residual", self._options.zoom_scale), ("input_bias", 1), ("mean", -1)):
            if name in self._tensors:
                deviations = deviations + factor * self._tensors[name].float()
        return deviations

    def of(self, name: str) -> Tensor:
        tensor, zoom = self._tensors[name], self._options.zoom_scale
        if name in self._summed_over_rows and math.prod(tensor.shape[: -self._row_axes]) == 1:
            gradient = self._summed_over_rows[name]
        elif name == "weight":  # it differs from row to row
            gradient = self._grad_out * self._deviations() * self._tensors["rstd"]
        elif name == "bias":
            gradient = self._grad_out
        else:
            gradient = self._grad_sum * zoom if name == "residual" and zoom != 1 else self._grad_sum
        return _summed_to(gradient, tensor)


def _summed_to(gradient: Tensor, tensor: Tensor) -> Tensor:
    """Undo the broadcast of a tensor whose shape, but for leading 1s, is a trailing part of the gradient's."""
    if gradient.shape == tensor.shape:  # not a view: autograd would let two inputs keep the same memory as .grad
        return gradient if gradient.dtype is tensor.dtype else gradient.to(dtype=tensor.dtype)
    sizes = (1,) * gradient.dim() + tuple(tensor.shape)
    if axes := [axis for axis in range(-gradient.dim(), 0) if sizes[axis] == 1 and gradient.shape[axis] != 1]:
        gradient = gradient.sum(axes, dtype=torch.float32)
    return gradient.reshape(tensor.shape).to(tensor.dtype, copy=True)
