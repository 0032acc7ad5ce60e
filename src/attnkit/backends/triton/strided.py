"""A `View` as kernels see it, and the addresses of its elements.

Kernels take their parameters as named tuples. A field that is None, or a `tl.constexpr`, is known at compile time.
Triton forgets that when such a tuple is assigned or returned, so they are only ever passed on as arguments.
Triton uses some names itself: no field may be called `values` or `type`, and no kernel argument `params` or `options`.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.gpu import ALIGNMENT, Placeholder
from attnkit.problem.view import View


class TensorRef(NamedTuple):
    """A tensor's address, and its stride on each axis of a `View`."""

    pointer: Any
    outer: int
    head: int
    token: int
    channel: int | None
    """This is None if it differs among the tensors of a list."""
    group: int | None
    group_size: tl.constexpr
    """The channels that lie together in the NZ layout."""
    alignment: tl.constexpr


def strided(view: View | None) -> Any:
    if view is None:
        return None
    outer, head, token, group, channel = view.strides
    groups: tuple[Any, Any] = (group, tl.constexpr(view.shape.channel)) if view.shape.group > 1 else (None, None)
    return TensorRef(Placeholder(view.name), outer, head, token, channel, *groups, alignment((outer, head, token)))


def alignment(strides: Iterable[int]) -> tl.constexpr:
    """Return the strides' common alignment. Triton sees only multiples of 16, so would load 72 channels one by one."""
    return tl.constexpr(math.gcd(ALIGNMENT, *strides))


class TokenIndex(NamedTuple):
    """Where some tokens are. Each field is a vector, or a scalar if they share it."""

    outer: tl.tensor
    token: tl.tensor
    """`outer` and `token` index the storage: they are a page and an offset in it, if the cache is paged."""
    sequence: tl.tensor
    position: tl.tensor
    exists: tl.tensor


@triton.jit
def int64(index: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int64)


@triton.jit
def times(index: tl.tensor, stride: tl.tensor, alignment: tl.constexpr) -> tl.tensor:
    """Multiply in 64 bits. Rounding shows the compiler the alignment, where `tl.multiple_of` can be folded away."""
    return int64(index) * (stride // alignment * alignment)


@triton.jit
def address(view: TensorRef, outer: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Return the address of channel 0. The indices are scalars, or vectors of one length."""
    offset = times(outer, view.outer, view.alignment) + times(head, view.head, view.alignment)
    return view.pointer + (offset + times(token, view.token, view.alignment))


@triton.jit
def channel_offset(view: TensorRef, channel: tl.tensor) -> tl.tensor:
    if view.group is None:
        offset = int64(channel) * view.channel
    else:
        offset = int64(channel // view.group_size) * view.group + int64(channel % view.group_size) * view.channel
    return offset


@triton.jit
def load_clamped(pointer: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Load an index and clamp it, since contents that only the GPU has seen may be anything."""
    return tl.minimum(tl.maximum(int64(tl.load(pointer)), least), most)
