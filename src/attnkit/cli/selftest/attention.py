"""The self-test of `flash_attn`. Its sizes are odd, so that every loop has a tail.

A kernel is right by FlashAttention's rule: its largest error against float64 is at most twice that of plain PyTorch in
the same dtype, plus one rounding. The lse is float32 whatever the inputs, so plain PyTorch computes it in float32 too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import attnkit
from attnkit import samples
from attnkit.cli.options import Target, run_on
from attnkit.problem.dropout import kept
from attnkit.samples import CacheFormat, QuantisedSample, ShuffledPages, dtype_name, heads_first, int32, starts

_PAGE_SIZE = 16
_TOPK = 99
_LEAST_COSINE = 0.999


@dataclass(frozen=True)
class AttentionCase:
    """One call of `flash_attn`. `queries` and `keys` hold the length of each sequence."""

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
    cache: CacheFormat | None = None
    """How k and v are quantised."""

    @property
    def name(self) -> str:
        dtype, layouts = dtype_name(self.dtype), f"{self.layout_q}/{self.layout_kv}"
        sizes = f"{max(self.queries)}x{max(self.keys)} D{self.head_size}"
        features = (self.cache.name, *self.features) if self.cache else self.features
        return f"{dtype:8}  {layouts:12}  {sizes:12}  {', '.join(features)}".rstrip()

    def tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return packed q, k and v. A quantised k and v are returned dequantised, in float64."""
        normal = seeded_normal(0)
        q = normal(sum(self.queries), self.heads, self.head_size) * 2
        if self.cache:
            k, v = (self.cache.dequantise(*quantised) for quantised in self._quantised(self.cache))
            return q.to(self.dtype), k, v
        k = normal(sum(self.keys), self.kv_heads, self.head_size)
        v = normal(sum(self.keys), self.kv_heads, self.value_size)
        return q.to(self.dtype), k.to(self.dtype), v.to(self.dtype)

    def stored(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        """Return the arguments of `flash_attn` that hold these tokens in the case's layouts."""
        return {
            "q": laid_out(q, self.queries, self.layout_q),
            "k": laid_out(k, self.keys, self.layout_kv),
            "v": laid_out(v, self.keys, self.layout_kv),
            **_described("q", self.queries, self.layout_q),
            **_described("kv", self.keys, self.layout_kv),
        }

    def quantised(self) -> dict[str, Any]:
        """Return the arguments that replace the k and v of `stored` if the cache is quantised."""
        arguments: dict[str, Any] = {}
        if cache := self.cache:
            pages = ShuffledPages.allocate(self.keys, _PAGE_SIZE)
            for side, (raw, scales) in zip("kv", self._quantised(cache), strict=True):
                arguments[side] = laid_out(raw, self.keys, self.layout_kv).view(cache.element.dtype)
                arguments |= cache.scale_arguments(side, scales, self.keys, pages)
        return arguments

    def _quantised(self, cache: CacheFormat) -> list[QuantisedSample]:
        sizes = self.head_size, self.value_size
        return [cache.draw(sum(self.keys), self.kv_heads, size, seed) for seed, size in enumerate(sizes, 2)]

    def options(self) -> dict[str, Any]:
        """Return the arguments of `flash_attn` that turn the case's features on."""
        normal = seeded_normal(1)
        pairs = (len(self.queries), self.heads, max(self.queries), max(self.keys))
        documents = torch.arange(pairs[2])[:, None] // 50 != torch.arange(pairs[3]) // 60
        features: dict[str, dict[str, Any]] = {
            "causal": {"mask_mode": "causal"},
            "band": {"mask_mode": "band", "win_left": 37, "win_right": 3},
            "sinks": {"sinks": normal(self.heads) + 4},
            "softcap": {"softcap": 3.0},
            "ALiBi": {"alibi_slopes": normal(self.heads).abs() / 16},
            "bias": {"attn_bias": normal(*pairs).to(self.dtype)},
            "mask": {"attn_mask": normal(*pairs) > 0.5},
            "documents": {"attn_mask": documents.expand(pairs)},
            "ranges": {"key_ranges": torch.tensor([[[length // 3, length - 5]] for length in self.keys])},
            "lists": {"key_indices": self._key_lists()},
            "dropout": {"dropout_p": 0.25, "dropout_seed": torch.tensor(2**40 + 1)},
            "int8 precision": {"precision": "int8"},
            "invariant": {"batch_invariant": True},
        }
        return {name: value for feature in self.features for name, value in features[feature].items()}

    def _key_lists(self) -> Tensor:
        """Return for each query, in layout BSND, some keys in a random order. Those of short sequences end early."""
        ranks = seeded_normal(5)(len(self.keys), max(self.queries), 1, max(self.keys))
        best = ranks.where(torch.arange(max(self.keys)) < int32(self.keys).view(-1, 1, 1, 1), -math.inf).topk(_TOPK)
        return best.indices.int().where(best.values.isfinite(), -1)

    def share_of_allowed_error(self, target: Target) -> float:
        """Return the worse of the errors of `out` and `lse`, as a share of what the rule allows."""
        (q, k, v), options = self.tokens(), self.options()
        arguments = self.stored(q, k, v) | options
        results = run_on(target, attnkit.flash_attn, arguments | self.quantised() | {"return_softmax_lse": True})
        with attnkit.backend("reference"):  # it rounds to the inputs' dtype, so they are upcast, and not quantised
            upcast = {name: arguments[name].float() for name in "qkv"}
            exact = attnkit.flash_attn(**arguments | upcast, return_softmax_lse=True)
        if "precision" in options:
            cosine = torch.cosine_similarity(results[0].double().flatten(), exact[0].double().flatten(), dim=0)
            return (1 - cosine.item()) / (1 - _LEAST_COSINE)

        sequences = zip(q.split(self.queries), k.split(self.keys), v.split(self.keys), strict=True)
        plain_errors = torch.stack([_plain_errors(q, k, v, b, options) for b, (q, k, v) in enumerate(sequences)])
        shares = []
        for result, expected, plain_error in zip(results, exact, plain_errors.amax(0), strict=True):
            rounding = torch.finfo(result.dtype).eps * expected[expected.isfinite()].abs().max()
            shares.append(largest_error(result, expected) / (2 * plain_error + rounding))
        return torch.stack(shares).max().item()


def seeded_normal(seed: int) -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator().manual_seed(seed))


def laid_out(tokens: Tensor, lengths: tuple[int, ...], layout: str) -> Tensor:
    if layout == "TND":
        return tokens
    if layout.startswith("PA_"):
        stored = ShuffledPages.allocate(lengths, _PAGE_SIZE).cache(tokens)
    else:
        stored = pad_sequence(tokens.split(lengths), batch_first=True)
    if layout == "PA_NZ":
        return stored.unflatten(-1, (-1, 32 if stored.itemsize == 1 else 16)).movedim(1, 3).contiguous()
    return heads_first(stored) if layout in ("BNSD", "PA_BNBD") else stored


def _described(side: str, lengths: tuple[int, ...], layout: str) -> dict[str, Any]:
    """Return the arguments that give the layout and the lengths of one side, "q" or "kv"."""
    if layout == "TND":
        return {f"layout_{side}": layout, f"cu_seqlens_{side}": starts(lengths)}
    table = {"block_table": ShuffledPages.allocate(lengths, _PAGE_SIZE).table} if layout.startswith("PA_") else {}
    return {f"layout_{side}": layout, f"seqused_{side}": int32(lengths), **table}


_PREFILL = (
    AttentionCase(torch.bfloat16, "BSND", "BSND", ("causal",), 8, 2, 128, 128),
    AttentionCase(torch.bfloat16, "TND", "PA_BBND", ("band", "sinks"), 6, 2, 72, 72),
    AttentionCase(torch.bfloat16, "BNSD", "PA_NZ", ("softcap", "ALiBi"), 2, 1, 192, 128),
    AttentionCase(torch.bfloat16, "BSND", "PA_BNBD", ("bias", "mask", "dropout"), 2, 2, 64, 64),
    AttentionCase(torch.float16, "BNSD", "BNSD", (), 3, 3, 80, 80),
    AttentionCase(torch.float16, "TND", "PA_BNBD", ("causal", "softcap", "ranges"), 7, 1, 64, 64),
    AttentionCase(torch.float32, "TND", "TND", ("causal", "sinks", "invariant", "dropout"), 4, 2, 96, 96),
    AttentionCase(torch.float32, "BSND", "PA_BBND", ("ALiBi", "bias", "mask"), 2, 1, 33, 17),
    AttentionCase(torch.bfloat16, "TND", "PA_NZ", ("causal",), 8, 2, 128, 128, cache=samples.INT8_BY_CHANNEL),
    AttentionCase(torch.float16, "BSND", "PA_BBND", ("sinks",), 6, 2, 72, 72, cache=samples.INT8_BY_TOKEN),
    AttentionCase(torch.bfloat16, "BNSD", "BNSD", ("softcap",), 3, 3, 80, 80, cache=samples.FLOAT8),
    AttentionCase(torch.float16, "BSND", "PA_BNBD", ("band",), 4, 2, 72, 40, cache=samples.INT4),
    AttentionCase(torch.bfloat16, "BSND", "BSND", ("causal",), 4, 2, 96, 64, cache=samples.FLOAT4),
)
_DECODE = tuple(replace(case, queries=(1, 1), keys=(2099, 45)) for case in _PREFILL)
_LATENT_DECODE = AttentionCase(torch.bfloat16, "BSND", "PA_BBND", (), 64, 1, 576, 512, queries=(1, 1), keys=(301, 45))

_SPARSE = (
    replace(_LATENT_DECODE, features=("lists",)),
    AttentionCase(torch.float16, "BSND", "BSND", ("lists", "causal", "ALiBi"), 4, 2, 72, 72, (5, 3), (301, 45)),
    AttentionCase(torch.float32, "BSND", "BSND", ("lists", "causal", "sinks"), 2, 2, 33, 17),
    AttentionCase(torch.bfloat16, "BSND", "BSND", ("documents",), 4, 2, 64, 64),
)

CASES = (*_PREFILL, *_DECODE, _LATENT_DECODE, *_SPARSE)

CPU_CASES = (AttentionCase(torch.bfloat16, "TND", "PA_BBND", ("causal", "sinks", "int8 precision"), 6, 2, 72, 72),)

_LONG = (700, 300), (900, 300)
LONG_CASES = (
    *(AttentionCase(torch.bfloat16, "BSND", "BSND", ("causal",), 4, 2, size, size, *_LONG) for size in (64, 128, 256)),
    AttentionCase(torch.float16, "TND", "TND", (), 2, 2, 192, 128, *_LONG),
)
"""Further cases for a GPU, whose tiles the others do not fill."""


def largest_error(result: Tensor, expected: Tensor) -> Tensor:
    """Return the largest absolute error. Equal infinities count as right, and a NaN makes it NaN."""
    return (result.double() - expected).abs().where(result != expected, 0).max()


def _plain_errors(q: Tensor, k: Tensor, v: Tensor, index: int, options: dict[str, Any]) -> Tensor:
    """Return the errors that plain PyTorch makes in one sequence's `out` and `lse`."""
    dtypes = q.dtype, torch.float32, torch.float64
    (out, _), (_, lse), exact = (plain(q.to(t), k.to(t), v.to(t), index, options) for t in dtypes)
    return torch.stack([largest_error(*pair) for pair in zip((out, lse), exact, strict=True)])


def plain(q: Tensor, k: Tensor, v: Tensor, index: int, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Compute `out` and `lse` of sequence `index`, with every step in the inputs' dtype."""
    (queries, heads, head_size), keys = q.shape, len(k)
    k, v = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (k, v))
    key = torch.arange(keys)
    distance = key - torch.arange(keys - queries, keys)[:, None]

    scores = torch.einsum("ihd,jhd->hij", q, k) * head_size**-0.5
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if "alibi_slopes" in options:
        scores -= options["alibi_slopes"][:, None, None].to(q.dtype) * distance.abs()
    if "attn_bias" in options:
        scores += options["attn_bias"][index, :, :queries, :keys]

    hidden = distance < -options.get("win_left", keys)
    if "mask_mode" in options:
        hidden |= distance > options.get("win_right", 0)
    if "key_ranges" in options:
        first, end = options["key_ranges"][index, 0]
        hidden |= (key < first) | (key >= end)
    if "key_indices" in options:
        hidden |= (options["key_indices"][index, :queries] != key[:, None]).all(-1)
    if "attn_mask" in options:
        hidden = hidden | options["attn_mask"][index, :, :queries, :keys]

    sinks = options.get("sinks", torch.full((heads,), -math.inf)).to(q.dtype)
    scores = torch.cat([scores.masked_fill(hidden, -math.inf), sinks[:, None, None].expand(-1, queries, 1)], dim=-1)
    probs = scores.softmax(-1)[..., :keys].nan_to_num()  # a row without keys
    if rate := options.get("dropout_p"):
        probs = probs * kept(rate, options["dropout_seed"], index, heads, torch.arange(queries), keys) / (1 - rate)
    return torch.einsum("hij,jhd->ihd", probs, v), scores.logsumexp(-1)
