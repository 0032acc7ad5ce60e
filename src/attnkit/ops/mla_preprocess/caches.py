"""Checks the caches of `mla_preprocess`, and describes where their slots are."""

import torch

from attnkit.ops.checks import Specs, bad_shape, check_dtype, expect, required
from attnkit.ops.layouts import nz_group
from attnkit.ops.mla_preprocess.options import CacheMode
from attnkit.problem.view import Addressing, Spec, View


def lower_caches(specs: Specs, mode: CacheMode, dtype: torch.dtype, latent: int, rotary: int) -> tuple[View, View]:
    """For the latents and the rotary keys."""
    why = f" in cache mode {mode.name.lower()!r}"
    kv_cache = required(specs, "kv_cache")
    check_dtype(kv_cache, [torch.int8 if mode is CacheMode.INT8_NZ else dtype], why)
    expect(specs, "rope_cache", mode is not CacheMode.COMBINED, f"cache_mode is {mode.name.lower()!r}")
    if mode is CacheMode.COMBINED:
        return two_parts(_plain(kv_cache, latent + rotary, why), latent, "rope_cache")
    rope_cache = specs["rope_cache"]
    check_dtype(rope_cache, [dtype], why)
    view = _plain if mode is CacheMode.SPLIT else _nz
    latents, keys = view(kv_cache, latent, why), view(rope_cache, rotary, why)
    if keys.shape[:3] != latents.shape[:3]:
        raise bad_shape(rope_cache, f"{latents.shape.outer} blocks of {latents.shape.token} slots, like kv_cache")
    return latents, keys


def two_parts(whole: View, cut: int, name: str) -> tuple[View, View]:
    """The channels before `cut` and the rest, which are an operand of their own, called `name`."""
    first, second = (whole.shape._replace(channel=count) for count in (cut, whole.shape.channel - cut))
    return whole._replace(shape=first), whole._replace(name=name, shape=second)


def _holds_rows(spec: Spec, width: int) -> bool:
    return tuple(spec.shape[2:]) in ((width,), (1, width))


def _plain(spec: Spec, width: int, why: str) -> View:
    if not _holds_rows(spec, width):
        raise bad_shape(spec, f"(blocks, block size, 1, {width}){why}")
    return View.of(spec, "BSND" if len(spec.shape) == 4 else "BSD", Addressing.PAGED)


def _nz(spec: Spec, width: int, why: str) -> View:
    shape, group = spec.shape, nz_group(spec)
    if width % group:
        raise ValueError(f"{spec.name} would hold {width} channels, but needs a multiple of {group}{why}")
    if len(shape) == 4 and (shape[1] * group, shape[3]) == (width, group):
        return View.of(spec, "BGSD", Addressing.PAGED)
    if not _holds_rows(spec, width):
        raise bad_shape(
            spec, f"(blocks, {width // group}, block size, {group}) or (blocks, block size, 1, {width}){why}"
        )
    if spec.strides[-1] != 1 or (shape[1] > 1 and spec.strides[1] != width):
        raise ValueError(f"{spec.name} has strides {spec.strides}, but in this shape its blocks must be dense{why}")
    strides = (spec.strides[0], shape[1] * group, group, 1)
    grouped = spec._replace(shape=(shape[0], width // group, shape[1], group), strides=strides)
    return View.of(grouped, "BGSD", Addressing.PAGED)
