"""Which formula a norm of transformers computes.

Names mislead: Qwen3-Next's RMSNorm is Gemma's, and Gemma 4's is not. But models copy their norms from each other word
for word, so a class is known by having the code of one in the table. A probe then confirms it.
"""

import copy
import dis
import math
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch.nn import Module

from attnkit.backends import backend
from attnkit.compat.transformers.mixins import mix_in
from attnkit.compat.transformers.norms import (
    CohereNorm,
    GemmaNorm,
    LlamaNorm,
    Norm,
    OlmoNorm,
    PlainNorm,
    T5Norm,
    TorchNorm,
)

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


def formula(module: Module) -> type[Norm] | str:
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
def _mixin_for(norm: type) -> type[Norm] | None:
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
    """Those of its methods, which docstrings, annotations and layout do not change."""
    codes = (getattr(getattr(norm, name, None), "__code__", None) for name in ("forward", "_norm"))
    return [(op.opname, op.argval) for code in codes if code for op in dis.get_instructions(code) if op.opname != "NOP"]


@torch.no_grad()
def _agrees(module: Module, mixin: type[Norm]) -> bool:
    """On a stand-in with a random weight, as the real one may be all ones. bfloat16 shows where each rounds."""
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
