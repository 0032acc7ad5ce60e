"""The training workloads: a forward and a backward pass, of attention or of a norm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, layer_norm, rms_norm

from attnkit.bench.workloads import TimedCall
from attnkit.bench.workloads.norm import EPS
from attnkit.samples import DRAWS, dtype_name, repeated


class TrainingInputs(NamedTuple):
    leaves: tuple[Tensor, ...]
    """The tensors that get gradients."""
    dout: Tensor

    def to(self, dtype: torch.dtype) -> "TrainingInputs":
        return TrainingInputs(tuple(leaf.to(dtype) for leaf in self.leaves), self.dout.to(dtype))

    def step(self, forward: Callable[..., Tensor]) -> TimedCall:
        """Return a call of `forward` on the leaves, followed by its backward pass."""
        leaves = [leaf.detach().requires_grad_() for leaf in self.leaves]
        return TimedCall(lambda: torch.autograd.grad(forward(*leaves), leaves, self.dout))


@dataclass(frozen=True, kw_only=True)
class _Training:
    dtype: torch.dtype = torch.float32

    streamed_bytes = written_bytes = 0
    in_place = False

    def _drawn(self, *shapes: tuple[int, ...]) -> TrainingInputs:
        """Draw the leaves, and last the gradient of the result."""
        draws = torch.randn(len(shapes), DRAWS, generator=torch.Generator().manual_seed(0)).to(self.dtype)
        *leaves, dout = map(repeated, draws, shapes)
        return TrainingInputs(tuple(leaves), dout)

    def rounded(self, exact: Tensor) -> Tensor:
        return exact.to(torch.float16 if self.dtype == torch.float32 else self.dtype)


@dataclass(frozen=True)
class AttentionTraining(_Training):
    """Self-attention over tensors of (sequences, tokens, heads, channels), as a model's projections leave them."""

    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    causal: bool = False
    dropout: float = 0.0
    packed: bool = False
    """Whether attnkit takes the sequences packed, with their lengths in a tensor."""

    family = "attention_training"

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def description(self) -> str:
        words = ["causal"] * self.causal + ["packed"] * self.packed + [f"dropout {self.dropout}"] * bool(self.dropout)
        sizes = f"B{self.batch} S{self.tokens} H{self.heads}/{self.kv_heads} D{self.head_size}"
        return ", ".join([*words, sizes, dtype_name(self.dtype)])

    @property
    def flops(self) -> int:
        """The forward pass has two GEMMs, and the backward pass five."""
        pairs = self.tokens * (self.tokens + 1) // 2 if self.causal else self.tokens**2
        return 7 * 2 * self.batch * self.heads * pairs * self.head_size

    def inputs(self) -> TrainingInputs:
        q, k = ((self.batch, self.tokens, heads, self.head_size) for heads in (self.heads, self.kv_heads))
        return self._drawn(q, k, k, q)

    def sample(self, result: tuple[Tensor, ...]) -> Tensor:
        """Return the gradients of the last KV head of the last sequence."""
        return torch.cat([self._last_group(gradient).flatten() for gradient in result])

    def hidden(self) -> Tensor:
        return torch.ones(self.tokens, self.tokens, dtype=torch.bool).triu(1 if self.causal else self.tokens)

    def exact_sample(self, chance: float = 0.0) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            scores = q @ k.mT * self.head_size**-0.5
            return dropout(scores.masked_fill(self.hidden(), -torch.inf).softmax(-1), chance) @ v

        leaves, dout = self.inputs()
        last = TrainingInputs(tuple(map(self._last_group, leaves)), self._last_group(dout))
        return torch.cat([gradient.flatten() for gradient in last.to(torch.float64).step(attend).run()])

    def rounded(self, exact: Tensor) -> Tensor:
        """Each library draws its own dropout, so all may be as far from the mean gradient as one draw is."""
        return self.exact_sample(self.dropout) if self.dropout else super().rounded(exact)

    def _last_group(self, tokens: Tensor) -> Tensor:
        return tokens[-1, :, -tokens.shape[2] // self.kv_heads :].transpose(0, 1)


@dataclass(frozen=True)
class NormTraining(_Training):
    rows: int
    width: int
    centred: bool
    """Whether it is LayerNorm, with a weight and a bias, rather than RMSNorm with a weight."""

    family = "norm_training"
    arithmetic_dtype = torch.float32

    @property
    def description(self) -> str:
        return f"{'Layer' if self.centred else 'RMS'}Norm, {self.rows}x{self.width}, {dtype_name(self.dtype)}"

    @property
    def flops(self) -> int:
        return self.rows * self.width * (20 if self.centred else 14)

    def inputs(self) -> TrainingInputs:
        return self._drawn((self.rows, self.width), *[(self.width,)] * (1 + self.centred), (self.rows, self.width))

    def stock(self, x: Tensor, *parameters: Tensor) -> Tensor:
        norm: Callable[..., Tensor] = layer_norm if self.centred else rms_norm
        return norm(x, (self.width,), *parameters, eps=EPS)

    def sample(self, result: tuple[Tensor, ...]) -> Tensor:
        """Return the gradients of the last row of x and of the parameters, all scaled to a similar size."""
        return torch.stack([result[0][-1].double(), *(x.double() * self.rows**-0.5 for x in result[1:])])

    def exact_sample(self) -> Tensor:
        return self.sample(self.inputs().to(torch.float64).step(self.stock).run())
