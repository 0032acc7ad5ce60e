"""MLA preprocessing, whose formulas are in problem/mla_preprocess.py, as up to six launches:

    norm, GEMM    the down projection
    norm, GEMM    the queries' up projection
    GEMM          q_nope, by the absorbed weights of each head
    rope_cache    the latent's norm, the rotations, and the writes to the caches

They pass their results on through temporary tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.gemm import DequantiseParams, gemm_launch
from attnkit.backends.triton.gpu import Gpu, Launch, power_of_two
from attnkit.backends.triton.norm import norm_launch
from attnkit.backends.triton.numerics import Stored, divide, stored, to_stored
from attnkit.backends.triton.strided import TensorRef, address, channel_offset, int64, strided
from attnkit.problem import mla_preprocess as mla
from attnkit.problem.norm import Epilogue, Grid, NormProblem, NormShape, Prologue, QuantisedOutput, Scaling, Statistic
from attnkit.problem.view import Operands, Spec, View

_SCALINGS = {
    mla.Activations.PER_TENSOR_ASYMM: Scaling.STATIC,
    mla.Activations.PER_TOKEN_SYMM: Scaling.SYMMETRIC,
    mla.Activations.PER_TOKEN_ASYMM: Scaling.ASYMMETRIC,
}


class TritonMlaPreprocess:
    def __init__(self, problem: mla.MlaPreprocessProblem, gpu: Gpu) -> None:
        self._problem, self._gpu = problem, gpu
        self._temporaries: dict[str, Callable[[Operands], torch.Tensor]] = {}
        self._launches: list[Run] = []
        dtype, (heads, nope) = problem.x.element.dtype, problem.absorbed.shape[1:3]
        latent, rotary = problem.latent_cache.channels, problem.q_rope.channels

        down = self._temporary("down", dtype, 1, problem.down.rows)
        self._layer(problem.x, problem.input_norm, problem.down, down, None)
        up = self._temporary("up", dtype, heads, nope + rotary)
        whole_rows = up._replace(strides=up.strides._replace(head=0))
        source = self._from(down, latent + rotary) if problem.q_norm else problem.x
        self._layer(source, problem.q_norm or problem.input_norm, problem.up, whole_rows, problem.q_latent)
        self._launches.append(
            gemm_launch(up, problem.absorbed, problem.q_nope, gpu, out_scale=problem.q_nope_scale, transposed=True)
        )
        self._launches.append(_rope_cache_launch(problem, down, self._from(down, latent), self._from(up, nope), gpu))

    def __call__(self, operands: Operands) -> None:
        if self._gpu.is_host:
            mla.check_contents(self._problem, operands)
        operands = dict(operands)
        for name, make in self._temporaries.items():
            operands[name] = make(operands)
        for launch in self._launches:
            launch(operands)

    def _temporary(self, name: str, dtype: torch.dtype, heads: int, channels: int) -> View:
        spec = Spec.dense(name, dtype, (self._problem.tokens, heads, channels), self._gpu.device)
        self._temporaries[name] = lambda _: torch.empty(spec.shape, dtype=dtype, device=spec.device)
        return View.of(spec, "SND")

    def _from(self, view: View, channel: int) -> View:
        """Return a view of a temporary tensor's channels from `channel` on."""
        name = f"{view.name} from {channel}"
        self._temporaries[name] = lambda operands: operands[view.name][..., channel:]
        return view._replace(name=name, shape=view.shape._replace(channel=view.channels - channel))

    def _layer(
        self, x: View, norm: mla.NormWeights | None, linear: mla.Projection, out: View, normed: View | None
    ) -> None:
        """Add the launches for out = linear(norm(x)). The norm kernel also quantises."""
        scaling = _SCALINGS.get(self._problem.activations)
        if scaling is None:
            if norm and not normed:
                normed = self._temporary(f"{out.name} input", x.element.dtype, 1, x.channels)
            if normed:
                self._normalise(x, norm, normed, None)
            self._launches.append(gemm_launch(normed or x, linear.weight, out, self._gpu))
            return
        quantised, scale, offset = self._temporary(f"{out.name} quantised", torch.int8, 1, x.channels), None, None
        if scaling is not Scaling.STATIC:
            scale = self._temporary(f"{out.name} scale", torch.float32, 1, 1)
        if scaling is Scaling.ASYMMETRIC:
            offset = self._temporary(f"{out.name} offset", torch.float32, 1, 1)
        grids = map(_grid, (quantised, scale or linear.scale, offset or linear.offset))
        self._normalise(x, norm, normed, QuantisedOutput(scaling, *grids))
        scales = DequantiseParams(*map(strided, (linear.descale, linear.bias, scale, offset)))
        self._launches.append(gemm_launch(quantised, linear.weight, out, self._gpu, scales))

    def _normalise(
        self, x: View, norm: mla.NormWeights | None, normed: View | None, quantised: QuantisedOutput | None
    ) -> None:
        weight, bias = map(_grid, norm or (None, None))
        shape, statistic = NormShape((x.shape.token,), (x.channels,)), Statistic(False, self._problem.eps)
        epilogue = Epilogue(weight, bias=bias, normed=_grid(normed), quantised=quantised)
        step = NormProblem(shape, Prologue(_grid(x)), statistic, epilogue)
        self._launches.append(norm_launch(step, self._gpu, normalises=norm is not None))


def _grid(view: View | None) -> Any:
    return view and Grid(view.name, view.element, (view.strides.token, view.strides.channel))


class LatentParams(NamedTuple):
    source: TensorRef
    weight: TensorRef
    bias: TensorRef | None
    eps: float
    scale: TensorRef | None
    cache: Stored
    tile: tl.constexpr


class RotaryParams(NamedTuple):
    k_source: TensorRef
    q_source: TensorRef
    cos: TensorRef | None
    sin: TensorRef | None
    cache: TensorRef
    q: TensorRef
    heads: tl.constexpr
    channels: tl.constexpr
    tile_heads: tl.constexpr
    tile: tl.constexpr


def _rope_cache_launch(
    problem: mla.MlaPreprocessProblem, latents: View, k_source: View, q_source: View, gpu: Gpu
) -> Launch:
    cache, (weight, bias) = problem.latent_cache, map(strided, problem.kv_norm)
    scale, tile = strided(problem.latent_scale), tl.constexpr(power_of_two(cache.channels))
    latent = LatentParams(strided(latents), weight, bias, problem.eps, scale, stored(cache, gpu), tile)

    heads, channels = problem.q_rope.shape.head, problem.q_rope.channels
    views = k_source, q_source, *(problem.rotation or (None, None)), problem.rope_cache, problem.q_rope
    tile_heads = min(power_of_two(heads), max(gpu.tiles.elements // power_of_two(channels), 1))
    constants = map(tl.constexpr, (heads, channels, tile_heads, power_of_two(channels)))
    rotary = RotaryParams(*map(strided, views), *constants)

    slots = strided(problem.slots), problem.capacity, max(cache.shape.token, 1)
    return Launch(gpu, rope_cache_kernel, (problem.tokens,), latent, rotary, *slots, warps=4)


@triton.jit
def rope_cache_kernel(
    latent: LatentParams, rotary: RotaryParams, slots: TensorRef, capacity: int, page_size: tl.constexpr
) -> None:
    """Normalise and cache one token's latent, rotate and cache its k_rope, and rotate its q_rope."""
    token, channel, one_head = tl.program_id(0), tl.arange(0, rotary.tile), tl.zeros((1,), tl.int32)
    slot = int64(tl.load(address(slots, 0, 0, token)))
    if (slot >= 0) & (slot < capacity):
        page, offset = slot // page_size, slot % page_size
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
def _cache_latent(latent: LatentParams, token: tl.tensor, target: tl.tensor) -> None:
    channels: tl.constexpr = latent.cache.channels
    channel = tl.arange(0, latent.tile)[None, :]
    x = _load_row(latent.source, token, channel, channels)
    rstd = divide(1.0, tl.sqrt_rn(divide(tl.sum(x * x), channels) + latent.eps))
    y = x * rstd * _load_row(latent.weight, 0, channel, channels)
    if latent.bias is not None:
        y += _load_row(latent.bias, 0, channel, channels)
    if latent.scale is not None:
        y = divide(y, _load_row(latent.scale, 0, channel, channels))
    tl.store(target + channel_offset(latent.cache.at, channel), to_stored(y, latent.cache), channel < channels)


@triton.jit
def _rotated(rotary: RotaryParams, source: TensorRef, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    half: tl.constexpr = rotary.channels // 2
    channel, starts = tl.arange(0, rotary.tile)[None, :], address(source, 0, head, token)[:, None]
    mask = (head < rotary.heads)[:, None] & (channel < rotary.channels)
    x = tl.load(starts + channel, mask).to(tl.float32)
    if rotary.cos is not None:
        partner = tl.load(starts + (channel + half) % rotary.channels, mask).to(tl.float32)
        cos = _load_row(rotary.cos, token, channel, rotary.channels)
        sin = _load_row(rotary.sin, token, channel, rotary.channels)
        x = x * cos + partner * tl.where(channel < half, -sin, sin)
    return x


@triton.jit
def _load_row(view: TensorRef, token: tl.tensor, channel: tl.tensor, channels: tl.constexpr) -> tl.tensor:
    return tl.load(address(view, 0, 0, token) + channel_offset(view, channel), channel < channels, 0).to(tl.float32)
