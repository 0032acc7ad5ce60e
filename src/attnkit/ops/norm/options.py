"""The arguments of the norms that are not tensors."""

from typing import Any, NamedTuple

from attnkit.ops.checks import checked_epsilon, finite, flag, integer, one_of
from attnkit.problem.norm import Scaling

SCALINGS = {"static": Scaling.STATIC, "dynamic_symmetric": Scaling.SYMMETRIC, "dynamic_asymmetric": Scaling.ASYMMETRIC}
_MAX_DIMS = 2**16


class Options(NamedTuple):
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


SCHEMA = "float eps, int begin_norm_axis, float zoom_scale, str? quant, " + ", ".join(
    f"bool {name}" for name in Options._fields[4:]
)


def checked_options(given: tuple[Any, ...]) -> Options:
    """`given` holds what the caller passed for the first fields of `Options`."""
    raw = Options(*given)
    eps = checked_epsilon("eps", raw.eps)
    if raw.quant is not None and not (isinstance(raw.quant, str) and raw.quant in SCALINGS):
        raise ValueError(f"quant is {raw.quant!r}, but must be None, {one_of(map(repr, SCALINGS))}")
    flags = [flag(name, value) for name, value in zip(Options._fields[4:], [*raw][4:], strict=True)]
    axis = integer("begin_norm_axis", raw.begin_norm_axis, -_MAX_DIMS, _MAX_DIMS)
    options = Options(eps, axis, finite("zoom_scale", raw.zoom_scale), raw.quant, *flags)
    if options.return_normed and options.quant is None:
        raise ValueError("return_normed is True, but must be False when quant is None: the first result is the same")
    return options


def asking_for(options: Options, total: bool, mean: bool, rstd: bool) -> Options:
    """With those results too. Spelt out, as PyTorch 2.6 cannot trace `_replace`."""
    *others, return_sum, return_mean, return_variance, return_rstd = options
    asked: list[Any] = [*others, return_sum or total, return_mean or mean, return_variance, return_rstd or rstd]
    return Options(*asked)
