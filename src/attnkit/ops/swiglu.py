"""`swiglu`, and the operator of its gradients. Both lower to a `SwigluProblem`."""

from typing import Any

from torch import Tensor

from attnkit.backends import Choice
from attnkit.literals import GateActivation
from attnkit.ops.checks import FLOATS, check_choice, check_dtype, check_like, check_one_device
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, fake_results, present, register, specs_of
from attnkit.problem.activation import Activation
from attnkit.problem.norm import Grid, merge_axes
from attnkit.problem.swiglu import SwigluProblem
from attnkit.problem.view import Spec, Specs

ACTIVATIONS = {"silu": Activation.SILU, "gelu": Activation.GELU, "gelu_tanh": Activation.GELU_TANH}
_TENSORS = ("gate", "up", "dout")


def swiglu(gate: Tensor, up: Tensor, *, activation: GateActivation = "silu") -> Tensor:
    """Compute activation(gate) * up, in float32, with one rounding.

    Args:
        gate: Any shape and strides; float16, bfloat16 or float32.
        up: Of gate's shape and dtype. The two may be halves of one tensor, which are read where they lie.
        activation: "silu", "gelu", or "gelu_tanh" for GELU's approximation by tanh.

    Returns:
        A contiguous tensor of gate's shape and dtype.

    Example:
        ```python
        gate, up = torch.randn(5, 256).chunk(2, dim=-1)
        hidden = attnkit.swiglu(gate, up)
        ```
    """
    tensors = {"gate": gate, "up": up}
    if direct := _prepare.unless_watched(tensors, (activation,)):
        return direct(tensors)
    check_tensors(tensors)
    check_choice("activation", activation, ACTIVATIONS)
    return _operator(gate, up, activation)


def _checked_results(specs: Specs) -> list[Spec]:
    gate, *others = specs.values()
    check_one_device(specs.values())
    check_dtype(gate, FLOATS)
    for spec in others:
        check_like(spec, gate)
    names = ("dgate", "dup") if "dout" in specs else ("out",)
    return [Spec.dense(name, gate.dtype, tuple(gate.shape), gate.device) for name in names]


def _lower(specs: Specs, results: list[Spec], activation: Activation) -> SwigluProblem:
    shape = specs["gate"].shape
    grids = [
        Grid.of(spec._replace(strides=spec.strides[: len(shape)]), len(shape)) for spec in (*specs.values(), *results)
    ]
    axes = merge_axes(range(len(shape)), shape, grids)
    gate, up, *rest = (
        grid._replace(strides=tuple(1 if axis is None else grid.strides[axis] for _, axis in axes)) for grid in grids
    )
    dout = rest.pop(0) if "dout" in specs else None
    return SwigluProblem(tuple(size for size, _ in axes), activation, gate, up, dout, tuple(rest))


@Prepared
def _prepare(specs: Specs, choice: Choice, name: str) -> Direct:
    check_choice("activation", name, ACTIVATIONS)
    activation, results = ACTIVATIONS[name], _checked_results(specs)
    backend, empty = choice.load(results[0].device), 0 in results[0].shape
    run = (lambda operands: None) if empty else backend.swiglu(_lower(specs, results, activation))
    return direct_call(run, specs, results)


def _real(*arguments: Any) -> Any:
    tensors = present(_TENSORS, arguments[:-1])
    return _prepare(tensors, arguments[-1:])(tensors)


def _fake(*arguments: Any) -> Any:
    results = fake_results(arguments[0], _checked_results(specs_of(present(_TENSORS, arguments[:-1]))))
    return results if len(results) > 1 else results[0]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.activation = inputs[-1]
    ctx.save_for_backward(*inputs[:-1])


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    tensors = dict(zip(_TENSORS, (*ctx.saved_tensors, dout), strict=True))
    direct = _prepare.unless_watched(tensors, (ctx.activation,))
    return *(direct(tensors) if direct else _backward_operator(*tensors.values(), ctx.activation)), None


def _second_derivative(ctx: Any, ddgate: Tensor, ddup: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiate the first pass's dout * up * f'(gate) and dout * f(gate), in PyTorch operators."""
    dtype, activation = ddgate.dtype, ACTIVATIONS[ctx.activation]
    gate, up, dout, ddgate, ddup = (x.float() for x in (*ctx.saved_tensors, ddgate, ddup))
    slope, curvature = activation.derivatives(gate)
    dgate, dup = dout * (ddgate * up * curvature + ddup * slope), dout * ddgate * slope
    ddout = ddgate * up * slope + ddup * activation.of(gate)
    return dgate.to(dtype), dup.to(dtype), ddout.to(dtype), None


_SCHEMA = "(Tensor gate, Tensor up, str activation) -> Tensor"
_BACKWARD_SCHEMA = "(Tensor gate, Tensor up, Tensor dout, str activation) -> (Tensor, Tensor)"
_operator = register("swiglu", _SCHEMA, _real, _fake, (_remember, _backward))
_backward_operator = register("_swiglu_backward", _BACKWARD_SCHEMA, _real, _fake, (_remember, _second_derivative))
