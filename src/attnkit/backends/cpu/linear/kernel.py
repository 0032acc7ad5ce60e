"""The kernel of linear layers that share an input. One launch takes a batch of tokens through two phases:

    for each token:                             A = norm(x), packed for the GEMM
    for each run of tokens and block of rows:   C = A W^T, and then the epilogue, while C is in the cache:
                                                out = activation(C * scale + bias) * gate + residual

`problem.linear` has the roundings, and `cpu.gemm` does the multiplying. Each thread owns a stretch of the blocks, so
that it reads the weights in order, and then helps with the others' stretches.
"""

import math
from typing import Annotated

from attnkit.backends.cpu import gemm
from attnkit.backends.cpu.gemm.packed import rows_into_lanes
from attnkit.backends.cpu.gemm.records import GemmArgs, GemmWorkspace
from attnkit.backends.cpu.panels import read_row
from attnkit.backends.cpu.simd.activation import activate
from attnkit.backends.cpu.simd.lanes import first_lanes, lane_sum
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, get, load, put, rounded_keeping_nan, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, select, splat
from attnkit.problem.view import Element
from attnkit.runtime import instructions
from attnkit.runtime.instructions import (
    address_of,
    ceil_div,
    fetch_add,
    floats_at,
    local,
    pointer,
    prefetch,
    record_at,
    round_up,
)
from attnkit.runtime.language import constant, step
from attnkit.runtime.record import CACHE_LINE, Floats, Record
from attnkit.runtime.strided import Strided, row_address
from attnkit.runtime.values import Pointer

_IN_ORDER, _INT64 = constant(Element.FLOAT32), constant(Element.INT64)
_SHORT_SUM = 512  # a long sum loses less when it is taken in two levels
_TOKENS_AT_ONCE, TRANSPOSED_TOKENS = 8, 2 * LANES
"""How many a thread packs in one go, and how many if x is transposed."""
_TOKENS_AHEAD = 6
_ARRIVED, _TOKENS_CLAIMED, _TOKENS_PACKED, COUNTERS = range(4)
"""The counters that the threads share. One follows for each worker's stretch, and then for each block's splits."""


class LayerRecord(Record):
    gemm: GemmArgs
    row_scales: Strided
    bias: Strided
    out: Strided
    blocks: int
    """How many blocks of rows it has. It is 0 for the second layer of a gated pair, which goes with the first."""


class NormRecord(Record):
    weight: Strided
    bias: Strided
    eps: float
    centred: int
    weight_offset: float
    round_first: int


class LinearArgs(Record):
    x: Strided
    columns: Strided
    """x with its axes swapped, if it is the tokens that are contiguous, as in the gradient of a weight."""
    reads_x: int
    """Whether the GEMM reads x where it lies, so that there is no first phase."""
    norm: NormRecord
    layers: Pointer[LayerRecord]
    activation: int
    gated: int
    residual: Strided
    block_rows: int
    blocks: int
    """The rows in a block, and the blocks of all the layers."""
    splits: int
    partials: int
    """If the depth is split, each task leaves its C at this address, and there is one run of tokens."""
    run_tokens: int
    first_token: int
    tokens: int
    workers: int
    counters: int
    """Their address. Each has a cache line, and starts at 0."""
    workspaces: int
    workspace_bytes: int
    row_pitch: int
    c_pitch: int
    c_floats: int
    transposed_floats: int


class _Workspace(Record):
    """Where one thread's buffers are."""

    row: Floats
    factors: Floats
    addends: Floats
    """A token, and the parameters of its channels: the norm's, or a block's scales and biases."""
    c: Floats
    gate: Floats
    transposed: Floats
    """The tokens that were last read from `columns`."""
    gemm: int


class _Squares(Record):
    cells: Annotated[Floats, TRANSPOSED_TOKENS * LANES]


@step
def run_linear(args: LinearArgs, element: Element) -> None:
    mode, worker, work = instructions.flush_denormals(), _count(args, _ARRIVED, 1), local(_Workspace)
    work.row = floats_at(args.workspaces + worker * args.workspace_bytes)
    work.factors, work.addends = work.row + args.row_pitch, work.row + 2 * args.row_pitch
    work.c, work.gate = work.row + 3 * args.row_pitch, work.row + (3 * args.row_pitch + args.c_floats)
    work.transposed = work.gate + args.gated * args.c_floats
    work.gemm = address_of(work.transposed + args.transposed_floats)

    if not args.reads_x:
        _pack_tokens(args, work, element)
        while _count(args, _TOKENS_PACKED, 0) < args.tokens:  # whoever claimed the rest is running, so this is short
            instructions.pause()

    tasks = ceil_div(args.tokens, args.run_tokens) * args.blocks * args.splits
    for visit in range(args.workers):
        owner = (worker + visit) % args.workers
        first, stop = owner * tasks // args.workers, (owner + 1) * tasks // args.workers
        task = first + _count(args, COUNTERS + owner, 1)
        while task < stop:
            _run_task(args, task, work, element)
            task = first + _count(args, COUNTERS + owner, 1)
    instructions.set_float_mode(mode)


@step
def _count(args: LinearArgs, counter: int, amount: int) -> int:
    return fetch_add(pointer(args.counters + counter * CACHE_LINE, _INT64), amount)


# The first phase.


@step
def _pack_tokens(args: LinearArgs, work: _Workspace, element: Element) -> None:
    norm, channels, at_once = args.norm, args.x.channels, TRANSPOSED_TOKENS if args.columns.address else _TOKENS_AT_ONCE
    first = _count(args, _TOKENS_CLAIMED, at_once)
    if first < args.tokens and norm.weight.address:
        read_row(norm.weight, norm.weight.address, channels, work.factors)
        read_row(norm.bias, norm.bias.address, channels if norm.bias.address else 0, work.addends)
    while first < args.tokens:
        stop = min(first + at_once, args.tokens)
        if args.columns.address:
            _read_columns(args, args.first_token + first, stop - first, work.transposed)
        for token in range(first, stop):
            row = work.transposed + (token - first) * args.row_pitch if args.columns.address else work.row
            if not args.columns.address:
                _read_token(args, args.first_token + token, row, element)
            if norm.weight.address:
                _normalise(norm, row, channels, work, element)
            gemm.pack_token(args.layers[0].gemm, token, row, channels)
        _count(args, _TOKENS_PACKED, stop - first)
        first = _count(args, _TOKENS_CLAIMED, at_once)


@step
def _read_token(args: LinearArgs, token: int, row: Floats, element: Element) -> None:
    x, channels = (row_address(args.x, 0, 0, token), element.size), args.x.channels
    for channel in range(0, channels & -LANES, LANES):
        store(row + channel, get(x, channel, channels, element, _IN_ORDER, WHOLE))
    for channel in range(channels & -LANES, channels, LANES):
        store(row + channel, get(x, channel, channels, element, _IN_ORDER, PIECEMEAL))


@step
def _read_columns(args: LinearArgs, first: int, tokens: int, rows: Floats) -> None:
    squares = local(_Squares).cells
    for channel in range(0, args.x.channels, LANES):
        rows_into_lanes(args.columns, channel, args.x.channels, first, tokens, squares)
        for token in range(tokens):
            store(rows + (token * args.row_pitch + channel), load(squares + token * LANES))


@step
def _normalise(norm: NormRecord, row: Floats, channels: int, work: _Workspace, element: Element) -> None:
    mean = _moment(row, channels, splat(0.0), False) if norm.centred else splat(0.0)
    rstd = splat(1 / math.sqrt(lane_sum(_moment(row, channels, mean, True)) / LANES + norm.eps))
    for channel in range(0, channels, LANES):
        n = (load(row + channel) - mean) * rstd
        n = rounded_keeping_nan(n, element) if norm.round_first else n
        y = n * (load(work.factors + channel) + norm.weight_offset)
        y = y + load(work.addends + channel) if norm.bias.address else y
        store(row + channel, rounded_keeping_nan(y, element))


@step
def _moment(row: Floats, channels: int, centre: Vector, squared: bool) -> Vector:
    """Return, in every lane, the mean of the row's deviations from `centre`, or of their squares."""
    total = splat(0.0)
    for start in range(0, channels, _SHORT_SUM):
        part = splat(0.0)
        for channel in range(start, min(start + _SHORT_SUM, channels), LANES):
            x = select(first_lanes(channels - channel), load(row + channel) - centre, splat(0.0))
            part = fma(x, x, part) if squared else part + x
        total += part
    return splat(lane_sum(total) / channels)


# The second phase.


@step
def _run_task(args: LinearArgs, task: int, work: _Workspace, element: Element) -> None:
    """Compute one block of a layer's outputs, for a run of tokens. If the depth is split, compute one split."""
    token, block = task // args.splits // args.blocks * args.run_tokens, task // args.splits % args.blocks
    index, tokens = 0, min(args.run_tokens, args.tokens - token)
    while block >= args.layers[index].blocks:
        index, block = index + 1, block - args.layers[index].blocks
    first, out = block * args.block_rows, args.layers[index].out
    count, gemm_work = min(args.block_rows, out.channels - first), record_at(work.gemm, GemmWorkspace)
    partial = _partial(args, task) if args.splits > 1 else work.c
    gemm_work.split[0] = task % args.splits
    for member in range(1 + args.gated):
        weights = args.layers[index + member].gemm
        gemm.begin_gemm(weights, gemm_work, first, first + count)
        gemm.gemm(
            weights, gemm_work, token, tokens, first, first + count, partial + member * args.c_floats, args.c_pitch
        )
    if args.splits > 1 and not _add_splits(args, task // args.splits, tokens, count, work.c):
        return
    for member in range(1 + args.gated):
        _scale_and_add(args, args.layers[index + member], first, count, tokens, work.c + member * args.c_floats, work)
    for row in range(tokens):
        position, at = args.first_token + token + row, row * args.c_pitch
        if args.activation or args.gated:
            _activate(args, work.c + at, work.gate + at, count, element)
        residual = row_address(args.residual, 0, 0, position) + first * element.size if args.residual.address else 0
        _write(
            args, out, row_address(out, 0, 0, position) + first * element.size, work.c + at, residual, count, element
        )


@step
def _partial(args: LinearArgs, task: int) -> Floats:
    return floats_at(args.partials) + task * (1 + args.gated) * args.c_floats


@step
def _add_splits(args: LinearArgs, block: int, tokens: int, count: int, c: Floats) -> bool:
    """If this thread is the last to finish a split of the block, add them all in order, and return True."""
    if _count(args, COUNTERS + args.workers + block, 1) + 1 < args.splits:
        return False
    for row in range((1 + args.gated) * tokens):
        start = row // tokens * args.c_floats + row % tokens * args.c_pitch
        for at in range(start, start + count, LANES):
            total = splat(0.0)
            for task in range(block * args.splits, (block + 1) * args.splits):
                total += load(_partial(args, task) + at)
            store(c + at, total)
    return True


@step
def _scale_and_add(
    args: LinearArgs, layer: LayerRecord, first: int, count: int, tokens: int, c: Floats, work: _Workspace
) -> None:
    scaled, biased = layer.row_scales.address, layer.bias.address
    read_row(layer.row_scales, scaled + first * layer.row_scales.channel_stride, count if scaled else 0, work.factors)
    read_row(layer.bias, biased + first * layer.bias.channel_stride, count if biased else 0, work.addends)
    for channel in range(0, count if scaled or biased else 0, LANES):
        scale = load(work.factors + channel) if scaled else splat(1.0)
        bias = load(work.addends + channel) if biased else splat(0.0)
        for at in range(channel, tokens * args.c_pitch, args.c_pitch):
            store(c + at, fma(load(c + at), scale, bias))


@step
def _activate(args: LinearArgs, y: Floats, gate: Floats, count: int, element: Element) -> None:
    for channel in range(0, count, LANES):
        value = activate(rounded_keeping_nan(load(y + channel), element), args.activation)
        if args.gated:
            value = rounded_keeping_nan(value, element) * rounded_keeping_nan(load(gate + channel), element)
        store(y + channel, value)


@step
def _write(args: LinearArgs, out: Strided, target: int, y: Floats, residual: int, count: int, element: Element) -> None:
    """Write one token's part of a block. Its neighbours in memory are far off, so later tokens' are prefetched."""
    size, whole = element.size, count & -LANES
    for offset in range(0, count * size if args.tokens > _TOKENS_AHEAD else 0, CACHE_LINE):
        prefetch(target + _TOKENS_AHEAD * out.token_stride + offset)
        prefetch((residual + _TOKENS_AHEAD * args.residual.token_stride if residual else target) + offset)
    for channel in range(0, whole, LANES):
        value = load(y + channel)
        if residual:
            value = rounded_keeping_nan(value, element)
            value += get((residual, size), channel, count, element, _IN_ORDER, WHOLE)
        put((target, size), channel, count, value, element, _IN_ORDER, WHOLE)
    for channel in range(whole, round_up(count, LANES), LANES):
        value = load(y + channel)
        if residual:
            value = rounded_keeping_nan(value, element)
            value += get((residual, size), channel, count, element, _IN_ORDER, PIECEMEAL)
        put((target, size), channel, count, value, element, _IN_ORDER, PIECEMEAL)
