"""The GEMM for many tokens, as in BLIS: a block of weights is packed once, and every token then goes by.

    for each segment of the depth:
        panel = W[first:stop, segment]^T            converted, and dequantised if it is int4
        for each micro-tile of tokens:
            for each strip of the panel:
                C[tokens, strip] += A[tokens, segment] @ panel[:, strip]

A strip has 16 rows of W in the lanes, so nothing is summed across lanes. Packing takes any strides.
"""

from typing import Annotated

from attnkit.backends.cpu.gemm.records import GemmArgs, GemmWorkspace, activations_of, room_of
from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.isa.micro_gemm import PANEL_DEPTH, STRIP, GemmMicrokernels
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.panels import SQUARE, clear_rows, read_row
from attnkit.backends.cpu.prefetch import expect_strided, fetch, forget
from attnkit.backends.cpu.simd.lanes import transpose
from attnkit.backends.cpu.simd.memory import copy_first, load, staging, store
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, floats_at, invoke, local, pointer, round_up
from attnkit.runtime.language import constant, step
from attnkit.runtime.record import CACHE_LINE, Floats, Ints, Record
from attnkit.runtime.strided import Strided, channel_offset, row_address, row_bytes

BLOCK_ROWS = 4 * LANES
PANEL_BYTES = BLOCK_ROWS // LANES * STRIP * 4
_INT8, _INT16 = constant(Element.INT8), constant(Element.INT16)


class _Addresses(Record):
    rows: Annotated[Ints, 2 * PANEL_DEPTH]
    scales: Annotated[Floats, PANEL_DEPTH // LANES + LANES]


@step
def drive_packed(
    args: GemmArgs,
    work: GemmWorkspace,
    token: int,
    tokens: int,
    first: int,
    stop: int,
    c: Floats,
    c_pitch: int,
    micro: GemmMicrokernels,
    interleaver: PrefillMicrokernels,
) -> None:
    panel, depth, width = floats_at(room_of(work)), micro.dot.depth, micro.strips * LANES
    segment = round_up(ceil_div(args.padded_channels, ceil_div(args.padded_channels, args.segment)), LANES * depth)
    calls = ceil_div(tokens, args.tile_tokens) * ceil_div(stop - first, width)
    claimed = micro.dot.claim()
    for start in range(0, args.padded_channels, segment):
        channels = min(segment, args.padded_channels - start)
        if args.transposed:
            _pack_transposed(args, first, stop, start, channels, panel, interleaver)
        else:
            _pack(args, first, stop, start // depth, channels // depth, panel)
        for strip in range(ceil_div(stop - first, LANES)):
            micro.pack_strip(panel + strip * STRIP, channels // depth)
        is_last = start + segment >= args.padded_channels
        _expect(args, work, stop if is_last else first, 0 if is_last else start + segment, segment, depth)
        pace = round_up(ceil_div(work.ahead.queued, calls), CACHE_LINE)
        for tile in range(0, tokens, args.tile_tokens):
            a = activations_of(args, token + tile) + start * args.a_item_size, args.a_stride
            for row in range(0, stop - first, width):
                fetch(work.ahead, pace)
                target = address_of(c + (tile * c_pitch + row)), c_pitch * 4
                micro.packed(target, start, a, tokens - tile, panel + row // LANES * STRIP, channels // depth)
    micro.dot.restore(claimed)


@step
def pack_token(target: Floats, row: Floats, channels: int, dot: Dot) -> None:
    """Pack activations for `dot`, where the instruction set's other microkernels would not take them so."""
    for channel in range(0, round_up(channels, LANES * dot.depth), LANES):
        dot.store(dot.packed(target) + channel, load(row + channel))


@step
def pack_int8_pairs(
    view: Strided, rows: Ints, count: int, offset: int, pairs: int, panel: Floats, pitch: int, dot: Dot
) -> None:
    """Do what `pack_rows` does, for pairs of int8. Each becomes a lane of two bfloat16, which hold them exactly."""
    last = staging(_INT16)
    for row in range(count):
        for pair in range(0, pairs, LANES):
            source, target = pointer(rows[row] + offset, _INT16) + pair, panel + (pair // LANES * pitch + row * LANES)
            if pair + LANES > pairs:
                copy_first(last, source, pairs - pair)
                source = last
            for half in range(2):
                dot.store(dot.packed(target) + half * LANES, load(pointer(address_of(source), _INT8) + half * LANES))


@step
def _pack(args: GemmArgs, first: int, stop: int, start: int, steps: int, panel: Floats) -> None:
    """Pack and transpose 16 rows at a time. A step is a channel, or the pair of them that shares a lane."""
    view, found = args.w, local(_Addresses)
    real = min(steps, view.channels - start)
    for top in range(first, stop, LANES):
        strip = panel + (top - first) // LANES * STRIP
        for row in range(LANES):
            found.rows[row] = row_address(view, 0, 0, min(top + row, stop - 1))
        invoke(view.stage, view, found.rows, LANES, channel_offset(view, start), real, strip, SQUARE)
        clear_rows(strip + round_up(real, LANES) * LANES, 0, steps - round_up(real, LANES), LANES)
        for row in range(LANES if args.scales.address else 0):
            _dequantise(args, min(top + row, stop - 1), start, real, strip + row * LANES, found.scales)
        for chunk in range(ceil_div(real, LANES)):
            transpose(strip + chunk * SQUARE)


@step
def _dequantise(args: GemmArgs, row: int, start: int, count: int, chunks: Floats, scales: Floats) -> None:
    view, first = args.scales, start >> args.group_bits
    groups = ((start + count - 1) >> args.group_bits) + 1 - first
    read_row(view, row_address(view, 0, 0, row) + first * view.channel_stride, groups, scales)
    for channel in range(0, count, LANES):
        at = chunks + channel * LANES
        store(at, load(at) * scales[((start + channel) >> args.group_bits) - first])


@step
def _pack_transposed(
    args: GemmArgs, first: int, stop: int, start: int, channels: int, panel: Floats, micro: PrefillMicrokernels
) -> None:
    """Pack weights whose depth is already in their rows."""
    view, found, dot = args.w, local(_Addresses), micro.dot
    real, pitch = min(channels, args.transposed - start), STRIP * dot.depth
    for row in range(real):
        found.rows[row] = row_address(view, 0, 0, start + row)
    invoke(view.stage, view, found.rows, real, first * view.channel_stride, stop - first, panel, pitch)
    clear_rows(dot.packed(panel) + real * LANES, pitch, channels - real, stop - first)
    micro.pack_v(dot.packed(panel), dot.packed(panel), pitch, channels, ceil_div(stop - first, LANES), dot)


@step
def _expect(args: GemmArgs, work: GemmWorkspace, first: int, start: int, channels: int, depth: int) -> None:
    """Queue the weights that will most likely be packed next."""
    view, rows = args.w, min(BLOCK_ROWS, args.rows - first)
    forget(work.ahead)
    if rows <= 0 or view.channel_stride != view.item_size:
        return
    if args.transposed:
        address, size = row_address(view, 0, 0, start) + first * view.item_size, rows * view.item_size
        expect_strided(work.ahead, address, size, view.token_stride, min(channels, args.transposed - start))
    else:
        offset = channel_offset(view, start // depth)
        size = min(channel_offset(view, channels // depth), row_bytes(view) - offset)
        expect_strided(work.ahead, row_address(view, 0, 0, first) + offset, size, view.token_stride, rows)
