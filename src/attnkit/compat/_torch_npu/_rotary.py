"""torch_npu's rotary embeddings. Their tables cover every channel, and their results are rounded once."""

import torch
from torch import Tensor

from attnkit.compat._shared import check_choice, have_kernels, wrong_shape
from attnkit.compat._torch_npu._operator import operator
from attnkit.literals import Layout
from attnkit.ops.rope import rope
from attnkit.problem.rope import Pairing


@operator("npu", names={"x": "self", "cos": "r1", "sin": "r2"})
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Return x * r1 + rot(x) * r2, where rot rotates the two halves or adjacent pairs, or is x @ `rotate`."""
    check_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    check_rotation(self, r1, r2, paired=rotate is None)
    if rotate is None:
        return _rotated(self, r1, r2, interleaved=rotary_mode == "interleave")
    if rotate.shape != (self.shape[-1],) * 2:
        raise wrong_shape("rotate", rotate, (self.shape[-1],) * 2)
    x = _widened(self)
    return torch.addcmul(x * r1, x @ rotate.to(x.dtype), r2).to(self.dtype)


@operator("npu")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Put the even channels before the odd ones, and rotate those two halves, which stay in that order."""
    check_rotation(x, cos, sin, paired=True)
    *rows, channels = x.shape
    return _rotated(x.view(*rows, channels // 2, 2).mT.flatten(-2), cos, sin, interleaved=False)


def check_rotation(x: Tensor, cos: Tensor, sin: Tensor, paired: bool) -> None:
    shape = x.shape
    if not x.is_floating_point() or not shape or (paired and shape[-1] % 2):
        raise wrong_shape("x", x, "a float tensor with an even number of channels")
    for name, table in (("cos", cos), ("sin", sin))[: 1 if cos.shape == sin.shape else 2]:
        sizes = table.shape
        broadcasts = all(size in (1, full) for size, full in zip(reversed(sizes), reversed(shape), strict=False))
        if not broadcasts or not 0 < len(sizes) <= len(shape) or sizes[-1] != shape[-1]:
            raise wrong_shape(name, table, f"{tuple(shape)}, or broadcast to that but for its last axis")


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate a checked x of any rank, by tables that broadcast as in PyTorch."""
    if not have_kernels(x, cos, sin):
        return Pairing(interleaved).rotated(_widened(x), cos, sin).to(x.dtype)
    if x.dim() > 4 or cos.shape != sin.shape:
        shape = (x.shape[:-3].numel(), *(1, 1, *x.shape)[-3:])
        flat, cos, sin = (each.expand(x.shape).reshape(shape) for each in (x, cos, sin))
        return _rotated(flat, cos, sin, interleaved).view(x.shape)
    if cos.dim() == x.dim() == 3:
        return rope(x, None, cos, sin, interleaved=interleaved, layout="TND")[0]
    if cos.dim() < 4:
        padded, cos, sin = (each[(None,) * (4 - each.dim())] for each in (x, cos, sin))
        return _rotated(padded, cos, sin, interleaved).view(x.shape)
    # Either layout gives the same numbers. The kernel is faster where the heads share the tables.
    layout: Layout = "BSND" if cos.shape[2] == 1 or not cos.stride(2) else "BNSD"
    return rope(x, None, cos, sin, interleaved=interleaved, layout=layout)[0]
