"""Checking the tensors of linear layers against each other, and lowering a call to a `LinearProblem`."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch

from attnkit.ops.checks import (
    FLOATS,
    bad_shape,
    check_dtype,
    check_like,
    check_one_device,
    check_shape,
    expect,
    required,
)
from attnkit.problem.activation import Activation
from attnkit.problem.linear import LEAST_GROUP, InputNorm, Layer, LinearProblem
from attnkit.problem.view import Element, Spec, Specs, View

QUANTISED = {torch.int8: Element.INT8, torch.int32: Element.INT4}
SUFFIXES = ("", "1", "2")
"""The layers' tensors are "weight", "bias" and "weight_scale", each with the layer's suffix."""


class Fusion(NamedTuple):
    """What a call does besides its products. The last four describe the norm, if there is a "norm_weight"."""

    activation: Activation = Activation.NONE
    gated: bool = False
    eps: float = 0.0
    centred: bool = False
    weight_plus_one: bool = False
    round_first: bool = False


def checked_results(specs: Specs, fusion: Fusion) -> list[Spec]:
    """Check the call, and return its results."""
    check_one_device(specs.values())
    x = specs["x"]
    check_dtype(x, FLOATS)
    if not x.shape:
        raise bad_shape(x, "(..., channels)")
    outputs = {suffix: _checked_outputs(specs, suffix) for suffix in SUFFIXES if f"weight{suffix}" in specs}
    if fusion.gated:
        check_like(required(specs, "weight1", " for a gate"), specs["weight"])
        outputs = {"": outputs[""]}
    results = [Spec.dense(f"out{suffix}", x.dtype, (*x.shape[:-1], n), x.device) for suffix, n in outputs.items()]
    for result in results if "residual" in specs else ():
        check_like(specs["residual"], result, "the result")
    for spec in (specs[name] for name in ("norm_weight", "norm_bias") if name in specs):
        check_dtype(spec, (x.dtype, torch.float32))
        check_shape(spec, (x.shape[-1],))
    return results


def _checked_outputs(specs: Specs, suffix: str) -> int:
    x, weight, scale_name = specs["x"], specs[f"weight{suffix}"], f"weight_scale{suffix}"
    check_dtype(weight, (x.dtype, *QUANTISED) if not suffix else [specs["weight"].dtype], "")
    element = QUANTISED.get(weight.dtype)
    expect(specs, scale_name, element is not None, f"{weight.name} is {(element or Element.of(x.dtype)).name.lower()}")
    per_item = element.per_item if element else 1
    if len(weight.shape) != 2 or weight.shape[1] * per_item != x.shape[-1]:
        packing = f" / {per_item}" if per_item > 1 else ""
        raise bad_shape(weight, f"(outputs, {x.shape[-1]}{packing}), as x has shape {tuple(x.shape)}")
    outputs = weight.shape[0]
    if bias := specs.get(f"bias{suffix}"):
        check_dtype(bias, [x.dtype], ", like x")
        check_shape(bias, (outputs,))
    if element:
        _check_scale(specs[scale_name], element, outputs, x.shape[-1])
        if specs[scale_name].shape[1:] != specs["weight_scale"].shape[1:]:
            raise bad_shape(specs[scale_name], "that of weight_scale, but for its rows")
    return outputs


def _check_scale(scale: Spec, element: Element, outputs: int, channels: int) -> None:
    check_dtype(scale, FLOATS)
    if element is Element.INT8:
        return check_shape(scale, (outputs,), (outputs, 1))
    groups = scale.shape[1] if len(scale.shape) == 2 and scale.shape[0] == outputs else None
    if groups is None or (channels and not (groups and channels % groups == 0 and is_group_size(channels // groups))):
        raise bad_shape(scale, f"({outputs}, {channels} / group size), with a power of two from {LEAST_GROUP} as that")
    return None


def is_group_size(size: int) -> bool:
    return size >= LEAST_GROUP and 2 ** int(math.log2(size)) == size


def is_readable(spec: Spec) -> bool:
    """Whether kernels take this tensor where it lies. Weights may have any strides, but activations and scales not."""
    if spec.name.startswith("weight_scale"):
        sizes, strides = spec.shape, Spec.dense(spec.name, spec.dtype, tuple(spec.shape), spec.device).strides
        return all(
            size == 1 or given == wanted for size, given, wanted in zip(sizes, spec.strides, strides, strict=True)
        )
    if spec.name not in ("x", "residual"):
        return True
    if spec.name == "x" and len(spec.shape) == 2 and spec.strides[0] == 1 < spec.shape[0]:  # transposed
        return True
    axes = [(size, stride) for size, stride in zip(spec.shape[:-1], spec.strides, strict=False) if size != 1]
    in_one_run = all(outer == size * stride for (_, outer), (size, stride) in pairwise(axes))
    return in_one_run and (spec.shape[-1] == 1 or spec.strides[-1] == 1)


def lower(specs: Specs, results: list[Spec], fusion: Fusion) -> LinearProblem:
    """Lower a checked call, whose tensors are all readable and not empty."""
    specs = {**specs, **{spec.name: spec for spec in results}}

    def matrix(name: str) -> View | None:
        return _matrix(specs[name]) if name in specs else None

    def layer(suffix: str) -> Layer:
        weight, scale = _matrix(specs[f"weight{suffix}"]), matrix(f"weight_scale{suffix}")
        if scale:
            weight = weight._replace(element=QUANTISED[weight.element.dtype])
            spec = specs[scale.name]
            if weight.element is Element.INT8:
                scale = _matrix(Spec.dense(spec.name, spec.dtype, spec.shape[:1], spec.device))
        return Layer(weight, scale, matrix(f"bias{suffix}"), matrix(f"out{suffix}"))

    layers = tuple(layer(suffix) for suffix in SUFFIXES if f"weight{suffix}" in specs)
    norm = InputNorm(weight, matrix("norm_bias"), *fusion[2:]) if (weight := matrix("norm_weight")) else None
    return LinearProblem(
        _matrix(specs["x"]), layers, norm, Activation(fusion.activation), fusion.gated, matrix("residual")
    )


def _matrix(spec: Spec) -> View:
    """View all axes but the last as one."""
    strides = [0, *(stride for size, stride in zip(spec.shape[:-1], spec.strides, strict=False) if size != 1)]
    flat = spec._replace(shape=(math.prod(spec.shape[:-1]), spec.shape[-1]), strides=(strides[-1], spec.strides[-1]))
    return View.of(flat, "SD")
