"""RMSNorm over as many trailing axes as gamma has."""

from torch import Tensor

from attnkit.compat._torch_npu._arguments import wrong_shape
from attnkit.compat._torch_npu._registry import OPERATORS, operator
from attnkit.ops.norm import rms_norm

_NAMES = {"weight": "gamma", "bias": "beta", "eps": "epsilon"}
ADD_NAMES = _NAMES | {"x": "x1", "residual": "x2"}


def first_axis(x: Tensor, gamma: Tensor) -> int:
    """Of a row. `rms_norm` would also broadcast a gamma of another shape."""
    if not gamma.dim() or x.shape[-gamma.dim() :] != gamma.shape:
        raise wrong_shape("gamma", gamma, f"a trailing part of the input's shape, {tuple(x.shape)}")
    return -gamma.dim()


@operator("npu", names=_NAMES | {"x": "self"})
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Returns `(y, rstd)`."""
    return rms_norm(self, gamma, eps=epsilon, begin_norm_axis=first_axis(self, gamma), return_rstd=True)


@operator("npu", names=_NAMES | {"x": "self"})
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The same, with a weight of 1 + gamma."""
    return rms_norm(self, gamma, eps=epsilon, begin_norm_axis=first_axis(self, gamma), gemma=True, return_rstd=True)


@operator("npu", names=ADD_NAMES)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(y, rstd, x1 + x2)`."""
    return _add_and_norm(x1, x2, gamma, None, epsilon)


@operator("_C_ascend", names=ADD_NAMES)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(y + beta, rstd, x1 + x2)`."""
    return _add_and_norm(x1, x2, gamma, beta, epsilon)


def _add_and_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    axis = first_axis(x1, gamma)
    y, total, rstd = rms_norm(
        x1, gamma, beta, residual=x2, eps=eps, begin_norm_axis=axis, return_sum=True, return_rstd=True
    )
    return y, rstd, total


def _gemma_of_vllm_ascend(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return npu_gemma_rms_norm(x, gamma, epsilon)


OPERATORS["_C_ascend", "npu_gemma_rms_norm"] = _gemma_of_vllm_ascend
