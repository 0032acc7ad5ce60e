"""Attention as a workload."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.cli.tensors import DRAWS, repeated, spaced

_SAMPLED_ROWS = 24
_DRAFTED = 8  # a sequence with no more queries is being decoded
SCORE_SPREAD = 2  # wide enough for rounded scores to show in the result


class Inputs(NamedTuple):
    """Each is (tokens, heads, channels), with the sequences back to back."""

    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class Attention:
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

    def inputs(self) -> Inputs:
        for_q, for_k, for_v = _draws(self.dtype)
        q = repeated(for_q, (sum(self.queries), self.heads, self.head_size)) * SCORE_SPREAD
        k = repeated(for_k, (sum(self.keys), self.kv_heads, self.head_size))
        return Inputs(q, k, k[..., : self.latent_size] if self.latent_size else repeated(for_v, k.shape))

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
    return torch.randn(len(Inputs._fields), DRAWS, generator=torch.Generator().manual_seed(0)).to(dtype)


def _span(lengths: tuple[int, ...]) -> str:
    return "-".join(map(str, sorted({min(lengths), max(lengths)})))
