"""The two kinds of function that kernels are made of.

Marking a function compiles nothing and does not import Numba: that waits until a kernel is missing from the cache.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import llvmlite.binding as llvm

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Routine:
    function: Callable[..., Any]


class Step(Routine):
    def __call__(self, *arguments: Any) -> NoReturn:
        raise TypeError(f"{self.function.__name__} is compiled code: only kernels can call it")


class Instruction(Routine):
    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


@dataclass(frozen=True)
class Known:
    value: Any


def constant(value: _Value) -> _Value:
    """A global that steps pass on as a compile-time constant, like those of a `Variant`."""
    return cast(_Value, Known(value))


def step(function: _Function) -> _Function:
    """Numba compiles the function. It may branch and loop, and call steps and instructions. It never raises."""
    return cast(_Function, Step(function))


def instruction(function: _Function) -> _Function:
    """The function runs as plain Python while its caller is compiled, and its operations are emitted in place.

    Its arguments are the `Value`s of `runtime.values`, where its annotations say `int` and `float` too. Its own loops
    and branches are therefore unrolled and decided at compile time.
    """
    return cast(_Function, Instruction(function))


# JOINED The machine that native code is built for.


@dataclass(frozen=True)
class Target:
    """The default is any CPU of the host's architecture."""

    cpu: str = "generic"
    features: str = ""
    triple: str = llvm.get_process_triple()


# JOINED What names one piece of compiled code.


ENTRY = "kernel"
"""The symbol that each object file exports."""


class Variant(NamedTuple):
    step: Any
    target: Target
    constants: tuple[Hashable, ...] = ()
    """The step's last arguments, fixed at compile time. The others are the C function's."""

    @property
    def name(self) -> str:
        return self.step.function.__name__

    def describe(self) -> str:
        return f"{self.step.function.__module__}.{self.name} {self.target!r} {self.constants!r}"
