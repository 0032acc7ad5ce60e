"""Running a forward norm: directly, or as `torch.ops.attnkit.<name>` when a tracer or autograd watches the call."""

from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, present, register, specs_of
from attnkit.ops.norm.backward import DIFFERENTIABLE, gradient_rule
from attnkit.ops.norm.lower import IN_PLACE, RESULTS, SCHEMA, TARGETS, NormOptions, asking_for, checked_options, lower
from attnkit.ops.targets import fill_targets, may_need_gradient
from attnkit.problem.view import Spec

_TENSORS = {
    "rms_norm": (*DIFFERENTIABLE, "quant_scale", "quant_offset"),
    "layer_norm": (*DIFFERENTIABLE, "quant_scale", "quant_offset"),
    "ada_layer_norm": ("x", "scale", "shift"),
    "gather_pre_rms_norm": ("x", "residual", "indices", "weight"),
}
_PLAIN = ("rms_norm", "layer_norm")
"""The norms that have a backward pass, and need no tensor but x."""


def call(name: str, tensors: dict[str, Any], options: tuple[Any, ...]) -> Any:
    """Run the norm `name`. Return a tensor if one result was asked for, and else a tuple."""
    if direct := _prepare.unless_watched(tensors, (name, *options)):
        return direct(tensors)
    results = _REGISTERED[name].call(tensors, options)
    return results[0] if len(results) == 1 else tuple(results)


@Prepared
def _prepare(signature: tuple[Any, ...], choice: Choice, name: str, *options: Any) -> Direct:
    specs = specs_of(signature)
    problem, results = lower(name, specs, checked_options(options))
    run = choice.load(specs["x"].device).norm(problem) if problem.shape.row_count else lambda operands: None
    return direct_call(run, specs, results, in_place=IN_PLACE)


class _Registered:
    """One operator. It changes no argument, and returns all of `RESULTS`: those not asked for are empty."""

    def __init__(self, name: str) -> None:
        self._name, self._inputs = name, _TENSORS[name]
        kind = "Tensor?" if name in _PLAIN else "Tensor"
        others = ", ".join(f"{kind} {argument}" for argument in self._inputs[1:])
        schema = f"(Tensor x, {others}, {SCHEMA}) -> ({', '.join('Tensor' for _ in RESULTS)})"
        rule = gradient_rule(name, len(self._inputs)) if name in _PLAIN else None
        self._operator = register(name, schema, self._real, self._fake, rule)

    def call(self, tensors: dict[str, Tensor], given: tuple[Any, ...]) -> list[Tensor]:
        """Call the registered operator, and return the results that were asked for."""
        check_tensors(tensors)
        asked = asking_for(checked_options(given), total="sum_out" in tensors, mean=False, rstd=False)
        for_backward = asking_for(asked, total=False, mean=self._name == "layer_norm", rstd=True)

        inputs = _unaffected_by_targets(tensors)
        outputs = self._operator(*[inputs.get(name) for name in self._inputs], *for_backward)
        results = fill_targets(tensors, dict(zip(RESULTS, outputs, strict=True)), IN_PLACE)
        return [results[name] for name in _returned(self._name, asked)]

    def _real(self, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, options = self._split(arguments)
        _prepare(tensors, (self._name, *options))(tensors)  # which adds the results to `tensors`
        return _padded(tensors["x"], tensors)

    def _fake(self, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, options = self._split(arguments)
        specs = {name: Spec.of(name, tensor) for name, tensor in tensors.items()}
        x, (_, results) = tensors["x"], lower(self._name, specs, checked_options(options))
        return _padded(x, {spec.name: x.new_empty(spec.shape, dtype=spec.dtype) for spec in results})

    def _split(self, arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], tuple[Any, ...]]:
        return present(self._inputs, arguments), arguments[len(self._inputs) :]


def _returned(name: str, options: NormOptions) -> list[str]:
    if name not in _PLAIN:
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


def _padded(x: Tensor, results: dict[str, Tensor]) -> tuple[Tensor, ...]:
    return tuple(results[name] if name in results else x.new_empty(0, dtype=torch.float32) for name in RESULTS)


def _unaffected_by_targets(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy x and the residual if need be: the backward pass needs them as they were, and a target may be either."""
    if any(name in tensors for name in TARGETS) and any(may_need_gradient(tensor) for tensor in tensors.values()):
        return {name: tensor.clone() if name in IN_PLACE else tensor for name, tensor in tensors.items()}
    return tensors


_REGISTERED = {name: _Registered(name) for name in _TENSORS}
