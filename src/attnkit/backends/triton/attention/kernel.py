"""The attention kernel. A program takes a block of rows over its share of their keys, for prefill and decode alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.cache import Cache, Run, fetch, place_of, read_tokens, segment_run, source_of
from attnkit.backends.triton.attention.queries import Held, Queries, hold_queries, query_products
from attnkit.backends.triton.attention.results import Results, finish
from attnkit.backends.triton.attention.rows import Batch, Rows, rows_of_program
from attnkit.backends.triton.attention.scores import Options, RowOptions, modified, row_options
from attnkit.backends.triton.attention.softmax import Partial, no_keys, weigh
from attnkit.backends.triton.attention.values import Values, add_values
from attnkit.backends.triton.attention.visibility import Seen, Sweep, Visibility, in_frame, seen_keys, sweep_of, within
from attnkit.backends.triton.numbers import INFINITY
from attnkit.backends.triton.strided import Strided, address


class Call(NamedTuple):
    batch: Batch
    queries: Queries
    cache: Cache
    visibility: Visibility
    options: Options | None
    pending_scale: float | None
    """In place of `options`, if a positive scale is the only one."""
    weighting: Values
    results: Results
    only_if: Strided | None


class Descriptors(NamedTuple):
    k: tl.tensor_descriptor | None
    v: tl.tensor_descriptor | None


class Block(NamedTuple):
    rows: Rows
    held: Held
    options: RowOptions


@triton.jit
def attention_kernel(call: Call, k_descriptor: tl.tensor_descriptor, v_descriptor: tl.tensor_descriptor) -> None:
    rows, has_rows = rows_of_program(call.batch)
    if call.only_if is not None:
        has_rows &= tl.load(call.only_if.pointer) != 0
    if has_rows:
        block = Block(rows, hold_queries(call.queries, call.cache, rows), row_options(call.options, call.batch, rows))
        partial = _over_runs(call, Descriptors(k_descriptor, v_descriptor), block)
        finish(call.results, call.weighting, call.cache, rows, partial, call.pending_scale)


@triton.jit
def _over_runs(call: Call, descriptors: Descriptors, block: Block) -> Partial:
    rows = block.rows
    seen, partial = seen_keys(call.visibility, call.batch, rows), no_keys(call.batch.tile_rows, call.weighting.width)
    if call.cache.segments is None:
        run = Run(source_of(call.cache.k, rows), source_of(call.cache.v, rows), rows.keys.start)
    else:
        run = segment_run(call.cache, rows, rows.sequence, 0)

    if call.cache.prefixes is not None:
        chosen = tl.load(address(call.cache.prefixes.chosen, rows.sequence, 0, 0))
        shared = tl.load(address(call.cache.prefixes.lengths, chosen, 0, 0), chosen >= 0, 0).to(tl.int32)
        for own in range(2):
            first, end = own * shared, tl.where(own == 1, rows.keys.length, shared)
            run = segment_run(call.cache, rows, tl.where(own == 1, rows.sequence, call.batch.size + chosen), -first)
            partial = _over_run(call, descriptors, block, run, within(seen, first, end), partial)
    elif call.visibility.frames is not None:
        for frame in range(call.visibility.frames.key_frames + 1):
            partial = _over_run(
                call, descriptors, block, run, in_frame(seen, call.visibility.frames, rows, frame), partial
            )
    else:
        partial = _over_run(call, descriptors, block, run, seen, partial)
    return partial


@triton.jit
def _over_run(call: Call, descriptors: Descriptors, block: Block, run: Run, seen: Seen, partial: Partial) -> Partial:
    """Tiles that no row sees are skipped, and only those at the edges are masked."""
    sweep = sweep_of(seen, block.rows, call.cache.tile_keys)
    # Each loop counts from 0. Triton forgets the alignment of all addresses in one whose start an earlier loop gave.
    if call.visibility.has_left_edge:
        for i in range(sweep.inner_start - sweep.start):
            partial = _over_tile(call, descriptors, block, run, seen, sweep, sweep.start + i, partial, edge=True)
    for i in range(sweep.inner_stop - sweep.inner_start):
        partial = _over_tile(call, descriptors, block, run, seen, sweep, sweep.inner_start + i, partial, edge=False)
    for i in range(sweep.stop - sweep.inner_stop):
        partial = _over_tile(call, descriptors, block, run, seen, sweep, sweep.inner_stop + i, partial, edge=True)
    return partial


@triton.jit
def _over_tile(
    call: Call,
    descriptors: Descriptors,
    block: Block,
    run: Run,
    seen: Seen,
    sweep: Sweep,
    tile: tl.tensor,
    partial: Partial,
    edge: tl.constexpr,
) -> Partial:
    rows = block.rows
    place, token = place_of(call.cache, rows, run, sweep, tile * call.cache.tile_keys, edge)
    if edge or descriptors.k is None:
        k = read_tokens(call.cache.k, run.k, place, 0, call.queries.lead)
    else:
        k = fetch(descriptors.k, rows, place, token)

    scores = query_products(call.queries, block.held, call.cache, rows, run, place, k)
    if call.options is not None:
        scores = modified(scores, call.options, block.options, rows, place)
    if edge:
        visible = place.position < seen.end[:, None]
        if call.visibility.has_left_edge:
            visible &= place.position >= seen.first[:, None]
        scores = tl.where(visible, scores, -INFINITY)
    peak, total, weights, decay = weigh(partial, scores, call.pending_scale)

    if call.cache.v_in_k:
        v = k
    elif edge or descriptors.v is None:
        v = read_tokens(call.cache.v, run.v, place, 0, call.weighting.width)
    else:
        v = fetch(descriptors.v, rows, place, token)
    return Partial(peak, total, add_values(call.weighting, call.cache, rows, place, weights, v, partial.sums, decay))
