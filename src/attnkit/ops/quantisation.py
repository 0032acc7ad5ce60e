"""The scale modes of quantised keys and values."""

from enum import IntEnum

import torch

from attnkit.ops.checks import bad_shape, check_dtype, check_like, one_of, required
from attnkit.problem.view import GROUP_CHANNELS, Addressing, Element, Quantisation, Spec, Specs, Varies, View

QUANTISED_ELEMENTS = {
    torch.int8: Element.INT8,
    torch.int32: Element.INT4,
    torch.float8_e4m3fn: Element.FLOAT8_E4M3FN,
    torch.uint8: Element.FLOAT4,
}
"""The element that a quantised cache of each dtype holds."""
_BLOCK_KEYS = 256


class ScaleMode(IntEnum):
    """What each scale covers: the values of `k_quant_mode` and its kin."""

    CHANNEL = 0  # or the whole tensor
    TOKEN = 1
    HEAD = 2
    TOKEN_HEAD = 3
    PAGED_TOKEN = 4
    PAGED_TOKEN_HEAD = 5
    TOKEN_GROUP = 6
    BLOCK = 7


BY_POSITION = (ScaleMode.TOKEN, ScaleMode.TOKEN_HEAD, ScaleMode.TOKEN_GROUP, ScaleMode.BLOCK)
"""Modes whose scales are indexed by sequence and position."""


def lower_scales(
    specs: Specs, caches: tuple[View, ...], modes: tuple[int, ...], batch: int | None, dtype: torch.dtype
) -> list[Quantisation | None]:
    """Describe the scales of k and, if `caches` has it, v.

    `dtype` is that of the unquantised tensors, and a `batch` of None allows any.
    """
    sides = "kv"[: len(caches)]
    if caches[0].element not in QUANTISED_ELEMENTS.values():
        for side, mode in zip(sides, modes, strict=False):
            check_unquantised(specs, side, mode, caches[0].name)
        return [None for _ in sides]
    if len(caches) == 2:
        if modes[0] != modes[1] and modes != (ScaleMode.CHANNEL, ScaleMode.TOKEN):
            raise ValueError(f"v_quant_mode is {modes[1]}, but must equal k_quant_mode, {modes[0]}, or be 1 beside 0")
        if ("k_offset" in specs) != ("v_offset" in specs):
            absent, given = ("v", "k") if "k_offset" in specs else ("k", "v")
            raise ValueError(f"{absent}_offset is None, but is required with {given}_offset")
    return [_lower(specs, *side, batch, dtype) for side in zip(sides, caches, map(ScaleMode, modes), strict=False)]


def check_unquantised(specs: Specs, side: str, mode: int, tensor: str) -> None:
    why = f"as {tensor} is not quantised ({one_of([specs[tensor].dtype])})"
    for name in (f"{side}_scale", f"{side}_offset"):
        if name in specs:
            raise ValueError(f"{name} is a tensor of shape {tuple(specs[name].shape)}, but must be None {why}")
    if mode:
        raise ValueError(f"{side}_quant_mode is {mode}, but must be 0 {why}")


def required_scale(specs: Specs, side: str, tensor: View) -> Spec:
    return required(specs, f"{side}_scale", f" as {tensor.name} is {tensor.element.name.lower()}")


def _lower(
    specs: Specs, side: str, cache: View, mode: ScaleMode, batch: int | None, dtype: torch.dtype
) -> Quantisation:
    _check_mode(f"{side}_quant_mode", mode, cache)
    scale, offset = required_scale(specs, side, cache), specs.get(f"{side}_offset")
    constant = mode in (ScaleMode.CHANNEL, ScaleMode.HEAD)
    floats = dict.fromkeys((dtype, torch.float32) if constant else (torch.float32,))
    check_dtype(scale, [torch.uint8] if mode is ScaleMode.TOKEN_GROUP else floats, f" in mode {mode:d}")
    scale_view = _view(scale, cache, mode, batch)
    if offset:
        if cache.element not in (Element.INT8, Element.INT4):
            raise ValueError(
                f"{offset.name} is given, but must be None as {cache.name} is {cache.element.name.lower()}"
            )
        check_like(offset, scale)
    varies = Varies.BY_CHANNEL if constant else Varies.BY_GROUP if mode is ScaleMode.TOKEN_GROUP else Varies.BY_TOKEN
    offset_view = _view(offset, cache, mode, batch) if offset else None
    return Quantisation(varies, scale_view, offset_view, _BLOCK_KEYS if mode is ScaleMode.BLOCK else 1)


def _check_mode(name: str, mode: ScaleMode, cache: View) -> None:
    held = f"{cache.name} is {cache.element.name.lower()}"
    if (mode is ScaleMode.TOKEN_GROUP) != (cache.element is Element.FLOAT4):
        raise ValueError(f"{name} is {mode:d} and {held}, but mode 6 and float4 (in uint8) go only with each other")
    if mode is ScaleMode.TOKEN_GROUP and cache.channels % GROUP_CHANNELS:
        raise ValueError(
            f"{cache.name} has head size {cache.channels}, but mode 6 needs a multiple of {GROUP_CHANNELS}"
        )
    if mode is ScaleMode.BLOCK and cache.element is not Element.FLOAT8_E4M3FN:
        raise ValueError(f"{name} is 7, which needs float8_e4m3fn, but {held}")
    if mode in (ScaleMode.PAGED_TOKEN, ScaleMode.PAGED_TOKEN_HEAD) and cache.addressing is not Addressing.PAGED:
        raise ValueError(f"{name} is {mode:d}, which needs a paged layout_kv")
    if mode in BY_POSITION and cache.addressing is Addressing.PACKED:
        raise ValueError(f"{name} is {mode:d}, which is not defined when layout_kv is TND")


def _view(spec: Spec, cache: View, mode: ScaleMode, batch: int | None) -> View:
    pages, heads, slots = cache.shape[:3]
    if mode is ScaleMode.CHANNEL:
        return channel_view(spec, heads, cache.channels)
    # The axes, with "1" for one that is not used, and their sizes, with None where any will do.
    forms: dict[ScaleMode, tuple[str, tuple[int | None, ...]]] = {
        ScaleMode.TOKEN: ("1BS", (1, batch, None)) if len(spec.shape) == 3 else ("BS", (batch, None)),
        ScaleMode.HEAD: ("N", (heads,)),
        ScaleMode.TOKEN_HEAD: ("BNS", (batch, heads, None)),
        ScaleMode.PAGED_TOKEN: ("BS", (pages, slots)),
        ScaleMode.PAGED_TOKEN_HEAD: ("BNS", (pages, heads, slots)),
        ScaleMode.TOKEN_GROUP: ("1BNSD", (1, batch, heads, None, cache.channels // GROUP_CHANNELS)),
        ScaleMode.BLOCK: ("BNS1", (batch, heads, None, 1)),
    }
    axes, sizes = forms[mode]
    view = view_of_shape(spec, axes, sizes, f" in mode {mode:d}")
    if mode in (ScaleMode.PAGED_TOKEN, ScaleMode.PAGED_TOKEN_HEAD):
        return view._replace(addressing=Addressing.PAGED)
    return view._replace(element=Element.E8M0) if mode is ScaleMode.TOKEN_GROUP else view


def view_of_shape(spec: Spec, axes: str, sizes: tuple[int | None, ...], why: str) -> View:
    pairs = zip(spec.shape, sizes, strict=False)
    if len(spec.shape) != len(sizes) or any(wanted is not None and size != wanted for size, wanted in pairs):
        wanted = ", ".join(axis if size is None else str(size) for axis, size in zip(axes, sizes, strict=True))
        raise bad_shape(spec, f"({wanted}){why}")
    return View.of(spec, axes)


def channel_view(spec: Spec, heads: int, channels: int) -> View:
    long_axes = [(size, stride) for size, stride in zip(spec.shape, spec.strides, strict=True) if size != 1]
    sizes, strides = [size for size, _ in long_axes], [stride for _, stride in long_axes]
    if not sizes:
        return View.of(spec, "1" * len(spec.shape))
    if sizes == [heads * channels]:
        strides = [strides[0] * channels, strides[0]]
    elif sizes != [heads, channels]:
        raise bad_shape(spec, f"(1,), ({heads}, {channels}) or ({heads * channels},) in mode 0; axes of 1 may be added")
    return View.of(spec._replace(shape=(heads, channels), strides=tuple(strides)), "ND")
