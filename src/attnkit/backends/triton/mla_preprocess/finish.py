"""A token's last steps: its latent is normalised and cached, and its rotary parts are rotated."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.codes import Coded, coded, encoded
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Launch, power_of_two
from attnkit.backends.triton.numbers import divide
from attnkit.backends.triton.strided import Strided, address, channel_offset, strided, wide
from attnkit.problem.mla_preprocess import MlaPreprocessProblem
from attnkit.problem.view import View


class Latent(NamedTuple):
    source: Strided
    weight: Strided
    bias: Strided | None
    eps: float
    scale: Strided | None
    cache: Coded
    tile: tl.constexpr


class Rotary(NamedTuple):
    k_source: Strided
    q_source: Strided
    cos: Strided | None
    sin: Strided | None
    cache: Strided
    q: Strided
    heads: tl.constexpr
    channels: tl.constexpr
    tile_heads: tl.constexpr
    tile: tl.constexpr


class Slots(NamedTuple):
    at: Strided
    capacity: int
    page_size: tl.constexpr


@triton.jit
def finish_kernel(latent: Latent, rotary: Rotary, slots: Slots) -> None:
    token, channel, one_head = tl.program_id(0), tl.arange(0, rotary.tile), tl.zeros((1,), tl.int32)
    slot = wide(tl.load(address(slots.at, 0, 0, token)))
    if (slot >= 0) & (slot < slots.capacity):
        page, offset = slot // slots.page_size, slot % slots.page_size
        _cache_latent(latent, token, address(latent.cache.at, page, 0, offset))
        k = _rotated(rotary, rotary.k_source, token, one_head)
        pointers = address(rotary.cache, page, one_head, offset)[:, None] + channel_offset(rotary.cache, channel)
        tl.store(pointers, k, channel[None, :] < rotary.channels)
    for first in range(0, rotary.heads, rotary.tile_heads):
        head = first + tl.arange(0, rotary.tile_heads)
        pointers = address(rotary.q, 0, head, token)[:, None] + channel_offset(rotary.q, channel)
        mask = (head < rotary.heads)[:, None] & (channel < rotary.channels)
        tl.store(pointers, _rotated(rotary, rotary.q_source, token, head), mask)


@triton.jit
def _row(view: Strided, token: tl.tensor, channel: tl.tensor, channels: tl.constexpr) -> tl.tensor:
    return tl.load(address(view, 0, 0, token) + channel_offset(view, channel), channel < channels, 0).to(tl.float32)


@triton.jit
def _cache_latent(latent: Latent, token: tl.tensor, target: tl.tensor) -> None:
    channels: tl.constexpr = latent.cache.channels
    channel = tl.arange(0, latent.tile)[None, :]
    x = _row(latent.source, token, channel, channels)
    rstd = divide(1.0, tl.sqrt_rn(divide(tl.sum(x * x), channels) + latent.eps))
    y = x * rstd * _row(latent.weight, 0, channel, channels)
    if latent.bias is not None:
        y += _row(latent.bias, 0, channel, channels)
    if latent.scale is not None:
        y = divide(y, _row(latent.scale, 0, channel, channels))
    tl.store(target + channel_offset(latent.cache.at, channel), encoded(y, latent.cache), channel < channels)


@triton.jit
def _rotated(rotary: Rotary, source: Strided, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    half: tl.constexpr = rotary.channels // 2
    channel, starts = tl.arange(0, rotary.tile)[None, :], address(source, 0, head, token)[:, None]
    mask = (head < rotary.heads)[:, None] & (channel < rotary.channels)
    x = tl.load(starts + channel, mask).to(tl.float32)
    if rotary.cos is not None:
        partner = tl.load(starts + (channel + half) % rotary.channels, mask).to(tl.float32)
        cos, sin = _row(rotary.cos, token, channel, rotary.channels), _row(rotary.sin, token, channel, rotary.channels)
        x = x * cos + partner * tl.where(channel < half, -sin, sin)
    return x


def finishing(problem: MlaPreprocessProblem, latents: View, k_source: View, q_source: View, gpu: Gpu) -> Launch:
    cache, (weight, bias) = problem.latent_cache, map(strided, problem.kv_norm)
    scale, tile = strided(problem.latent_scale), tl.constexpr(power_of_two(cache.channels))
    latent = Latent(strided(latents), weight, bias, problem.eps, scale, coded(cache, gpu), tile)

    heads, channels = problem.q_rope.shape.head, problem.q_rope.channels
    views = k_source, q_source, *(problem.rotation or (None, None)), problem.rope_cache, problem.q_rope
    tile_heads = min(power_of_two(heads), max(gpu.tiles.elements // power_of_two(channels), 1))
    rotary = Rotary(*map(strided, views), *map(tl.constexpr, (heads, channels, tile_heads, power_of_two(channels))))

    slots = Slots(strided(problem.slots), problem.capacity, tl.constexpr(max(cache.shape.token, 1)))
    return Launch(gpu, finish_kernel, (problem.tokens,), latent, rotary, slots, warps=4)
