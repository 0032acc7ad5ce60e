"""The cache write, and the conversions between stored elements and floats. Tensors are (tokens, heads, channels).

cache[slot] = round(token / scale - offset)
"""

import torch
from torch import Tensor

from attnkit.problem.cache_write import LARGEST_QUANTISED, CacheWriteProblem, Place, check_given_scales, checked_places
from attnkit.problem.view import GROUP_CHANNELS, Addressing, Element, Operands, Quantisation, Varies, View

_FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def write_cache(problem: CacheWriteProblem, operands: Operands, dtype: torch.dtype) -> None:
    check_given_scales(problem, operands)
    if not (places := checked_places(problem, operands)):
        return
    for source, cache, scales, computes_scales in problem.transfers:
        tokens = source.on(operands)[0, :, :, 0].transpose(0, 1)[[place.token for place in places]].to(dtype)
        if scales:
            scale = _gathered(scales.scale, scales, places, operands)
            offset = _gathered(scales.offset, scales, places, operands) if scales.offset else None
            if computes_scales:
                _choose_scale(tokens, cache.element, scale, offset)
                for view, chosen in ((scales.scale, scale), (scales.offset, offset)):
                    if view and chosen is not None:
                        scatter(view.on(operands), _entries(view, scales, places), chosen)
            factor = from_element(scale, scales.scale.element, dtype)
            if scales.varies is Varies.BY_GROUP:
                factor = factor.repeat_interleave(GROUP_CHANNELS, -1)
            tokens = _divide(tokens, factor) - (0 if offset is None else offset)
        scatter(cache.on(operands), [(place.page, place.offset) for place in places], to_element(tokens, cache.element))


def scatter(target: Tensor, entries: list[tuple[int, int]], tokens: Tensor) -> None:
    """Write tokens at (outer, token) of a view's tensor. Of those with one entry, the last stays."""
    if last := {entry: index for index, entry in enumerate(entries)}:
        if target.itemsize == 1:  # PyTorch 2.6 cannot index float8
            target, tokens = target.view(torch.int8), tokens.view(torch.int8)
        outer, token = map(list, zip(*last, strict=True))
        target[outer, :, token] = tokens[list(last.values())].unflatten(-1, target.shape[-2:])


def _entries(view: View, scales: Quantisation, places: list[Place]) -> list[tuple[int, int]]:
    """Return where each token's scales or offsets are, on the view's outer and token axes."""
    if scales.varies is Varies.BY_CHANNEL:
        return [(0, 0)]
    if view.addressing is Addressing.PAGED:
        return [(place.page, place.offset) for place in places]
    return [(place.sequence, place.position // scales.tokens_per_scale) for place in places]


def _gathered(view: View, scales: Quantisation, places: list[Place], operands: Operands) -> Tensor:
    """Return a copy of the scales or offsets, as (tokens or 1, heads or 1, channels or groups or 1)."""
    outer, token = map(list, zip(*_entries(view, scales, places), strict=True))
    return view.on(operands)[outer, :, token].flatten(-2)


def _choose_scale(tokens: Tensor, element: Element, scale: Tensor, offset: Tensor | None) -> None:
    """Fill `scale` and `offset`, so that the quantised values span zero and the numbers that share them."""
    shared, largest = tokens.reshape(*scale.shape, -1), LARGEST_QUANTISED[element]
    above, below = shared.amax(-1).clamp(min=0), (-shared).amax(-1).clamp(min=0)
    if offset is not None:
        scale.copy_((above / 2 + below / 2) / (largest + 0.5))  # their sum may overflow
        offset.copy_(largest + 1 - _divide(below, scale))
    elif element is Element.FLOAT4:
        exponent = torch.log2(torch.maximum(above, below) / largest).ceil()
        scale.copy_((exponent + 127).clamp(1, 255).nan_to_num(255))
    else:
        scale.copy_(torch.maximum(above, below) / largest)


def _divide(numbers: Tensor, scale: Tensor) -> Tensor:
    return (numbers / scale).masked_fill(scale == 0, 0)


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
