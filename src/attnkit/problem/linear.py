"""Linear layers that share an input, with what comes before and after them in a transformer.

    h   = norm(x)                               if there is a norm
    y_i = h @ (weight_i * scale_i)^T + bias_i   for each layer
    y   = activation(y_0), times y_1 if gated   so that a gated pair has one result
    out = y + residual

Each line is rounded to x's dtype, and so is the activation before the gate. The result is then what the same operators
give one at a time. All tensors are matrices, with their rows on the token axis.
"""

from dataclasses import dataclass
from typing import NamedTuple

from attnkit.problem.activation import Activation
from attnkit.problem.view import View

LEAST_GROUP = 16
"""The fewest channels of an int4 weight that may share a scale. Their number is a power of two."""


class Layer(NamedTuple):
    weight: View
    """(outputs, channels), with any strides: in x's dtype, int8 or int4."""
    scale: View | None
    """Contiguous floats: one row of `outputs` for int8, and (outputs, groups) for int4."""
    bias: View | None
    out: View | None
    """It is None for the second layer of a gated pair."""

    @property
    def outputs(self) -> int:
        return self.weight.shape.token


class InputNorm(NamedTuple):
    """RMSNorm, or LayerNorm if it is `centred`, with the meanings of `problem.norm`."""

    weight: View
    bias: View | None
    eps: float
    centred: bool
    weight_plus_one: bool
    round_first: bool


@dataclass(frozen=True)
class LinearProblem:
    """No size is 0. The channels of the residual and of the results are contiguous, and x's channels or its tokens."""

    x: View
    layers: tuple[Layer, ...]
    """Their weights have the same element, and the same size of group."""
    norm: InputNorm | None = None
    activation: Activation = Activation.NONE
    gated: bool = False
    residual: View | None = None
    """Only where there is one result."""

    @property
    def tokens(self) -> int:
        return self.x.shape.token
