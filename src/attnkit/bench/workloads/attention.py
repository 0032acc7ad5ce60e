"""Attention as a workload."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit.samples import DRAWS, CacheFormat, QuantisedSample, repeated, spaced

_SAMPLED_ROWS = 24
_DRAFTED = 8  # a sequence with no more queries is being decoded
SCORE_SPREAD = 2  # wide enough for rounded scores to show in the result


class AttentionInputs(NamedTuple):
    """Each is (tokens, heads, channels), with the sequences back to back."""

    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class AttentionWorkload:
    keys: tuple[int, ...]
    """The length of each sequence."""
    heads: int
    kv_heads: int
    head_size: int
    decode: bool = False
    """One query for each sequence, rather than one for each key."""
    new_tokens: tuple[int, ...] | None = None
    """Or this many for each. If causal, they are those of its last keys."""
    causal: bool = False
    window: int | None = None
    """How many keys a causal query sees, its own among them."""
    latent_size: int | None = None
    """As in MLA: V is the first so many channels of K."""
    page_size: int | None = None
    """Of attnkit's cache. None for contiguous keys."""
    resident: bool = False
    """Leave a decode's keys in the CPU's caches, to time the call itself."""
    dtype: torch.dtype = torch.bfloat16

    family = "attention"
    written_bytes = 0
    in_place = False

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def batch(self) -> int:
        return len(self.keys)

    @property
    def queries(self) -> tuple[int, ...]:
        return (1,) * self.batch if self.decode else self.new_tokens or self.keys

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """The queries and the keys of each sequence."""
        return list(zip(self.queries, self.keys, strict=True))

    @property
    def new_keys(self) -> Tensor:
        """Which of all the keys a paged library has yet to write to its cache."""
        appends = self.causal or self.decode
        return torch.cat([torch.arange(keys) >= (keys - queries if appends else 0) for queries, keys in self.lengths])

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def scale(self) -> float:
        return self.head_size**-0.5

    @property
    def description(self) -> str:
        kind = "decode" if self.decode else "causal" if self.causal else "non-causal"
        if self.window:
            kind = f"window of {self.window}"
        if self.window and self.decode:
            kind = f"decode, {kind}"
        lengths = f"Q{_span(self.queries)} S{_span(self.keys)}" if self.new_tokens else f"S{_span(self.keys)}"
        sizes = f"{self.head_size}/{self.latent_size}" if self.latent_size else self.head_size
        return f"{kind}, B{self.batch} {lengths} H{self.heads}/{self.kv_heads} D{sizes}"

    @property
    def flops(self) -> int:
        pairs = sum(
            len(self.visible(position, keys))
            for queries, keys in self.lengths
            for position in range(keys - queries, keys)
        )
        return 2 * pairs * self.heads * (self.head_size + self.value_size)

    @property
    def streamed_bytes(self) -> int:
        """The keys of sequences that are being decoded. Those of a prefill have just been made."""
        if self.resident:
            return 0
        decoded = sum(len(self.visible(keys - 1, keys)) for queries, keys in self.lengths if queries <= _DRAFTED < keys)
        channels = self.head_size if self.latent_size else 2 * self.head_size
        return decoded * self.kv_heads * channels * self.dtype.itemsize

    def visible(self, position: int, keys: int) -> range:
        if not self.causal:
            return range(keys)
        return range(max(0, position + 1 - (self.window or keys)), position + 1)

    def visible_pairs(self, positions: Tensor, keys: int) -> Tensor:
        runs, key = [self.visible(position, keys) for position in positions.tolist()], torch.arange(keys)
        return torch.stack([(run.start <= key) & (key < run.stop) for run in runs])

    def weights(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1)

    def inputs(self) -> AttentionInputs:
        for_q, for_k, for_v = _draws(self.dtype)
        q = repeated(for_q, (sum(self.queries), self.heads, self.head_size)) * SCORE_SPREAD
        k = repeated(for_k, (sum(self.keys), self.kv_heads, self.head_size))
        return AttentionInputs(q, k, k[..., : self.latent_size] if self.latent_size else repeated(for_v, k.shape))

    def batched(self, tokens: Tensor) -> Tensor:
        """(sequences, tokens, heads, channels)"""
        return tokens.unflatten(0, (self.batch, -1))

    def sample(self, result: Tensor) -> Tensor:
        rows = result.reshape(-1, self.heads, self.value_size).split(self.queries)
        return torch.cat([sequence[spaced(len(sequence), _SAMPLED_ROWS)] for sequence in rows])

    def exact_sample(self) -> Tensor:
        q, k, v = self.inputs()
        sequences = zip(q.split(self.queries), k.split(self.keys), v.split(self.keys), strict=True)
        return torch.cat([self.exact_rows(*(tensor.double() for tensor in qkv)) for qkv in sequences])

    def rounded(self, exact: Tensor) -> Tensor:
        # float32 kernels are held to float16's rounding: their own is far below the error of a long sum.
        return exact.to(torch.float16 if self.dtype == torch.float32 else self.dtype)

    def exact_rows(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows = spaced(len(q), _SAMPLED_ROWS)
        scores = torch.einsum("ingd,jnd->ingj", q[rows].unflatten(1, (self.kv_heads, -1)), k) * self.scale
        visible = self.visible_pairs(torch.tensor(rows) + len(k) - len(q), len(k))
        scores = scores.where(visible[:, None, None], -math.inf)
        return torch.einsum("ingj,jnd->ingd", self.weights(scores), v).flatten(1, 2)


@cache
def _draws(dtype: torch.dtype) -> Tensor:
    return torch.randn(len(AttentionInputs._fields), DRAWS, generator=torch.Generator().manual_seed(0)).to(dtype)


def _span(lengths: tuple[int, ...]) -> str:
    return "-".join(map(str, sorted({min(lengths), max(lengths)})))


class QuantisedInputs(NamedTuple):
    q: Tensor
    k: QuantisedSample
    v: QuantisedSample


@dataclass(frozen=True)
class QuantisedDecode:
    base: AttentionWorkload
    """A paged decode, which gives the sizes."""
    format: CacheFormat

    family = "quantised_decode"
    written_bytes = 0
    in_place = False

    @property
    def description(self) -> str:
        return f"{self.base.description}, {self.format.name}"

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def flops(self) -> int:
        return self.base.flops

    @property
    def streamed_bytes(self) -> int:
        return 2 * sum(self.base.keys) * self.base.kv_heads * self.format.bytes_per_head(self.base.head_size)

    def inputs(self) -> QuantisedInputs:
        base = self.base
        q = torch.randn(base.batch, base.heads, base.head_size, generator=torch.Generator().manual_seed(0))
        k, v = (self.format.drawn(sum(base.keys), base.kv_heads, base.head_size, seed) for seed in (1, 2))
        return QuantisedInputs((q * SCORE_SPREAD).to(base.dtype), k, v)

    def sample(self, result: Tensor) -> Tensor:
        return self.base.sample(result)

    def exact_sample(self) -> Tensor:
        q, *caches = self.inputs()
        k, v = (map(self.format.real, *(part.split(self.base.keys) for part in cache)) for cache in caches)
        return torch.cat(list(map(self.base.exact_rows, q.double().split(1), k, v)))

    def rounded(self, exact: Tensor) -> Tensor:
        return self.base.rounded(exact)


STEPS_PER_UNIT = 16
_INT8_MAX = 127
_PROBS_BLOCK = 128
_RAZOR_TILE = 128


@dataclass(frozen=True)
class Unpad(AttentionWorkload):
    type: str = "encoder"

    family = "unpad"

    @staticmethod
    def like(work: AttentionWorkload, kind: str) -> "Unpad":
        return Unpad(**vars(work), type=kind)


@dataclass(frozen=True)
class SharedPrefix(AttentionWorkload):
    """A decode whose sequences begin with the same keys. In its inputs those come once, before all the others."""

    shared: int = 0
    copied: bool = False
    """Give each sequence a copy of them, for the plain decoder."""

    family = "shared_prefix"

    @property
    def streamed_bytes(self) -> int:
        return super().streamed_bytes * sum(self.keys if self.copied else self.stored_lengths) // sum(self.keys)

    @property
    def stored_lengths(self) -> tuple[int, ...]:
        return (self.shared, *(length - self.shared for length in self.keys))

    def inputs(self) -> AttentionInputs:
        q, k, v = AttentionWorkload.inputs(replace(self, keys=self.stored_lengths))
        return AttentionInputs(q[1:], k, v)

    def exact_sample(self) -> Tensor:
        q, k, v = (tensor.double() for tensor in self.inputs())
        (shared_k, *own_k), (shared_v, *own_v) = k.split(self.stored_lengths), v.split(self.stored_lengths)
        sequences = zip(q.split(1), own_k, own_v, strict=True)
        return torch.cat(
            [self.exact_rows(q, torch.cat([shared_k, k]), torch.cat([shared_v, v])) for q, k, v in sequences]
        )


@dataclass(frozen=True)
class Razor(AttentionWorkload):
    """Frames and then text, as many of each among the queries as among the keys."""

    frame: int = 0
    frames: int = 0
    reach: int = 0
    """Both `pre_tokens` and `next_tokens`."""

    family = "razor"

    @property
    def flops(self) -> int:
        pairs = sum(int(self.visible_pairs(torch.arange(keys), keys).sum()) for keys in self.keys)
        return 4 * pairs * self.heads * self.head_size

    def visible_pairs(self, positions: Tensor, keys: int) -> Tensor:
        query, key, text = positions[:, None], torch.arange(keys), self.frames * self.frame
        apart = (query % self.frame // _RAZOR_TILE - key % self.frame // _RAZOR_TILE).abs()
        return (apart < self.reach // _RAZOR_TILE) | (query >= text) | (key >= text)


@dataclass(frozen=True)
class Int8Prefill(AttentionWorkload):
    """The inputs are multiples of 1 / `STEPS_PER_UNIT`, so that their codes are exact."""

    offline: bool = False
    rounds_probs: bool = False
    """In `exact_sample`."""

    family = "int8_prefill"

    def inputs(self) -> AttentionInputs:
        codes = ((x * STEPS_PER_UNIT).round().clamp(-_INT8_MAX, _INT8_MAX) for x in super().inputs())
        return AttentionInputs(*(x / STEPS_PER_UNIT for x in codes))

    def weights(self, scores: Tensor) -> Tensor:
        weights, keys = scores.softmax(-1), scores.shape[-1]
        if not self.rounds_probs:
            return weights
        blocks = pad(weights, (0, -keys % _PROBS_BLOCK)).unflatten(-1, (-1, _PROBS_BLOCK))
        largest = blocks.amax(-1, keepdim=True)
        step = (largest.cummax(-2).values if self.offline else largest).clamp(min=math.ulp(1)) / _INT8_MAX
        return ((blocks / step).round() * step).flatten(-2)[..., :keys]

    def rounded(self, exact: Tensor) -> Tensor:
        return replace(self, rounds_probs=True).exact_sample().to(self.dtype)
