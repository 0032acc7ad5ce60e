"""Checks of the tensors that the norms have in common, forward and backward, and their `Grid`s."""

import torch

from attnkit.ops.checks import FLOATS, Specs, bad_shape, check_dtype, check_shape, check_target
from attnkit.problem.norm import Grid, NormShape, Prologue
from attnkit.problem.view import Spec

RESULTS = ("out", "scale_out", "offset_out", "normed_out", "sum_out", "mean", "variance", "rstd")
"""The names of all the results that there can be, in the order in which they are returned."""
TARGETS = ("out", "sum_out")
"""Those that the caller may provide."""
IN_PLACE = ("x", "residual")
"""The inputs that a target may be."""


class Results:
    """Makes up the results of a call, or checks those that the caller gave."""

    def __init__(self, specs: Specs, shape: NormShape) -> None:
        self._specs, self._shape, self._made = specs, shape, dict[str, Spec]()

    def _add(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Spec:
        self._made[name] = Spec.dense(name, dtype, shape, self._specs["x"].device)
        if given := self._specs.get(name):
            check_target(given, self._made[name])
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


def shape_of(x: Spec, begin_norm_axis: int) -> NormShape:
    check_dtype(x, FLOATS)
    if not -len(x.shape) <= begin_norm_axis < len(x.shape):
        raise ValueError(f"begin_norm_axis is {begin_norm_axis}, but x has shape {tuple(x.shape)}")
    shape = NormShape(tuple(x.shape[:begin_norm_axis]), tuple(x.shape[begin_norm_axis:]))
    if any(size == 0 for size in shape.channels):
        raise bad_shape(x, "a tensor whose rows have at least one element")
    return shape


def like_x(specs: Specs, name: str) -> Grid | None:
    if (spec := specs.get(name)) is None:
        return None
    check_dtype(spec, [specs["x"].dtype], ", like x")
    check_shape(spec, tuple(specs["x"].shape), why=", like x")
    return Grid.of(spec, len(spec.shape))


def check_parameter_dtype(spec: Spec, x: Spec) -> None:
    check_dtype(spec, dict.fromkeys((x.dtype, torch.float32)))


def parameter(specs: Specs, name: str) -> Grid | None:
    if (spec := specs.get(name)) is None:
        return None
    x, sizes = specs["x"], list(spec.shape)
    check_parameter_dtype(spec, x)
    while sizes and sizes[0] == 1:
        sizes.pop(0)
    if len(sizes) > len(x.shape) or sizes != list(x.shape[len(x.shape) - len(sizes) :]):
        raise bad_shape(spec, f"a trailing part of x's shape, {tuple(x.shape)}, after any leading 1s")
    return Grid.of(spec, len(x.shape))


def prologue_of(specs: Specs, zoom: float, total: Grid | None = None) -> Prologue:
    x = Grid.of(specs["x"], len(specs["x"].shape))
    return Prologue(x, like_x(specs, "residual"), zoom, parameter(specs, "input_bias"), sum=total)
