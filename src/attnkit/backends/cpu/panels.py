"""Packed panels, the form in which kernels keep matrices, and the stages that pack and unpack a tensor's rows.

A panel holds its channels in chunks of 16, which lie `pitch` elements apart:

    panel[d // 16 * pitch + row * 16 + d % 16] = matrix[row, d]

So a microkernel reaches all its operands at constant offsets, whatever the head size and the caller's strides, and 16
rows of a chunk are a square block that can be transposed in place. Panels hold float32, except that keys and values may
be kept in the narrower element that an instruction multiplies.
"""

from typing import Annotated, Any, NamedTuple

from attnkit.backends.cpu.simd.lanes import transpose
from attnkit.backends.cpu.simd.memory import clear, copy_first, load, move, staging, store
from attnkit.backends.cpu.simd.vector import LANES, isa, splat
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.view import Element, View
from attnkit.runtime import kernel
from attnkit.runtime.instructions import address_of, ceil_div, invoke, local, pointer, prefetch, round_up
from attnkit.runtime.language import Target, constant, step
from attnkit.runtime.record import Floats, Ints, Record
from attnkit.runtime.strided import Bindings, Strided, channel_offset
from attnkit.runtime.values import Pointer

SQUARE = LANES * LANES
"""The elements in 16 rows of a chunk."""
Matrix = tuple[Pointer[Any], int]
"""The start of a matrix, and its pitch: the elements from one chunk to the next in a panel, or else one row."""
_ROWS_AHEAD = 8
_INT64 = constant(Element.INT64)


class Packing(NamedTuple):
    """The element of a tensor, and that of the panel that it is packed into."""

    stored: Element
    packed: Element = Element.FLOAT32


class RowBindings(Bindings):
    """Bindings that also load the stage with which a kernel reads or writes a tensor's rows, whatever its dtype."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target

    def stage(self, stage: Any, *constants: Any) -> int:
        """Load a stage, and return its address."""
        return kernel.load(stage, self._target, *constants).address

    def reads(self, strided: Strided, view: View | None) -> None:
        self.describe(strided, view)
        if view and view.element is not Element.E8M0:  # exponents are read one at a time
            strided.stage = self.stage(pack_rows, Packing(view.element))

    def writes(self, strided: Strided, view: View | None) -> None:
        self.describe(strided, view)
        if view:
            strided.stage = self.stage(unpack_rows, view.element)


class _ChunkTable(Record):
    offsets: Annotated[Ints, MAX_HEAD_SIZE // LANES]


def panel_floats(rows: int, channels: int) -> int:
    return (-(-rows // LANES) + 1) * LANES * -(-channels // LANES) * LANES


@step
def _find_chunks(view: Strided, chunks: int, offsets: Ints) -> None:
    for chunk in range(chunks):
        offsets[chunk] = channel_offset(view, chunk * LANES)


@step
def pitch_of(rows: int) -> int:
    """Return a panel's pitch. Its 16 spare rows are for micro-tiles to overrun into, and spread the cache sets."""
    return (round_up(rows, LANES) + LANES) * LANES


@step
def pack_rows(
    view: Strided, rows: Ints, count: int, offset: int, channels: int, panel: Floats, pitch: int, packing: Packing
) -> None:
    """Pack `channels` elements from `offset` bytes past each address in `rows`, and fill the last chunk with zeros."""
    element, packed = packing.stored, pointer(address_of(panel), packing.packed)
    stride, gathered = view.channel_stride, staging(element)
    chunks, whole = ceil_div(channels, LANES), channels // LANES if stride == element.size else 0
    offsets = local(_ChunkTable).offsets
    _find_chunks(view, chunks, offsets)
    for row in range(count):
        source, later = rows[row] + offset, rows[min(row + _ROWS_AHEAD, count - 1)] + offset
        target = packed + row * LANES
        for chunk in range(whole):
            prefetch(later + offsets[chunk])
            move(target + chunk * pitch, pointer(source + offsets[chunk], element))
        for chunk in range(whole, chunks):
            items = min(LANES, channels - chunk * LANES) // element.per_item
            _gather(gathered, source + offsets[chunk], stride, items, element)
            move(target + chunk * pitch, gathered)


@step
def read_row(view: Strided, address: int, count: int, row: Floats) -> None:
    """Read a row as float32. A panel of one row, with no gap between its chunks, is a plain row."""
    source = staging(_INT64)
    source[0] = address
    for first in range(0, count, MAX_HEAD_SIZE):
        channels = min(count - first, MAX_HEAD_SIZE)
        invoke(view.stage, view, source, 1, channel_offset(view, first), channels, row + first, LANES)


@step
def _gather(target: Pointer[Any], source: int, stride: int, items: int, element: Element) -> None:
    """Fill a chunk with so many items, and then zeros."""
    if isa().masks_loads and stride == element.size:
        copy_first(target, pointer(source, element), items)
        return
    clear(target)
    for item in range(items):
        target[item] = pointer(source + item * stride, element)[0]


@step
def unpack_rows(view: Strided, rows: Ints, count: int, panel: Floats, pitch: int, element: Element) -> None:
    """Round each row of a panel to `element`, and store it at its address in `rows`."""
    stride, channels, rounded = view.channel_stride, view.channels, staging(element)
    chunks, whole = ceil_div(channels, LANES), channels // LANES if stride == element.size else 0
    offsets = local(_ChunkTable).offsets
    _find_chunks(view, chunks, offsets)
    for row in range(count):
        source, target = panel + row * LANES, rows[row]
        for chunk in range(whole):
            store(pointer(target + offsets[chunk], element), load(source + chunk * pitch))
        for chunk in range(whole, chunks):
            store(rounded, load(source + chunk * pitch))
            for item in range(min(LANES, channels - chunk * LANES) // element.per_item):
                pointer(target + offsets[chunk] + item * stride, element)[0] = rounded[item]


@step
def divide_rows(panel: Floats, pitch: int, rows: int, channels: int, divisors: Floats) -> None:
    """Divide each row by its divisor. A divisor of 0 makes its row 0, whatever it held."""
    for row in range(rows):
        for chunk in range(ceil_div(channels, LANES)):
            at = panel + (chunk * pitch + row * LANES)
            store(at, load(at) / divisors[row] if divisors[row] != 0 else splat(0.0))


@step
def clear_rows(panel: Pointer[Any], pitch: int, rows: int, channels: int) -> None:
    for chunk in range(ceil_div(channels, LANES)):
        for row in range(rows):
            clear(panel + (chunk * pitch + row * LANES))


@step
def transpose_blocks(panel: Floats, pitch: int, rows: int, chunks: int) -> None:
    """Transpose each 16 x 16 block, to switch between channels in the lanes and rows in the lanes."""
    for chunk in range(chunks):
        for row in range(0, rows, LANES):
            transpose(panel + (chunk * pitch + row * LANES))
