"""MLA preprocessing as a workload. No peer has the operator, so peers are timed on its three products alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from attnkit.cli.bench.norm import LARGEST_CODE
from attnkit.cli.bench.workload import Call, Forms
from attnkit.cli.mla import MlaSizes
from attnkit.cli.tensors import spaced

_DTYPE = torch.bfloat16
_EPS = 1e-6
_SAMPLED_TOKENS = 4

Product = Callable[[Tensor, Tensor, Tensor], Call]
"""From activations, int8 weights and their descales to a call whose result is the product of the three."""


class Preprocessed(NamedTuple):
    q_nope: Tensor
    q_rope: Tensor
    latent: Tensor


def token_codes(v: Tensor) -> tuple[Tensor, Tensor]:
    """And their scales."""
    scale = v.abs().amax(-1, keepdim=True) / LARGEST_CODE
    return (v / scale).round(), scale


def products_alone(product: Product, absorbed_in: torch.dtype, inputs: dict[str, Any]) -> Call:
    """What lies between the products is done beforehand, and what follows them afterwards."""
    latent, rotary, (heads, nope, _) = len(inputs["kv_norm_weight"]), inputs["cos"].shape[1], inputs["w_uk"].shape

    def norm(v: Tensor, name: str) -> Tensor:
        return rms_norm(v.float(), v.shape[-1:], inputs[f"{name}_norm_weight"].float(), _EPS)

    down = product(norm(inputs["x"], "input"), inputs["w_down"], inputs["down_descale"])
    up = product(norm(down.result(down.run())[:, latent + rotary :], "q"), inputs["w_uq"], inputs["uq_descale"])
    u = up.result(up.run()).unflatten(1, (heads, -1))[..., :nope].transpose(0, 1).to(absorbed_in).contiguous()
    w_uk = inputs["w_uk"].to(absorbed_in)

    def result(products: tuple[Any, Any, Tensor]) -> Preprocessed:
        low, high = up.result(products[1]).unflatten(1, (heads, -1))[..., nope:].chunk(2, -1)
        q_rope = (
            torch.cat([low, high], -1) * inputs["cos"][:, None] + torch.cat([-high, low], -1) * inputs["sin"][:, None]
        )
        return Preprocessed(products[2].transpose(0, 1), q_rope, norm(down.result(products[0])[:, :latent], "kv"))

    return Call(lambda: (down.run(), up.run(), torch.bmm(u, w_uk)), result)


def quick_dtypes(work: "MlaPreprocess") -> dict[str, torch.dtype]:
    """For a peer's float products. Without instructions for it, bfloat16 is quick only for one token."""
    native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return {"float32": torch.float32} | ({"bfloat16": _DTYPE} if native or work.tokens == 1 else {})


def product_forms(work: "MlaPreprocess", name: str, product: Product) -> Forms:
    dtypes = quick_dtypes(work)
    return {f"{name}, w_uk in {kind}": partial(products_alone, product, dtypes[kind]) for kind in dtypes}


@dataclass(frozen=True)
class MlaPreprocess:
    """In bfloat16, with int8 projections whose inputs have a symmetric scale for each token."""

    tokens: int
    sizes: MlaSizes = field(default_factory=MlaSizes)

    family = "mla_preprocess"
    arithmetic_dtype = torch.int8
    written_bytes = 0  # beside the weights, or the arithmetic, they do not count
    in_place = False

    @property
    def description(self) -> str:
        return f"MLA preprocessing, int8, {self.tokens} token{'s' * (self.tokens > 1)}"

    @property
    def flops(self) -> int:
        return 2 * self.tokens * sum(map(math.prod, self.sizes.matrices.values()))

    @property
    def streamed_bytes(self) -> int:
        down, up, absorbed = map(math.prod, self.sizes.matrices.values())
        return down + up + absorbed * _DTYPE.itemsize

    def inputs(self) -> dict[str, Any]:
        return self.sizes.arguments(self.tokens, _DTYPE, "per_token_symm")

    def sample(self, result: Preprocessed) -> Tensor:
        tokens = spaced(self.tokens, _SAMPLED_TOKENS)
        return torch.cat([part[tokens].flatten(1).double() for part in result], 1)

    def exact_sample(self) -> Tensor:
        """With activations that are neither rounded nor quantised."""
        return _sample(self, quantised=False)

    def rounded(self, exact: Tensor) -> Tensor:
        return _sample(self, quantised=True)


@cache
def _sample(work: MlaPreprocess, quantised: bool) -> Tensor:
    def product(v: Tensor, weight: Tensor, descale: Tensor) -> Call:
        v = torch.mul(*token_codes(v)) if quantised else v
        sums = torch.cat([v.double() @ rows.double().T for rows in weight.split(256)], 1) * descale
        return Call(lambda: sums, lambda same: same)

    tokens, inputs = spaced(work.tokens, _SAMPLED_TOKENS), work.inputs()
    call = products_alone(product, torch.float64, inputs | {name: inputs[name][tokens] for name in ("x", "cos", "sin")})
    return replace(work, tokens=len(tokens)).sample(call.result(call.run()))
