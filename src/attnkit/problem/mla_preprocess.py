"""An MLA layer, from its hidden states to its queries and its cache. T() rounds to the dtype of x.

h = input_norm(x)
latent, k_rope, a = T(down(h))                  cut along the channels
q_latent = q_norm(a), or h without that norm
u, q_rope = T(up(q_latent))                     cut within each head
q_nope[head] = T(u[head] @ absorbed[head])

`kv_norm(latent)` and the rotated `k_rope` go to the caches. `q_rope` is rotated too.

Activations have their tokens on a view's token axis, weights their rows, and vectors lie on the channel axis. A backend
gets the weights as the caller holds them, with any strides, and they may change between calls.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from attnkit.problem.cache_write import check_slot
from attnkit.problem.norm import check_static_scale
from attnkit.problem.view import Operands, View


class Activations(IntEnum):
    """How a projection quantises its input v, and rescales acc, the exact int8 GEMM. The numbers are upstream's."""

    PER_TENSOR_ASYMM = 0  # int8(v / scale + offset); (acc + bias) * descale
    PER_TOKEN_SYMM = 1  # int8(v / s), s = max|v| / 127; acc * descale * s
    PER_TOKEN_ASYMM = 2  # int8(v / s + o), min(v) on the tie -127.5; (acc - o * the weights' sum) * descale * s
    NONE = 3  # T(v), by weights of type T


class NormWeights(NamedTuple):
    """The parameters of an RMS norm."""

    weight: View
    bias: View | None = None


class Projection(NamedTuple):
    """A linear layer. What the mode of `Activations` does not use is None, and so is an offset or a bias of 0."""

    weight: View
    """Its depth lies on the group and channel axes."""
    descale: View | None = None
    """float32, or int64 with the bits of a float32 in the low half."""
    bias: View | None = None
    scale: View | None = None
    offset: View | None = None

    @property
    def rows(self) -> int:
        return self.weight.shape.token


class Rotation(NamedTuple):
    """The rotary embedding, which pairs channel j with channel j + R / 2. Both tables have R columns."""

    cos: View
    sin: View


@dataclass(frozen=True)
class MlaPreprocessProblem:
    x: View
    input_norm: NormWeights | None
    down: Projection
    q_norm: NormWeights | None
    up: Projection
    absorbed: View
    """w_uk: for each head, a row for each channel of u."""
    kv_norm: NormWeights
    rotation: Rotation | None
    activations: Activations
    eps: float

    slots: View
    """page * page size + offset. A negative one writes nothing; of several tokens with one slot, any may stay."""
    latent_cache: View
    rope_cache: View
    latent_scale: View | None
    """An int8 cache holds int8(latent / latent_scale)."""

    q_nope: View
    q_rope: View
    q_latent: View | None
    q_nope_scale: View | None
    """On the head axis. An int8 `q_nope` holds int8(T(q_nope) * q_nope_scale)."""

    @property
    def tokens(self) -> int:
        return self.x.shape.token

    @property
    def capacity(self) -> int:
        return self.latent_cache.shape.outer * self.latent_cache.shape.token


def check_contents(problem: MlaPreprocessProblem, operands: Operands) -> None:
    """Check the slots and the static scales. Only backends that can read their operands at no cost call this."""
    slots = operands[problem.slots.name].tolist()
    check_slot(problem.slots.name, slots.index(last := max(slots)), last, problem.capacity)
    for divisor in filter(None, (problem.down.scale, problem.up.scale, problem.latent_scale)):
        check_static_scale(divisor.name, operands)
