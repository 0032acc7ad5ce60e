"""The GEMM for a few tokens, which is bound by reading the weights: the loops around the microkernels `nt` and `nn`.

They are compiled once for all instruction sets.
"""

from attnkit.backends.cpu.gemm.records import GemmArgs, GemmWorkspace, activations_of, room_of
from attnkit.backends.cpu.isa.micro_gemm import GemmMicrokernels
from attnkit.backends.cpu.panels import read_row
from attnkit.backends.cpu.prefetch import expect, take
from attnkit.problem.view import Element
from attnkit.runtime.instructions import (
    address_of,
    ceil_div,
    clear_bytes,
    copy_bytes,
    floats_at,
    invoke,
    local,
    prefetch,
)
from attnkit.runtime.language import step
from attnkit.runtime.record import CACHE_LINE, Floats, Record
from attnkit.runtime.strided import row_address

_FLOAT = Element.FLOAT32.size
_GROUPS_AHEAD = 4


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
    for row in range(first, stop if args.w.in_place and not args.lead else first, max(together, 1)):
        expect(work.ahead, row_address(args.w, 0, head, row), together * args.padded_bytes)


@step
def drive_nt(
    args: GemmArgs, work: GemmWorkspace, start: int, tokens: int, first: int, stop: int, c: Floats, c_pitch: int
) -> None:
    expect_weights(args, work, 0, stop, min(stop + min(args.block_rows, stop - first), args.rows))
    tile, tokens, iterations = local(_MicroTile), tokens + args.sums_weights, args.padded_channels // args.unroll
    w_step, a_step = args.padded_bytes // iterations, args.unroll * args.a_item_size
    tile.scales_stride = _widen_scales(args, work, first, stop) if args.scales.address else 0
    segment = ceil_div(iterations, ceil_div(iterations, args.segment))
    pace = ceil_div(args.tile_rows * w_step, ceil_div(tokens, args.tile_tokens))
    tile.c_stride, tile.a_stride = c_pitch * _FLOAT, args.a_stride
    # A single micro-tile of tokens reuses nothing, and takes the weights in the order in which they are prefetched.
    height = args.tile_rows if tokens <= args.tile_tokens and args.w.in_place else args.block_rows
    for top in range(first, stop, height):
        rows = min(height, stop - top)
        block, tile.w_stride = _readable(args, work, 0, top, rows)
        for done in range(0, iterations, segment):
            tile.iterations, tile.adding = min(segment, iterations - done), done
            for token in range(0, tokens, args.tile_tokens):
                tile.tokens = min(args.tile_tokens, tokens - token)
                tile.a = activations_of(args, start + token) + done * a_step
                for row in range(0, rows, args.tile_rows):
                    tile.c = address_of(c + (token * c_pitch + top - first + row))
                    tile.w, tile.rows = block + row * tile.w_stride + done * w_step, rows - row
                    tile.scales = room_of(work) + (top - first + row) * tile.scales_stride
                    if args.lead:
                        tile.ahead, tile.ahead_stride = block + args.lead + done * pace, pace
                    else:
                        tile.ahead, tile.ahead_stride = take(work.ahead, pace, tile.iterations)
                    invoke(args.microkernel, tile)


@step
def _widen_scales(args: GemmArgs, work: GemmWorkspace, first: int, stop: int) -> int:
    """Convert these rows' scales to float32 in the workspace, and prefetch the next. Return the bytes of each row's."""
    view, count = args.scales, (stop - first) * args.scales.channels
    source = row_address(view, 0, 0, first)
    read_row(view, source, count, floats_at(room_of(work)))
    for offset in range(0, count * view.item_size, CACHE_LINE):
        prefetch(source + count * view.item_size + offset)
    return view.channels * _FLOAT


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
    """Multiply weights that have their depth in the rows: a few rows at a time, while the next few are prefetched."""
    tile, view, depth = local(_MicroTile), args.w, args.transposed
    tile.a_stride, tile.c_stride = args.a_stride, c_pitch * _FLOAT
    tile.w_stride = tile.ahead_stride = view.token_stride
    for done in range(0, depth, args.segment):
        tile.rows, tile.adding = min(args.segment, depth - done), done
        for row in range(first, stop, args.unroll):
            tile.w = row_address(view, 0, 0, done) + row * view.item_size
            tile.ahead = tile.w + args.lead
            for token in range(0, tokens, args.tile_tokens):
                tile.tokens, tile.c = (
                    min(args.tile_tokens, tokens - token),
                    address_of(c + (token * c_pitch + row - first)),
                )
                tile.a = activations_of(args, start + token) + done * args.a_item_size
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
