"""The way into an operator through PyTorch's dispatcher, which a call takes when a tracer, a mode or autograd watches.

This registers `torch.ops.attnkit.*` with their fake kernels and gradient rules. `ops.direct` is the faster way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling

from attnkit.ops.checks import check_stored
from attnkit.problem.view import Operands, Spec
from attnkit.runtime.torch_internals import (
    has_storage,
    has_tangent,
    in_func_transform,
    is_tracing,
    is_watched,
    transforms_take_gradients,
)

_library = torch.library.Library("attnkit", "DEF")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

GradientRule = tuple[Callable[..., None], Callable[..., tuple[Any, ...]]]
"""An operator's `setup_context` and `backward`."""


def needs_dispatcher(tensors: Mapping[str, Any]) -> bool:
    """Whether a tracer, a mode, a subclass or autograd must see this call. The direct way is faster."""
    if not only_autograd_watches(tensors):
        return True
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())


def only_autograd_watches(tensors: Mapping[str, Any]) -> bool:
    """Whether these are plain tensors, and no tracer or mode is on. An autograd function then serves, and is faster."""
    if is_watched():
        return False
    for tensor in tensors.values():
        if type(tensor) not in PLAIN_TYPES or tensor.is_meta or tensor.is_nested or tensor.is_neg():
            return False
        if tensor.layout is not strided or not has_storage(tensor):  # as under `is_grads_batched`
            return False
    return True


def have_addresses(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these are real tensors, although the call goes through the dispatcher."""
    if torch.compiler.is_compiling() or in_func_transform() or is_tracing():
        return False
    return all(type(tensor) in PLAIN_TYPES and not tensor.is_meta for tensor in tensors.values())


def check_tensors(tensors: Mapping[str, Any]) -> None:
    """Refuse what the dispatcher would, with a clearer message."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is of type {type(tensor).__name__}, but must be a tensor")
        if tensor.is_nested or tensor.layout is not strided:
            raise ValueError(f"{name} is a {'nested' if tensor.is_nested else tensor.layout} tensor, but must be dense")
        if has_tangent(tensor):
            raise NotImplementedError(f"{name} has a tangent, but attnkit has no forward-mode derivatives")
    for name in tensors if have_addresses(tensors) else ():
        check_stored(name, tensors[name])


def check_writable(name: str, target: Tensor) -> None:
    """Refuse now what PyTorch would refuse only at the write, when other targets may have been written."""
    if target.is_leaf and target.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} is a leaf that requires a gradient, so it cannot be changed in place")
    if not is_dynamo_compiling() and target.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} is an inference tensor, so it cannot be changed outside inference mode")


def check_no_gradient(tensors: Operands, why: str) -> None:
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name} requires a gradient, {why}")


def present(names: Sequence[str], arguments: Sequence[Any]) -> dict[str, Tensor]:
    """Return the first arguments by name, without those that are None."""
    return {name: tensor for name, tensor in zip(names, arguments, strict=False) if tensor is not None}


def split(names: Sequence[str], arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], tuple[Any, ...]]:
    """Split a registered operator's arguments into the tensors that are given, and the options that follow them."""
    return present(names, arguments), arguments[len(names) :]


def specs_of(tensors: Operands) -> dict[str, Spec]:
    return {name: Spec.of(name, tensor) for name, tensor in tensors.items()}


def fake_results(like: Tensor, results: Sequence[Spec]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(spec.shape, dtype=spec.dtype) for spec in results)


def every_result(
    names: Sequence[str], found: Mapping[str, Tensor], like: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    """Return all the results that a schema has. An empty tensor stands for each one that was not found."""
    return tuple(found[name] if name in found else like.new_empty(0, dtype=dtype) for name in names)


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define `torch.ops.attnkit.<name>`. An operator that changes its arguments meets autograd in `record_write`."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.attnkit, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def register(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], rule: GradientRule | None = None
) -> Callable[..., Any]:
    """Define an operator that changes no argument. Without a `rule`, its backward pass raises."""
    operator, (setup_context, backward) = define(name, schema, run, fake), rule or _refusing_rule(name)
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)
    return _with_transforms(operator, setup_context, backward)


def _with_transforms(operator: Any, setup_context: Any, backward: Any) -> Callable[..., Any]:
    """Wrap an operator so that under `torch.func.grad` and its kin it becomes an autograd function with its rule.

    `torch.func` cannot use the rules that `torch.library` registers. An autograd function sees no tensor inside a
    list, so there the rule gets the items of lists in their place.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        setup_context(ctx, inputs, output)
        ctx.set_materialize_grads(True)  # PyTorch 2.6 cannot `vmap` a gradient of None

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling() or not in_func_transform() or not transforms_take_gradients():
            return operator(*arguments)
        counts = [len(x) if isinstance(x, (list, tuple)) else None for x in arguments]
        leaves = [leaf for x, count in zip(arguments, counts, strict=True) for leaf in ([x] if count is None else x)]
        methods = {
            "forward": staticmethod(lambda *leaves: operator(*_regrouped(iter(leaves), counts))),
            "setup_context": staticmethod(remember),
            "backward": staticmethod(backward),
        }
        function: Any = type("Attnkit", (torch.autograd.Function,), {"generate_vmap_rule": True, **methods})
        return function.apply(*leaves)

    return call


def _regrouped(leaves: Iterator[Any], counts: list[int | None]) -> list[Any]:
    return [next(leaves) if count is None else list(islice(leaves, count)) for count in counts]


def _refusing_rule(name: str) -> GradientRule:
    def remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [_shape_and_dtype(x) for x in inputs]

    def backward(ctx: Any, first: Tensor | list[Tensor], *_: Tensor) -> tuple[Any, ...]:
        gradient = first[0] if isinstance(first, list) else first

        def missing(needed: Any, like: Any) -> Any:
            if isinstance(needed, list):
                return list(map(missing, needed, like))
            return missing_gradient(gradient, name, *like) if needed else None

        return tuple(map(missing, ctx.needs_input_grad, ctx.inputs))

    return remember_inputs, backward


def _shape_and_dtype(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_shape_and_dtype(item) for item in argument]
    return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else None


def record_write(target: Tensor, source: Tensor) -> None:
    """Tell autograd that `target` now depends on `source`, so that a backward pass through it raises.

    PyTorch takes no autograd rule for an operator that changes its arguments, but it follows a copy, even of nothing.
    """
    target[:0].copy_(_in_place_write(target, source))


def after(zeros: Tensor, slots: Tensor) -> Tensor:
    """Make `slots` depend on the check that gave `zeros`, so that a compiler keeps it, and runs it before a write."""
    return slots + zeros.sum().to(slots.dtype) if torch.compiler.is_compiling() or torch.jit.is_tracing() else slots


def _scalar(target: Tensor, source: Tensor) -> Tensor:
    return target.new_zeros(())


def _refuse_gradient(gradient: Tensor, name: str, shape: list[int], dtype: torch.dtype) -> NoReturn:
    raise NotImplementedError(f"attnkit.{name} has no backward pass")


# An operator of its own, because torch.compile traces the backward pass even when only the forward pass will run.
_library.define("_missing_gradient(Tensor gradient, str name, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("_missing_gradient", _refuse_gradient, "CompositeExplicitAutograd")
missing_gradient = torch.ops.attnkit._missing_gradient.default
torch.library.register_fake(
    missing_gradient, lambda gradient, name, shape, dtype: gradient.new_empty(shape, dtype=dtype), lib=_library
)
_in_place_write = register("_in_place_write", "(Tensor target, Tensor source) -> Tensor", _scalar, _scalar)
