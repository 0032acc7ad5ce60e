"""Cuts the products into tiles, and paces the prefetching of their weights. It is one code for every ISA."""

from attnkit.backends.cpu.mla_preprocess.records import Call, Linear, Matrix, Phase, Workspace
from attnkit.backends.cpu.prefetch import Prefetcher, expect, forget, take
from attnkit.backends.cpu.simd.weight_tiles import BAND, combine_rows, dot_rows
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, ceil_div, clear_bytes, copy_bytes, invoke, local, prefetch
from attnkit.runtime.language import step
from attnkit.runtime.record import Record, record
from attnkit.runtime.strided import row_address

_FLOAT = Element.FLOAT32.size
_GROUPS_AHEAD = 4


@record
class Tile(Record):
    """Addresses, each with the bytes from one of its rows to the next."""

    sums: int
    sum_stride: int
    inputs: int
    input_stride: int
    weights: int
    weight_stride: int
    ahead: int
    ahead_stride: int
    tokens: int
    rows: int
    turns: int
    adding: int


@step
def dot_tile(tile: Tile, element: Element) -> None:
    sums, inputs = (tile.sums, tile.sum_stride), (tile.inputs, tile.input_stride)
    weights, ahead = (tile.weights, tile.weight_stride), (tile.ahead, tile.ahead_stride)
    dot_rows(sums, tile.adding, inputs, tile.tokens, weights, tile.rows, tile.turns, ahead, element)


@step
def combine_tile(tile: Tile, element: Element, paired: bool) -> None:
    sums, inputs = (tile.sums, tile.sum_stride), (tile.inputs, tile.input_stride)
    weights, ahead = (tile.weights, tile.weight_stride), (tile.ahead, tile.ahead_stride)
    combine_rows(sums, inputs, tile.tokens, weights, tile.rows, ahead, element, paired)


@step
def project(call: Call, work: Workspace, linear: Linear, first: int, count: int, ahead: Prefetcher) -> None:
    """Fills `work.sums` for `count` rows of the weights. It prefetches as many bytes as it uses."""
    stop = first + count
    _look_ahead(call, linear, first, stop, ahead)
    weight, tile, tokens = linear.weight, local(Tile), call.tokens + call.counts_weights
    turns = weight.padded_bytes // call.turn_bytes
    segment = ceil_div(turns, ceil_div(turns, call.segment_turns))
    pace = ceil_div(call.tile_rows * call.turn_bytes, ceil_div(tokens, call.tile_tokens))
    tile.sum_stride, tile.input_stride = call.sum_pitch * _FLOAT, linear.input_stride
    # A single tile of tokens reuses nothing, and takes the weights in the order in which they are prefetched.
    height = call.tile_rows if tokens <= call.tile_tokens and weight.view.in_place else linear.block_rows
    for top in range(first, stop, height):
        rows = min(height, stop - top)
        block, tile.weight_stride = _readable(work, weight, 0, top, rows)
        for turn in range(0, turns, segment):
            tile.turns, tile.adding = min(segment, turns - turn), turn
            for token in range(0, tokens, call.tile_tokens):
                tile.tokens = min(call.tile_tokens, tokens - token)
                tile.inputs = linear.inputs + token * linear.input_stride + turn * call.turn_input_bytes
                for row in range(0, rows, call.tile_rows):
                    tile.sums = address_of(work.sums + (token * call.sum_pitch + top - first + row))
                    tile.weights, tile.rows = block + row * tile.weight_stride + turn * call.turn_bytes, rows - row
                    tile.ahead, tile.ahead_stride = take(ahead, pace, tile.turns)
                    invoke(weight.view.stage, tile)


@step
def absorb(call: Call, work: Workspace, head: int, token: int, ahead: Prefetcher) -> None:
    """Fills `work.q_nope` for the tile of tokens that starts at `token`. A head's tiles must come in order."""
    weight, tile, band = call.absorbed, local(Tile), BAND * call.absorbed.view.item_size
    pace = ceil_div(band, ceil_div(call.tokens, call.tile_tokens))
    start, tile.weight_stride = _readable(work, weight, head, 0, 0 if token else weight.rows)
    tile.inputs = address_of(work.sums + (token * call.sum_pitch + call.pairs_at))
    tile.tokens, tile.rows = min(call.tile_tokens, call.tokens - token), weight.rows
    tile.input_stride, tile.sum_stride = call.sum_pitch * _FLOAT, call.q_nope_pitch * _FLOAT
    for index in range(weight.padded_bytes // band):
        tile.sums, tile.weights = address_of(work.q_nope + index * BAND), start + index * band
        tile.ahead, tile.ahead_stride = take(ahead, pace, weight.rows)
        invoke(weight.view.stage, tile)


@step
def _look_ahead(call: Call, linear: Linear, first: int, stop: int, ahead: Prefetcher) -> None:
    """Queues what this ticket reads after its first block, and then the first block of the next ticket."""
    forget(ahead)
    lead = min(linear.block_rows, stop - first)
    _expect_rows(ahead, linear.weight, 0, first + lead, stop)
    if call.phase == Phase.HEADS:
        _expect_rows(ahead, call.absorbed, first // (stop - first), 0, call.absorbed.rows)
    _expect_rows(ahead, linear.weight, 0, stop, min(stop + lead, linear.weight.rows))


@step
def _expect_rows(ahead: Prefetcher, weight: Matrix, head: int, first: int, stop: int) -> None:
    view = weight.view
    together = stop - first if view.token_stride == weight.padded_bytes else 1
    for row in range(first, stop if view.in_place else first, max(together, 1)):
        expect(ahead, row_address(view, 0, head, row), together * weight.padded_bytes)


@step
def _readable(work: Workspace, weight: Matrix, head: int, first: int, rows: int) -> tuple[int, int]:
    """The address and the stride at which tiles find these rows."""
    view, size = weight.view, weight.view.item_size
    source = row_address(view, 0, head, first)
    if view.in_place:
        return source, view.token_stride
    target, stride, group = work.copied_rows, weight.padded_bytes, min(1 << view.group_bits, view.channels)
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
