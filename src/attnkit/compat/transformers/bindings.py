"""Keeping what a fused module has found out about its parts, from one decode step to the next.

Looking through a layer for hooks, adapters and weights takes as long as two of its launches. Telling that nothing in it
has changed takes a few calls into C. What is kept holds the weights, so it goes as soon as the model or its cache does.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from attnkit.runtime.torch_internals import dict_version, guard_of

Kept = dict[Module, tuple["Snapshot", Any]]


class _InUse(threading.local):
    kept: Kept | None = None


_in_use = _InUse()
_kept: WeakKeyDictionary[Module, WeakKeyDictionary[Any, Kept]] = WeakKeyDictionary()


def keeping(model: Module, cache: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call of the model, in which `bound` remembers its answers from earlier ones with this cache."""
    by_cache = _kept.get(model) or _kept.setdefault(model, WeakKeyDictionary())
    outer, _in_use.kept = _in_use.kept, by_cache.setdefault(cache, {})
    try:
        return call(*args, **kwargs)
    finally:
        _in_use.kept = outer


def forget() -> None:
    _kept.clear()


def bound(module: Any, bind: Callable[[Any], Any]) -> Any:
    """Return `bind(module)`, which may depend on nothing but what a `Snapshot` covers."""
    if (kept := _in_use.kept) is None:
        return bind(module)
    if (entry := kept.get(module)) is None or not entry[0].is_current():
        entry = kept[module] = Snapshot(module), bind(module)
    return entry[1]


class Snapshot:
    """The classes, code, attributes, configurations, forward hooks and weights' places in a module and its parts."""

    def __init__(self, root: Module) -> None:
        modules = list(root.modules())
        modules += [function for module in modules for function in vars(module).get("_kernel_funcs", {}).values()]
        states, weights = list(map(vars, modules)), list(root.parameters())
        self._dicts = [
            *states,
            *(state[name] for state in states for name in ("_forward_hooks", "_forward_pre_hooks")),
            *filter(
                None, (state.get(name) for state in states for name in ("_modules", "_parameters", "_kernel_funcs"))
            ),
            *(vars(state["config"]) for state in states if hasattr(state.get("config"), "__dict__")),
        ]
        self._plain = [weight for weight in weights if type(weight) is Parameter and weight.layout is torch.strided]
        self._wrapped = [weight for weight in weights if type(weight) is not Parameter]
        self._objects = [*modules, *weights]
        self._classes = list(map(type, self._objects))
        code = {(type(module), "forward") for module in modules}
        for known in filter(None, (getattr(type(module), "_stock_code", None) for module in modules)):
            code.update(zip(known.owners, known.names, strict=True))
        self._code = tuple(zip(*code, strict=True))
        self._marks, self._guard = self._read(), guard_of(*self._plain)

    def is_current(self) -> bool:
        if list(map(type, self._objects)) != self._classes:
            return False
        return self._read() == self._marks and self._guard(*self._plain)

    def _read(self) -> list[Any]:
        return [
            *map(dict_version, self._dicts),
            *map(Tensor.data_ptr, self._plain),
            *map(dict_version, map(vars, self._wrapped)),
            *map(getattr, *self._code),
        ]
