"""What all fused modules share: when one may skip the stock code, and how it steps aside when it may not."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeGuard

from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.nn import Dropout, Module
from transformers.utils import output_capturing

from attnkit.compat.modules.mixins import Mixin
from attnkit.compat.transformers.bindings import bound
from attnkit.compat.transformers.fusions.recognition import Code, is_stock
from attnkit.ops.checks import FLOATS
from attnkit.runtime.torch_internals import CALL_SLOT, has_global_backward_hooks, has_global_forward_hooks, is_watched

Arguments = dict[str, Any]
"""A call's arguments after the first, by name."""
Run = Callable[..., Any]
"""Takes x and the `Arguments`, which it may use up."""

_collector = output_capturing._active_collector
_DROPOUT = Dropout.forward if is_stock(Dropout.forward) else None


class Fused(Mixin):
    """A mixin that runs a fusion in place of the module's call. Its `forward` stays the stock one, signature and all.

    A class attribute would hide a child of the same name, and mislead code that probes a module, so all are private.
    """

    _part: ClassVar[str]
    """What the report calls it."""
    _dropouts: ClassVar[tuple[str, ...]] = ()
    """The dropout modules that the fusion leaves out."""
    _helps_autograd: ClassVar[bool] = False
    """Whether the fusion also runs under autograd, as it has `rope` or `swiglu`, or a result without a gradient."""
    _least_recorded: ClassVar[int] = 1 << 17
    """Numbers in x. With fewer, recording our operators costs autograd more than they save."""
    _stock_code: ClassVar[Code]
    _modules: dict[str, Any]
    training: bool

    def __init_subclass__(cls) -> None:
        """Leave the mixed class's `forward` alone: transformers would wrap it, and hide a change of the stock one."""
        if issubclass(cls.__bases__[0], Module):  # a program's subclass of the mixed one, which may do anything
            cls._can_fuse = lambda *_: False  # type: ignore[method-assign]
            super().__init_subclass__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        records = is_grad_enabled()
        if (self._helps_autograd or not records) and not is_watched():
            names = self._stock_code.parameters
            if _is_served(x := args[0] if args else kwargs.get(names[0]), self._least_recorded if records else 1):
                arguments = dict(zip(names, args, strict=False), **kwargs)
                is_well_formed = len(arguments) == len(args) + len(kwargs) and "past_key_values" not in kwargs
                del arguments[names[0]]
                run = _bind(self) if records or _collector.get() else bound(self, _bind)
                if run and is_well_formed and self._takes(x, arguments):
                    return run(x, arguments)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def _can_fuse(self) -> bool:
        """Whether the module, as it is now, does nothing but what its fusion does."""
        if not (is_unobserved(self) and self._stock_code.is_current()):
            return False
        state = self.__dict__
        if len(names := self._stock_code.names) > 1 and not state.keys().isdisjoint(names):
            return False
        if "_kernel_funcs" in state and not all(map(is_unobserved, state["_kernel_funcs"].values())):
            return False
        return not self._dropouts or all(_is_identity(self._modules.get(name)) for name in self._dropouts)

    def _takes(self, x: Tensor, arguments: Arguments) -> bool:
        """Whether the fusion serves these arguments."""
        return not arguments

    @abstractmethod
    def _bind(self) -> Run:
        """Look up the module's parts, and return a function that does what the stock call does."""

    def _child(self, name: str) -> Any:
        return self._modules[name] if name in self._modules else getattr(self, name)


def _bind(module: Fused) -> Run | None:
    return module._bind() if module._can_fuse() else None


def _is_served(x: Any, least: int) -> TypeGuard[Tensor]:
    if type(x) is not Tensor or x.numel() < least or not x.is_cpu or x.dtype not in FLOATS or x.is_nested:
        return False
    return not (is_autocast_enabled("cpu") or has_global_forward_hooks() or has_global_backward_hooks())


def is_unobserved(module: Any) -> bool:
    """Whether calling the module runs its class's `forward`, and nothing else."""
    state = module.__dict__
    if state["_forward_pre_hooks"] or "forward" in state or state.get(CALL_SLOT):
        return False
    if is_grad_enabled():
        return not (state["_forward_hooks"] or state["_backward_hooks"] or state["_backward_pre_hooks"])
    return not state["_forward_hooks"] or all(map(_is_dormant, state["_forward_hooks"].values()))


def _is_dormant(hook: Any) -> bool:
    """Whether transformers left it behind after capturing an output, and this call wants no such output."""
    code = getattr(hook, "__code__", None)
    if code is None or code.co_filename != output_capturing.__file__ or "key" not in code.co_freevars:
        return False
    wanted = _collector.get()
    return not wanted or hook.__closure__[code.co_freevars.index("key")].cell_contents not in wanted


def _is_identity(dropout: Module | None) -> bool:
    if type(dropout) is not Dropout or Dropout.forward is not _DROPOUT:
        return False
    return not (dropout.training and dropout.p) and is_unobserved(dropout)
