"""Activation functions. Each is x times a function that rises from 0 to 1, which is found from its own small tail."""

import math

from attnkit.backends.cpu.simd.exp import exp, polynomial
from attnkit.backends.cpu.simd.vector import Vector, fma, magnitude, maximum, minimum, select, splat
from attnkit.problem.activation import Activation
from attnkit.runtime.language import instruction, step

# A weighted minimax fit of log(2 * Phi(-t)) / t, lowest power first. It gives t * Phi(-t) within 3e-8.
_NORMAL_TAIL = (
    *(-0.797887788, -0.318271619, -0.0364840441, 0.00505038376),
    *(-0.000221994885, -7.35019985e-05, 1.50959792e-05, -9.11000438e-07),
)
_TAIL_REACH = 14.0  # it is exactly 0 by then
TANH_LINEAR, TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
"""GELU's tanh form is x * sigmoid(TANH_LINEAR * x + TANH_CUBIC * x**3)."""


@step
def activate(x: Vector, activation: int) -> Vector:
    if activation == Activation.GELU:
        return x * normal_cdf(x)
    if activation == Activation.RELU:
        return maximum(splat(0.0), x)
    if activation == Activation.NONE:
        return x
    return x * sigmoid(x if activation == Activation.SILU else x * fma(x * x, TANH_CUBIC, TANH_LINEAR))


@instruction
def sigmoid(x: Vector) -> Vector:
    decay = exp(magnitude(x) * -1.0)
    return select(x > 0.0, 1.0, decay) / (decay + 1.0)


@instruction
def normal_cdf(x: Vector) -> Vector:
    t = minimum(magnitude(x), x.like(_TAIL_REACH))
    tail = exp(polynomial(t, _NORMAL_TAIL) * t) * 0.5
    return select(x > 0.0, x.like(1.0) - tail, tail)
