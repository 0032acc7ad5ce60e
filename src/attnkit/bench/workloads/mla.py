"""MLA preprocessing as a workload. No peer has the operator, so peers are timed on its three products alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from attnkit.bench.workloads import Forms, TimedCall
from attnkit.bench.workloads.norm import INT8_MAX
from attnkit.samples import MlaSizes, spaced

_DTYPE = torch.bfloat16
_EPS = 1e-6
_SAMPLED_TOKENS = 4

Gemm = Callable[[Tensor, Tensor, Tensor], TimedCall]
"""From activations, int8 weights and their descales to a call whose result is the product of the three."""


class Preprocessed(NamedTuple):
    q_nope: Tensor
    q_rope: Tensor
    latent: Tensor


@dataclass(frozen=True)
class MlaPreprocessWorkload:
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
def _sample(work: MlaPreprocessWorkload, quantised: bool) -> Tensor:
    def product(v: Tensor, weight: Tensor, descale: Tensor) -> TimedCall:
        v = torch.mul(*quantise_per_token(v)) if quantised else v
        sums = torch.cat([v.double() @ rows.double().T for rows in weight.split(256)], 1) * descale
        return TimedCall(lambda: sums)

    tokens, inputs = spaced(work.tokens, _SAMPLED_TOKENS), work.inputs()
    call = gemms_alone(product, torch.float64, inputs | {name: inputs[name][tokens] for name in ("x", "cos", "sin")})
    return replace(work, tokens=len(tokens)).sample(call.result(call.run()))


def quantise_per_token(v: Tensor) -> tuple[Tensor, Tensor]:
    """And their scales."""
    scale = v.abs().amax(-1, keepdim=True) / INT8_MAX
    return (v / scale).round(), scale


def gemms_alone(product: Gemm, absorbed_in: torch.dtype, inputs: dict[str, Any]) -> TimedCall:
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

    return TimedCall(lambda: (down.run(), up.run(), torch.bmm(u, w_uk)), result)


def quick_dtypes(work: MlaPreprocessWorkload) -> dict[str, torch.dtype]:
    """For a peer's float products. Without instructions for it, bfloat16 is quick only for one token."""
    native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return {"float32": torch.float32} | ({"bfloat16": _DTYPE} if native or work.tokens == 1 else {})


def gemm_forms(work: MlaPreprocessWorkload, name: str, product: Gemm) -> Forms:
    dtypes = quick_dtypes(work)
    return {f"{name}, w_uk in {kind}": partial(gemms_alone, product, dtypes[kind]) for kind in dtypes}


_V2_LITE = MlaSizes(hidden=2048, heads=16, rank=0)


class LayerInputs(NamedTuple):
    attention: Any
    x: Tensor
    angles: Tensor
    latents: Tensor
    rotary_keys: Tensor
    """Those of the earlier tokens, as transformers caches them."""


def stock_step(inputs: LayerInputs) -> TimedCall:
    from transformers import DynamicCache

    past = DynamicCache()
    past.update(inputs.latents, inputs.rotary_keys, 0)

    @torch.no_grad()
    def run() -> Tensor:
        out, _ = inputs.attention(inputs.x, None, past, inputs.angles)
        past.crop(-1)
        return out

    return TimedCall(run)


@dataclass(frozen=True)
class MlaLayerWorkload:
    """In float32, without query compression. Values are as wide as the queries' plain part."""

    keys: int
    sizes: MlaSizes = field(default=_V2_LITE)

    family = "mla_layer"
    arithmetic_dtype = torch.float32
    written_bytes = 0
    in_place = False

    @property
    def description(self) -> str:
        return f"MLA layer decode, float32, {self.keys} keys"

    @property
    def flops(self) -> int:
        return 2 * (self._weights + self.keys * self.sizes.heads * (2 * self.sizes.latent + self.sizes.rotary))

    @property
    def streamed_bytes(self) -> int:
        return (self._weights + self.keys * (self.sizes.latent + self.sizes.rotary)) * torch.float32.itemsize

    @property
    def _weights(self) -> int:
        s = self.sizes
        return s.hidden * (s.latent + s.rotary + s.heads * (2 * s.nope + s.rotary)) + 2 * s.heads * s.nope * s.latent

    def inputs(self) -> LayerInputs:
        from transformers.models.deepseek_v2 import modeling_deepseek_v2 as v2

        s = self.sizes
        widths = {
            "kv_lora_rank": s.latent,
            "qk_nope_head_dim": s.nope,
            "v_head_dim": s.nope,
            "qk_rope_head_dim": s.rotary,
        }
        options: dict[str, Any] = widths | {"q_lora_rank": None, "attn_implementation": "sdpa"}
        config = v2.DeepseekV2Config(hidden_size=s.hidden, num_attention_heads=s.heads, **options)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            attention, x = v2.DeepseekV2Attention(config, 0).eval(), torch.randn(1, 1, s.hidden)
            past = [torch.randn(1, 1, self.keys - 1, width) for width in (s.latent, s.rotary)]
        return LayerInputs(
            attention, x, v2.DeepseekV2RotaryEmbedding(config)(x, torch.tensor([[self.keys - 1]])), *past
        )

    def sample(self, result: Tensor) -> Tensor:
        return result.flatten().double()

    def exact_sample(self) -> Tensor:
        return _stock_sample(self, torch.float64)

    def rounded(self, exact: Tensor) -> Tensor:
        """No layer comes near one rounding, so transformers' own result is the measure."""
        return _stock_sample(self, torch.float32)


@cache
def _stock_sample(work: MlaLayerWorkload, dtype: torch.dtype) -> Tensor:
    attention, x, angles, *past = work.inputs()
    return work.sample(
        stock_step(LayerInputs(attention.to(dtype), x.to(dtype), angles, *(t.to(dtype) for t in past))).run()
    )
