"""Changing what a module does, and nothing that it holds.

The module's class becomes a subclass of the same name, with one of our mixins in front. Its parameters, hooks and
place in the model stay as they are, and no reference cycle delays freeing it, as a bound method set on it would.
"""

from functools import cache
from typing import Any

from torch.nn import Module


class Mixin:
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle finds a class by its name, which leads to the stock one."""
        return _empty, type(self).__bases__, *super().__reduce_ex__(2)[2:]


def mix_in(module: Module, mixin: type[Mixin]) -> None:
    if not isinstance(module, Mixin):
        bases: tuple[type, type] = mixin, type(module)
        module.__class__ = _subclass(*bases)


def mix_out(module: Module) -> None:
    if isinstance(module, Mixin):
        module.__class__ = _without_mixin(type(module))


def _without_mixin(mixed: type) -> Any:
    if len(mixed.__bases__) == 2 and not issubclass(mixed.__bases__[0], Module):
        return mixed.__bases__[1]
    # `torch.nn.utils.parametrize` has since put a class of its own on top.
    return type(mixed.__name__, (_without_mixin(mixed.__base__ or mixed),), dict(vars(mixed)))


@cache
def _subclass(mixin: type, stock: type) -> Any:
    """transformers looks classes up by their names and modules, and saves the names."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (mixin, stock), names)


def _empty(mixin: type, stock: type) -> Any:
    return object.__new__(_subclass(mixin, stock))
