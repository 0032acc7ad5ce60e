"""The MLA workloads: `mla_preprocess`, and a decode step of a whole DeepSeek-V2 attention layer.

No peer has `mla_preprocess`, so peers are timed on its three GEMMs alone. The layer needs transformers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from attnkit.bench.workloads import Forms, TimedCall
from attnkit.samples import INT8_MAX, MlaSizes, spaced

_DTYPE = torch.bfloat16
_EPS = 1e-6
_V2_LITE = MlaSizes(hidden=2048, heads=16, rank=0)
_SAMPLED_TOKENS = 4

Gemm = Callable[[Tensor, Tensor, Tensor], TimedCall]
"""A peer's GEMM, which takes activations, int8 weights and their descales, and returns a call that multiplies them."""


class Preprocessed(NamedTuple):
    q_nope: Tensor
    q_rope: Tensor
    latent: Tensor


@dataclass(frozen=True)
class MlaPreprocessWorkload:
    """`mla_preprocess` in bfloat16, with int8 projections whose inputs have a symmetric scale for each token."""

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
        """Return the sample with activations that are neither rounded nor quantised."""
        return _sample(self, quantised=False)

    def rounded(self, exact: Tensor) -> Tensor:
        return _sample(self, quantised=True)


@cache
def _sample(work: MlaPreprocessWorkload, quantised: bool) -> Tensor:
    def gemm(v: Tensor, weight: Tensor, descale: Tensor) -> TimedCall:
        v = torch.mul(*quantise_per_token(v)) if quantised else v
        acc = torch.cat([v.double() @ rows.double().T for rows in weight.split(256)], 1) * descale
        return TimedCall(lambda: acc)

    tokens, inputs = spaced(work.tokens, _SAMPLED_TOKENS), work.inputs()
    call = gemms_alone(gemm, torch.float64, inputs | {name: inputs[name][tokens] for name in ("x", "cos", "sin")})
    return replace(work, tokens=len(tokens)).sample(call.result(call.run()))


def quantise_per_token(v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of v rounded to int8's range, still as floats, and the scale of each."""
    scale = v.abs().amax(-1, keepdim=True) / INT8_MAX
    return (v / scale).round(), scale


def gemms_alone(gemm: Gemm, absorbed_in: torch.dtype, inputs: dict[str, Any]) -> TimedCall:
    """Return a call that times only the three GEMMs. The norms run beforehand, and the rotation afterwards."""
    latent, rotary, (heads, nope, _) = len(inputs["kv_norm_weight"]), inputs["cos"].shape[1], inputs["w_uk"].shape

    def norm(v: Tensor, name: str) -> Tensor:
        return rms_norm(v.float(), v.shape[-1:], inputs[f"{name}_norm_weight"].float(), _EPS)

    down = gemm(norm(inputs["x"], "input"), inputs["w_down"], inputs["down_descale"])
    up = gemm(norm(down.result(down.run())[:, latent + rotary :], "q"), inputs["w_uq"], inputs["uq_descale"])
    u = up.result(up.run()).unflatten(1, (heads, -1))[..., :nope].transpose(0, 1).to(absorbed_in).contiguous()
    w_uk = inputs["w_uk"].to(absorbed_in)

    def result(outputs: tuple[Any, Any, Tensor]) -> Preprocessed:
        low, high = up.result(outputs[1]).unflatten(1, (heads, -1))[..., nope:].chunk(2, -1)
        cos, sin = inputs["cos"][:, None], inputs["sin"][:, None]
        q_rope = torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin
        return Preprocessed(outputs[2].transpose(0, 1), q_rope, norm(down.result(outputs[0])[:, :latent], "kv"))

    return TimedCall(lambda: (down.run(), up.run(), torch.bmm(u, w_uk)), result)


def quick_dtypes(work: MlaPreprocessWorkload) -> dict[str, torch.dtype]:
    """Return the dtypes for a peer's float GEMMs. Emulated bfloat16 is quick only for one token."""
    native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return {"float32": torch.float32} | ({"bfloat16": _DTYPE} if native or work.tokens == 1 else {})


def gemm_forms(work: MlaPreprocessWorkload, name: str, gemm: Gemm) -> Forms:
    """Return the forms of a peer's int8 GEMM, one for each dtype in which `w_uk` may be multiplied."""
    dtypes = quick_dtypes(work)
    return {f"{name}, w_uk in {kind}": partial(gemms_alone, gemm, dtypes[kind]) for kind in dtypes}


class LayerInputs(NamedTuple):
    attention: Any
    x: Tensor
    angles: Tensor
    latents: Tensor
    rotary_keys: Tensor
    """This and `latents` belong to the earlier tokens, and are laid out as transformers caches them."""


@dataclass(frozen=True)
class MlaLayerWorkload:
    """A layer's decode step in float32, without query compression. Values are as wide as a query's `nope` part."""

    keys: int
    sizes: MlaSizes = _V2_LITE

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
        options: dict[str, Any] = {"kv_lora_rank": s.latent, "q_lora_rank": None, "attn_implementation": "sdpa"}
        options |= {"qk_nope_head_dim": s.nope, "v_head_dim": s.nope, "qk_rope_head_dim": s.rotary}
        config = v2.DeepseekV2Config(hidden_size=s.hidden, num_attention_heads=s.heads, **options)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            attention, x = v2.DeepseekV2Attention(config, 0).eval(), torch.randn(1, 1, s.hidden)
            past = [torch.randn(1, 1, self.keys - 1, width) for width in (s.latent, s.rotary)]
        angles = v2.DeepseekV2RotaryEmbedding(config)(x, torch.tensor([[self.keys - 1]]))
        return LayerInputs(attention, x, angles, *past)

    def sample(self, result: Tensor) -> Tensor:
        return result.flatten().double()

    def exact_sample(self) -> Tensor:
        return _stock_sample(self, torch.float64)

    def rounded(self, exact: Tensor) -> Tensor:
        """Return transformers' own float32 result, since no layer comes within one rounding of the exact one."""
        return _stock_sample(self, torch.float32)


@cache
def _stock_sample(work: MlaLayerWorkload, dtype: torch.dtype) -> Tensor:
    attention, x, angles, *past = work.inputs()
    inputs = LayerInputs(attention.to(dtype), x.to(dtype), angles, *(t.to(dtype) for t in past))
    return work.sample(stock_step(inputs).run())


def stock_step(inputs: LayerInputs) -> TimedCall:
    """Return a decode step of transformers' own layer, which leaves its cache as it found it."""
    from transformers import DynamicCache

    past = DynamicCache()
    past.update(inputs.latents, inputs.rotary_keys, 0)

    @torch.no_grad()
    def run() -> Tensor:
        out, _ = inputs.attention(inputs.x, None, past, inputs.angles)
        past.crop(-1)
        return out

    return TimedCall(run)
