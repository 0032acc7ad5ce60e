"""What names one piece of compiled code."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from attnkit.runtime.target import Target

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
