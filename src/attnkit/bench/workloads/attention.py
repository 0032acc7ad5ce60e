"""The attention workloads: `flash_attn` on plain and quantised caches, SDPA, and `unpad_flash_attention`'s types."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import Self

from attnkit.bench.workloads import Forms, TimedCall
from attnkit.samples import (
    DRAWS,
    INT8_BY_TOKEN,
    INT8_MAX,
    CacheFormat,
    QuantisedSample,
    dtype_name,
    heads_first,
    repeated,
    spaced,
)

_SAMPLED_ROWS = 24
_DRAFTED = 8  # a sequence with no more queries is being decoded
_SCORE_SPREAD = 2  # wide enough for rounded scores to show in the result
STEPS_PER_UNIT = 16  # of the int8 inputs of `Int8Prefill`
_PROBS_BLOCK = 128  # keys whose int8 probabilities share a scale
_RAZOR_TILE = 128


class AttentionInputs(NamedTuple):
    """The packed q, k and v of a workload, each (tokens, heads, channels)."""

    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class AttentionWorkload:
    """A batch of attention, which each library lays out in its own ways."""

    keys: tuple[int, ...]
    """The length of each sequence."""
    heads: int
    kv_heads: int
    head_size: int
    decode: bool = False
    """Whether each sequence has one query, rather than one for each key."""
    new_tokens: tuple[int, ...] | None = None
    """The number of queries in each sequence, if it is neither. A causal mask aligns them with the last keys."""
    causal: bool = False
    window: int | None = None
    """How many keys a causal query sees, its own among them."""
    latent_size: int | None = None
    """If given, V is this many leading channels of K, as in MLA."""
    page_size: int | None = None
    """The page size of attnkit's cache, or None for contiguous keys."""
    resident: bool = False
    """Whether to leave a decode's keys in the CPU's caches, to time the call itself."""
    dtype: torch.dtype = torch.bfloat16
    every_layout: bool = False
    """Whether attnkit runs it on contiguous keys as well as on pages."""

    family = "attention"
    written_bytes = 0
    in_place = False

    @classmethod
    def like(cls, work: "AttentionWorkload", **others: Any) -> Self:
        """Return a workload of this kind with the sizes of a plain one."""
        return cls(**vars(work), **others)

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
        """The number of queries and of keys in each sequence."""
        return list(zip(self.queries, self.keys, strict=True))

    @property
    def new_keys(self) -> Tensor:
        """A mask over the packed keys, true for those that a paged library has yet to write to its cache."""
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
        rows = ((position, keys) for queries, keys in self.lengths for position in range(keys - queries, keys))
        pairs = sum(len(self.visible(*row)) for row in rows)
        return 2 * pairs * self.heads * (self.head_size + self.value_size)

    @property
    def streamed_bytes(self) -> int:
        """The bytes of K and V in the sequences being decoded. Those of a prefill have just been made."""
        if self.resident:
            return 0
        decoded = sum(len(self.visible(keys - 1, keys)) for queries, keys in self.lengths if queries <= _DRAFTED < keys)
        channels = self.head_size if self.latent_size else 2 * self.head_size
        return decoded * self.kv_heads * channels * self.dtype.itemsize

    def visible(self, position: int, keys: int) -> range:
        """Return the keys that the query at this position sees, in a sequence of so many keys."""
        if not self.causal:
            return range(keys)
        return range(max(0, position + 1 - (self.window or keys)), position + 1)

    def visible_pairs(self, positions: Tensor, keys: int) -> Tensor:
        """Return a (positions, keys) mask that is true where the query sees the key."""
        runs, key = [self.visible(position, keys) for position in positions.tolist()], torch.arange(keys)
        return torch.stack([(run.start <= key) & (key < run.stop) for run in runs])

    def probs(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1)

    def inputs(self) -> AttentionInputs:
        for_q, for_k, for_v = _draws(self.dtype)
        q = repeated(for_q, (sum(self.queries), self.heads, self.head_size)) * _SCORE_SPREAD
        k = repeated(for_k, (sum(self.keys), self.kv_heads, self.head_size))
        return AttentionInputs(q, k, k[..., : self.latent_size] if self.latent_size else repeated(for_v, k.shape))

    def batched(self, tokens: Tensor) -> Tensor:
        """View packed tokens as (sequences, tokens, heads, channels). The sequences must be equally long."""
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
        """Compute attention for the sampled queries of one sequence, in the dtype of the inputs."""
        rows = spaced(len(q), _SAMPLED_ROWS)
        scores = torch.einsum("ingd,jnd->ingj", q[rows].unflatten(1, (self.kv_heads, -1)), k) * self.scale
        visible = self.visible_pairs(torch.tensor(rows) + len(k) - len(q), len(k))
        scores = scores.where(visible[:, None, None], -math.inf)
        return torch.einsum("ingj,jnd->ingd", self.probs(scores), v).flatten(1, 2)


@cache
def _draws(dtype: torch.dtype) -> Tensor:
    return torch.randn(len(AttentionInputs._fields), DRAWS, generator=torch.Generator().manual_seed(0)).to(dtype)


def _span(lengths: tuple[int, ...]) -> str:
    return "-".join(map(str, sorted({min(lengths), max(lengths)})))


@dataclass(frozen=True)
class SdpaCall(AttentionWorkload):
    """A call of `scaled_dot_product_attention`, with the same arguments for attnkit's function and for PyTorch's."""

    family = "sdpa_call"

    @property
    def description(self) -> str:
        return f"{super().description}, {dtype_name(self.dtype)}"

    def forms(self, sdpa: Callable[..., Tensor]) -> Forms:
        def form(inputs: AttentionInputs) -> TimedCall:
            q, k, v = (heads_first(self.batched(tokens)) for tokens in inputs)
            run = partial(sdpa, q, k, v, is_causal=self.causal, enable_gqa=self.heads != self.kv_heads)
            return TimedCall(run, lambda out: out.transpose(1, 2))

        return {"SDPA": form}


class QuantisedInputs(NamedTuple):
    q: Tensor
    k: QuantisedSample
    v: QuantisedSample


@dataclass(frozen=True)
class QuantisedDecode(AttentionWorkload):
    """A paged decode whose cache is quantised."""

    format: CacheFormat = INT8_BY_TOKEN

    family = "quantised_decode"

    @property
    def description(self) -> str:
        return f"{super().description}, {self.format.name}"

    @property
    def streamed_bytes(self) -> int:
        return 2 * sum(self.keys) * self.kv_heads * self.format.bytes_per_head(self.head_size)

    def inputs(self) -> QuantisedInputs:  # type: ignore[override]
        q = torch.randn(self.batch, self.heads, self.head_size, generator=torch.Generator().manual_seed(0))
        k, v = (self.format.draw(sum(self.keys), self.kv_heads, self.head_size, seed) for seed in (1, 2))
        return QuantisedInputs((q * _SCORE_SPREAD).to(self.dtype), k, v)

    def exact_sample(self) -> Tensor:
        q, *caches = self.inputs()
        k, v = (map(self.format.dequantise, *(part.split(self.keys) for part in cache)) for cache in caches)
        return torch.cat(list(map(self.exact_rows, q.double().split(1), k, v)))


@dataclass(frozen=True)
class Unpad(AttentionWorkload):
    """Attention that is run by one type of `unpad_flash_attention`."""

    type: str = "encoder"

    family = "unpad"


@dataclass(frozen=True)
class SharedPrefix(AttentionWorkload):
    """A decode whose sequences begin with the same keys. Its inputs hold those once, before all the others."""

    shared: int = 0
    copied: bool = False
    """Whether each sequence gets its own copy of the shared keys, in place of cascade attention."""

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
        keys, values = (torch.cat([shared_k, x]) for x in own_k), (torch.cat([shared_v, x]) for x in own_v)
        return torch.cat(list(map(self.exact_rows, q.split(1), keys, values)))


@dataclass(frozen=True)
class Razor(AttentionWorkload):
    """Self-attention over video frames and then text, with the block-sparse mask of "razor_fusion"."""

    frame: int = 0
    frames: int = 0
    reach: int = 0
    """The value of both `pre_tokens` and `next_tokens`."""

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
    """A prefill in int8. The inputs are multiples of 1 / `STEPS_PER_UNIT`, so that quantising them is exact."""

    offline: bool = False
    rounds_probs: bool = False
    """Whether `exact_sample` rounds the probabilities to int8, as the kernel does."""

    family = "int8_prefill"

    def inputs(self) -> AttentionInputs:
        quantised = ((x * STEPS_PER_UNIT).round().clamp(-INT8_MAX, INT8_MAX) for x in super().inputs())
        return AttentionInputs(*(x / STEPS_PER_UNIT for x in quantised))

    def probs(self, scores: Tensor) -> Tensor:
        probs, keys = scores.softmax(-1), scores.shape[-1]
        if not self.rounds_probs:
            return probs
        blocks = pad(probs, (0, -keys % _PROBS_BLOCK)).unflatten(-1, (-1, _PROBS_BLOCK))
        largest = blocks.amax(-1, keepdim=True)
        step = (largest.cummax(-2).values if self.offline else largest).clamp(min=math.ulp(1)) / INT8_MAX
        return ((blocks / step).round() * step).flatten(-2)[..., :keys]

    def rounded(self, exact: Tensor) -> Tensor:
        return replace(self, rounds_probs=True).exact_sample().to(self.dtype)


@dataclass(frozen=True)
class RoundedPrefill(AttentionWorkload):
    """A prefill of floats with `precision="int8"`."""

    family = "rounded_prefill"

    def rounded(self, exact: Tensor) -> Tensor:
        """Return the exact sample for inputs that were rounded to int8, with a scale for each token and head."""
        steps = ((x, x.abs().amax(-1, keepdim=True) / INT8_MAX) for x in map(Tensor.double, self.inputs()))
        q, k, v = ((x / step).round() * step for x, step in steps)
        sequences = zip(q.split(self.queries), k.split(self.keys), v.split(self.keys), strict=True)
        return torch.cat([self.exact_rows(*qkv) for qkv in sequences]).to(self.dtype)
