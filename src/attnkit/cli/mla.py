"""Random arguments for `mla_preprocess`, scaled so that every activation is of the order of 1."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from attnkit.cli.tensors import DRAWS, repeated

_PAGE_SIZE = 128
_CODE_SPREAD = 32  # of normal numbers that are scaled to fit int8


@dataclass(frozen=True)
class MlaSizes:
    """DeepSeek-V3's, by default."""

    hidden: int = 7168
    heads: int = 128
    rank: int = 1536
    nope: int = 128
    latent: int = 512
    rotary: int = 64

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        return {
            "w_down": (self.latent + self.rotary + self.rank, self.hidden),
            "w_uq": (self.heads * (self.nope + self.rotary), self.rank),
            "w_uk": (self.heads, self.nope, self.latent),
        }

    def arguments(self, tokens: int, dtype: torch.dtype, quant_mode: str) -> dict[str, Any]:
        """For cache mode "split", and a quant mode that needs no static scales. Token t has slot t."""
        generator = torch.Generator().manual_seed(0)
        normal, uniform = (partial(draw, generator=generator) for draw in (torch.randn, torch.rand))
        call: dict[str, Any] = {"x": normal(tokens, self.hidden).to(dtype), "quant_mode": quant_mode}
        for name, shape in self.matrices.items():
            draws, gain = normal(min(math.prod(shape), DRAWS)), shape[1] ** -0.5
            if name == "w_uk" or quant_mode == "none":
                call[name] = repeated((draws * gain).to(dtype), shape)
            else:
                call[name] = repeated((draws * _CODE_SPREAD).round().clamp(-127, 127).to(torch.int8), shape)
                call[f"{name.removeprefix('w_')}_descale"] = (uniform(shape[0]) + 0.5) * gain / _CODE_SPREAD
        for name, width in (("input", self.hidden), ("q", self.rank), ("kv", self.latent)):
            call[f"{name}_norm_weight"] = (uniform(width) / 2 + 0.75).to(dtype)
        angles = (uniform(tokens, self.rotary // 2) * math.tau).repeat(1, 2)
        call |= {"cos": angles.cos(), "sin": angles.sin(), "slot_mapping": torch.arange(tokens)}
        cache = partial(torch.zeros, -(-tokens // _PAGE_SIZE), _PAGE_SIZE, 1, dtype=dtype)
        return call | {"kv_cache": cache(self.latent), "rope_cache": cache(self.rotary)}
