"""A GEMM of activations by a layer's weights, for other operators' kernels to call. It reads weights where they lie.

    gemm       C[token, n] = sum over k of A[token, k] * W[n, k]       as `F.linear`; floats, or int8 into exact int32
    gemm_nn    C[token, n] = sum over k of A[token, k] * W[k, n]       for floats

No packed copy of W is kept, so none can go stale or double the memory. The microkernels convert weights in registers,
and prefetch as many bytes as they use. Weights in any other layout (NZ, transposed, ragged) are copied block by block.

A launcher calls `describe_gemm`, points `args.a` at `args.a_stride` bytes for each of `padded_tokens`, and gives each
thread a `GemmWorkspace` of `workspace_bytes`. Its kernel then does:

    for each token, and each 16 channels below `args.padded_channels`, with zeros past the last:
        pack_activations(activations_of(args, token), channel, value, args.w.element)
    pack_ones(args, tokens)
    for each run of W's rows, `first` to `stop`, on any thread:
        begin_gemm(args, work, first, stop)
        gemm(args, work, tokens, first, stop, c, c_pitch)

If `args.sums_weights` is set, C gets one more token, which holds the sum of each row of int8 weights. Asymmetric
quantisation needs that, and so may the instruction set: the other tokens' results are then right only after
`exact_products`.
"""

from dataclasses import replace

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.isa.micro_gemm import GemmMicrokernels
from attnkit.backends.cpu.panels import Matrix
from attnkit.backends.cpu.prefetch import Prefetcher, expect, forget, take
from attnkit.backends.cpu.simd.vector import LANES, Vector, isa, splat
from attnkit.problem.view import Element, View
from attnkit.runtime import kernel
from attnkit.runtime.instructions import address_of, ceil_div, clear_bytes, copy_bytes, invoke, local, prefetch
from attnkit.runtime.language import Target, instruction, step
from attnkit.runtime.record import CACHE_LINE, Floats, Record
from attnkit.runtime.strided import Bindings, Strided, row_address
from attnkit.runtime.values import each_case

_FLOAT = Element.FLOAT32.size
_WEIGHTS = (Element.INT8, Element.BFLOAT16, Element.FLOAT16, Element.FLOAT32)
_BLOCK_BYTES = 144 << 10  # the block in use and the next fill about half of the second-level cache
_MOST_BLOCK_ROWS = 96
_GROUPS_AHEAD = 4


class GemmArgs(Record):
    """One matrix of weights, how it is tiled, and where its packed activations are."""

    w: Strided
    """Its rows are on the token axis, and its stage is the microkernel."""
    rows: int
    padded_channels: int
    padded_bytes: int
    """The length of a row, as the microkernel reads it."""
    block_rows: int
    """A segment of so many rows stays in the second-level cache while every micro-tile of tokens goes by."""
    tile_tokens: int
    tile_rows: int
    unroll: int
    """The channels that one iteration of the microkernel takes. For `gemm_nn`, those that one call takes."""
    segment: int
    """The depth is taken in segments of at most so many iterations, so that what is reused stays in the caches."""
    a: int
    a_stride: int
    a_item_size: int
    sums_weights: int
    """1 if a token of ones follows the others."""
    driver: int
    """The address of the loops around the microkernel, which are compiled once for all instruction sets."""


class GemmWorkspace(Record):
    """One thread's memory. Room for a copied block of weights follows it."""

    ahead: Prefetcher


def describe_gemm(args: GemmArgs, weights: View, bindings: Bindings, isa: Isa, *, sums_weights: bool = False) -> None:
    """Fill in the arguments of `gemm`, except for the address `a`."""
    micro, size = isa.gemm(weights.element), weights.element.size
    _describe_weights(args, weights, micro.unroll, bindings)
    args.w.stage, args.driver = kernel.load(run_nt, isa, micro).address, kernel.load(_drive_nt, Target()).address
    args.tile_tokens, args.tile_rows, args.segment = micro.tile_tokens, micro.tile_rows, micro.segment // micro.unroll
    rows = _BLOCK_BYTES // (min(weights.channels, micro.segment) * size)
    args.block_rows = min(max(rows // LANES * LANES, LANES), _MOST_BLOCK_ROWS)
    args.a_item_size, args.sums_weights = micro.dot.element.size, sums_weights or micro.dot.unsigned_offset > 0
    args.a_stride = _spaced(args.padded_channels * args.a_item_size)


def describe_gemm_nn(args: GemmArgs, weights: View, bindings: Bindings, isa: Isa, *, tile_tokens: int) -> None:
    """Fill in the arguments of `gemm_nn`, which will take up to `tile_tokens` at a time, as a `gemm` before it does.

    It reads activations as float32 if `args.a_item_size` is 4, and otherwise as `pack_activations` leaves them.
    """
    micro = isa.gemm(weights.element)
    if weights.shape.token % micro.dot.depth:
        micro = replace(micro, dot=isa.dot(Element.FLOAT32))
    _describe_weights(args, weights, micro.band, bindings)
    args.w.stage, args.driver = kernel.load(run_nn, isa, micro).address, kernel.load(_drive_nn, Target()).address
    args.tile_tokens, args.block_rows, args.a_item_size = tile_tokens, args.rows, micro.dot.element.size


def _describe_weights(args: GemmArgs, weights: View, unroll: int, bindings: Bindings) -> None:
    bindings.describe(args.w, weights)
    args.rows, args.unroll, args.padded_channels = weights.shape.token, unroll, padded(weights.channels, unroll)
    args.padded_bytes = args.padded_channels * weights.element.size
    args.w.in_place = weights.strides.channel == 1 and weights.shape.group == 1 and weights.channels % unroll == 0


def workspace_bytes(args: GemmArgs) -> int:
    return GemmWorkspace.size + (0 if args.w.in_place else args.block_rows * args.padded_bytes)


def padded_tokens(args: GemmArgs, tokens: int) -> int:
    """Return how many tokens A and C need room for: micro-tiles are whole, and the token of ones may start another."""
    return padded(tokens, args.tile_tokens) + args.tile_tokens


def pitch_for(floats: int) -> int:
    """Return a pitch for C, or for other rows of so many floats, that leaves room for micro-tiles to overrun."""
    return _spaced(floats * _FLOAT) // _FLOAT


def _spaced(size: int) -> int:
    """Add that room, and round to an odd number of cache lines, so that rows fall in different cache sets."""
    return (padded(size, CACHE_LINE) + GemmMicrokernels.band * _FLOAT) | CACHE_LINE


def padded(count: int, unit: int) -> int:
    return -(-count // unit) * unit


# What kernels call.


@step
def activations_of(args: GemmArgs, token: int) -> int:
    return args.a + token * args.a_stride


@instruction
def pack_activations(row: int, channel: int, value: Vector, weights: int) -> None:
    """Store 16 activations. For int8 `weights` they are rounded and saturated; others must hold them exactly."""
    for element in each_case(weights, _WEIGHTS):
        isa().gemm(Element(element)).pack_a(row, channel, value)


@step
def pack_ones(args: GemmArgs, tokens: int) -> None:
    """Add the token of ones after the others, if there is to be one."""
    for channel in range(0, args.padded_channels if args.sums_weights else 0, LANES):
        pack_activations(activations_of(args, tokens), channel, splat(1 - _unsigned_offset()), args.w.element)


@instruction
def exact_products(products: Vector, weight_sums: Vector) -> Vector:
    """Return 16 int32 of C without what the instruction set's unsigned activations have added to them."""
    return products - weight_sums * _unsigned_offset()


@instruction
def _unsigned_offset() -> int:
    return isa().dot(Element.INT8).unsigned_offset


@step
def begin_gemm(args: GemmArgs, work: GemmWorkspace, first: int, stop: int) -> None:
    """Start the queue of prefetches with these rows, but for their first block, which the last `gemm` has fetched."""
    forget(work.ahead)
    expect_weights(args, work, 0, min(first + args.block_rows, stop), stop)


@step
def expect_weights(args: GemmArgs, work: GemmWorkspace, head: int, first: int, stop: int) -> None:
    """Queue rows for prefetching. Between `begin_gemm` and `gemm`, a kernel may add those of a `gemm_nn` to come."""
    together = stop - first if args.w.token_stride == args.padded_bytes else 1
    for row in range(first, stop if args.w.in_place else first, max(together, 1)):
        expect(work.ahead, row_address(args.w, 0, head, row), together * args.padded_bytes)


@step
def gemm(args: GemmArgs, work: GemmWorkspace, tokens: int, first: int, stop: int, c: Floats, c_pitch: int) -> None:
    """Compute c[token * c_pitch + n - first] for the rows n of W from `first` to `stop`, and prefetch the next ones."""
    invoke(args.driver, args, work, tokens, first, stop, c, c_pitch)


@step
def gemm_nn(args: GemmArgs, work: GemmWorkspace, head: int, a: Matrix, token: int, tokens: int, c: Matrix) -> None:
    """Multiply one micro-tile of `a`'s tokens, from `token` on, by one head's matrix, into the first rows of `c`.

    Of all `tokens`, the micro-tiles must come in order. It prefetches what is left in the queue of `begin_gemm`.
    """
    invoke(args.driver, args, work, head, address_of(a[0]), a[1] * _FLOAT, token, tokens, c[0], c[1])


# The loops around the microkernels.


class _MicroTile(Record):
    """The arguments of a microkernel: addresses, each with the bytes from one of its rows to the next, and sizes."""

    c: int
    c_stride: int
    a: int
    a_stride: int
    w: int
    w_stride: int
    ahead: int
    ahead_stride: int
    tokens: int
    rows: int
    iterations: int
    adding: int


@step
def _drive_nt(args: GemmArgs, work: GemmWorkspace, tokens: int, first: int, stop: int, c: Floats, c_pitch: int) -> None:
    expect_weights(args, work, 0, stop, min(stop + min(args.block_rows, stop - first), args.rows))
    tile, tokens, iterations = local(_MicroTile), tokens + args.sums_weights, args.padded_channels // args.unroll
    w_step, a_step = args.unroll * args.w.item_size, args.unroll * args.a_item_size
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
                tile.tokens, tile.a = min(args.tile_tokens, tokens - token), activations_of(args, token) + done * a_step
                for row in range(0, rows, args.tile_rows):
                    tile.c = address_of(c + (token * c_pitch + top - first + row))
                    tile.w, tile.rows = block + row * tile.w_stride + done * w_step, rows - row
                    tile.ahead, tile.ahead_stride = take(work.ahead, pace, tile.iterations)
                    invoke(args.w.stage, tile)


@step
def run_nt(tile: _MicroTile, micro: GemmMicrokernels) -> None:
    c, a, w = (tile.c, tile.c_stride), (tile.a, tile.a_stride), (tile.w, tile.w_stride)
    micro.nt(c, tile.adding, a, tile.tokens, w, tile.rows, tile.iterations, (tile.ahead, tile.ahead_stride))


@step
def _drive_nn(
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
    tile.tokens, tile.rows = min(args.tile_tokens, tokens - token), args.rows
    for band in range(args.padded_channels // args.unroll):
        tile.c, tile.w = address_of(c + band * args.unroll), start + band * band_bytes
        tile.ahead, tile.ahead_stride = take(work.ahead, pace, args.rows)
        invoke(args.w.stage, tile)


@step
def run_nn(tile: _MicroTile, micro: GemmMicrokernels) -> None:
    c, a, w = (tile.c, tile.c_stride), (tile.a, tile.a_stride), (tile.w, tile.w_stride)
    micro.nn(c, a, tile.tokens, w, tile.rows, (tile.ahead, tile.ahead_stride))


@step
def _readable(args: GemmArgs, work: GemmWorkspace, head: int, first: int, rows: int) -> tuple[int, int]:
    """Return the address and the stride at which a microkernel finds these rows, after copying them if need be."""
    view, size = args.w, args.w.item_size
    source = row_address(view, 0, head, first)
    if view.in_place:
        return source, view.token_stride
    target, stride = address_of(work) + GemmWorkspace.size, args.padded_bytes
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
