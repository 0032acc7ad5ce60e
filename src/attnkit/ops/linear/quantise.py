"""Quantising a layer's weight for `linear`, and undoing that. A weight stands for its values times their scale."""

import torch
from torch import Tensor

from attnkit.literals import WeightDtype
from attnkit.ops.checks import FLOATS, bad_shape, check_choice, check_dtype, integer
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.linear.lower import is_group_size
from attnkit.problem.linear import LEAST_GROUP
from attnkit.problem.view import Element, Spec

_PER_WORD = Element.INT4.per_item
_NUMBERS_AT_ONCE = 1 << 18
_EXTREME_VALUES = (-8, -7, -7.5, -8.5)
"""Where a group's largest magnitude may land: on int4's longer side. Forty candidates gain next to nothing."""


@torch.no_grad()
def quantise_weight(weight: Tensor, dtype: WeightDtype, *, group_size: int = 32) -> tuple[Tensor, Tensor]:
    """Quantise a linear layer's weight, for `linear`.

    Args:
        weight: (N, K); float16, bfloat16 or float32.
        dtype: "int8", with a scale for each row; or "int4", with one for each group of a row's channels.
        group_size: For int4, the channels in a group: a power of two from 16, which divides K.

    Returns:
        `(weight, weight_scale)`. For int8 they are (N, K) int8 and (N,) float32. For int4 they are (N, K / 8) int32,
            with eight signed values in each, lowest bits first, and (N, K / group_size) in the weight's dtype.

    Example:
        ```python
        quantised, scale = attnkit.quantise_weight(torch.randn(128, 64), "int4")
        y = attnkit.linear(torch.randn(3, 64), quantised, weight_scale=scale)
        ```
    """
    check_tensors({"weight": weight})
    spec = Spec.of("weight", weight)
    check_dtype(spec, FLOATS)
    if weight.ndim != 2 or 0 in weight.shape:
        raise bad_shape(spec, "(outputs, channels), and not empty")
    check_choice("dtype", dtype, ("int8", "int4"))
    if dtype == "int4" and not (
        is_group_size(integer("group_size", group_size, 1)) and weight.shape[1] % group_size == 0
    ):
        rule = f"a power of two from {LEAST_GROUP} that divides the {weight.shape[1]} channels"
        raise ValueError(f"group_size is {group_size}, but must be {rule}")
    blocks = weight.split(max(_NUMBERS_AT_ONCE // weight.shape[1], 1))
    parts = [_to_int8(block) if dtype == "int8" else _to_int4(block, group_size) for block in blocks]
    values, scales = zip(*parts, strict=True)
    return torch.cat(values), torch.cat(scales)


def _to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    scale = weight.abs().amax(1).float() * (1 / 127)  # a quotient could round up, and 127 times it overflow
    return (weight / scale[:, None]).nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8).contiguous(), scale


def _to_int4(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    groups = weight.float().contiguous().unflatten(1, (-1, group_size))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    scale = (extreme * _best_scale(groups / extreme)).to(weight.dtype)
    scale = torch.where((scale * 8).isfinite(), scale, (extreme / -8).to(weight.dtype))
    values = (groups / scale).nan_to_num_(0).round_().clamp_(-8, 7)
    nibbles = (values.int() & 15).reshape(len(weight), -1, _PER_WORD)
    return (nibbles << _shifts(weight.device)).sum(2, dtype=torch.int32), scale[..., 0]


def _best_scale(groups: Tensor) -> Tensor:
    """Search for the scale with the least squared error, for groups whose number of largest magnitude is 1.

    Each candidate rounds the group to values q. Their best scale is then x.q / q.q, which leaves an error of
    x.x - (x.q)^2 / q.q.
    """
    best = most_explained = torch.zeros_like(groups[..., :1])
    for extreme in _EXTREME_VALUES:
        values = (groups * extreme).round_().clamp_(-8, 7)
        dot = (groups * values).sum(2, keepdim=True)
        scale = dot / values.square_().sum(2, keepdim=True)
        explained = scale * dot
        best, most_explained = torch.where(explained > most_explained, scale, best), explained.maximum(most_explained)
    return best


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=device)


def unpacked(weight: Tensor) -> Tensor:
    """Return a quantised weight's values, one to an element."""
    if weight.dtype == torch.int8:
        return weight
    return (weight[..., None] << 28 - _shifts(weight.device) >> 28).flatten(-2)


def dequantised(weight: Tensor, scale: Tensor) -> Tensor:
    """Return the float32 numbers that a quantised weight stands for."""
    values = unpacked(weight)
    return (in_groups(values, scale) * scale[..., None].float()).reshape(values.shape)


def in_groups(values: Tensor, scale: Tensor) -> Tensor:
    """Reshape (N, K) so that the values that share a scale lie along the last axis."""
    return values.reshape(*scale.shape, values.numel() // scale.numel() if scale.numel() else 0)
