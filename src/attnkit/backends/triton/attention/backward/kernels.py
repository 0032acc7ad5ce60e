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
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.backward.tile import (
    Matrix,
    TileParams,
    add_product,
    differentiate,
    keys_from,
    load_keys,
    load_rows,
    load_slice,
    recompute,
    store_slice,
    store_statistics,
)
from attnkit.backends.triton.attention.kernel import add_sink, load_sinks, online_softmax
from attnkit.backends.triton.attention.mask import key_blocks, row_blocks, sees_block, visible_keys
from attnkit.backends.triton.attention.row_block import (
    BatchParams,
    ProgramRows,
    packed_rows,
    program_keys,
    program_rows,
    rows_at,
    sequence_head,
    token_address,
)
from attnkit.backends.triton.attention.scores import slope_gradient
from attnkit.backends.triton.numerics import INFINITY, divide
from attnkit.backends.triton.strided import TensorRef, address, channel_offset, int64


@triton.jit
def statistics_kernel(
    batch: BatchParams, tile: TileParams, dlse: TensorRef | None, sinks: TensorRef | None, dsinks: TensorRef | None
) -> None:
    rows, has_rows = program_rows(batch)
    if has_rows & _is_wanted(tile):
        row_max = tl.full((batch.BLOCK_M, 1), -INFINITY, tl.float32)
        row_sum = tl.zeros((batch.BLOCK_M, 1), tl.float32)
        delta = tl.zeros((batch.BLOCK_M, 1), tl.float32)
        q = load_rows(tile, rows)
        first, end = _seen_key_blocks(tile, batch, rows)
        for block in range(first, end):
            start = block * tile.BLOCK_N
            k = load_keys(tile, rows, start)
            _products, scores, dp, _kept = recompute(tile, batch, rows, start, q, k)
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
    batch: BatchParams, tile: TileParams, dq: Matrix, dq_rope: Matrix | None, dslopes: TensorRef | None
) -> None:
    rows, has_rows = program_rows(batch)
    if has_rows & _is_wanted(tile):
        acc, rope_acc = _zeros(dq, batch.BLOCK_M), _zeros(dq_rope, batch.BLOCK_M)
        dslope = tl.zeros((batch.BLOCK_M,), tl.float32)
        q = load_rows(tile, rows)
        first, end = _seen_key_blocks(tile, batch, rows)
        for block in range(first, end):
            start = block * tile.BLOCK_N
            k = load_keys(tile, rows, start)
            found = differentiate(tile, batch, rows, start, q, k)
            acc = add_product(acc, found.dproducts, _finite(load_slice(tile.keys.main, k.tokens, k.main)))
            if dq_rope is not None:
                rope_acc = add_product(rope_acc, found.dproducts, _finite(load_slice(tile.keys.rope, k.tokens, k.rope)))
            if dslopes is not None:
                dslope += slope_gradient(found.dscores, tile.score_options, rows, keys_from(rows, start, tile.BLOCK_N))

        store_slice(dq, q.tokens, acc * tile.score_options.scale)
        if dq_rope is not None:
            store_slice(dq_rope, q.tokens, rope_acc * tile.score_options.scale)
        if dslopes is not None and tl.program_id(2) == 0:
            tl.store(token_address(dslopes, rows, rows.sequence), dslope, rows.used)


@triton.jit
def dkv_kernel(
    batch: BatchParams, tile: TileParams, blocks: int, dk: Matrix, dk_rope: Matrix | None, dv: Matrix
) -> None:
    owner, position = program_keys(batch, blocks, tile.BLOCK_N)
    if (position < owner.kv_span.length) & _is_wanted(tile):
        start = position.to(tl.int32)
        k_acc, rope_acc, v_acc = _zeros(dk, tile.BLOCK_N), _zeros(dk_rope, tile.BLOCK_N), _zeros(dv, tile.BLOCK_N)
        k = load_keys(tile, owner, start)
        first, end = row_blocks(tile.mask, batch, owner, start, tile.BLOCK_N)
        for block in range(first, end):
            rows = packed_rows(batch, owner, int64(block) * batch.BLOCK_M)
            q = load_rows(tile, rows)
            found = differentiate(tile, batch, rows, start, q, k)
            p, ds = tl.trans(found.p.to(q.main.dtype)), tl.trans(found.dproducts.to(q.main.dtype))
            v_acc = add_product(v_acc, p, load_slice(tile.queries.value, q.tokens, q.value))
            k_acc = add_product(k_acc, ds, load_slice(tile.queries.main, q.tokens, q.main))
            if dk_rope is not None:
                rope_acc = add_product(rope_acc, ds, load_slice(tile.queries.rope, q.tokens, q.rope))

        store_slice(dv, k.tokens, v_acc if tile.dropout is None else v_acc * tile.dropout.factor)
        store_slice(dk, k.tokens, k_acc * tile.score_options.scale)
        if dk_rope is not None:
            store_slice(dk_rope, k.tokens, rope_acc * tile.score_options.scale)


class BiasAxes(NamedTuple):
    sequences: int
    heads: int
    row_blocks: int


class BiasParams(NamedTuple):
    """On each axis either `own` or `summed` is 1, as the bias is broadcast along it or not."""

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
    if _is_wanted(tile):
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
                    q, k = load_rows(tile, rows), load_keys(tile, owner, start)
                    acc += differentiate(tile, batch, rows, start, q, k).dscores.to(tl.float64)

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
def _is_wanted(tile: TileParams) -> tl.tensor:
    return tl.full((), True, tl.int1) if tile.only_if is None else tl.load(tile.only_if.pointer) != 0


@triton.jit
def _seen_key_blocks(tile: TileParams, batch: BatchParams, rows: ProgramRows) -> tl.tuple:
    _, bounds = key_blocks(visible_keys(tile.mask, batch, rows), rows, tile.BLOCK_N)
    return bounds[0], bounds[3]


@triton.jit
def _zeros(gradient: Matrix | None, tokens: tl.constexpr) -> tl.tensor:
    return tl.zeros((tokens, 1 if gradient is None else gradient.width), tl.float32)


@triton.jit
def _finite(k: tl.tensor) -> tl.tensor:
    """Put 0 for NaN and infinity, which a ds of 0 would not hide. A row that sees one has NaN in its ds."""
    return tl.where(tl.abs(k.to(tl.float32)) < INFINITY, k, tl.zeros_like(k))
