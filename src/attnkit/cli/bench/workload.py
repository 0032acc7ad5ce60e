"""What the bench needs of a workload, whatever its operator."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Workload(Protocol):
    @property
    def family(self) -> str:
        """The name of the function by which a library offers its forms of this kind of workload."""

    @property
    def description(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def flops(self) -> int: ...

    @property
    def streamed_bytes(self) -> int:
        """What a call must read from memory: its operands that real use would not find in a CPU cache."""

    def inputs(self) -> Any:
        """The same values at new addresses each time."""

    def sample(self, result: Tensor) -> Tensor:
        """The part of a result that is checked."""

    def exact_sample(self) -> Tensor:
        """What that part should be, in float64."""


class Call(NamedTuple):
    """A form with its inputs in place."""

    run: Callable[[], Any]
    """All that is timed."""
    result: Callable[[Any], Tensor]
    """Turns what `run` returned into the workload's own arrangement."""


Forms = dict[str, Callable[[Any], Call]]
"""The ways in which one library can run a workload, by name. Each takes the workload's inputs."""
