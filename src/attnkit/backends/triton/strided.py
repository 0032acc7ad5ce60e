"""A `View` as kernels see it, and the addresses of its elements.

Kernels take records, which are named tuples. A field that is None, or a `tl.constexpr`, is known at compile time.
Triton forgets that when a record is assigned or returned, so such records are only ever passed on.
No field may be called `values` or `type`, which Triton uses itself.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.launch import ALIGNMENT, Operand
from attnkit.problem.view import View


class Strided(NamedTuple):
    pointer: Any
    outer: int
    head: int
    token: int
    channel: int | None
    """None if it differs among the tensors of a list."""
    group: int | None
    group_size: tl.constexpr
    """Channels that lie together in the NZ layout."""
    alignment: tl.constexpr


def strided(view: View | None) -> Any:
    if view is None:
        return None
    outer, head, token, group, channel = view.strides
    groups: tuple[Any, Any] = (group, tl.constexpr(view.shape.channel)) if view.shape.group > 1 else (None, None)
    return Strided(Operand(view.name), outer, head, token, channel, *groups, alignment((outer, head, token)))


def alignment(strides: Iterable[int]) -> tl.constexpr:
    """Triton notices only multiples of 16, and would load a head of 72 channels one element at a time."""
    return tl.constexpr(math.gcd(ALIGNMENT, *strides))


@triton.jit
def wide(index: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int64)


@triton.jit
def times(index: tl.tensor, stride: tl.tensor, alignment: tl.constexpr) -> tl.tensor:
    """In 64 bits. Rounding shows the compiler the alignment; `tl.multiple_of` is lost when its operation is folded."""
    return wide(index) * (stride // alignment * alignment)


@triton.jit
def address(view: Strided, outer: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Of channel 0. The indices are scalars, or vectors of one length."""
    offset = times(outer, view.outer, view.alignment) + times(head, view.head, view.alignment)
    return view.pointer + (offset + times(token, view.token, view.alignment))


@triton.jit
def channel_offset(view: Strided, channel: tl.tensor) -> tl.tensor:
    if view.group is None:
        offset = wide(channel) * view.channel
    else:
        offset = wide(channel // view.group_size) * view.group + wide(channel % view.group_size) * view.channel
    return offset


@triton.jit
def load_index(pointer: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Contents that only the GPU has seen may be anything, so what will index memory is first clamped."""
    return tl.minimum(tl.maximum(wide(tl.load(pointer)), least), most)
