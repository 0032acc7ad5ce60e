"""The kernel language: its two kinds of function, and the `Variant` that names one compiled kernel.

A `step` is an ordinary function that Numba compiles. An `instruction` runs at compile time, and emits LLVM IR in place.
Marking a function compiles nothing and does not import Numba: that waits until a kernel is missing from the cache.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import llvmlite.binding as llvm

ENTRY = "kernel"
"""The symbol that each object file exports."""
_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def step(function: _Function) -> _Function:
    """Mark a function for Numba to compile. It may branch and loop, and call steps and instructions, but not raise."""
    return cast(_Function, Step(function))


def instruction(function: _Function) -> _Function:
    """Mark a function that runs as plain Python while its caller is compiled, and emits its operations in place.

    Its arguments are the `Value`s of `runtime.values`, where its annotations say `int` and `float` too. Its own loops
    and branches are therefore unrolled and decided at compile time.
    """
    return cast(_Function, Instruction(function))


def constant(value: _Value) -> _Value:
    """Mark a global that steps pass on as a compile-time constant, like those of a `Variant`."""
    return cast(_Value, Known(value))


@dataclass(frozen=True)
class _Routine:
    function: Callable[..., Any]


class Step(_Routine):
    def __call__(self, *arguments: Any) -> NoReturn:
        raise TypeError(f"{self.function.__name__} is compiled code: only kernels can call it")


class Instruction(_Routine):
    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __get__(self, owner: Any, _: type) -> "Instruction":
        """Bind it as a method, which steps can call on a compile-time constant."""
        return self if owner is None else Instruction(MethodType(self.function, owner))


@dataclass(frozen=True)
class Known:
    value: Any


def loadable_triple(triple: str) -> str:
    """Return the triple to build for, if a process of that one is to load the code.

    It is part of each kernel's name, so a system has one spelling, without its version or the maker of its LLVM.
    """
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    if "-apple-" in triple:
        return f"{architecture}-apple-macosx11.0"
    if "-windows-" in triple:
        return f"{architecture}-pc-windows-msvc-elf"
    return f"{architecture}-unknown-linux-gnu" if triple.endswith("-linux-gnu") else triple


@dataclass(frozen=True)
class Target:
    """The machine that code is built for. The default is any CPU of the host's architecture."""

    cpu: str = "generic"
    features: str = ""
    triple: str = loadable_triple(llvm.get_process_triple())


class Variant(NamedTuple):
    """A step, a target and constants, which together name one compiled kernel."""

    step: Any
    target: Target
    constants: tuple[Hashable, ...] = ()
    """The step's last arguments, fixed at compile time. The others are the C function's."""

    @property
    def name(self) -> str:
        return self.step.function.__name__

    def describe(self) -> str:
        return f"{self.step.function.__module__}.{self.name} {self.target!r} {self.constants!r}"
