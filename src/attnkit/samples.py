"""Seeded sample arguments for the operators, which the self-test and the benchmark share.

Sequences start out packed, as (tokens, heads, channels), and the helpers here arrange them as callers hold them: with
heads first, in a paged cache, or quantised. `MlaSizes` makes the arguments of `mla_preprocess`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkit.backends.reference.elements import from_element
from attnkit.ops.quantisation import ScaleMode
from attnkit.problem.view import GROUP_CHANNELS, Element

DRAWS = 1_000_003
"""How many random numbers a large tensor repeats. Drawing them all would be slow; a prime keeps tokens distinct."""
INT8_MAX = 127
_FLOAT8_NAN = 0x7F
_MLA_PAGE_SIZE = 128
_INT8_SPREAD = 32  # of normal numbers that are scaled to fit int8


def repeated(draws: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor of this shape, filled by repeating the draws."""
    size = math.prod(shape)
    return draws.repeat(-(-size // len(draws)))[:size].view(*shape)


def spaced(rows: int, most: int) -> list[int]:
    """Return at most `most` evenly spaced indices, from the first row to the last."""
    return torch.linspace(0, rows - 1, min(rows, most)).round().int().tolist()


def distance(result: Tensor, exact: Tensor) -> float:
    """Return the relative L2 distance of a result from the exact one."""
    return ((result - exact).norm() / exact.norm()).item()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def int32(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths: Sequence[int]) -> Tensor:
    """Return the cumulative lengths (`cu_seqlens`) of packed sequences, beginning with 0."""
    return int32([0, *accumulate(lengths)])


def heads_first(tensor: Tensor) -> Tensor:
    """Copy (outer, tokens, heads, channels) to a contiguous (outer, heads, tokens, channels)."""
    return tensor.transpose(1, 2).contiguous()


def moved(tensors: Any, device: torch.device) -> Any:
    """Copy the tensors to a device, at any depth in tuples, lists and dictionaries."""
    if isinstance(tensors, dict):
        return {name: moved(item, device) for name, item in tensors.items()}
    if isinstance(tensors, (list, tuple)):
        return getattr(tensors, "_make", type(tensors))([moved(item, device) for item in tensors])
    return tensors.to(device, copy=True) if isinstance(tensors, Tensor) else tensors


class ShuffledPages(NamedTuple):
    """The places of some sequences in a paged cache whose pages are handed out in random order."""

    size: int
    total: int
    of_sequence: tuple[Tensor, ...]
    slots: Tensor
    """Each token's slot, which is page * size + offset."""

    @classmethod
    def allocate(cls, lengths: Sequence[int], size: int) -> "ShuffledPages":
        counts = [-(-length // size) for length in lengths]
        owned = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).split(counts)
        slots = [(pages[:, None] * size + torch.arange(size)).flatten() for pages in owned]
        return cls(size, sum(counts), owned, torch.cat([s[:n] for s, n in zip(slots, lengths, strict=True)]))

    @property
    def table(self) -> Tensor:
        return pad_sequence(list(self.of_sequence), batch_first=True).int()

    def cache(self, tokens: Tensor) -> Tensor:
        """Return a cache of (pages, page size, heads, channels) that holds these packed tokens."""
        slots = tokens.new_zeros(self.total * self.size, *tokens.shape[1:])
        return slots.index_copy_(0, self.slots.to(tokens.device), tokens).unflatten(0, (self.total, self.size))


class QuantisedSample(NamedTuple):
    """Quantised keys or values and their scales, both packed as (tokens, heads, ...)."""

    raw: Tensor
    """The quantised values as bytes, which PyTorch can index and copy whatever their type."""
    scales: Tensor


class CacheFormat(NamedTuple):
    """A way to quantise a KV cache: the type of its elements, and what shares a scale."""

    name: str
    element: Element
    mode: ScaleMode
    """One of CHANNEL, PAGED_TOKEN_HEAD and TOKEN_GROUP."""

    def bytes_per_head(self, channels: int) -> int:
        """Return the bytes that one head of one token takes, with its scales."""
        scales = {ScaleMode.PAGED_TOKEN_HEAD: 4, ScaleMode.TOKEN_GROUP: channels // GROUP_CHANNELS}.get(self.mode, 0)
        return self._stored_bytes(channels) + scales

    def draw(self, tokens: int, heads: int, channels: int, seed: int) -> QuantisedSample:
        """Draw random quantised values, with scales that take them to about 1."""
        generator = torch.Generator().manual_seed(seed)
        shape = (tokens, heads, self._stored_bytes(channels))
        raw = torch.randint(256, (min(math.prod(shape), DRAWS),), generator=generator, dtype=torch.uint8)
        if self.element is Element.FLOAT8_E4M3FN:
            raw[raw & _FLOAT8_NAN == _FLOAT8_NAN] = 0
        spread = self._values(raw[: len(raw) // 4 * 4]).std().item()
        if self.mode is ScaleMode.TOKEN_GROUP:
            least, groups = 127 - math.ceil(math.log2(spread)), channels // GROUP_CHANNELS
            scales = torch.randint(least, least + 2, (tokens, heads, groups), generator=generator, dtype=torch.uint8)
        else:
            varying = (1, heads, channels) if self.mode is ScaleMode.CHANNEL else (tokens, heads, 1)
            scales = ((0.5 + torch.rand(varying, generator=generator)) / spread).expand(tokens, -1, -1)
        return QuantisedSample(repeated(raw, shape), scales)

    def dequantise(self, raw: Tensor, scales: Tensor) -> Tensor:
        """Return the numbers that a sample stands for, in float64."""
        if self.mode is ScaleMode.TOKEN_GROUP:
            scales = from_element(scales, Element.E8M0, torch.float64).repeat_interleave(GROUP_CHANNELS, -1)
        return self._values(raw) * scales

    def scale_arguments(
        self, side: str, scales: Tensor, lengths: Sequence[int], pages: ShuffledPages
    ) -> dict[str, Any]:
        """Return the arguments of `flash_attn` that give the scales of one side, "k" or "v"."""
        if self.mode is ScaleMode.CHANNEL:
            scale = scales[0]
        elif self.mode is ScaleMode.PAGED_TOKEN_HEAD:
            scale = heads_first(pages.cache(scales))[..., 0]
        else:
            scale = heads_first(pad_sequence(list(scales.split(list(lengths))), batch_first=True))[None]
        return {f"{side}_scale": scale, f"{side}_quant_mode": int(self.mode)}

    def _stored_bytes(self, channels: int) -> int:
        return channels * self.element.size // self.element.per_item

    def _values(self, raw: Tensor) -> Tensor:
        return from_element(raw.view(self.element.dtype), self.element, torch.float64)


INT8_BY_CHANNEL = CacheFormat("int8 per channel", Element.INT8, ScaleMode.CHANNEL)
INT8_BY_TOKEN = CacheFormat("int8 per token and head", Element.INT8, ScaleMode.PAGED_TOKEN_HEAD)
FLOAT8 = CacheFormat("fp8 per channel", Element.FLOAT8_E4M3FN, ScaleMode.CHANNEL)
FLOAT8_BY_TOKEN = CacheFormat("fp8 per token and head", Element.FLOAT8_E4M3FN, ScaleMode.PAGED_TOKEN_HEAD)
INT4 = CacheFormat("int4 per token and head", Element.INT4, ScaleMode.PAGED_TOKEN_HEAD)
FLOAT4 = CacheFormat("fp4 per 32 channels", Element.FLOAT4, ScaleMode.TOKEN_GROUP)
FORMATS = (INT8_BY_CHANNEL, INT8_BY_TOKEN, FLOAT8, FLOAT8_BY_TOKEN, INT4, FLOAT4)


@dataclass(frozen=True)
class MlaSizes:
    """The sizes of a multi-head latent attention (MLA) layer. The defaults are DeepSeek-V3's."""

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
        """Return random arguments for `mla_preprocess`, scaled so that every activation is of the order of 1.

        The cache mode is "split", and token t has slot t. `quant_mode` must be one that needs no static scales.
        """
        generator = torch.Generator().manual_seed(0)
        normal, uniform = (partial(draw, generator=generator) for draw in (torch.randn, torch.rand))
        call: dict[str, Any] = {"x": normal(tokens, self.hidden).to(dtype), "quant_mode": quant_mode}
        for name, shape in self.matrices.items():
            draws, gain = normal(min(math.prod(shape), DRAWS)), shape[1] ** -0.5
            if name == "w_uk" or quant_mode == "none":
                call[name] = repeated((draws * gain).to(dtype), shape)
            else:
                call[name] = repeated((draws * _INT8_SPREAD).round().clamp(-INT8_MAX, INT8_MAX).to(torch.int8), shape)
                call[f"{name.removeprefix('w_')}_descale"] = (uniform(shape[0]) + 0.5) * gain / _INT8_SPREAD
        for name, width in (("input", self.hidden), ("q", self.rank), ("kv", self.latent)):
            call[f"{name}_norm_weight"] = (uniform(width) / 2 + 0.75).to(dtype)
        angles = (uniform(tokens, self.rotary // 2) * math.tau).repeat(1, 2)
        call |= {"cos": angles.cos(), "sin": angles.sin(), "slot_mapping": torch.arange(tokens)}
        cache = partial(torch.zeros, -(-tokens // _MLA_PAGE_SIZE), _MLA_PAGE_SIZE, 1, dtype=dtype)
        return call | {"kv_cache": cache(self.latent), "rope_cache": cache(self.rotary)}
