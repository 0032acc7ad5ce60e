"""The conversions between floats and the elements that tensors store, such as int4 and float8."""

import torch
from torch import Tensor

from attnkit.problem.cache_write import LARGEST_QUANTISED
from attnkit.problem.view import Element

_FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def from_element(stored: Tensor, element: Element, dtype: torch.dtype) -> Tensor:
    """Return the values of stored elements. Unpacking 4-bit elements makes the last axis longer."""
    if element is Element.E8M0:
        return torch.exp2(stored.to(dtype) - 127)
    if element.per_item == 1:
        return stored.to(dtype)
    shifts = 4 * torch.arange(element.per_item, device=stored.device)
    nibbles = (stored.long()[..., None] >> shifts).flatten(-2) & 15
    values = _FLOAT4_VALUES if element is Element.FLOAT4 else (*range(8), *range(-8, 0))
    return torch.tensor(values, dtype=dtype, device=stored.device)[nibbles]


def to_element(numbers: Tensor, element: Element) -> Tensor:
    """Round to the nearest elements, ties to even. Quantised types saturate, and store 0 for a NaN that they lack."""
    if element not in LARGEST_QUANTISED:
        return numbers.to(element.dtype)
    largest = LARGEST_QUANTISED[element]
    if element is Element.FLOAT8_E4M3FN:
        return _rounded(numbers.clamp(-largest, largest), mantissa_bits=3, least_exponent=-6).to(element.dtype)
    numbers = numbers.nan_to_num(0)
    if element is Element.FLOAT4:
        sizes = _rounded(numbers.abs().clamp(max=largest), mantissa_bits=1, least_exponent=0)
        quantised = torch.bucketize(sizes.contiguous(), sizes.new_tensor(_FLOAT4_VALUES[:8])) + 8 * numbers.signbit()
    else:
        quantised = numbers.clamp(-largest - 1, largest).round().long()
    if element.per_item > 1:
        shifts = 4 * torch.arange(element.per_item, device=quantised.device)
        quantised = ((quantised & 15).unflatten(-1, (-1, element.per_item)) << shifts).sum(-1)
    return quantised.to(element.dtype)


def _rounded(numbers: Tensor, mantissa_bits: int, least_exponent: int) -> Tensor:
    last_place = torch.exp2(numbers.abs().log2().floor().clamp(min=least_exponent) - mantissa_bits)
    return (numbers / last_place).round() * last_place
