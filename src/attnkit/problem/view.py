"""One description for every tensor of a problem, whatever its layout."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import torch

from attnkit.problem.element import Element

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
        strides = [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return Spec(name, dtype, shape, tuple(strides), device)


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
        """`axes` gives the letter of each dimension of the tensor, as in "BSND". One of size 1 may have any."""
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
        """The operand as a tensor of five dimensions that shares its memory."""
        return operands[self.name].as_strided(self.shape, self.strides)
