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
    def arithmetic_dtype(self) -> torch.dtype:
        """What its products take, which sets the arithmetic ceiling."""

    @property
    def flops(self) -> int: ...

    @property
    def streamed_bytes(self) -> int:
        """What a call must read from memory and write to it: operands that real use would not find in a CPU cache."""

    @property
    def written_bytes(self) -> int:
        """The part of `streamed_bytes` that is written."""

    @property
    def in_place(self) -> bool:
        """Whether a call changes its inputs, so that only the first gives `exact_sample`."""

    def inputs(self) -> Any:
        """The same values at new addresses each time."""

    def sample(self, result: Any) -> Tensor:
        """The part of a result that is checked."""

    def exact_sample(self) -> Tensor:
        """What that part should be, in float64."""

    def rounded(self, exact: Tensor) -> Tensor:
        """The nearest that a result can come to an exact sample."""


class TimedCall(NamedTuple):
    """A form with its inputs in place."""

    run: Callable[[], Any]
    """All that is timed."""
    result: Callable[[Any], Any] = lambda returned: returned
    """Turns what `run` returned into the workload's own arrangement."""


Forms = dict[str, Callable[[Any], TimedCall]]
"""The ways in which one library can run a workload, by name. Each takes the workload's inputs."""
