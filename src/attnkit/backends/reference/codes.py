"""Stored codes as float64, and back."""

import torch
from torch import Tensor

from attnkit.problem.cache_write import LARGEST_QUANTISED
from attnkit.problem.view import Element

FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def decoded(stored: Tensor, element: Element) -> Tensor:
    """Packed elements make the last axis longer."""
    if element is Element.E8M0:
        return torch.exp2(stored.double() - 127)
    if element.per_item == 1:
        return stored.double()
    shifts = 4 * torch.arange(element.per_item, device=stored.device)
    nibbles = (stored.long()[..., None] >> shifts).flatten(-2) & 15
    values = FLOAT4_VALUES if element is Element.FLOAT4 else (*range(8), *range(-8, 0))
    return torch.tensor(values, dtype=torch.float64, device=stored.device)[nibbles]


def encoded(numbers: Tensor, element: Element) -> Tensor:
    """The nearest elements, ties to even. Codes saturate, and those that have no NaN store 0 for it."""
    if element not in LARGEST_QUANTISED:
        return numbers.to(element.dtype)
    largest = LARGEST_QUANTISED[element]
    if element is Element.FLOAT8_E4M3FN:
        return _rounded(numbers.clamp(-largest, largest), mantissa_bits=3, least_exponent=-6).to(element.dtype)
    numbers = numbers.nan_to_num(0)
    if element is Element.FLOAT4:
        sizes = _rounded(numbers.abs().clamp(max=largest), mantissa_bits=1, least_exponent=0)
        codes = torch.bucketize(sizes.contiguous(), sizes.new_tensor(FLOAT4_VALUES[:8])) + 8 * numbers.signbit()
    else:
        codes = numbers.clamp(-largest - 1, largest).round().long()
    if element.per_item > 1:
        shifts = 4 * torch.arange(element.per_item, device=codes.device)
        codes = ((codes & 15).unflatten(-1, (-1, element.per_item)) << shifts).sum(-1)
    return codes.to(element.dtype)


def _rounded(numbers: Tensor, mantissa_bits: int, least_exponent: int) -> Tensor:
    last_place = torch.exp2(numbers.abs().log2().floor().clamp(min=least_exponent) - mantissa_bits)
    return (numbers / last_place).round() * last_place
