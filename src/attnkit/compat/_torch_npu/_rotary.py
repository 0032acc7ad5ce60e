"""Rotary embedding, in PyTorch operators. Tables have the full width, and results are rounded once."""

import torch
from torch import Tensor

from attnkit.compat._torch_npu._arguments import check_choice, wrong_shape
from attnkit.compat._torch_npu._registry import operator


@operator("npu", names={"x": "self", "cos": "r1", "sin": "r2"})
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """x * r1 + rot(x) * r2, where rot turns the two halves, or adjacent pairs, or is a product with `rotate`."""
    check_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    x = _checked(self, r1, r2, paired=rotate is None)
    if rotate is None:
        turned = _turned(x, interleaved=rotary_mode == "interleave")
    elif rotate.shape == (x.shape[-1],) * 2:
        turned = x @ rotate.to(x.dtype)
    else:
        raise wrong_shape("rotate", rotate, (x.shape[-1],) * 2)
    return torch.addcmul(x * r1, turned, r2).to(self.dtype)


@operator("npu")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Puts the even channels first and the odd ones after, and turns those halves. They stay in that order."""
    wide = _checked(x, cos, sin, paired=True)
    even, odd = wide[..., ::2], wide[..., 1::2]
    return torch.addcmul(torch.cat([even, odd], -1) * cos, torch.cat([-odd, even], -1), sin).to(x.dtype)


def _checked(x: Tensor, cos: Tensor, sin: Tensor, paired: bool) -> Tensor:
    """x in float32 at least."""
    if not x.is_floating_point() or not x.dim() or (paired and x.shape[-1] % 2):
        raise wrong_shape("x", x, "a float tensor with an even number of channels")
    for name, table in (("cos", cos), ("sin", sin)):
        sizes = zip(reversed(table.shape), reversed(x.shape), strict=False)
        broadcasts = table.dim() <= x.dim() and all(size in (1, full) for size, full in sizes)
        if not broadcasts or table.shape[-1:] != x.shape[-1:]:
            raise wrong_shape(name, table, f"{tuple(x.shape)}, or broadcast to that but for its last axis")
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _turned(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)
