"""The GEMM for a few tokens, which is bound by reading the weights: the loops around the microkernels `nt` and `nn`.

They are compiled once for all instruction sets.
"""

from typing import Annotated

from attnkit.backends.cpu.gemm.records import GemmArgs, GemmWorkspace, activations_of, room_of
from attnkit.backends.cpu.isa.micro_gemm import GemmMicrokernels
from attnkit.backends.cpu.prefetch import expect, take
from attnkit.problem.view import Element
from attnkit.runtime.instructions import (
    address_of,
    ceil_div,
    clear_bytes,
    copy_bytes,
    invoke,
    local,
    prefetch,
)
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Record
from attnkit.runtime.strided import row_address

_FLOAT = Element.FLOAT32.size
_GROUPS_AHEAD = 4
STREAMS, MOST_TRANSPOSED_TOKENS = 4, 12


class _Sums(Record):
    cells: Annotated[Floats, 32]


class _Gathered(Record):
    activations: Annotated[Floats, 2 * MOST_TRANSPOSED_TOKENS * STREAMS]


class _MicroTile(Record):
    """The arguments of a microkernel: addresses, each with the bytes from one of its rows to the next, and sizes."""

    c: int
    c_stride: int
    a: int
    a_stride: int
    w: int
    w_stride: int
    scales: int
    scales_stride: int
    ahead: int
    ahead_stride: int
    tokens: int
    rows: int
    iterations: int
    adding: int


@step
def expect_weights(args: GemmArgs, work: GemmWorkspace, head: int, first: int, stop: int) -> None:
    """Queue rows for prefetching. Between `begin_gemm` and `gemm`, a kernel may add those of a `gemm_nn` to come."""
    together = stop - first if args.w.token_stride == args.padded_bytes else 1
    for row in range(first, stop if args.w.in_place and not args.streamed else first, max(together, 1)):
        expect(work.ahead, row_address(args.w, 0, head, row), together * args.padded_bytes)


@step
def drive_nt(
    args: GemmArgs, work: GemmWorkspace, start: int, tokens: int, first: int, stop: int, c: Floats, c_pitch: int
) -> None:
    expect_weights(args, work, 0, stop, min(stop + min(args.block_rows, stop - first), args.rows))
    tile, tokens, iterations = local(_MicroTile), tokens + args.sums_weights, args.padded_channels // args.unroll
    w_step, a_step = args.padded_bytes // iterations, args.unroll * args.a_item_size
    segment = ceil_div(iterations, ceil_div(iterations, args.segment))
    pace = ceil_div(args.tile_rows * w_step, ceil_div(tokens, args.tile_tokens))
    tile.c_stride, tile.a_stride, tile.scales_stride = c_pitch * _FLOAT, args.a_stride, args.scales.token_stride
    for top in range(first, stop, args.block_rows):
        rows = min(args.block_rows, stop - top)
        block, tile.w_stride = _readable(args, work, 0, top, rows)
        for done in range(0, iterations, segment):
            tile.iterations, tile.adding = min(segment, iterations - done), done
            for token in range(0, tokens, args.tile_tokens):
                tile.tokens = min(args.tile_tokens, tokens - token)
                tile.a = activations_of(args, start + token) + done * a_step
                for row in range(0, rows, args.tile_rows):
                    tile.c = address_of(c + (token * c_pitch + top - first + row))
                    tile.w, tile.rows = block + row * tile.w_stride + done * w_step, rows - row
                    tile.scales = row_address(args.scales, 0, 0, top + row)
                    tile.ahead, tile.ahead_stride = take(work.ahead, pace, tile.iterations)
                    invoke(args.microkernel, tile)


@step
def drive_streamed(
    args: GemmArgs, work: GemmWorkspace, start: int, tokens: int, first: int, stop: int, c: Floats, c_pitch: int
) -> None:
    """Multiply one micro-tile of tokens, which uses each weight once.

    A micro-tile takes its rows from parts of the block that lie far apart, so that each is read in order. On Zen 3,
    four such streams give half as much bandwidth again as one does, or as neighbouring rows do.
    """
    tile, sums, iterations = local(_MicroTile), local(_Sums).cells, args.padded_channels // args.unroll
    segment, apart = ceil_div(iterations, ceil_div(iterations, args.segment)), ceil_div(stop - first, args.tile_rows)
    w_step, a_step = args.padded_bytes // iterations, args.unroll * args.a_item_size
    tile.tokens, tile.c, tile.c_stride = tokens + args.sums_weights, address_of(sums), args.tile_rows * _FLOAT
    tile.a_stride, tile.w_stride = args.a_stride, apart * args.w.token_stride
    tile.scales_stride, tile.rows = apart * args.scales.token_stride, args.tile_rows
    for top in range(first, first + apart):
        while top + (tile.rows - 1) * apart >= stop:
            tile.rows -= 1
        tile.scales, done = row_address(args.scales, 0, 0, top), 0
        while done < iterations:
            tile.iterations, tile.adding = min(segment, iterations - done), done
            tile.a, tile.w = activations_of(args, start) + done * a_step, row_address(args.w, 0, 0, top) + done * w_step
            invoke(args.microkernel, tile)
            done += segment
        for token in range(tile.tokens):
            for row in range(tile.rows):
                c[token * c_pitch + top - first + row * apart] = sums[token * args.tile_rows + row]


@step
def run_nt(tile: _MicroTile, micro: GemmMicrokernels) -> None:
    c, a, w = (tile.c, tile.c_stride), (tile.a, tile.a_stride), (tile.w, tile.w_stride)
    scales, ahead = (tile.scales, tile.scales_stride), (tile.ahead, tile.ahead_stride)
    micro.nt(c, tile.adding, a, tile.tokens, w, scales, tile.rows, tile.iterations, ahead)


@step
def drive_nn(
    args: GemmArgs,
    work: GemmWorkspace,
    head: int,
    a: int,
    a_stride: int,
    token: int,
    tokens: int,
    c: Floats,
    c_pitch: int,
) -> None:
    tile, band_bytes = local(_MicroTile), args.unroll * args.w.item_size
    pace = ceil_div(band_bytes, ceil_div(tokens, args.tile_tokens))
    start, tile.w_stride = _readable(args, work, head, 0, 0 if token else args.rows)  # the first one makes any copy
    tile.a, tile.a_stride, tile.c_stride = a + token * a_stride, a_stride, c_pitch * _FLOAT
    tile.tokens, tile.rows, tile.adding = min(args.tile_tokens, tokens - token), args.rows, 0
    for band in range(args.padded_channels // args.unroll):
        tile.c, tile.w = address_of(c + band * args.unroll), start + band * band_bytes
        tile.ahead, tile.ahead_stride = take(work.ahead, pace, args.rows)
        invoke(args.microkernel, tile)


@step
def drive_transposed(
    args: GemmArgs, work: GemmWorkspace, start: int, tokens: int, first: int, stop: int, c: Floats, c_pitch: int
) -> None:
    """Multiply one split of the depth, of weights that have that in their rows. It reads streams, as above."""
    tile, view, size = local(_MicroTile), args.w, args.a_item_size
    apart, gathered = args.transposed // (args.splits * STREAMS), address_of(local(_Gathered))
    tile.a_stride, tile.c_stride, tile.rows = STREAMS * size, c_pitch * _FLOAT, STREAMS
    tile.w_stride, tile.ahead, tile.ahead_stride = apart * view.token_stride, 0, 0
    for done in range(apart):
        channel, tile.adding = work.split[0] * STREAMS * apart + done, done
        for token in range(tokens):
            for stream in range(STREAMS):
                source = activations_of(args, start + token) + (channel + stream * apart) * size
                copy_bytes(gathered + (token * STREAMS + stream) * size, source, size)
        for row in range(first, stop, args.unroll):
            tile.w = row_address(view, 0, 0, channel) + row * view.item_size
            for token in range(0, tokens, args.tile_tokens):
                tile.tokens, tile.a = min(args.tile_tokens, tokens - token), gathered + token * tile.a_stride
                tile.c = address_of(c + (token * c_pitch + row - first))
                invoke(args.microkernel, tile)


@step
def run_nn(tile: _MicroTile, micro: GemmMicrokernels) -> None:
    c, a, w = (tile.c, tile.c_stride), (tile.a, tile.a_stride), (tile.w, tile.w_stride)
    micro.nn(c, tile.adding, a, tile.tokens, w, tile.rows, (tile.ahead, tile.ahead_stride))


@step
def _readable(args: GemmArgs, work: GemmWorkspace, head: int, first: int, rows: int) -> tuple[int, int]:
    """Return the address and the stride at which a microkernel finds these rows, after copying them if need be."""
    view, size = args.w, args.w.item_size
    source = row_address(view, 0, head, first)
    if view.in_place:
        return source, view.token_stride
    target, stride = room_of(work), args.padded_bytes
    group = min(1 << view.group_bits, view.channels)
    run = group if view.channel_stride == size else 1
    for start in range(0, view.channels, group):
        for channel in range(0, group, run):
            column, copy = source + channel * view.channel_stride, target + (start + channel) * size
            for row in range(rows):
                prefetch(column + row * view.token_stride + _GROUPS_AHEAD * view.group_stride)
                copy_bytes(copy + row * stride, column + row * view.token_stride, run * size)
        source += view.group_stride
    for row in range(rows):
        clear_bytes(target + row * stride + view.channels * size, stride - view.channels * size)
    return target, stride
