"""A decode step of a whole DeepSeek-V2 attention layer as a workload. It needs transformers."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.cli.bench.workload import Call
from attnkit.cli.mla import MlaSizes

_V2_LITE = MlaSizes(hidden=2048, heads=16, rank=0)


class LayerInputs(NamedTuple):
    attention: Any
    x: Tensor
    angles: Tensor
    latents: Tensor
    rotary_keys: Tensor
    """Those of the earlier tokens, as transformers caches them."""


def stock_step(inputs: LayerInputs) -> Call:
    from transformers import DynamicCache

    past = DynamicCache()
    past.update(inputs.latents, inputs.rotary_keys, 0)

    @torch.no_grad()
    def run() -> Tensor:
        out, _ = inputs.attention(inputs.x, None, past, inputs.angles)
        past.crop(-1)
        return out

    return Call(run, lambda out: out)


@dataclass(frozen=True)
class MlaLayer:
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
def _stock_sample(work: MlaLayer, dtype: torch.dtype) -> Tensor:
    attention, x, angles, *past = work.inputs()
    return work.sample(
        stock_step(LayerInputs(attention.to(dtype), x.to(dtype), angles, *(t.to(dtype) for t in past))).run()
    )
