"""The cache write, one token at a time, and the conversions between stored elements and float64.

cache[slot] = round(token / scale - offset),   where a token is (heads, channels)
"""

import torch
from torch import Tensor

from attnkit.problem.cache_write import LARGEST_QUANTISED, CacheWriteProblem, Place, check_given_scales, checked_places
from attnkit.problem.view import GROUP_CHANNELS, Addressing, Element, Operands, Quantisation, Varies, View

_FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def write_cache(problem: CacheWriteProblem, operands: Operands) -> None:
    check_given_scales(problem, operands)
    for place in checked_places(problem, operands):
        for tokens, cache, scales, computes_scales in problem.transfers:
            token = tokens.on(operands)[0, :, place.token, 0].double()
            if scales:
                scale = _entry(scales.scale, scales, place, operands)
                offset = _entry(scales.offset, scales, place, operands) if scales.offset else None
                if computes_scales:
                    _choose_scale(token, cache.element, scale, offset)
                factor = to_float64(scale, scales.scale.element)
                if scales.varies is Varies.BY_GROUP:
                    factor = factor.repeat_interleave(GROUP_CHANNELS, -1)
                token = _divide(token, factor) - (0 if offset is None else offset)
            slot = cache.on(operands)[place.page, :, place.offset]
            slot.copy_(to_element(token, cache.element).view(slot.shape))


def _entry(view: View, scales: Quantisation, place: Place, operands: Operands) -> Tensor:
    """Return a token's scales or offsets, as (heads or 1, channels or groups or 1), in the caller's memory."""
    if scales.varies is Varies.BY_CHANNEL:
        return view.on(operands)[0, :, 0, 0]
    if view.addressing is Addressing.PAGED:
        return view.on(operands)[place.page, :, place.offset, 0]
    return view.on(operands)[place.sequence, :, place.position // scales.tokens_per_scale, 0]


def _choose_scale(token: Tensor, element: Element, scale: Tensor, offset: Tensor | None) -> None:
    """Fill `scale` and `offset`, so that the quantised values span zero and the numbers that share them."""
    shared, largest = token.reshape(*scale.shape, -1), LARGEST_QUANTISED[element]
    above, below = shared.amax(-1).clamp(min=0), (-shared).amax(-1).clamp(min=0)
    if offset is not None:
        scale.copy_((above + below) / (2 * largest + 1))
        offset.copy_(largest + 1 - _divide(below, scale))
    elif element is Element.FLOAT4:
        exponent = torch.log2(torch.maximum(above, below) / largest).ceil()
        scale.copy_((exponent + 127).clamp(1, 255).nan_to_num(255))
    else:
        scale.copy_(torch.maximum(above, below) / largest)


def _divide(numbers: Tensor, scale: Tensor) -> Tensor:
    return (numbers / scale).masked_fill(scale == 0, 0)


def to_float64(stored: Tensor, element: Element) -> Tensor:
    """Return the values of stored elements. Unpacking 4-bit elements makes the last axis longer."""
    if element is Element.E8M0:
        return torch.exp2(stored.double() - 127)
    if element.per_item == 1:
        return stored.double()
    shifts = 4 * torch.arange(element.per_item, device=stored.device)
    nibbles = (stored.long()[..., None] >> shifts).flatten(-2) & 15
    values = _FLOAT4_VALUES if element is Element.FLOAT4 else (*range(8), *range(-8, 0))
    return torch.tensor(values, dtype=torch.float64, device=stored.device)[nibbles]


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
