"""Changing what a module does, and nothing that it holds.

The module's class becomes a subclass of the same name, with one of our mixins in front. Its parameters, hooks and
place in the model stay as they are, and no reference cycle delays freeing it, as a bound method set on it would.
"""

import copyreg
import operator
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

from torch.nn import Module


class UnpicklesAs:
    """Unpickling this calls the function, and gives its result."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


class Mixin:
    """A copy keeps the mixin. A pickle holds the stock class, and so names nothing that a later release must keep."""

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        from attnkit.compat.transformers import patch

        # Naming `patch` imports its package, which registers the attention that the module's configuration asks for.
        state = UnpicklesAs(operator.getitem, (patch, self.__getstate__()), 1)
        return copyreg._reconstructor, (_without_mixin(type(self)), object, None), state  # type: ignore[attr-defined]

    def __copy__(self: Any) -> Any:
        if hasattr(stock := super(), "__copy__"):
            return stock.__copy__()
        copied = object.__new__(type(self))
        copied.__setstate__(stock.__getstate__())
        return copied

    @property
    def __deepcopy__(self) -> Callable[[dict[int, Any]], Any]:
        """A wrapper that forwards attributes, as PEFT's does, must not find this: its copy would lose the wrapper."""
        if sys._getframe(1).f_code.co_name == "__getattr__":
            raise AttributeError("__deepcopy__")
        return self._copy_deeply

    def _copy_deeply(self: Any, memo: dict[int, Any]) -> Any:
        if hasattr(stock := super(), "__deepcopy__"):
            return stock.__deepcopy__(memo)
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__setstate__(deepcopy(stock.__getstate__(), memo))
        return copied


def mix_in(module: Module, mixin: type[Mixin]) -> None:
    if not isinstance(module, Mixin):
        bases: tuple[type, type] = mixin, type(module)
        module.__class__ = subclass(*bases)


def mix_out(module: Module) -> None:
    if isinstance(module, Mixin):
        module.__class__ = _without_mixin(type(module))


def _without_mixin(mixed: type) -> Any:
    if len(mixed.__bases__) == 2 and not issubclass(mixed.__bases__[0], Module):
        return mixed.__bases__[1]
    # `torch.nn.utils.parametrize` has since put a class of its own on top.
    return type(mixed.__name__, (_without_mixin(mixed.__base__ or mixed),), dict(vars(mixed)))


@cache
def subclass(mixin: type, stock: type) -> Any:
    """Make the mixed class under the stock one's name and module, by which transformers looks it up and saves it."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (mixin, stock), names)
