"""The caller's tensors that are written by a call that goes through the dispatcher."""

from collections.abc import Iterable, Mapping
from itertools import combinations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnkit.ops.checks import check_one_device, check_target
from attnkit.ops.dispatch import check_writable, have_addresses, signature, specs_of
from attnkit.ops.overlap import Targets
from attnkit.problem.view import Spec


def fill_targets(
    tensors: Mapping[str, Tensor], results: Mapping[str, Tensor], in_place: tuple[str, ...] = ()
) -> dict[str, Tensor]:
    """The results, of which those named in `tensors` are copied there: tracers and autograd see a copy.

    It refuses what a direct call would, before it writes any. `in_place` is as for `Targets`.
    """
    first, names = next(iter(tensors)), [name for name in results if name in tensors]
    for name in names:
        check_one_device((_outline(first, tensors[first]), _outline(name, tensors[name])))
        check_target(_outline(name, tensors[name]), _outline(name, results[name]))
        check_writable(name, tensors[name])
    if names and have_addresses(tensors):
        Targets(names, specs_of(signature(tensors)), in_place).check_disjoint(tensors)
    for name, other in combinations(names, 2):  # without addresses, only their identities are left
        if tensors[name] is tensors[other]:
            raise ValueError(f"{name} shares memory with {other}, but must not overlap any other argument")
    return {name: tensors[name].copy_(result) if name in names else result for name, result in results.items()}


def may_need_gradient(tensor: Tensor) -> bool:
    """`torch.jit.trace` records one graph for calls with gradients and without, and checks that it gets the same."""
    if torch.jit.is_tracing():
        return tensor.is_floating_point()
    return tensor.requires_grad and torch.is_grad_enabled()


def check_not_negated(tensors: Mapping[str, Tensor], written: Iterable[str]) -> None:
    """PyTorch resolves such a view, as of a conjugate's imaginary part, only if the operator returns what it writes."""
    for name in () if is_dynamo_compiling() else written:
        if name in tensors and tensors[name].is_neg():
            raise ValueError(f"{name} is a negated view, so it cannot be changed in place")


def _outline(name: str, tensor: Tensor) -> Spec:
    """Without the strides, on which a compiled graph need not depend."""
    return Spec(name, tensor.dtype, tensor.shape, (), tensor.device)
