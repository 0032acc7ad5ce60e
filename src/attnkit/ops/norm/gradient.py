"""Autograd for `rms_norm` and `layer_norm`: the fused backward pass, and the sums and products around it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.dispatch import GradientRule, missing_gradient
from attnkit.ops.norm.backward import differentiate
from attnkit.ops.norm.operands import RESULTS
from attnkit.ops.norm.options import Options

DIFFERENTIABLE = ("x", "weight", "bias", "residual", "input_bias")
"""The first arguments of both operators."""


def gradient_rule(name: str, tensor_count: int) -> GradientRule:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.options, results = Options(*inputs[tensor_count:]), dict(zip(RESULTS, output, strict=True))
        ctx.save_for_backward(*inputs[:tensor_count], results["mean"], results["rstd"])

    return GradientRule(remember, partial(_backward, name))


def _backward(name: str, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, mean, rstd = ctx.saved_tensors
    given = {result: gradient for result, gradient in zip(RESULTS, gradients, strict=True) if gradient is not None}
    needed = {index: tensor for index, tensor in enumerate(inputs) if ctx.needs_input_grad[index] and given}
    options, centred = ctx.options, name == "layer_norm"
    if options.quant or not options.return_rstd or centred != options.return_mean:
        what = f"{name}, with quant or without its statistics,"
        found = {
            index: missing_gradient(next(iter(given.values())), what, x.shape, x.dtype) for index, x in needed.items()
        }
    else:
        tensors: dict[str, Any] = dict(zip(DIFFERENTIABLE, inputs, strict=False))
        tensors |= {"mean": mean if centred else None, "rstd": rstd}
        wide = DIFFERENTIABLE.index("input_bias") in needed and tensors["input_bias"].dtype != tensors["x"].dtype
        # A result that was not asked for is an empty stand-in, but a tracer may still pass a gradient for it.
        asked = {"out": True, "sum_out": options.return_sum, "mean": centred, "variance": options.return_variance}
        given = {result: gradient for result, gradient in given.items() if asked.get(result, result == "rstd")}
        formulas = _Gradients(tensors, given, options, wide)
        found = {index: formulas.of(DIFFERENTIABLE[index]) for index in needed}
    return tuple(found.get(index) for index in range(len(ctx.needs_input_grad)))


class _Gradients:
    def __init__(self, tensors: dict[str, Any], given: dict[str, Tensor], options: Options, wide: bool) -> None:
        """`wide` keeps the gradient of s in float32, for a float32 input_bias: the fused pass rounds it like x."""
        x = tensors["x"]
        self._tensors, self._options, self._row = tensors, options, x.shape[options.begin_norm_axis :]
        self._grad_out = given["out"] if "out" in given else x.new_zeros(()).expand_as(x)
        arguments = {name: tensor for name, tensor in tensors.items() if name != "bias"} | {"grad_out": self._grad_out}
        if wide:
            arguments = {name: None if tensor is None else tensor.float() for name, tensor in arguments.items()}
        self._of_sum, self._of_weight_row = differentiate(arguments, len(self._row), options.zoom_scale, options.gemma)

        width, rstd = math.prod(self._row), tensors["rstd"]
        through_other_results = {
            "sum_out": lambda gradient: gradient,
            "mean": lambda gradient: gradient / width,
            "variance": lambda gradient: gradient * self._deviations() * (2 / width),
            "rstd": lambda gradient: self._deviations() * rstd * (gradient / -width) * rstd * rstd,
        }
        for result, formula in through_other_results.items():
            if result in given:
                self._of_sum = self._of_sum + formula(given[result])

    def _deviations(self) -> Tensor:
        """s - mean, in float32."""
        deviations = self._tensors["x"].float()
        for name, factor in (("residual", self._options.zoom_scale), ("input_bias", 1), ("mean", -1)):
            if self._tensors[name] is not None:
                deviations = deviations + factor * self._tensors[name].float()
        return deviations

    def of(self, name: str) -> Tensor:
        tensor, zoom = self._tensors[name], self._options.zoom_scale
        if name == "weight" and all(size == 1 for size in tensor.shape[: -len(self._row)]):
            gradient = self._of_weight_row
        elif name == "weight":  # it differs from row to row
            gradient = self._grad_out * self._deviations() * self._tensors["rstd"]
        elif name == "bias":
            gradient = self._grad_out
        else:
            gradient = self._of_sum * zoom if name == "residual" and zoom != 1 else self._of_sum
        return _summed_to(gradient, tensor)


def _summed_to(gradient: Tensor, tensor: Tensor) -> Tensor:
    """Undo the broadcast of a tensor whose shape, but for leading 1s, is a trailing part of the gradient's."""
    sizes = (1,) * gradient.dim() + tuple(tensor.shape)
    if axes := [axis for axis in range(-gradient.dim(), 0) if sizes[axis] == 1 and gradient.shape[axis] != 1]:
        gradient = gradient.sum(axes, dtype=torch.float32)
    elif gradient.shape == tensor.shape:
        return gradient.to(tensor.dtype)  # not a view: autograd would let two inputs keep the same memory as .grad
    return gradient.reshape(tensor.shape).to(tensor.dtype, copy=True)
