"""A gated activation, and its gradient. With f as the activation, and for each element:

    out = f(gate) * up              dgate = dout * up * f'(gate)              dup = dout * f(gate)

Each result is rounded once.
"""

from dataclasses import dataclass

from attnkit.problem.activation import Activation
from attnkit.problem.norm import Grid


@dataclass(frozen=True)
class SwigluProblem:
    shape: tuple[int, ...]
    """It has at least one axis, and no size of 0. Axes are merged where all the tensors allow it."""
    activation: Activation
    gate: Grid
    up: Grid
    dout: Grid | None
    results: tuple[Grid, ...]
    """They are contiguous: out or, if there is a `dout`, dgate and dup."""
