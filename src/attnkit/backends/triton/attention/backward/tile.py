"""One tile of the backward pass, BLOCK_M rows by BLOCK_N keys, recomputed from the inputs.

Beside a logit of 1e9, one last place is a factor of e^64. So the scores of every kernel must have the very bits from
which `row_max` was found. All get them from `recompute`, with tiles of one shape, and with no FMA but those written.

A tile looks up its rows' options and statistics itself. The compiler lifts that out of a loop over keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.dropout import DropoutParams, kept_keys
from attnkit.backends.triton.attention.kernel import LOG2_E
from attnkit.backends.triton.attention.mask import KeyRange, MaskParams, apply_mask, visible_keys
from attnkit.backends.triton.attention.row_block import BatchParams, ProgramRows, SequenceHead, token_address
from attnkit.backends.triton.attention.scores import ScoreParams, apply_options, load_row_options, through_softcap
from attnkit.backends.triton.numerics import INFINITY
from attnkit.backends.triton.strided import TensorRef, TokenIndex, address, channel_offset


class Matrix(NamedTuple):
    """An input or a gradient, with a row for each token. `GradientTiles` explains `depth` and `width`."""

    at: TensorRef
    channels: tl.constexpr
    depth: tl.constexpr
    width: tl.constexpr


class Side(NamedTuple):
    """The matrices of the queries, which are q, q_rope and dout; or of the keys, which are k, k_rope and v."""

    main: Matrix
    rope: Matrix | None
    value: Matrix


class TileParams(NamedTuple):
    queries: Side
    keys: Side
    statistics: TensorRef
    """Three channels for each row: row_max, 1 / row_sum and delta."""
    mask: MaskParams
    score_options: ScoreParams
    dropout: DropoutParams | None
    only_if: TensorRef | None
    BLOCK_N: tl.constexpr


class Tokens(NamedTuple):
    """Where some queries or keys lie, in any `Matrix` of their side."""

    outer: tl.tensor
    head: tl.tensor
    token: tl.tensor
    exists: tl.tensor


class Block(NamedTuple):
    """Some tokens of a `Side`, and the first `depth` channels of each of its matrices, which are usually all."""

    tokens: Tokens
    main: tl.tensor
    rope: tl.tensor
    value: tl.tensor


@triton.jit
def load_rows(tile: TileParams, rows: ProgramRows) -> Block:
    return _load_block(tile.queries, Tokens(rows.sequence, rows.head, rows.q_span.start + rows.position, rows.used))


@triton.jit
def load_keys(tile: TileParams, owner: SequenceHead, keys: TokenIndex) -> Block:
    return _load_block(tile.keys, Tokens(keys.outer, owner.kv_head, keys.token, keys.exists))


@triton.jit
def _load_block(side: Side, tokens: Tokens) -> Block:
    main = _load(side.main, tokens, 0, side.main.depth)
    rope = main if side.rope is None else _load(side.rope, tokens, 0, side.rope.depth)
    return Block(tokens, main, rope, _load(side.value, tokens, 0, side.value.depth))


@triton.jit
def recompute(
    tile: TileParams,
    batch: BatchParams,
    rows: ProgramRows,
    start: tl.tensor,
    keys: TokenIndex,
    q: Block,
    k: Block,
    dense: tl.constexpr,
) -> tl.tuple:
    """Return q @ k.T, the scores, dp and dropout's mask. Where a key is hidden, its score is -inf and dp is 0."""
    zeros = tl.zeros((batch.BLOCK_M, tile.BLOCK_N), tl.float32)

    products = add_gemm(zeros, q.main, tl.trans(k.main))
    products = _add_further_channels(products, tile.queries.main, q.tokens, tile.keys.main, k.tokens)
    if tile.queries.rope is not None:
        products = add_gemm(products, q.rope, tl.trans(k.rope))
        products = _add_further_channels(products, tile.queries.rope, q.tokens, tile.keys.rope, k.tokens)
    row_options = load_row_options(tile.score_options, batch, rows)
    scores = apply_options(products, tile.score_options, row_options, rows, keys, dense)
    visible = visible_keys(tile.mask, batch, rows)
    scores = apply_mask(scores, tile.mask, KeyRange(visible.first, tl.where(rows.used, visible.end, 0)), keys)

    dp, kept = add_gemm(zeros, q.value, tl.trans(k.value)), True
    dp = _add_further_channels(dp, tile.queries.value, q.tokens, tile.keys.value, k.tokens)
    if tile.dropout is not None:
        kept = kept_keys(tile.dropout, rows, start, tile.BLOCK_N)
        dp = tl.where(kept, dp * tile.dropout.factor, 0.0)
    return products, scores, tl.where(scores == -INFINITY, 0.0, dp), kept


class TileGradients(NamedTuple):
    """A tile's P and dS. Each field is exactly 0 where a key is hidden, even in a row of NaN."""

    p: tl.tensor
    """The probabilities that dropout keeps, without its factor."""
    dscores: tl.tensor
    dproducts: tl.tensor
    """The gradient of q @ k.T, without the scale."""


@triton.jit
def differentiate(
    tile: TileParams,
    batch: BatchParams,
    rows: ProgramRows,
    start: tl.tensor,
    keys: TokenIndex,
    q: Block,
    k: Block,
    dense: tl.constexpr,
) -> TileGradients:
    products, scores, dp, kept = recompute(tile, batch, rows, start, keys, q, k, dense)
    statistics = token_address(tile.statistics, rows, rows.sequence)
    row_max = tl.load(statistics, rows.used, 0.0)[:, None]
    inverse_sum = tl.load(statistics + channel_offset(tile.statistics, 1), rows.used, 0.0)[:, None]
    delta = tl.load(statistics + channel_offset(tile.statistics, 2), rows.used, 0.0)[:, None]

    hidden = scores == -INFINITY
    p = tl.where(hidden, 0.0, tl.exp2(tl.minimum(scores - row_max, 0.0) * LOG2_E) * inverse_sum)
    dscores = tl.where(hidden, 0.0, p * (dp - delta))
    if tile.dropout is not None:
        p = tl.where(kept, p, 0.0)
    return TileGradients(p, dscores, through_softcap(dscores, products, tile.score_options))


@triton.jit
def store_statistics(
    tile: TileParams, rows: ProgramRows, row_max: tl.tensor, inverse_sum: tl.tensor, delta: tl.tensor
) -> None:
    statistics, used = token_address(tile.statistics, rows, rows.sequence)[:, None], rows.used[:, None]
    tl.store(statistics, row_max, used)
    tl.store(statistics + channel_offset(tile.statistics, 1), inverse_sum, used)
    tl.store(statistics + channel_offset(tile.statistics, 2), delta, used)


@triton.jit
def add_gemm(acc: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return acc + a @ b, in the dtype of b. float32 is summed in two levels, as one chain would lose too much."""
    if b.dtype == tl.float32:
        acc = tl.fma(acc, 1.0, tl.dot(a, b, input_precision="ieee"))  # Triton would fold a plain sum into the dot
    else:
        acc = tl.dot(a.to(b.dtype), b, acc)
    return acc


@triton.jit
def _add_further_channels(acc: tl.tensor, a: Matrix, a_tokens: Tokens, b: Matrix, b_tokens: Tokens) -> tl.tensor:
    for first in range(a.depth, a.channels, a.depth):  # usually none, and then the compiler removes this loop
        acc = add_gemm(acc, _load(a, a_tokens, first, a.depth), tl.trans(_load(b, b_tokens, first, a.depth)))
    return acc


# A program sums one slice of a gradient's channels. The grid's third axis says which, if there are several.


@triton.jit
def load_slice(matrix: Matrix, tokens: Tokens, loaded: tl.tensor) -> tl.tensor:
    """Return the program's slice of an input. That is what its `Block` has `loaded`, unless the head is wide."""
    if matrix.channels > matrix.depth or matrix.depth != matrix.width:
        loaded = _load(matrix, tokens, tl.program_id(2) * matrix.width, matrix.width)
    return loaded


@triton.jit
def store_slice(matrix: Matrix, tokens: Tokens, gradient: tl.tensor) -> None:
    pointers, exists = _locate(matrix, tokens, tl.program_id(2) * matrix.width, matrix.width)
    tl.store(pointers, gradient, exists)


@triton.jit
def _load(matrix: Matrix, tokens: Tokens, first: tl.tensor, count: tl.constexpr) -> tl.tensor:
    pointers, exists = _locate(matrix, tokens, first, count)
    return tl.load(pointers, exists, 0.0)


@triton.jit
def _locate(matrix: Matrix, tokens: Tokens, first: tl.tensor, count: tl.constexpr) -> tl.tuple:
    channel = first + tl.arange(0, count)
    pointers = address(matrix.at, tokens.outer, tokens.head, tokens.token)[:, None] + channel_offset(matrix.at, channel)
    return pointers, tokens.exists[:, None] & (channel < matrix.channels)
