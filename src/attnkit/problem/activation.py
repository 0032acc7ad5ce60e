"""The activation functions, which a linear layer's epilogue and `swiglu` share."""

import math
from enum import IntEnum
from functools import partial

from torch import Tensor
from torch.nn import functional

TANH_LINEAR, TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
"""GELU's tanh form is x * sigmoid(TANH_LINEAR * x + TANH_CUBIC * x**3)."""
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4

    def of(self, x: Tensor) -> Tensor:
        """Apply it in PyTorch operators."""
        tanh_form = partial(functional.gelu, approximate="tanh")
        return (Tensor.clone, functional.silu, functional.gelu, tanh_form, functional.relu)[self](x)

    def derivatives(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first and second derivatives of SiLU or either form of GELU, in PyTorch operators.

        Each is x * rise(x), and `density` is the derivative of `rise`.
        """
        if self is Activation.GELU:
            density = NORMAL_PEAK * (-0.5 * x * x).exp()
            return 0.5 * (-math.sqrt(0.5) * x).erfc() + x * density, density * (2 - x * x)
        linear, cubic = (1, 0) if self is Activation.SILU else (TANH_LINEAR, TANH_CUBIC)
        u, du, ddu = x * (linear + cubic * x * x), linear + 3 * cubic * x * x, 6 * cubic * x
        rise, fall = u.sigmoid(), (-u).sigmoid()
        density = rise * fall * du
        return rise + x * density, 2 * density + x * (density * (fall - rise) * du + rise * fall * ddu)
