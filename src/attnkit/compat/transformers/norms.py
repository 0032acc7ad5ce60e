"""transformers' norms on the fused kernels, each with the stock result's dtype and roundings, and how to tell them.

Names mislead: Qwen3-Next's RMSNorm is Gemma's, and Gemma 4's is not. But models copy their norms from each other word
for word, so a class is known by having the code of one in a table. A probe then confirms it.
"""

import copy
import dis
import math
from abc import abstractmethod
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from attnkit.backends import backend
from attnkit.compat.modules.mixins import Mixin, mix_in
from attnkit.compat.transformers.fallback import REFUSALS, why_not_for
from attnkit.ops.norm import layer_norm, rms_norm


class FusedNorm(Mixin):
    """A mixin for a stock norm, which has the attributes that its formula reads and serves what the kernels cannot."""

    weight: Tensor
    variance_epsilon: float
    normalized_shape: tuple[int, ...]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = args or kwargs.values()  # each stock class has its own name for it
        if why_not_for(x) is None:
            try:
                return self.fused(x)
            except REFUSALS:
                pass
        return super().forward(x)  # type: ignore[misc]

    @abstractmethod
    def fused(self, x: Tensor) -> Tensor: ...


class LlamaNorm(FusedNorm):
    """Llama's norm rounds to the input's dtype before the weight, which then promotes the result."""

    def fused(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != x.dtype:
            return weight * rms_norm(x, eps=self.variance_epsilon)
        rounds = weight.dtype != torch.float32  # without the option, a leaner kernel runs
        return rms_norm(x, weight, eps=self.variance_epsilon, cast_before_weight=rounds)


class T5Norm(LlamaNorm):
    """T5's norm rounds to the weight's dtype before it applies the weight."""

    def fused(self, x: Tensor) -> Tensor:
        if self.weight.dtype != x.dtype:
            return self.weight * rms_norm(x.float(), eps=self.variance_epsilon).to(self.weight.dtype)
        return super().fused(x)


class GemmaNorm(FusedNorm):
    eps: float

    def fused(self, x: Tensor) -> Tensor:
        return rms_norm(x, _for(x, self.weight), eps=self.eps, gemma=True)


class PlainNorm(FusedNorm):
    """An RMSNorm that rounds only its result, and may have no weight."""

    def fused(self, x: Tensor) -> Tensor:
        return rms_norm(x, _for(x, getattr(self, "weight", None)), eps=self.variance_epsilon)


class CohereNorm(FusedNorm):
    """A LayerNorm without a bias, whose weight may have a row for each head."""

    def fused(self, x: Tensor) -> Tensor:
        return layer_norm(x, _for(x, self.weight), eps=self.variance_epsilon)


class OlmoNorm(FusedNorm):
    """A LayerNorm without parameters."""

    def fused(self, x: Tensor) -> Tensor:
        return layer_norm(x, eps=1e-5, begin_norm_axis=-len(self.normalized_shape))


class TorchNorm(FusedNorm):
    """`torch.nn.RMSNorm`, which on a CPU is several operations."""

    eps: float | None

    def fused(self, x: Tensor) -> Tensor:
        eps = self.eps if self.eps is not None else torch.finfo(torch.float32).eps
        return rms_norm(x, _for(x, self.weight), eps=eps, begin_norm_axis=-len(self.normalized_shape))


def _for(x: Tensor, weight: Tensor | None) -> Tensor | None:
    """The kernels take a weight in x's dtype or in float32."""
    return weight if weight is None or weight.dtype in (x.dtype, torch.float32) else weight.float()


_ORIGINALS = {
    "llama.LlamaRMSNorm": LlamaNorm,
    "llama4.Llama4TextRMSNorm": LlamaNorm,
    "t5.T5LayerNorm": T5Norm,
    "gemma.GemmaRMSNorm": GemmaNorm,
    "olmo2.Olmo2RMSNorm": PlainNorm,
    "helium.HeliumRMSNorm": PlainNorm,
    "gemma3n.Gemma3nRMSNorm": PlainNorm,
    "llama4.Llama4TextWeightlessRMSNorm": PlainNorm,
    "cohere.CohereLayerNorm": CohereNorm,
    "olmo.OlmoLayerNorm": OlmoNorm,
}
_PROBE_ELEMENTS = 4096
_PROBE_MISMATCHES = 0.02  # the share of results that may differ; rounding in the wrong place changes a quarter


def is_norm(module: Module) -> bool:
    return "Norm" in type(module).__name__ and next(module.children(), None) is None


def mixin_of(module: Module) -> type[FusedNorm] | str:
    """The mixin that computes what `module` does, or why there is none."""
    norm: type = type(module)
    if norm is torch.nn.LayerNorm:
        return "PyTorch's is fused already"
    if "forward" in vars(module):
        return "its forward was replaced"
    if (mixin := _mixin_for(norm)) is None:
        return "no fused equivalent"
    return mixin if _agrees(module, mixin) else "the fused norm failed the probe"


@cache
def _mixin_for(norm: type) -> type[FusedNorm] | None:
    if norm is torch.nn.RMSNorm:
        return TorchNorm
    for path, mixin in _ORIGINALS.items():
        family, name = path.split(".")
        original = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name, None)
        if original is not None and _instructions(original) == _instructions(norm):
            return mixin
    return None


@cache
def _instructions(norm: type) -> list[tuple[str, Any]]:
    """Return the bytecode of the norm's methods, which docstrings, annotations and layout do not change."""
    codes = (getattr(getattr(norm, name, None), "__code__", None) for name in ("forward", "_norm"))
    return [(op.opname, op.argval) for code in codes if code for op in dis.get_instructions(code) if op.opname != "NOP"]


@torch.no_grad()
def _agrees(module: Module, mixin: type[FusedNorm]) -> bool:
    """Compare the two on a random weight, as the real one may be all ones, and in bfloat16, which shows roundings."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Any:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.bfloat16)

    stand_in: Any = copy.copy(module)
    stand_in._parameters, stand_in._buffers = dict.fromkeys(module._parameters), dict.fromkeys(module._buffers)
    row = getattr(module, "normalized_shape", (64,))
    if (weight := getattr(module, "weight", None)) is not None:
        row = weight.shape
        vars(stand_in)["weight"] = random(*row)
    x = random(2 + _PROBE_ELEMENTS // math.prod(row), *row)
    x[::2] /= 1024  # so that epsilon counts
    wanted = stand_in.forward(x)
    mix_in(stand_in, mixin)
    try:
        with backend("reference"):  # which compiles nothing
            got = stand_in.fused(x)
    except ValueError:  # an epsilon of 0, say
        return False
    return (got != wanted).float().mean().item() <= _PROBE_MISMATCHES
