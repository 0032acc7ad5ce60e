"""A cache write, one token at a time. A token is (heads, channels)."""

import torch
from torch import Tensor

from attnkit.backends.reference.codes import decoded, encoded
from attnkit.problem.cache_write import LARGEST_QUANTISED, CacheWriteProblem, Place, check_given_scales, checked_places
from attnkit.problem.view import GROUP_CHANNELS, Addressing, Element, Operands, Quantisation, Varies, View


def write_cache(problem: CacheWriteProblem, operands: Operands) -> None:
    check_given_scales(problem, operands)
    for place in checked_places(problem, operands):
        for tokens, cache, scales, computes_scales in problem.transfers:
            token = tokens.on(operands)[0, :, place.token, 0].double()
            if scales:
                scale = _entry(scales.scale, scales, place, operands)
                offset = _entry(scales.offset, scales, place, operands) if scales.offset else None
                if computes_scales:
                    _fit(token, cache.element, scale, offset)
                factor = decoded(scale, scales.scale.element)
                if scales.varies is Varies.BY_GROUP:
                    factor = factor.repeat_interleave(GROUP_CHANNELS, -1)
                token = _ratio(token, factor) - (0 if offset is None else offset)
            slot = cache.on(operands)[place.page, :, place.offset]
            slot.copy_(encoded(token, cache.element).view(slot.shape))


def _entry(view: View, scales: Quantisation, place: Place, operands: Operands) -> Tensor:
    """A token's scales or offsets, as (heads or 1, channels or groups or 1), in the caller's memory."""
    if scales.varies is Varies.BY_CHANNEL:
        return view.on(operands)[0, :, 0, 0]
    if view.addressing is Addressing.PAGED:
        return view.on(operands)[place.page, :, place.offset, 0]
    return view.on(operands)[place.sequence, :, place.position // scales.tokens_per_scale, 0]


def _fit(token: Tensor, element: Element, scale: Tensor, offset: Tensor | None) -> None:
    """Fill `scale` and `offset`, so that the codes span zero and the numbers that share them."""
    shared, largest = token.reshape(*scale.shape, -1), LARGEST_QUANTISED[element]
    above, below = shared.amax(-1).clamp(min=0), (-shared).amax(-1).clamp(min=0)
    if offset is not None:
        scale.copy_((above + below) / (2 * largest + 1))
        offset.copy_(largest + 1 - _ratio(below, scale))
    elif element is Element.FLOAT4:
        exponent = torch.log2(torch.maximum(above, below) / largest).ceil()
        scale.copy_((exponent + 127).clamp(1, 255).nan_to_num(255))
    else:
        scale.copy_(torch.maximum(above, below) / largest)


def _ratio(numbers: Tensor, scale: Tensor) -> Tensor:
    return (numbers / scale).masked_fill(scale == 0, 0)
