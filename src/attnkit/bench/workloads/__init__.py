"""What the benchmark needs of a workload, whatever its operator, and of a library's ways to run one.

A workload is a frozen dataclass of sizes, so it can be sent to a worker process, which makes the tensors itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

TURN_SECONDS = 0.06


class Workload(Protocol):
    """An operator with its sizes, which counts its own work, makes its inputs and knows the right result."""

    @property
    def family(self) -> str:
        """The name of the function by which a library offers its forms of this kind of workload."""

    @property
    def description(self) -> str: ...

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        """The dtype in which it multiplies, which sets the arithmetic ceiling."""

    @property
    def flops(self) -> int: ...

    @property
    def streamed_bytes(self) -> int:
        """The bytes that a call reads and writes, of operands that real use would not find in a CPU cache."""

    @property
    def written_bytes(self) -> int:
        """The part of `streamed_bytes` that is written."""

    @property
    def in_place(self) -> bool:
        """Whether a call changes its inputs, so that only the first gives `exact_sample`."""

    def inputs(self) -> Any:
        """Return the inputs, with the same values at new addresses each time."""

    def sample(self, result: Any) -> Tensor:
        """Return the part of a result that is checked."""

    def exact_sample(self) -> Tensor:
        """Return what `sample` should give, in float64."""

    def rounded(self, exact: Tensor) -> Tensor:
        """Return the nearest that a result can come to the exact sample, which sets the error allowed."""


class TimedCall(NamedTuple):
    """One form of a workload, with its inputs bound and ready to run."""

    run: Callable[[], Any]
    """The call itself, which is all that is timed."""
    result: Callable[[Any], Any] = lambda returned: returned
    """The function that rearranges what `run` returned into what `Workload.sample` takes."""
    read_bytes: int = 0
    """The bytes that it streams, if it holds its inputs in a wider type than the workload does."""


Forms = dict[str, Callable[[Any], TimedCall]]
"""The ways in which one library can run a workload, by name. Each takes the workload's inputs."""
