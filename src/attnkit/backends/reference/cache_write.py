"""The cache write. Tensors are (tokens, heads, channels).

cache[slot] = round(token / scale - offset)
"""

import torch
from torch import Tensor

from attnkit.backends.reference.elements import from_element, to_element
from attnkit.problem.cache_write import LARGEST_QUANTISED, CacheWriteProblem, Place, check_given_scales, checked_places
from attnkit.problem.view import GROUP_CHANNELS, Addressing, Element, Operands, Quantisation, Varies, View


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
