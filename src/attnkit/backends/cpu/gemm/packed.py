"""The GEMM for many tokens, as in BLIS: a block of weights is packed once, and every token then goes by.

    for each segment of the depth:
        panel = W[first:stop, segment]^T            converted; int4 is scaled too, and rounded as `dot` needs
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
from attnkit.backends.cpu.panels import SQUARE, clear_rows
from attnkit.backends.cpu.prefetch import expect_strided, fetch, forget
from attnkit.backends.cpu.simd.lanes import transpose
from attnkit.backends.cpu.simd.memory import copy_first, load, load_integers, staging
from attnkit.backends.cpu.simd.vector import LANES, Vector, to_floats
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, floats_at, invoke, local, pointer, round_up
from attnkit.runtime.language import constant, instruction, step
from attnkit.runtime.record import CACHE_LINE, Floats, Ints, Record
from attnkit.runtime.strided import Strided, channel_offset, row_address, row_bytes
from attnkit.runtime.values import emit

BLOCK_ROWS = 4 * LANES
PANEL_BYTES = BLOCK_ROWS // LANES * STRIP * 4
_INT8, _INT16 = constant(Element.INT8), constant(Element.INT16)
_PER_WORD = Element.INT4.per_item


class _Addresses(Record):
    rows: Annotated[Ints, 2 * PANEL_DEPTH]


class _Int4Strip(Record):
    """A segment of 16 rows, which are in the lanes. A group has at least 16 channels, and may have begun earlier."""

    words: Annotated[Floats, 2 * PANEL_DEPTH // _PER_WORD * LANES]
    scales: Annotated[Floats, (2 * PANEL_DEPTH // LANES + LANES) * LANES]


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
    per_item, claimed = _PER_WORD if args.scales.address else depth, micro.dot.claim()
    for start in range(0, args.padded_channels, segment):
        channels = min(segment, args.padded_channels - start)
        if args.transposed:
            _pack_transposed(args, first, stop, start, channels, panel, interleaver)
        elif args.scales.address:
            _pack_int4(args, first, stop, start, channels, panel, micro.dot)
        else:
            _pack(args, first, stop, start // depth, channels // depth, panel)
        for strip in range(ceil_div(stop - first, LANES)):
            micro.pack_strip(panel + strip * STRIP, channels // depth)
        is_last = start + segment >= args.padded_channels
        _expect(args, work, stop if is_last else first, 0 if is_last else start + segment, segment, per_item)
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
    """Pack a strip at a time. A step is a channel, or the pair of them that shares a lane."""
    real = min(steps, args.w.channels - start)
    for top in range(first, stop, LANES):
        strip = panel + (top - first) // LANES * STRIP
        rows_into_lanes(args.w, top, stop, start, real, strip)
        clear_rows(strip + round_up(real, LANES) * LANES, 0, steps - round_up(real, LANES), LANES)


@step
def _pack_int4(args: GemmArgs, first: int, stop: int, start: int, channels: int, panel: Floats, dot: Dot) -> None:
    """Transpose the words and the scales, which are few, and only then take the nibbles apart."""
    narrow, steps = local(_Int4Strip), _PER_WORD // dot.depth
    words, group = min(channels // _PER_WORD, args.w.channels - start // _PER_WORD), start >> args.group_bits
    groups = ((start + words * _PER_WORD - 1) >> args.group_bits) + 1 - group
    for top in range(first, stop, LANES):
        strip = panel + (top - first) // LANES * STRIP
        rows_into_lanes(args.w, top, stop, start // _PER_WORD, words, narrow.words)
        rows_into_lanes(args.scales, top, stop, group, groups, narrow.scales)
        for word in range(words):
            scales = load(narrow.scales + (((start + word * _PER_WORD) >> args.group_bits) - group) * LANES)
            _dequantise(strip + word * steps * LANES, load_integers(narrow.words + word * LANES), scales, dot)
        clear_rows(strip + words * steps * LANES, 0, channels // dot.depth - words * steps, LANES)


@instruction
def _dequantise(target: Floats, words: Vector, scales: Vector, dot: Dot) -> None:
    on_top = (words << 28 - 4 * index for index in range(_PER_WORD))
    weights = [to_floats(Vector(emit().ashr(x.ir, x.like(28).ir))) * scales for x in on_top]
    for index, operand in enumerate(dot.pack_probs(weights)):
        (target + index * LANES).write(operand.ir)


@step
def rows_into_lanes(view: Strided, top: int, stop: int, start: int, items: int, target: Floats) -> None:
    """Make a vector of each item of the 16 rows from `top` on. The last row before `stop` stands in for later ones."""
    rows = local(_Addresses).rows
    for row in range(LANES):
        rows[row] = row_address(view, 0, 0, min(top + row, stop - 1))
    invoke(view.stage, view, rows, LANES, channel_offset(view, start), items, target, SQUARE)
    for chunk in range(ceil_div(items, LANES)):
        transpose(target + chunk * SQUARE)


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
def _expect(args: GemmArgs, work: GemmWorkspace, first: int, start: int, channels: int, per_item: int) -> None:
    """Queue the weights that will most likely be packed next."""
    view, rows = args.w, min(BLOCK_ROWS, args.rows - first)
    forget(work.ahead)
    if rows <= 0 or view.channel_stride != view.item_size:
        return
    if args.transposed:
        address, size = row_address(view, 0, 0, start) + first * view.item_size, rows * view.item_size
        expect_strided(work.ahead, address, size, view.token_stride, min(channels, args.transposed - start))
    else:
        offset = channel_offset(view, start // per_item)
        size = min(channel_offset(view, channels // per_item), row_bytes(view) - offset)
        expect_strided(work.ahead, row_address(view, 0, 0, first) + offset, size, view.token_stride, rows)
