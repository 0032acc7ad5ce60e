"""The types of `unpad_flash_attention` as workloads."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit.cli.bench.attention import Attention, Inputs

CODES_PER_UNIT = 16
_LARGEST_CODE = 127
_WEIGHT_BLOCK = 128
_RAZOR_TILE = 128


@dataclass(frozen=True)
class Unpad(Attention):
    type: str = "encoder"

    family = "unpad"

    @staticmethod
    def like(work: Attention, kind: str) -> "Unpad":
        return Unpad(**vars(work), type=kind)


@dataclass(frozen=True)
class SharedPrefix(Attention):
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

    def inputs(self) -> Inputs:
        q, k, v = Attention.inputs(replace(self, keys=self.stored_lengths))
        return Inputs(q[1:], k, v)

    def exact_sample(self) -> Tensor:
        q, k, v = (tensor.double() for tensor in self.inputs())
        (shared_k, *own_k), (shared_v, *own_v) = k.split(self.stored_lengths), v.split(self.stored_lengths)
        sequences = zip(q.split(1), own_k, own_v, strict=True)
        return torch.cat(
            [self.exact_rows(q, torch.cat([shared_k, k]), torch.cat([shared_v, v])) for q, k, v in sequences]
        )


@dataclass(frozen=True)
class Razor(Attention):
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
class Int8Prefill(Attention):
    """The inputs are multiples of 1 / `CODES_PER_UNIT`, so that their codes are exact."""

    offline: bool = False
    rounds_weights: bool = False
    """In `exact_sample`."""

    family = "int8_prefill"

    def inputs(self) -> Inputs:
        codes = ((x * CODES_PER_UNIT).round().clamp(-_LARGEST_CODE, _LARGEST_CODE) for x in super().inputs())
        return Inputs(*(x / CODES_PER_UNIT for x in codes))

    def weights(self, scores: Tensor) -> Tensor:
        weights, keys = scores.softmax(-1), scores.shape[-1]
        if not self.rounds_weights:
            return weights
        blocks = pad(weights, (0, -keys % _WEIGHT_BLOCK)).unflatten(-1, (-1, _WEIGHT_BLOCK))
        largest = blocks.amax(-1, keepdim=True)
        step = (largest.cummax(-2).values if self.offline else largest).clamp(min=math.ulp(1)) / _LARGEST_CODE
        return ((blocks / step).round() * step).flatten(-2)[..., :keys]

    def rounded(self, exact: Tensor) -> Tensor:
        return replace(self, rounds_weights=True).exact_sample().to(self.dtype)
