"""Targets: the tensors that a caller gives for an operator to write, as `out` or a cache.

They are checked before anything is written: by `Targets` in a direct call, and by `fill_targets` in one that goes
through the dispatcher.
"""

from collections.abc import Iterable, Mapping
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnkit.ops.checks import check_like, check_one_device, check_stored
from attnkit.ops.dispatch import check_writable, have_addresses, specs_of
from attnkit.problem.view import Operands, Spec, Specs, reach_of

_MOST_CLEARED = 256  # distances that are remembered for a pair of tensors


class Targets:
    """The operands that calls of one kind change. Checking them is cheap even when they interleave in one buffer.

    A target may be the very same memory as an operand named in `in_place`.
    """

    def __init__(self, names: list[str], specs: Specs, in_place: tuple[str, ...] = ()) -> None:
        for name in names:
            _check_no_self_overlap(specs[name])
        reach = {name: _reach(spec) for name, spec in specs.items()}
        self._pairs = [
            (
                name,
                other,
                range(1 - reach[other], reach[name]),
                {0} if other in in_place and _alike(specs[name], specs[other]) else set(),
            )
            for index, name in enumerate(names)
            for other in specs
            if other not in names[: index + 1]
        ]

    def check_disjoint(self, operands: Operands) -> None:
        """Refuse a target that overlaps another operand. With strides fixed, that depends on their distance alone."""
        starts = {name: tensor.data_ptr() for name, tensor in operands.items()}
        for name, other, near, cleared in self._pairs:
            if (distance := starts[other] - starts[name]) in near and distance not in cleared:
                _check_apart(name, other, operands)
                if len(cleared) < _MOST_CLEARED:
                    cleared.add(distance)


def _check_no_self_overlap(spec: Spec) -> None:
    if 0 in spec.shape:
        return
    reach = 0
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(f"{spec.name} has strides {spec.strides}, so its elements may overlap each other")
        reach += stride * (size - 1)


def _alike(a: Spec, b: Spec) -> bool:
    strides = zip(a.shape, a.strides, b.strides, strict=False)
    return a.dtype == b.dtype and a.shape == b.shape and all(size == 1 or one == other for size, one, other in strides)


def _reach(spec: Spec) -> int:
    """Return the bytes from the start of the first element to the end of the last."""
    return reach_of(spec.shape, spec.strides) * spec.dtype.itemsize


def _check_apart(name: str, other: str, operands: Operands) -> None:
    if np.shares_memory(_cells(operands[name]), _cells(operands[other])):
        for either in (name, other):  # tensors whose memory was freed only seem to meet
            check_stored(either, operands[either])
        raise ValueError(f"{name} shares memory with {other}, but must not overlap any other argument")


def _cells(tensor: torch.Tensor) -> np.ndarray:
    """Return an array at the tensor's addresses, whatever its dtype and device. It is never read."""
    size = tensor.element_size()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(stride * size for stride in tensor.stride())}
    interface = {"version": 3, "data": (tensor.data_ptr() or size, True), "typestr": f"V{size}", **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def fill_targets(
    tensors: Mapping[str, Tensor], results: Mapping[str, Tensor], in_place: tuple[str, ...] = ()
) -> dict[str, Tensor]:
    """Copy the results that `tensors` names into those tensors, as tracers and autograd can see, and return all.

    It refuses what a direct call would, before it writes any. `in_place` is as for `Targets`.
    """
    first, names = next(iter(tensors)), [name for name in results if name in tensors]
    for name in names:
        check_one_device((_outline(first, tensors[first]), _outline(name, tensors[name])))
        check_like(_outline(name, tensors[name]), _outline(name, results[name]), "the result")
        check_writable(name, tensors[name])
    if names and have_addresses(tensors):
        Targets(names, specs_of(tensors), in_place).check_disjoint(tensors)
    for name, other in combinations(names, 2):  # without addresses, only their identities are left
        if tensors[name] is tensors[other]:
            raise ValueError(f"{name} shares memory with {other}, but must not overlap any other argument")
    return {name: tensors[name].copy_(result) if name in names else result for name, result in results.items()}


def _outline(name: str, tensor: Tensor) -> Spec:
    """Describe a tensor without its strides, on which a compiled graph need not depend."""
    return Spec(name, tensor.dtype, tensor.shape, (), tensor.device)


def may_need_gradient(tensor: Tensor) -> bool:
    """Whether a tensor needs a gradient, or might: `torch.jit.trace` records one graph for both cases."""
    if torch.jit.is_tracing():
        return tensor.is_floating_point()
    return tensor.requires_grad and torch.is_grad_enabled()


def check_not_negated(tensors: Mapping[str, Tensor], written: Iterable[str]) -> None:
    """Refuse to write a negated view: PyTorch resolves one only if the operator returns what it writes."""
    for name in () if is_dynamo_compiling() else written:
        if name in tensors and tensors[name].is_neg():
            raise ValueError(f"{name} is a negated view, so it cannot be changed in place")
