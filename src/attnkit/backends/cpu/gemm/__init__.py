"""The GEMM of activations by a layer's weights, which `linear` and `mla_preprocess` share.

    gemm       C[token, n] = sum over k of A[token, k] * W[n, k]       as `F.linear`; floats, or int8 into exact int32
    gemm_nn    C[token, n] = sum over k of A[token, k] * W[k, n]       for floats, and one micro-tile of tokens

No packed copy of W is kept, so none can go stale or double the memory. For a few tokens, the microkernels read weights
where they lie, convert them in registers, and prefetch as many bytes as they use (`in_place`). For many, each block of
weights is packed on the way (`packed`).

A launcher calls `describe_product` or `describe_gemm`, points `args.a` at `args.a_stride` bytes for each of
`padded_tokens`, and gives each thread a `GemmWorkspace` of `workspace_bytes`. Its kernel then does:

    for each token:
        pack_token(args, token, row, channels)
    pack_ones(args, tokens)
    for each run of W's rows, `first` to `stop`, on any thread:
        begin_gemm(args, work, first, stop)
        gemm(args, work, 0, tokens, first, stop, c, c_pitch)

If `args.sums_weights` is set, C gets one more token, which holds the sum of each row of int8 weights. Asymmetric
quantisation needs that, and so may the instruction set: the other tokens' results are then right only after
`exact_products`.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from attnkit.backends.cpu.gemm import packed
from attnkit.backends.cpu.gemm.in_place import (
    MOST_TRANSPOSED_TOKENS,
    STREAMS,
    drive_nn,
    drive_nt,
    drive_streamed,
    drive_transposed,
    expect_weights,
    run_nn,
    run_nt,
)
from attnkit.backends.cpu.gemm.records import GemmArgs, GemmWorkspace, activations_of
from attnkit.backends.cpu.isa import Isa, micro_int4
from attnkit.backends.cpu.isa.micro_gemm import PANEL_DEPTH, GemmMicrokernels
from attnkit.backends.cpu.isa.micro_int4 import UNIT
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.panels import Matrix, Packing, RowBindings, pack_rows
from attnkit.backends.cpu.prefetch import forget
from attnkit.backends.cpu.simd.lanes import first_lanes
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, isa, select, splat
from attnkit.problem.view import Element, View
from attnkit.runtime import kernel
from attnkit.runtime.instructions import address_of, floats_at, invoke
from attnkit.runtime.language import Target, instruction, step
from attnkit.runtime.record import CACHE_LINE, Floats
from attnkit.runtime.strided import Bindings
from attnkit.runtime.values import each_case

_FLOAT = Element.FLOAT32.size
_WEIGHTS = (Element.INT8, Element.BFLOAT16, Element.FLOAT16, Element.FLOAT32)
_BLOCK_BYTES = 144 << 10  # the block in use and the next fill about half of the second-level cache
_MOST_BLOCK_ROWS = 96
_FEW_ROWS = 32  # fewer would leave a packed panel's lanes idle
_MANY_TOKENS = 40  # from here on, packing the weights costs less than summing across lanes
_TILE_TOKENS = 16  # by counts of instructions, a matrix unit pays for the packing from about half as many
_MOST_TRANSPOSED_ROWS, _MOST_SPLITS, _LEAST_SPLIT_CHANNELS = 8192, 8, 192


class Method(Enum):
    """How float activations are multiplied. Matrices that share their activations must share this too."""

    IN_PLACE = auto()
    TRANSPOSED = auto()
    """In place too, for weights that have their depth in the rows."""
    PACKED = auto()
    """For many tokens."""
    PACKED_FLOAT32 = auto()
    """The same, for layouts in which bfloat16 cannot be packed in pairs."""
    TILES = auto()
    """Packed too, for a matrix unit."""


def method_for(matrices: Sequence[View], x: View, isa: Isa) -> Method:
    tokens = x.shape.token
    pairs = all(_is_transposed(w) or (w.strides.channel == 1 and w.channels % 2 == 0) for w in matrices)
    narrow = all(w.shape.token < _FEW_ROWS and w.element is not Element.INT4 for w in matrices)
    if pairs and not narrow and tokens >= _TILE_TOKENS and all(isa.tile_gemm(x.element, w.element) for w in matrices):
        return Method.TILES
    if narrow or (tokens < _MANY_TOKENS and all(_has_whole_rows(w) for w in matrices)):
        return Method.IN_PLACE
    if tokens <= MOST_TRANSPOSED_TOKENS and all(_has_whole_columns(w) for w in matrices):
        return Method.TRANSPOSED
    return Method.PACKED if pairs else Method.PACKED_FLOAT32


def _has_whole_rows(weights: View) -> bool:
    return weights.strides.channel == 1 and (weights.element is not Element.INT4 or weights.channels % UNIT == 0)


def _has_whole_columns(weights: View) -> bool:
    fits = weights.shape.token % GemmMicrokernels.band == 0 and weights.channels % STREAMS == 0
    return fits and _is_transposed(weights) and weights.element is not Element.INT8


def _is_transposed(weights: View) -> bool:
    return weights.strides.token == 1 != weights.strides.channel and weights.element is not Element.INT4


def describe_product(
    args: GemmArgs, method: Method, x: View, weights: View, scales: View | None, bindings: RowBindings, isa: Isa
) -> None:
    """Fill in the arguments of `gemm` for float activations, except for the address `a`.

    int4 weights are multiplied by their `scales`. The caller applies those of int8 weights to C.
    """
    is_quantised, args.rows = weights.element in (Element.INT8, Element.INT4), weights.shape.token
    bindings.reads(args.scales, scales)
    tokens, group = x.shape.token, weights.channels // scales.channels if scales else 1
    args.group_bits, scales_element = group.bit_length() - 1, scales.element if scales else Element.FLOAT32
    if method is Method.TRANSPOSED:
        _describe_transposed(args, weights, isa.gemm(weights.element), bindings)
    elif method is Method.TILES and (tiles := isa.tile_gemm(x.element, weights.element)):
        _describe_packed(args, weights, tiles, bindings)
        args.pack = bindings.stage(packed.pack_token, tiles.dot)
    elif method is not Method.IN_PLACE:
        paired = method is Method.PACKED and isa.dot(x.element).depth > 1
        _describe_packed(args, weights, isa.gemm(x.element if paired else Element.FLOAT32), bindings)
    elif is_quantised and (own := isa.quantised_gemm(x.element, weights.element, group, scales_element, tokens)):
        _describe_nt(args, weights, own, tokens, bindings, isa)
        args.pack = bindings.stage(micro_int4.pack_token, own)
        args.a_stride = _spaced(-(-args.padded_channels // own.unit) * own.unit_floats * _FLOAT)
    else:
        multiplied = isa.multiplies_int8_as(x.element) if is_quantised else weights.element
        micro = GemmMicrokernels.fitting(isa, weights.element, isa.dot(multiplied), single=tokens == 1)
        _describe_nt(args, weights, micro, tokens, bindings, isa)
        args.a_format = multiplied


def describe_gemm(
    args: GemmArgs, weights: View, tokens: int, bindings: Bindings, isa: Isa, *, sums_weights: bool = False
) -> None:
    """Fill in the arguments of `gemm` for activations of the weights' element, except for the address `a`."""
    micro = isa.gemm(weights.element)
    args.sums_weights = sums_weights or micro.dot.unsigned_offset > 0
    _describe_nt(args, weights, micro, tokens + args.sums_weights, bindings, isa)


def _describe_nt(
    args: GemmArgs, weights: View, micro: GemmMicrokernels, tokens: int, bindings: Bindings, isa: Isa
) -> None:
    _describe_weights(args, weights, micro.unroll, bindings)
    args.streamed = tokens <= micro.tile_tokens and args.w.in_place
    args.microkernel = kernel.load(run_nt, isa, replace(micro, prefetches_rows=bool(args.streamed))).address
    args.driver = kernel.load(drive_streamed if args.streamed else drive_nt, Target()).address
    args.tile_tokens, args.tile_rows, args.segment = micro.tile_tokens, micro.tile_rows, micro.segment // micro.unroll
    rows = _BLOCK_BYTES * args.padded_channels // (min(args.padded_channels, micro.segment) * args.padded_bytes)
    args.block_rows = min(max(rows // LANES * LANES, LANES), _MOST_BLOCK_ROWS)
    args.room = 0 if args.w.in_place else args.block_rows * args.padded_bytes
    _describe_activations(args, weights.element, micro)


def _describe_transposed(args: GemmArgs, weights: View, micro: GemmMicrokernels, bindings: RowBindings) -> None:
    bindings.describe(args.w, swapped(weights))
    args.microkernel = bindings.stage(run_nn, replace(micro, prefetches_rows=True))
    args.driver, args.transposed = kernel.load(drive_transposed, Target()).address, weights.channels
    args.tile_tokens, args.unroll, args.block_rows = micro.tile_tokens, micro.band, _MOST_TRANSPOSED_ROWS
    args.padded_channels, args.splits = padded(weights.channels, LANES), 1
    # Threads that shared each row would read it in short runs. The splits, and so the bits, do not depend on them.
    while args.splits < _MOST_SPLITS and weights.channels % (2 * args.splits * STREAMS) == 0:
        if weights.channels // args.splits < 2 * _LEAST_SPLIT_CHANNELS:
            break
        args.splits *= 2
    _describe_activations(args, micro.dot.element, micro)


def _describe_packed(args: GemmArgs, weights: View, micro: GemmMicrokernels, bindings: RowBindings) -> None:
    multiplied, depth, transposed = micro.weights, micro.dot.depth, _is_transposed(weights)
    bindings.describe(args.w, swapped(weights) if transposed else weights)
    stage: tuple[Any, ...] = pack_rows, Packing(weights.element, multiplied)
    if weights.element is Element.INT4:  # a word is packed and transposed as if it were one float32
        stage, args.w.pack_bits = (pack_rows, Packing(Element.FLOAT32)), 0
        args.w.channels = weights.channels // weights.element.per_item
    elif depth > 1 and not transposed:  # and so is a pair
        widens = weights.element is Element.INT8
        stage = (packed.pack_int8_pairs, micro.dot) if widens else (pack_rows, Packing(Element.FLOAT32))
        args.w.channels = weights.channels // depth
        args.w.item_size = args.w.channel_stride = depth * weights.element.size
    args.w.stage, args.transposed = bindings.stage(*stage), weights.channels if transposed else 0
    args.driver = bindings.stage(packed.drive_packed, micro, PrefillMicrokernels(micro.dot))
    args.tile_tokens, args.segment, args.block_rows = micro.tile_tokens, PANEL_DEPTH * depth, packed.BLOCK_ROWS
    args.padded_channels, args.room = padded(weights.channels, LANES * depth), packed.PANEL_BYTES
    _describe_activations(args, multiplied, micro)


def swapped(view: View) -> View:
    shape, strides = (axes._replace(token=axes.channel, channel=axes.token) for axes in (view.shape, view.strides))
    return view._replace(shape=shape, strides=strides)


def _describe_activations(args: GemmArgs, element: Element, micro: GemmMicrokernels) -> None:
    args.a_format, args.a_item_size = element, micro.dot.element.size
    args.a_stride = _spaced(args.padded_channels * args.a_item_size)


def describe_gemm_nn(args: GemmArgs, weights: View, bindings: Bindings, isa: Isa, *, tile_tokens: int) -> None:
    """Fill in the arguments of `gemm_nn`, which will take up to `tile_tokens` at a time, as a `gemm` before it does.

    It reads activations as float32 if `args.a_item_size` is 4, and otherwise as `pack_activations` leaves them.
    """
    micro = isa.gemm(weights.element)
    if weights.shape.token % micro.dot.depth:
        micro = replace(micro, dot=isa.dot(Element.FLOAT32))
    _describe_weights(args, weights, micro.band, bindings)
    args.microkernel, args.driver = kernel.load(run_nn, isa, micro).address, kernel.load(drive_nn, Target()).address
    args.tile_tokens, args.block_rows, args.a_item_size = tile_tokens, args.rows, micro.dot.element.size
    args.room = 0 if args.w.in_place else args.rows * args.padded_bytes


def _describe_weights(args: GemmArgs, weights: View, unroll: int, bindings: Bindings) -> None:
    bindings.describe(args.w, weights)
    args.rows, args.unroll, args.padded_channels = weights.shape.token, unroll, padded(weights.channels, unroll)
    args.padded_bytes = args.padded_channels * weights.element.size // weights.element.per_item
    args.w.in_place = weights.strides.channel == 1 and weights.shape.group == 1 and weights.channels % unroll == 0


def workspace_bytes(args: GemmArgs) -> int:
    return GemmWorkspace.size + args.room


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
def pack_token(args: GemmArgs, token: int, row: Floats, channels: int) -> None:
    """Pack a token's activations. The row must have room for `args.padded_channels`, and is filled up with zeros."""
    target = activations_of(args, token)
    for channel in range(channels & -LANES, args.padded_channels, LANES):
        store(row + channel, select(first_lanes(channels - channel), load(row + channel), splat(0.0)))
    if args.pack:
        invoke(args.pack, floats_at(target), row, channels)
    else:
        for channel in range(0, args.padded_channels, LANES):
            pack_activations(target, channel, load(row + channel), args.a_format)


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
def gemm(
    args: GemmArgs, work: GemmWorkspace, token: int, tokens: int, first: int, stop: int, c: Floats, c_pitch: int
) -> None:
    """Compute c[(t - token) * c_pitch + n - first] for `tokens` tokens t, and W's rows n from `first` to `stop`."""
    invoke(args.driver, args, work, token, tokens, first, stop, c, c_pitch)


@step
def gemm_nn(args: GemmArgs, work: GemmWorkspace, head: int, a: Matrix, token: int, tokens: int, c: Matrix) -> None:
    """Multiply one micro-tile of `a`'s tokens, from `token` on, by one head's matrix, into the first rows of `c`.

    Of all `tokens`, the micro-tiles must come in order. It prefetches what is left in the queue of `begin_gemm`.
    """
    invoke(args.driver, args, work, head, address_of(a[0]), a[1] * _FLOAT, token, tokens, c[0], c[1])
