"""A `View` as kernels see it, and the binding of each call's tensors to a kernel's arguments."""

from typing import Any

from attnkit.problem.view import Addressing, Element, Operands, View, reach_of
from attnkit.runtime.instructions import on_stack, pointer
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Record
from attnkit.runtime.values import each_case

_ONE_GROUP = 62  # the `group_bits` with which every channel is in group 0
_INTEGERS = (Element.INT32, Element.INT64, Element.INT16, Element.INT8, Element.UINT8, Element.E8M0)


class Strided(Record):
    """A `View` with its strides in bytes, and the address of one call's tensor. An absent operand is all zeros."""

    address: int
    element: int
    addressing: int
    item_size: int
    outer_stride: int
    head_stride: int
    token_stride: int
    group_stride: int
    channel_stride: int
    group_bits: int
    """The base-2 logarithm of the channels in a group."""
    pack_bits: int
    """The base-2 logarithm of the channels in one item. `channel_stride` goes from item to item."""
    channels: int
    page_size: int
    """The tokens in a page, or 0 unless it is paged."""
    in_place: int
    """Whether microkernels read it where it lies, rather than from a packed panel."""
    stage: int
    """The address of the kernel that packs its rows into a panel, or stores them from one."""


class Bindings:
    """The address fields in a kernel's arguments, each with the operand that it points to."""

    def __init__(self) -> None:
        self.bound: list[tuple[str, Record, int, int]] = []
        """Each operand's name, the record that holds its address, and the bytes in an item and in all."""

    def describe(self, strided: Strided, view: View | None) -> None:
        """Fill `strided` from the view, and have `bind` set its address."""
        if view is None:
            return
        size = view.element.size
        strided.element, strided.item_size, strided.channels = view.element, size, view.channels
        strided.outer_stride, strided.head_stride, strided.token_stride = (size * step for step in view.strides[:3])
        strided.group_stride, strided.channel_stride = size * view.strides.group, size * view.strides.channel
        strided.group_bits = view.shape.channel.bit_length() - 1 if view.shape.group > 1 else _ONE_GROUP
        strided.pack_bits = view.element.per_item.bit_length() - 1
        strided.addressing = view.addressing
        strided.page_size = view.shape.token if view.addressing is Addressing.PAGED else 0
        if 0 not in view.shape:
            self.watch(view.name, strided, size, reach_of(view.shape, view.strides))

    def watch(self, name: str, holder: Record, size: int, reach: int) -> None:
        """Have `bind` set `holder.address` to the operand's, which must hold `reach` items of `size` bytes."""
        self.bound.append((name, holder, size, reach * size))

    def bind(self, operands: Operands) -> None:
        """Point every field at this call's tensor, and check that its storage is large enough."""
        for name, holder, size, reach in self.bound:
            tensor = operands[name]
            holder.address = address = tensor.data_ptr()
            # A tensor outlives its memory when the storage is resized, as sharded training does to parameters.
            needed, held = tensor.storage_offset() * size + reach, tensor.untyped_storage().nbytes()
            if needed > held or not address:
                raise ValueError(f"{name} needs {needed} bytes, but its storage holds {held if address else 0}")


@step
def row_address(view: Strided, outer: int, head: int, token: int) -> int:
    return view.address + outer * view.outer_stride + head * view.head_stride + token * view.token_stride


@step
def row_bytes(view: Strided) -> int:
    return (view.channels >> view.pack_bits) * view.item_size


@step
def channel_offset(view: Strided, channel: int) -> int:
    """Return the bytes from the start of a row to the item that holds a channel."""
    group = channel >> view.group_bits
    return group * view.group_stride + ((channel - (group << view.group_bits)) >> view.pack_bits) * view.channel_stride


@instruction
def integer_at(view: Any, address: int) -> int:
    """Read an integer of the view's type: lengths, tables and ranges come in any."""
    result = on_stack(Element.INT64, 1)
    for element in each_case(view.get("element"), _INTEGERS):
        result[0] = pointer(address, Element(element))[0]
    return result[0]
