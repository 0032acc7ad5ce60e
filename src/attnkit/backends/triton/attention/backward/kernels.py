"""The kernels of attention's backward pass. Each sweeps over tiles, for which `tile.py` recomputes

    scores = mask(options(q @ k.T))         dp = dout @ v.T, with dropout

The first finds what FlashAttention-2 would take from the forward pass's `lse` and `out`, with an online softmax:

    statistics, by row block      row_max, row_sum, and delta = sum(p * dp) - dlse

With p = exp(scores - row_max) / row_sum and ds = p * (dp - delta), each of the others sums its own results:

    by row block                  dq = ds @ k * scale
    by key block                  dk = ds.T @ q * scale        dv = p.T @ dout, with dropout
    by tile of the bias           dbias = ds, summed over the axes along which the bias is broadcast

No two programs add to one number, so there are no atomics, and every run gives the same bits. By GQA packing, the
query heads of a KV head are rows of one sweep, and sum into its dk and dv for free.

With the block lists of a dense mask or bias, a sweep is two loops: over the whole tiles, which read neither, and over
those at an edge. With `key_indices`, `by_query.py` finds dk and dv.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.backward.tile import (
    Block,
    Matrix,
    TileParams,
    Tokens,
    add_gemm,
    differentiate,
    load_keys,
    load_rows,
    load_slice,
    recompute,
    store_slice,
    store_statistics,
)
from attnkit.backends.triton.attention.block_lists import load_list
from attnkit.backends.triton.attention.kernel import add_sink, load_sinks, online_softmax
from attnkit.backends.triton.attention.key_indices import times_listed
from attnkit.backends.triton.attention.mask import row_blocks, sees_block, visible_keys
from attnkit.backends.triton.attention.row_block import (
    BatchParams,
    ProgramRows,
    keys_from,
    packed_rows,
    program_keys,
    program_rows,
    rows_at,
    sequence_head,
    token_address,
)
from attnkit.backends.triton.attention.scores import slope_gradient
from attnkit.backends.triton.attention.walk import Walk, block_at, listed_keys, plan_walk
from attnkit.backends.triton.numerics import INFINITY, divide
from attnkit.backends.triton.strided import TensorRef, TokenIndex, address, channel_offset, int64


@triton.jit
def statistics_kernel(
    batch: BatchParams,
    tile: TileParams,
    lists: TensorRef | None,
    dlse: TensorRef | None,
    sinks: TensorRef | None,
    dsinks: TensorRef | None,
) -> None:
    rows, has_rows = program_rows(batch)
    if has_rows & is_wanted(tile):
        row_max = tl.full((batch.BLOCK_M, 1), -INFINITY, tl.float32)
        row_sum = tl.zeros((batch.BLOCK_M, 1), tl.float32)
        delta = tl.zeros((batch.BLOCK_M, 1), tl.float32)
        q = load_rows(tile, rows)
        walk, bounds = _plan_sweep(tile, batch, lists, rows)
        for edge in tl.static_range(1 if lists is None else 0, 2):
            for step in range(bounds[edge], bounds[edge + 1]):
                start = block_at(lists, walk.entries, step) * tile.BLOCK_N
                keys = tile_keys(tile, rows, walk, start)
                k = load_keys(tile, rows, keys)
                _products, scores, dp, _kept = recompute(tile, batch, rows, start, keys, q, k, edge)
                row_max, row_sum, p, rescale = online_softmax(scores, row_max, row_sum, None)
                delta = delta * rescale + tl.sum(p * dp, 1, keep_dims=True)

        has_keys, used = row_sum != 0, rows.used[:, None]
        delta = divide(delta, row_sum)
        if sinks is not None:
            sink = load_sinks(sinks, rows)
            row_max, row_sum, share = add_sink(row_max, row_sum, sink)
            delta *= share
        delta = tl.where(has_keys, delta, 0.0)
        if dlse is not None:
            delta -= tl.load(token_address(dlse, rows, rows.sequence)[:, None], used, 0.0)
        store_statistics(tile, rows, row_max, divide(1.0, row_sum), delta)
        if dsinks is not None:
            dsink = tl.where(row_sum == 0, 0.0, -divide(tl.exp(sink - row_max), row_sum) * delta)
            tl.store(token_address(dsinks, rows, rows.sequence)[:, None], dsink, used)


@triton.jit
def dq_kernel(
    batch: BatchParams,
    tile: TileParams,
    lists: TensorRef | None,
    dq: Matrix,
    dq_rope: Matrix | None,
    dslopes: TensorRef | None,
) -> None:
    rows, has_rows = program_rows(batch)
    if has_rows & is_wanted(tile):
        acc, rope_acc = zeros_of(dq, batch.BLOCK_M), zeros_of(dq_rope, batch.BLOCK_M)
        dslope = tl.zeros((batch.BLOCK_M,), tl.float32)
        q = load_rows(tile, rows)
        walk, bounds = _plan_sweep(tile, batch, lists, rows)
        for edge in tl.static_range(1 if lists is None else 0, 2):
            for step in range(bounds[edge], bounds[edge + 1]):
                start = block_at(lists, walk.entries, step) * tile.BLOCK_N
                keys = tile_keys(tile, rows, walk, start)
                k = load_keys(tile, rows, keys)
                found = differentiate(tile, batch, rows, start, keys, q, k, edge)
                acc = add_gemm(acc, found.dproducts, _finite(load_slice(tile.keys.main, k.tokens, k.main)))
                if dq_rope is not None:
                    rope = _finite(load_slice(tile.keys.rope, k.tokens, k.rope))
                    rope_acc = add_gemm(rope_acc, found.dproducts, rope)
                if dslopes is not None:
                    dslope += slope_gradient(found.dscores, tile.score_options, rows, keys)

        store_slice(dq, q.tokens, acc * tile.score_options.scale)
        if dq_rope is not None:
            store_slice(dq_rope, q.tokens, rope_acc * tile.score_options.scale)
        if dslopes is not None and tl.program_id(2) == 0:
            tl.store(token_address(dslopes, rows, rows.sequence), dslope, rows.used)


@triton.jit
def dkv_kernel(
    batch: BatchParams,
    tile: TileParams,
    lists: TensorRef | None,
    blocks: int,
    dk: Matrix,
    dk_rope: Matrix | None,
    dv: Matrix,
) -> None:
    owner, position = program_keys(batch, blocks, tile.BLOCK_N)
    if (position < owner.kv_span.length) & is_wanted(tile):
        start = position.to(tl.int32)
        sums = zeros_of(dk, tile.BLOCK_N), zeros_of(dk_rope, tile.BLOCK_N), zeros_of(dv, tile.BLOCK_N)
        keys = keys_from(owner, start, tile.BLOCK_N)
        k = load_keys(tile, owner, keys)
        if lists is None:
            first, end = row_blocks(tile.mask, batch, owner, start, tile.BLOCK_N)
            entries, bounds = 0, (first, first, end)
        else:
            whole, count, entries = load_list(lists, owner, blocks)
            bounds = 0, whole, count
        for edge in tl.static_range(1 if lists is None else 0, 2):
            for step in range(bounds[edge], bounds[edge + 1]):
                rows = packed_rows(batch, owner, int64(block_at(lists, entries, step)) * batch.BLOCK_M)
                sums = add_dkv(sums, tile, batch, rows, start, keys, k, edge)
        store_dkv(tile, sums, k.tokens, dk, dk_rope, dv)


@triton.jit
def add_dkv(
    sums: tl.tuple,
    tile: TileParams,
    batch: BatchParams,
    rows: ProgramRows,
    start: tl.tensor,
    keys: TokenIndex,
    k: Block,
    dense: tl.constexpr,
) -> tl.tuple:
    """Add a row block's terms to the sums of dk, dk_rope and dv."""
    k_acc, rope_acc, v_acc = sums
    q = load_rows(tile, rows)
    found = differentiate(tile, batch, rows, start, keys, q, k, dense)
    p, ds = tl.trans(found.p.to(q.main.dtype)), tl.trans(found.dproducts.to(q.main.dtype))
    v_acc = add_gemm(v_acc, p, load_slice(tile.queries.value, q.tokens, q.value))
    k_acc = add_gemm(k_acc, ds, load_slice(tile.queries.main, q.tokens, q.main))
    if tile.queries.rope is not None:
        rope_acc = add_gemm(rope_acc, ds, load_slice(tile.queries.rope, q.tokens, q.rope))
    return k_acc, rope_acc, v_acc


@triton.jit
def store_dkv(tile: TileParams, sums: tl.tuple, tokens: Tokens, dk: Matrix, dk_rope: Matrix | None, dv: Matrix) -> None:
    k_acc, rope_acc, v_acc = sums
    store_slice(dv, tokens, v_acc if tile.dropout is None else v_acc * tile.dropout.factor)
    store_slice(dk, tokens, k_acc * tile.score_options.scale)
    if dk_rope is not None:
        store_slice(dk_rope, tokens, rope_acc * tile.score_options.scale)


class BiasAxes(NamedTuple):
    sequences: int
    heads: int
    row_blocks: int


class BiasParams(NamedTuple):
    """The grid of `dbias_kernel`. On each axis `own` is 1 if the bias is broadcast along it, and `summed` if not."""

    dbias: TensorRef
    """The gradient; or, if programs share its sums, their partial sums, one after another on the outer axis."""
    own: BiasAxes
    summed: BiasAxes
    rows: int
    keys: int
    has_rows: tl.constexpr


@triton.jit
def dbias_kernel(batch: BatchParams, tile: TileParams, bias: BiasParams) -> None:
    """Sum one tile of the bias's gradient, or a share of its terms. The rows of a tile here are of one head."""
    if is_wanted(tile):
        blocks = tl.cdiv(bias.keys, tile.BLOCK_N)
        start, own = tl.program_id(0) % blocks * tile.BLOCK_N, _unravel(tl.program_id(0) // blocks, bias.own)
        terms = bias.summed.sequences * bias.summed.heads * bias.summed.row_blocks
        row = tl.arange(0, batch.BLOCK_M)
        acc = tl.zeros((batch.BLOCK_M, tile.BLOCK_N), tl.float64)  # there may be thousands of terms
        for index in range(tl.program_id(1), terms, tl.num_programs(1)):
            term = _unravel(index, bias.summed)
            head = own.heads + term.heads
            owner = sequence_head(batch, own.sequences + term.sequences, head // batch.group)
            end = tl.cdiv(owner.q_span.length, batch.BLOCK_M)
            # Once at most, but for a packed sequence that is longer than most.
            for block in range(own.row_blocks + term.row_blocks, end, bias.own.row_blocks * bias.summed.row_blocks):
                rows = rows_at(owner, head + tl.zeros_like(row), int64(block) * batch.BLOCK_M + row)
                if tl.max(sees_block(tile.mask, batch, rows, start, tile.BLOCK_N).to(tl.int32)) != 0:
                    q, keys = load_rows(tile, rows), keys_from(owner, start, tile.BLOCK_N)
                    ds = differentiate(tile, batch, rows, start, keys, q, load_keys(tile, owner, keys), True).dscores
                    if tile.mask.indices is not None:
                        counts = times_listed(tile.mask.indices, rows, keys)
                        ds = tl.where(counts == 0, 0.0, ds * counts)
                    acc += ds.to(tl.float64)

        outer, key = tl.program_id(1) * bias.own.sequences + own.sequences, start + tl.arange(0, tile.BLOCK_N)
        pointers = address(bias.dbias, outer, own.heads, 0) + channel_offset(bias.dbias, key)
        if bias.has_rows:
            position = (int64(own.row_blocks) * batch.BLOCK_M + row)[:, None]
            tl.store(pointers[None, :] + position * bias.dbias.token, acc, (position < bias.rows) & (key < bias.keys))
        else:
            tl.store(pointers, tl.sum(acc, 0), key < bias.keys)


@triton.jit
def _unravel(index: tl.tensor, sizes: BiasAxes) -> BiasAxes:
    outer = index // sizes.row_blocks
    return BiasAxes(outer // sizes.heads, outer % sizes.heads, index % sizes.row_blocks)


@triton.jit
def is_wanted(tile: TileParams) -> tl.tensor:
    return tl.full((), True, tl.int1) if tile.only_if is None else tl.load(tile.only_if.pointer) != 0


@triton.jit
def _plan_sweep(tile: TileParams, batch: BatchParams, lists: TensorRef | None, rows: ProgramRows) -> tl.tuple:
    """Return a row block's `Walk`, and three bounds on its steps: the whole tiles of a block list, and all others."""
    walk, bounds = plan_walk(batch, tile.mask, lists, rows, visible_keys(tile.mask, batch, rows), tile.BLOCK_N)
    return walk, (bounds[0], bounds[0 if lists is None else 2], bounds[3])


@triton.jit
def tile_keys(tile: TileParams, rows: ProgramRows, walk: Walk, start: tl.tensor) -> TokenIndex:
    """Return the BLOCK_N keys from `start`: a position, or with `key_indices` an entry of the query's list."""
    if tile.mask.indices is None:
        keys = keys_from(rows, start, tile.BLOCK_N)
    else:
        position, exists = listed_keys(tile.mask, walk, start, tile.BLOCK_N)
        keys = TokenIndex(rows.sequence, rows.kv_span.start + position, rows.sequence, position, exists)
    return keys


@triton.jit
def zeros_of(gradient: Matrix | None, tokens: tl.constexpr) -> tl.tensor:
    return tl.zeros((tokens, 1 if gradient is None else gradient.width), tl.float32)


@triton.jit
def _finite(k: tl.tensor) -> tl.tensor:
    """Put 0 for NaN and infinity, which a ds of 0 would not hide. A row that sees one has NaN in its ds."""
    return tl.where(tl.abs(k.to(tl.float32)) < INFINITY, k, tl.zeros_like(k))
