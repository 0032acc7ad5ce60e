"""How the tensors of a problem are stored: their element types, their axes and their quantisation scales.

A `View` describes a tensor along five fixed axes, whatever its layout, so that no kernel knows the name of a layout.
It holds no memory: the tensors of a call come beside the problem, as `Operands`, and a view finds its own by name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch


class Element(IntEnum):
    """How one number is stored. An item of a tensor may pack several."""

    FLOAT16 = 1
    BFLOAT16 = 2
    FLOAT32 = 3
    FLOAT64 = 4
    UINT8 = 5
    INT8 = 6
    INT16 = 7
    INT32 = 8
    INT64 = 9
    FLOAT8_E4M3FN = 10
    INT4 = 11  # eight in an int32, lowest nibble first
    FLOAT4 = 12  # E2M1, two in a uint8, low nibble first
    E8M0 = 13  # a byte e that means 2**(e - 127)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of a tensor that holds such numbers."""
        return _DTYPES[self]

    @property
    def size(self) -> int:
        """The bytes in one item of such a tensor."""
        return _DTYPES[self].itemsize

    @property
    def per_item(self) -> int:
        """How many numbers one item packs."""
        return _PER_ITEM.get(self, 1)

    @staticmethod
    def of(dtype: torch.dtype) -> "Element":
        return _BY_DTYPE[dtype]


_PER_ITEM = {Element.INT4: 8, Element.FLOAT4: 2}
_BORROWED = {Element.INT4: torch.int32, Element.FLOAT4: torch.uint8, Element.E8M0: torch.uint8}
_OWN: dict[Element, torch.dtype] = {e: getattr(torch, e.name.lower()) for e in Element if e not in _BORROWED}
_DTYPES = _OWN | _BORROWED
_BY_DTYPE = {dtype: element for element, dtype in _OWN.items()} | {torch.bool: Element.UINT8}


Operands = Mapping[str, torch.Tensor]
"""The tensors of one call, by the names that its views carry."""


class Spec(NamedTuple):
    """All that is known of a tensor without its contents or its address."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> "Spec":
        return Spec(name, tensor.dtype, tensor.shape, tensor.stride(), tensor.device)

    @staticmethod
    def dense(name: str, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> "Spec":
        strides = [1] if shape else []
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return Spec(name, dtype, shape, tuple(strides), device)


Specs = Mapping[str, Spec]


def reach_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the items from a tensor's first to its last, both included. It must not be empty."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Addressing(IntEnum):
    """How token j of sequence b is found on the outer and token axes."""

    PADDED = 0  # [b, j]
    PACKED = 1  # [0, starts[b] + j]; a mask beside padded queries starts at the sum of the lengths before
    PAGED = 2  # [block_table[b, j // page size], j % page size]
    DIAGONAL = 3  # for queries: [b, j + Lkv - Lq]


class Axes(NamedTuple):
    """A size or a stride for each axis of a view."""

    outer: int  # B: a sequence, or a page
    head: int  # N
    token: int  # S
    group: int  # G: the NZ layout stores channels in groups
    channel: int  # D: within a group. The channels of a mask or a bias are the keys.


class View(NamedTuple):
    """A tensor seen along five fixed axes. An axis of size 1 has stride 0, and so broadcasts."""

    name: str
    element: Element
    addressing: Addressing
    shape: Axes
    strides: Axes

    @staticmethod
    def of(spec: Spec, axes: str, addressing: Addressing = Addressing.PADDED) -> "View":
        """View a tensor whose dimensions `axes` names, as in "BSND". One of size 1 may have any letter."""
        shape, strides = [1] * 5, [0] * 5
        for letter, size, stride in zip(axes, spec.shape, spec.strides, strict=True):
            if size != 1:
                axis = "BNSGD".index(letter)
                shape[axis], strides[axis] = size, stride
        return View(spec.name, Element.of(spec.dtype), addressing, Axes(*shape), Axes(*strides))

    @property
    def channels(self) -> int:
        return self.shape.group * self.shape.channel * self.element.per_item

    def on(self, operands: Operands) -> torch.Tensor:
        """Return this view's operand as a tensor of five dimensions that shares its memory."""
        return operands[self.name].as_strided(self.shape, self.strides)


GROUP_CHANNELS = 32


class Varies(IntEnum):
    """What a scale depends on, besides the sequence and the head."""

    BY_CHANNEL = 1  # or on nothing
    BY_TOKEN = 2
    BY_GROUP = 3  # on the token, and on the group of `GROUP_CHANNELS`


@dataclass(frozen=True)
class Quantisation:
    """A quantised value x stands for (x + offset) * scale.

    The view of a scale is paged if it is indexed by slot. Otherwise it is indexed by position, even in a paged cache.
    """

    varies: Varies
    scale: View
    offset: View | None = None
    tokens_per_scale: int = 1
    """How many consecutive tokens share a scale: a power of two."""
