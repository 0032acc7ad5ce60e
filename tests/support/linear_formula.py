"""What `linear` means, by code that shares nothing with the package."""

import torch
from torch.nn import functional


def numbers_of(weight, scale):
    """What a weight stands for, in float64."""
    if scale is None:
        return weight.double()
    if weight.dtype == torch.int32:
        nibbles = torch.stack([weight >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(1)
        weight = nibbles - 16 * (nibbles > 7)
    scale = scale.double().reshape(len(weight), -1)
    return weight * scale.repeat_interleave(weight.shape[1] // scale.shape[1], 1)


def product(x, weight, bias):
    """`F.linear`, with float32 sums as in PyTorch's 16-bit products, which are slow on CPUs."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.linear(x.to(wide), weight.to(x.dtype).to(wide), None if bias is None else bias.to(wide)).to(
        x.dtype
    )
