"""A faster call for a module that keeps its class and its `forward`.

It goes where `Module.compile` puts its own. So TorchScript, `torch.compile`, and libraries that wrap `forward` or ask
for a module's exact class all find the stock module. A deep copy keeps the call, and a pickle holds the stock module.
"""

import weakref
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.nn import Module

from attnkit.runtime.torch_internals import CALL_SLOT, called_module, has_global_forward_hooks, stock_call

_KEPT = "_patched_by_attnkit"
"""Holds the call too, as PyTorch leaves its own slot out of copies."""


class Call(ABC):
    def __init__(self, module: Module) -> None:
        self._module = weakref.ref(module)  # a cycle would delay freeing the weights
        vars(module)[CALL_SLOT] = vars(module)[_KEPT] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self._module()
        if kwargs or not args or not isinstance(args[0], Tensor) or not args[0].is_cpu:
            module = called_module() or module  # the replicas of `DataParallel` share this object
        elif (result := self.serve(module, args)) is not None:
            return result
        return stock_call(module, *args, **kwargs)

    @abstractmethod
    def serve(self, module: Any, args: tuple[Any, ...]) -> Any:
        """Return what the stock call does, or None to leave it to that. The first argument is a tensor on the CPU."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = self._module()
        return id(module) in memo and vars(module).get(CALL_SLOT) is self and type(self)(memo[id(module)])

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def is_compiled(module: Module) -> bool:
    return not isinstance(vars(module).get(CALL_SLOT), Call | None)


def remove_call(module: Module) -> None:
    vars(module).pop(_KEPT, None)
    if not is_compiled(module):
        vars(module).pop(CALL_SLOT, None)


def is_intercepted(state: dict[str, Any]) -> bool:
    """Whether a forward pass of the module with these attributes runs more than its class's `forward`."""
    return state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state or has_global_forward_hooks()
