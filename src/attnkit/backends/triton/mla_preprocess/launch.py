"""MLA preprocessing as a list of launches, which pass their results on through temporary tensors."""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.codes import coded
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Launch, ceil_div, power_of_two
from attnkit.backends.triton.mla_preprocess.finish import Latent, Rotary, Slots, finish_kernel
from attnkit.backends.triton.mla_preprocess.linear import Dequantisation, Linear, linear_kernel
from attnkit.backends.triton.norm.launch import norm_launch
from attnkit.backends.triton.strided import strided
from attnkit.problem import mla_preprocess as mla
from attnkit.problem.norm import Epilogue, Grid, NormProblem, Prologue, Quantised, Scaling, Shape, Statistic
from attnkit.problem.view import Operands, Spec, View

_LEAST_DEPTH = 32  # of an int8 product
_SCALINGS = {
    mla.Activations.PER_TENSOR_ASYMM: Scaling.STATIC,
    mla.Activations.PER_TOKEN_SYMM: Scaling.SYMMETRIC,
    mla.Activations.PER_TOKEN_ASYMM: Scaling.ASYMMETRIC,
}


class MlaPreprocess:
    def __init__(self, problem: mla.MlaPreprocessProblem, gpu: Gpu) -> None:
        self._problem, self._gpu = problem, gpu
        self._temporaries: dict[str, Callable[[Operands], torch.Tensor]] = {}
        self._launches: list[Run] = []
        dtype, (heads, nope) = problem.x.element.dtype, problem.absorbed.shape[1:3]
        latent, rotary = problem.latent_cache.channels, problem.q_rope.channels

        down = self._temporary("down", dtype, 1, problem.down.rows)
        self._layer(problem.x, problem.input_norm, problem.down, down, None)
        up = self._temporary("up", dtype, heads, nope + rotary)
        source = (
            (self._from(down, latent + rotary), problem.q_norm) if problem.q_norm else (problem.x, problem.input_norm)
        )
        whole_rows = up._replace(strides=up.strides._replace(head=0))
        self._layer(*source, problem.up, whole_rows, problem.q_latent)
        self._product(up, problem.absorbed, problem.q_nope, None, problem.q_nope_scale, depth_in_rows=True)
        self._finish(down, self._from(down, latent), self._from(up, nope))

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
        name = f"{view.name} from {channel}"
        self._temporaries[name] = lambda operands: operands[view.name][..., channel:]
        return view._replace(name=name, shape=view.shape._replace(channel=view.channels - channel))

    def _layer(self, x: View, norm: mla.RmsNorm | None, linear: mla.Linear, out: View, normed: View | None) -> None:
        """out = linear(norm(x)). The norm kernel also quantises."""
        problem, scaling = self._problem, _SCALINGS.get(self._problem.activations)
        quantised: tuple[Quantised, ...] = ()
        if scaling is None:
            dequantisation = None
            normed = normed or (norm and self._temporary(f"{out.name} input", x.element.dtype, 1, x.channels))
            activations = normed or x
        else:
            activations = self._temporary(f"{out.name} codes", torch.int8, 1, x.channels)
            scale, offset = (
                self._temporary(f"{out.name} {name}", torch.float32, 1, 1) if wanted else None
                for name, wanted in (
                    ("scale", scaling is not Scaling.STATIC),
                    ("offset", scaling is Scaling.ASYMMETRIC),
                )
            )
            quantised = (
                Quantised(scaling, *map(_grid, (activations, scale or linear.scale, offset or linear.offset))),
            )
            dequantisation = Dequantisation(*map(strided, (linear.descale, linear.bias, scale, offset)))
        if normed or quantised:
            weight, bias = map(_grid, norm or (None, None))
            parts = (
                Prologue(_grid(x)),
                Statistic(False, problem.eps),
                Epilogue(weight, bias=bias, normed=_grid(normed), quantised=quantised),
            )
            step = NormProblem(Shape((problem.tokens,), (x.channels,)), *parts)
            self._launches.append(norm_launch(step, self._gpu, normalises=norm is not None))
        self._product(activations, linear.weight, out, dequantisation, None, depth_in_rows=False)

    def _product(
        self,
        x: View,
        weight: View,
        out: View,
        scales: Dequantisation | None,
        out_scale: View | None,
        depth_in_rows: bool,
    ) -> None:
        tokens, (width, depth) = (
            self._problem.tokens,
            (weight.shape.token, weight.channels)[:: -1 if depth_in_rows else 1],
        )
        table = self._gpu.tiles.products
        tiles = next((tiles for tiles in table if tokens <= tiles.tokens), table[-1])
        tile_depth = max(min(tiles.depth_bytes // weight.element.size, power_of_two(depth)), _LEAST_DEPTH)
        constants = map(tl.constexpr, (depth, width, depth_in_rows, tiles.tokens, tile_depth, tiles.width))
        linear = Linear(strided(x), strided(weight), strided(out), scales, strided(out_scale), tokens, *constants)
        grid = ceil_div(tokens, tiles.tokens) * ceil_div(width, tiles.width), weight.shape.head
        self._launches.append(Launch(self._gpu, linear_kernel, grid, linear, warps=tiles.warps, stages=tiles.stages))

    def _finish(self, latent_source: View, k_source: View, q_source: View) -> None:
        problem, gpu = self._problem, self._gpu
        latent = Latent(
            *(strided(latent_source), strided(problem.kv_norm.weight), strided(problem.kv_norm.bias)),
            problem.eps,
            strided(problem.latent_scale),
            coded(problem.latent_cache, gpu),
            tl.constexpr(power_of_two(problem.latent_cache.channels)),
        )
        heads, channels = problem.q_rope.shape.head, problem.q_rope.channels
        tile = power_of_two(channels)
        rotary = Rotary(
            *map(
                strided, (k_source, q_source, *(problem.rotation or (None, None)), problem.rope_cache, problem.q_rope)
            ),
            *map(tl.constexpr, (heads, channels, min(power_of_two(heads), max(gpu.tiles.elements // tile, 1)), tile)),
        )
        slots = Slots(strided(problem.slots), problem.capacity, tl.constexpr(max(problem.latent_cache.shape.token, 1)))
        self._launches.append(Launch(gpu, finish_kernel, (problem.tokens,), latent, rotary, slots, warps=4))


def _grid(view: View | None) -> Any:
    return view and Grid(view.name, view.element, (view.strides.token, view.strides.channel))
