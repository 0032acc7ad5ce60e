"""The activation functions, which a linear layer's epilogue and `swiglu` share."""

from enum import IntEnum
from functools import partial

from torch import Tensor
from torch.nn import functional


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
