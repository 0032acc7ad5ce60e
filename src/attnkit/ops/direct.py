"""Calls that go straight to a backend. All that calls of one kind share is prepared once, and quickly found again."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import itemgetter
from threading import get_ident
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from attnkit.backends import Run, current_choice
from attnkit.ops.checks import check_stored
from attnkit.ops.dispatch import needs_dispatcher, only_autograd_watches
from attnkit.ops.targets import Targets
from attnkit.problem.view import Operands, Spec, Specs
from attnkit.runtime.torch_internals import empty_strided_cpu, guard_of, is_watched

Direct = Callable[[dict[str, Tensor]], Any]
"""Adds the results to a call's tensors, fills them, and returns them: a tuple, or a tensor if there is one."""
Launch = tuple[Run, dict[str, Tensor]]
"""A backend's function, and the operands that it was given."""

_recordings: dict[int, list[Launch]] = {}
_KINDS, _OPTION_SETS, _RECENT_KINDS = 256, 32, 8
_Kind = TypeVar("_Kind")


def direct_call(
    run: Run, specs: Specs, results: Sequence[Spec], changed: Sequence[str] = (), in_place: tuple[str, ...] = ()
) -> Direct:
    """Wrap a backend's `run` so that it allocates the `results` that the caller did not give, and returns them all.

    Those that the caller did give, and the `changed` arguments, are checked as `Targets`, with `in_place`.
    """
    names = [spec.name for spec in results]
    missing = [(spec.name, _allocator(spec)) for spec in results if spec.name not in specs]
    written = [name for name in (*names, *changed) if name in specs]
    targets = Targets(written, specs, in_place) if written else None
    returned: Any = itemgetter(*names) if names else lambda tensors: None

    def call(tensors: dict[str, Tensor]) -> Any:
        if targets:
            targets.check_disjoint(tensors)
        for name, allocate in missing:
            tensors[name] = allocate()
        run(tensors)
        if _recordings:
            _note(run, tensors)
        if targets:
            torch.autograd.graph.increment_version([tensors[name] for name in written])
        return returned(tensors)

    return call


def on_copies(run: Run, names: Collection[str]) -> Run:
    """Wrap a backend's `run` so that it gets contiguous copies of these inputs."""

    def run_on_copies(operands: Operands) -> None:
        for name in names:
            check_stored(name, operands[name])
        run({**operands, **{name: operands[name].contiguous() for name in names}})

    return run_on_copies if names else run


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """List this thread's direct calls. Each may be run again, on tensors of the same `Spec`s that do not overlap."""
    try:
        yield _recordings.setdefault(get_ident(), [])
    finally:
        _recordings.pop(get_ident(), None)


def _note(run: Run, tensors: dict[str, Tensor]) -> None:
    if (launches := _recordings.get(get_ident())) is not None:
        launches.append((run, tensors))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Do `x.to(dtype)` as a launch that `recording` lists."""
    if x.dtype is dtype:
        return x
    copy(tensors := {"source": x, "target": torch.empty_like(x, dtype=dtype)})
    _note(copy, tensors)
    return tensors["target"]


def copy(tensors: Mapping[str, Tensor]) -> None:
    tensors["target"].copy_(tensors["source"])


def _allocator(spec: Spec) -> Callable[[], Tensor]:
    dtype, shape, strides, device = spec.dtype, tuple(spec.shape), spec.strides, spec.device
    if device.type == "cpu" and min(shape, default=0) > 0:
        return lambda: empty_strided_cpu(shape, strides, dtype)
    return lambda: torch.empty(shape, dtype=dtype, device=device)


def _guard(*tensors: Tensor) -> Callable[..., bool]:
    if len(set(map(id, tensors))) == len(tensors):
        return guard_of(*tensors)
    guards = list(map(guard_of, tensors))  # slower, but one tensor may be given twice
    return lambda *others: all(guard(other) for guard, other in zip(guards, others, strict=True))


class Prepared(Generic[_Kind]):
    """Caches a function of (specs, backend choice, *options). Options differ if their types do, as 1 and 1.0."""

    def __init__(self, prepare: Callable[..., _Kind], *, for_autograd: bool = False) -> None:
        """With `for_autograd`, what is prepared records itself for autograd, so a gradient needs no dispatcher."""

        def from_signature(signature: tuple[Any, ...], *others: Any) -> _Kind:
            return prepare({fields[0]: Spec(*fields) for fields in signature}, *others)

        self._prepare = lru_cache(_KINDS, typed=True)(from_signature)
        self._for_autograd = for_autograd
        self._recent: Any = lru_cache(_OPTION_SETS, typed=True)(lambda *key: [])

    def __call__(self, tensors: dict[str, Tensor], options: tuple[Any, ...]) -> _Kind:
        """Return what was prepared for a call that has no need of the dispatcher, or has come through it."""
        return self.unless_watched(tensors, options) or self._by_signature(tensors, options)

    def unless_watched(self, tensors: dict[str, Any], options: tuple[Any, ...]) -> _Kind | None:
        """Return what was prepared for such a call, or None if it needs the dispatcher.

        Reading each tensor's attributes would take a third of a small call's time. Dynamo's guard compares them all
        with those of a recent call's tensor: class, dispatch keys, dtype, device, sizes, strides and requires_grad.
        """
        if is_watched():
            return None
        try:
            recent = self._recent(current_choice(), is_grad_enabled(), *tensors, *options)
        except TypeError:
            recent = []
        for guard, kind in recent:
            if guard(*tensors.values()):
                return kind
        if not only_autograd_watches(tensors) if self._for_autograd else needs_dispatcher(tensors):
            return None
        kind = self._by_signature(tensors, options)
        recent[:] = [(_guard(*tensors.values()), kind), *recent[: _RECENT_KINDS - 1]]
        return kind

    def _by_signature(self, tensors: dict[str, Tensor], options: tuple[Any, ...]) -> _Kind:
        signature: tuple[Any, ...] = ()  # each `Spec` as a plain tuple, which is quicker to build
        for name, tensor in tensors.items():
            signature += ((name, tensor.dtype, tensor.shape, tensor.stride(), tensor.device),)
        key = signature, current_choice(), *options
        try:
            return self._prepare(*key)
        except TypeError:  # an option cannot be hashed, and the checks will name it
            return self._prepare.__wrapped__(*key)

    def cache_clear(self) -> None:
        self._prepare.cache_clear()
        self._recent.cache_clear()
