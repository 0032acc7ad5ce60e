"""MLA preprocessing as a list of launches, which pass their results on through temporary tensors."""

from collections.abc import Callable
from typing import Any

import torch

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.mla_preprocess.finish import finishing
from attnkit.backends.triton.mla_preprocess.linear import Dequantisation, product
from attnkit.backends.triton.norm.launch import norm_launch
from attnkit.backends.triton.strided import strided
from attnkit.problem import mla_preprocess as mla
from attnkit.problem.norm import Epilogue, Grid, NormProblem, NormShape, Prologue, QuantisedOutput, Scaling, Statistic
from attnkit.problem.view import Operands, Spec, View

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
        whole_rows = up._replace(strides=up.strides._replace(head=0))
        source = self._from(down, latent + rotary) if problem.q_norm else problem.x
        self._layer(source, problem.q_norm or problem.input_norm, problem.up, whole_rows, problem.q_latent)
        self._launches.append(
            product(up, problem.absorbed, problem.q_nope, gpu, out_scale=problem.q_nope_scale, depth_in_rows=True)
        )
        self._launches.append(finishing(problem, down, self._from(down, latent), self._from(up, nope), gpu))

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

    def _layer(
        self, x: View, norm: mla.NormWeights | None, linear: mla.Projection, out: View, normed: View | None
    ) -> None:
        """out = linear(norm(x)). The norm kernel also quantises."""
        scaling = _SCALINGS.get(self._problem.activations)
        if scaling is None:
            if norm and not normed:
                normed = self._temporary(f"{out.name} input", x.element.dtype, 1, x.channels)
            if normed:
                self._normalise(x, norm, normed, None)
            self._launches.append(product(normed or x, linear.weight, out, self._gpu))
            return
        codes, scale, offset = self._temporary(f"{out.name} codes", torch.int8, 1, x.channels), None, None
        if scaling is not Scaling.STATIC:
            scale = self._temporary(f"{out.name} scale", torch.float32, 1, 1)
        if scaling is Scaling.ASYMMETRIC:
            offset = self._temporary(f"{out.name} offset", torch.float32, 1, 1)
        grids = map(_grid, (codes, scale or linear.scale, offset or linear.offset))
        self._normalise(x, norm, normed, QuantisedOutput(scaling, *grids))
        scales = Dequantisation(*map(strided, (linear.descale, linear.bias, scale, offset)))
        self._launches.append(product(codes, linear.weight, out, self._gpu, scales))

    def _normalise(
        self, x: View, norm: mla.NormWeights | None, normed: View | None, codes: QuantisedOutput | None
    ) -> None:
        weight, bias = map(_grid, norm or (None, None))
        shape, statistic = NormShape((x.shape.token,), (x.channels,)), Statistic(False, self._problem.eps)
        epilogue = Epilogue(weight, bias=bias, normed=_grid(normed), quantised=codes)
        step = NormProblem(shape, Prologue(_grid(x)), statistic, epilogue)
        self._launches.append(norm_launch(step, self._gpu, normalises=norm is not None))


def _grid(view: View | None) -> Any:
    return view and Grid(view.name, view.element, (view.strides.token, view.strides.channel))
