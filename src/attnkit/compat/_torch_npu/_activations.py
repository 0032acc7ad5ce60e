"""torch_npu's activations. The gated ones take both halves of one tensor, and read them where they lie."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from attnkit.compat._shared import have_kernels, wrong_shape
from attnkit.compat._torch_npu._operator import check_float, operator, widened
from attnkit.ops.checks import check_choice, integer
from attnkit.ops.swiglu import swiglu


@operator("npu")
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """Return silu(a) * b, where a and b are the two halves along `dim`."""
    gate, up = _halves(self, dim)
    return swiglu(gate, up) if have_kernels(self) else silu(gate) * up


@operator("npu")
def npu_geglu(self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, Tensor]:
    """Return `(a * gelu(b), gelu(b))`, the second without a gradient. `approximate` is 0 for erf, or 1 for tanh."""
    check_choice("approximate", approximate, (0, 1))
    gate, up = _halves(self, dim)[:: 1 if activate_left else -1]
    activated = gelu(gate, approximate="tanh" if approximate else "none")
    if not have_kernels(self):
        return activated * up, activated.detach()
    return swiglu(gate, up, activation="gelu_tanh" if approximate else "gelu"), activated.detach()


@operator("npu")
def npu_gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    """Return PyTorch's GELU."""
    check_choice("approximate", approximate, ("none", "tanh"))
    check_float("self", self)
    return gelu(self, approximate=approximate)


@operator("npu")
def npu_fast_gelu(self: Tensor) -> Tensor:
    """Return x * sigmoid(1.702 * x)."""
    check_float("self", self)
    x = widened(self)
    return (x * torch.sigmoid(1.702 * x)).to(self.dtype)


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    check_float("self", x)
    if not x.dim() or x.shape[integer("dim", dim, -x.dim(), x.dim() - 1)] % 2:
        raise wrong_shape("self", x, f"of an even size along axis {dim}")
    return x.chunk(2, dim)
