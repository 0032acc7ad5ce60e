"""Activation functions. Each is x times a function that rises from 0 to 1, which is found from its own small tail."""

from attnkit.backends.cpu.simd.exp import exp, polynomial
from attnkit.backends.cpu.simd.vector import Vector, fma, magnitude, maximum, minimum, select, splat
from attnkit.problem.activation import NORMAL_PEAK, TANH_CUBIC, TANH_LINEAR, Activation
from attnkit.runtime.language import instruction, step

# A weighted minimax fit of log(2 * Phi(-t)) / t, lowest power first. It gives t * Phi(-t) within 3e-8.
_NORMAL_TAIL = (
    *(-0.797887788, -0.318271619, -0.0364840441, 0.00505038376),
    *(-0.000221994885, -7.35019985e-05, 1.50959792e-05, -9.11000438e-07),
)
_TAIL_REACH = 14.0  # it is exactly 0 by then


@step
def activate(x: Vector, activation: int) -> Vector:
    if activation == Activation.GELU:
        return x * normal_cdf(x)
    if activation == Activation.RELU:
        return maximum(splat(0.0), x)
    if activation == Activation.NONE:
        return x
    return x * sigmoid(x if activation == Activation.SILU else x * fma(x * x, TANH_CUBIC, TANH_LINEAR))


@step
def value_and_slope(x: Vector, activation: int) -> tuple[Vector, Vector]:
    """Return SiLU or either form of GELU, and its derivative."""
    if activation == Activation.GELU:
        rise = normal_cdf(x)
        return x * rise, fma(x * NORMAL_PEAK, exp(x * x * -0.5), rise)
    u, du = x, splat(1.0)
    if activation == Activation.GELU_TANH:
        u, du = x * fma(x * x, TANH_CUBIC, TANH_LINEAR), fma(x * x, 3 * TANH_CUBIC, TANH_LINEAR)
    decay = exp(magnitude(u) * -1.0)
    larger = splat(1.0) / (decay + 1.0)  # of sigmoid(u) and 1 - sigmoid(u)
    rise = select(u > 0.0, larger, decay * larger)
    return x * rise, fma(decay * larger * larger * du, x, rise)


@instruction
def sigmoid(x: Vector) -> Vector:
    decay = exp(magnitude(x) * -1.0)
    return select(x > 0.0, 1.0, decay) / (decay + 1.0)


@instruction
def normal_cdf(x: Vector) -> Vector:
    t = minimum(magnitude(x), x.like(_TAIL_REACH))
    tail = exp(polynomial(t, _NORMAL_TAIL) * t) * 0.5
    return select(x > 0.0, x.like(1.0) - tail, tail)
