"""The attention calls of the self-test. Sizes are odd, so that every loop has a tail."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkit.cli.quantised import FLOAT4, FLOAT8, INT4, INT8_BY_CHANNEL, INT8_BY_TOKEN, Format, Quantised
from attnkit.cli.tensors import Pages, heads_first, int32, starts

_PAGE_SIZE = 16


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    layout_q: str
    layout_kv: str
    features: tuple[str, ...]
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    queries: tuple[int, ...] = (131, 70)
    keys: tuple[int, ...] = (157, 70)
    cache: Format | None = None
    """How k and v are quantised."""

    @property
    def name(self) -> str:
        dtype, layouts = str(self.dtype).removeprefix("torch."), f"{self.layout_q}/{self.layout_kv}"
        sizes = f"{max(self.queries)}x{max(self.keys)} D{self.head_size}"
        features = (self.cache.name, *self.features) if self.cache else self.features
        return f"{dtype:8}  {layouts:12}  {sizes:12}  {', '.join(features)}".rstrip()

    def tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each (tokens, heads, channels). A quantised cache is given as what it stands for, in float64."""
        normal = _seeded_normal(0)
        q = normal(sum(self.queries), self.heads, self.head_size) * 2
        if self.cache:
            k, v = (self.cache.real(*quantised) for quantised in self._quantised(self.cache))
            return q.to(self.dtype), k, v
        k = normal(sum(self.keys), self.kv_heads, self.head_size)
        v = normal(sum(self.keys), self.kv_heads, self.value_size)
        return q.to(self.dtype), k.to(self.dtype), v.to(self.dtype)

    def stored(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        """The arguments of `flash_attn` that hold these tokens."""
        return {
            "q": _laid_out(q, self.queries, self.layout_q),
            "k": _laid_out(k, self.keys, self.layout_kv),
            "v": _laid_out(v, self.keys, self.layout_kv),
            **_described("q", self.queries, self.layout_q),
            **_described("kv", self.keys, self.layout_kv),
        }

    def quantised(self) -> dict[str, Any]:
        """The arguments that take the place of a k and a v from `tokens`, if the cache is quantised."""
        arguments: dict[str, Any] = {}
        if cache := self.cache:
            pages = Pages.shuffled(self.keys, _PAGE_SIZE)
            for side, (octets, scales) in zip("kv", self._quantised(cache), strict=True):
                arguments[side] = _laid_out(octets, self.keys, self.layout_kv).view(cache.element.dtype)
                arguments |= cache.scale_arguments(side, scales, self.keys, pages)
        return arguments

    def _quantised(self, cache: Format) -> list[Quantised]:
        sizes = self.head_size, self.value_size
        return [cache.drawn(sum(self.keys), self.kv_heads, size, seed) for seed, size in enumerate(sizes, 2)]

    def options(self) -> dict[str, Any]:
        """Its other arguments."""
        normal = _seeded_normal(1)
        pairs = (len(self.queries), self.heads, max(self.queries), max(self.keys))
        features: dict[str, dict[str, Any]] = {
            "causal": {"mask_mode": "causal"},
            "band": {"mask_mode": "band", "win_left": 37, "win_right": 3},
            "sinks": {"sinks": normal(self.heads) + 4},
            "softcap": {"softcap": 3.0},
            "ALiBi": {"alibi_slopes": normal(self.heads).abs() / 16},
            "bias": {"attn_bias": normal(*pairs).to(self.dtype)},
            "mask": {"attn_mask": normal(*pairs) > 0.5},
            "ranges": {"key_ranges": torch.tensor([[[length // 3, length - 5]] for length in self.keys])},
            "invariant": {"batch_invariant": True},
        }
        return {name: value for feature in self.features for name, value in features[feature].items()}


def _seeded_normal(seed: int) -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator().manual_seed(seed))


def _laid_out(tokens: Tensor, lengths: tuple[int, ...], layout: str) -> Tensor:
    if layout == "TND":
        return tokens
    if layout.startswith("PA_"):
        stored = Pages.shuffled(lengths, _PAGE_SIZE).cache(tokens)
    else:
        stored = pad_sequence(tokens.split(lengths), batch_first=True)
    if layout == "PA_NZ":
        return stored.unflatten(-1, (-1, 32 if stored.itemsize == 1 else 16)).movedim(1, 3).contiguous()
    return heads_first(stored) if layout in ("BNSD", "PA_BNBD") else stored


def _described(side: str, lengths: tuple[int, ...], layout: str) -> dict[str, Any]:
    if layout == "TND":
        return {f"layout_{side}": layout, f"cu_seqlens_{side}": starts(lengths)}
    table = {"block_table": Pages.shuffled(lengths, _PAGE_SIZE).table} if layout.startswith("PA_") else {}
    return {f"layout_{side}": layout, f"seqused_{side}": int32(lengths), **table}


_MANY_ROWS = (
    Case(torch.bfloat16, "BSND", "BSND", ("causal",), 8, 2, 128, 128),
    Case(torch.bfloat16, "TND", "PA_BBND", ("band", "sinks"), 6, 2, 72, 72),
    Case(torch.bfloat16, "BNSD", "PA_NZ", ("softcap", "ALiBi"), 2, 1, 192, 128),
    Case(torch.bfloat16, "BSND", "PA_BNBD", ("bias", "mask"), 2, 2, 64, 64),
    Case(torch.float16, "BNSD", "BNSD", (), 3, 3, 80, 80),
    Case(torch.float16, "TND", "PA_BNBD", ("causal", "softcap", "ranges"), 7, 1, 64, 64),
    Case(torch.float32, "TND", "TND", ("causal", "sinks", "invariant"), 4, 2, 96, 96),
    Case(torch.float32, "BSND", "PA_BBND", ("ALiBi", "bias", "mask"), 2, 1, 33, 17),
    Case(torch.bfloat16, "TND", "PA_NZ", ("causal",), 8, 2, 128, 128, cache=INT8_BY_CHANNEL),
    Case(torch.float16, "BSND", "PA_BBND", ("sinks",), 6, 2, 72, 72, cache=INT8_BY_TOKEN),
    Case(torch.bfloat16, "BNSD", "BNSD", ("softcap",), 3, 3, 80, 80, cache=FLOAT8),
    Case(torch.float16, "BSND", "PA_BNBD", ("band",), 4, 2, 72, 40, cache=INT4),
    Case(torch.bfloat16, "BSND", "BSND", ("causal",), 4, 2, 96, 64, cache=FLOAT4),
)
_FEW_ROWS = tuple(replace(case, queries=(1, 1), keys=(2099, 45)) for case in _MANY_ROWS)
_LATENT_DECODE = Case(torch.bfloat16, "BSND", "PA_BBND", (), 64, 1, 576, 512, queries=(1, 1), keys=(301, 45))

CASES = (*_MANY_ROWS, *_FEW_ROWS, _LATENT_DECODE)

_LONG = (700, 300), (900, 300)
LONG_CASES = (
    *(Case(torch.bfloat16, "BSND", "BSND", ("causal",), 4, 2, size, size, *_LONG) for size in (64, 128, 256)),
    Case(torch.float16, "TND", "TND", (), 2, 2, 192, 128, *_LONG),
)
"""For a GPU, whose tiles the others do not fill."""
