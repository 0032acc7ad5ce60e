"""Attention's two GEMMs, q @ k.T and p @ v. Without a quantised cache, each is a plain `tl.dot`.

Quantised values are exact in bfloat16, so they are multiplied as they are stored. Their scales are linear, and move:

    scales of k that go by channel    to the queries         of v, by channel    to the result
    by head or by token               to the scores          by token            to the probabilities

Whatever is multiplied with quantised values goes as the sum of two bfloat16 numbers, high + low, so that it is not
rounded to one. With float32 queries, everything is float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.paged_kv import KVParams, KVSource, head_source, load_channels, load_tokens
from attnkit.backends.triton.attention.row_block import ProgramRows, per_head, token_address
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.numerics import (
    GROUP_CHANNELS,
    ScaleParams,
    Stored,
    divide,
    from_e8m0,
    nearest,
    scale_address,
    scale_params,
    stored,
)
from attnkit.backends.triton.strided import TensorRef, TokenIndex, address, channel_offset
from attnkit.problem.attention import LARGEST_PROB, Storage
from attnkit.problem.view import Element

_LARGEST_PROB = tl.constexpr(float(LARGEST_PROB))
_LONGEST_CHAIN = tl.constexpr(512)  # float32 is summed one product after another, and longer sums break the error rule


class QueryParams(NamedTuple):
    q: Stored
    q_rope: Stored | None
    scales: ScaleParams | None
    terms: tl.constexpr
    """How many numbers of the GEMM's dtype add up to one channel of a query: 1, 2 or 3."""


def query_params(storage: Storage, kv: KVParams, gpu: Gpu) -> QueryParams:
    terms = 1
    if kv.quantised.value and storage.q.element is not Element.FLOAT32:
        if kv.k_scales is not None and kv.k_scales.varies.value == "BY_CHANNEL":
            terms = 3 if storage.lse else 2  # a scaled query has 24 bits, and the lse shows them all
        elif storage.q.element is Element.FLOAT16:
            terms = 2
    q, q_rope = stored(storage.q, gpu), stored(storage.q_rope, gpu)
    return QueryParams(q, q_rope, scale_params(storage.q_scales), tl.constexpr(terms))


class QueryTerms(NamedTuple):
    """Some channels of the queries, as high + low + rest. Only the first `QueryParams.terms` of these count."""

    high: tl.tensor
    low: tl.tensor
    rest: tl.tensor


class LoadedQueries(NamedTuple):
    """The queries that a program holds throughout its loop. A field that the call does not need holds anything."""

    lead: QueryTerms
    tail: QueryTerms
    rope: tl.tensor
    scale: tl.tensor
    offset_term: tl.tensor
    """What the keys' offsets add to a score: in all if they go by channel, else for each unit of a key's offset."""


@triton.jit
def load_q(queries: QueryParams, kv: KVParams, rows: ProgramRows) -> LoadedQueries:
    lead, offset_term = _load_q_channels(queries, kv, rows, 0, kv.BLOCK_D)
    tail, rope, scale = lead, lead.high, tl.full(rows.used.shape, 1.0, tl.float32)
    if kv.BLOCK_D_TAIL > 0:
        tail, more = _load_q_channels(queries, kv, rows, kv.BLOCK_D, kv.BLOCK_D_TAIL)
        offset_term += more
    if queries.q_rope is not None:
        starts = token_address(queries.q_rope.at, rows, rows.sequence)
        rope = load_channels(queries.q_rope, starts, queries.q_rope.at.channel, rows.used, 0, kv.BLOCK_D_ROPE)
    if queries.scales is not None:
        index = TokenIndex(0, rows.q_span.start + rows.position, rows.sequence, rows.position, rows.used)
        pointers = scale_address(queries.scales.scale, queries.scales, index, rows.head)
        scale = tl.load(pointers, rows.used, 0).to(tl.float32)
    if kv.k_scales is not None and kv.k_scales.varies == "BY_HEAD":
        scale *= tl.load(address(kv.k_scales.scale, rows.sequence, rows.kv_head, 0)).to(tl.float32)
    return LoadedQueries(lead, tail, rope, scale[:, None], offset_term[:, None])


@triton.jit
def _load_q_channels(
    queries: QueryParams, kv: KVParams, rows: ProgramRows, first: tl.constexpr, width: tl.constexpr
) -> tl.tuple:
    starts = token_address(queries.q.at, rows, rows.sequence)
    q = load_channels(queries.q, starts, queries.q.at.channel, rows.used, first, width)
    high, low, rest, offset_term = q, q, q, tl.zeros(rows.used.shape, tl.float32)
    if kv.quantised:
        q = q.to(tl.float32)
        if kv.k_scales is not None and kv.k_scales.varies == "BY_CHANNEL":
            q *= _per_channel(kv.k_scales.scale, kv.k, rows, first, width)
        high, low = (q, q) if kv.gemm_dtype == tl.float32 else _high_and_low(q)
        if queries.terms == 3:
            rest = (q - high.to(tl.float32) - low.to(tl.float32)).to(tl.bfloat16)
        if kv.k_scales is not None and kv.k_scales.offset is not None:
            if kv.k_scales.varies != "BY_TOKEN":
                q *= _per_channel(kv.k_scales.offset, kv.k, rows, first, width)
            offset_term = tl.sum(q, 1)
    return QueryTerms(high, low, rest), offset_term


@triton.jit
def qk_gemm(
    queries: QueryParams,
    q: LoadedQueries,
    kv: KVParams,
    rows: ProgramRows,
    source: KVSource,
    keys: TokenIndex,
    k: tl.tensor,
) -> tl.tensor:
    """Return q @ k.T in float32. `k` holds the first BLOCK_D channels of the keys; any others are loaded here."""
    scores = tl.zeros((rows.used.shape[0], kv.BLOCK_N), tl.float32)
    k = _apply_exponents(k, kv.k, kv.k_scales, rows, keys, 0).to(kv.gemm_dtype)
    scores = _dot_terms(q.lead, tl.trans(k), scores, queries.terms)
    if kv.BLOCK_D_TAIL > 0:
        tail = load_tokens(kv.k, source.k, keys, kv.BLOCK_D, kv.BLOCK_D_TAIL)
        tail = _apply_exponents(tail, kv.k, kv.k_scales, rows, keys, kv.BLOCK_D).to(kv.gemm_dtype)
        scores = _dot_terms(q.tail, tl.trans(tail), scores, queries.terms)
    if kv.k_scales is not None:
        if kv.k_scales.varies == "BY_TOKEN":
            if kv.k_scales.offset is not None:
                scores += q.offset_term * _per_key(kv.k_scales.offset, kv.k_scales, rows, keys)
            scores *= _per_key(kv.k_scales.scale, kv.k_scales, rows, keys)
        elif kv.k_scales.offset is not None:
            scores += q.offset_term
        scores *= q.scale
    if kv.k_rope is not None:
        rope = load_tokens(kv.k_rope, head_source(kv.k_rope, rows), keys, 0, kv.BLOCK_D_ROPE)
        scores = dot(q.rope, tl.trans(rope), scores)
    return scores


@triton.jit
def pv_gemm(
    kv: KVParams, rows: ProgramRows, keys: TokenIndex, p: tl.tensor, v: tl.tensor, acc: tl.tensor, rescale: tl.tensor
) -> tl.tensor:
    """Return acc * rescale + p @ v."""
    v = _apply_exponents(v, kv.v, kv.v_scales, rows, keys, 0).to(kv.gemm_dtype)
    if kv.v_scales is not None and kv.v_scales.varies == "BY_TOKEN":
        p *= _per_key(kv.v_scales.scale, kv.v_scales, rows, keys)
    if v.dtype == tl.float32:  # summed in two levels: one chain over all the keys would lose too much
        acc = tl.fma(acc, rescale, dot(p, v, tl.zeros_like(acc)))
    elif kv.prob_steps is not None:
        steps = nearest(divide(p, tl.abs(per_head(kv.prob_steps, rows))[:, None]), 0.0, _LARGEST_PROB)
        acc = dot(steps.to(v.dtype), v, acc * rescale)
    elif kv.quantised:
        high, low = _high_and_low(p)
        acc = dot(high, v, dot(low, v, acc * rescale))
    else:
        acc = dot(p.to(v.dtype), v, acc * rescale)
    if kv.v_scales is not None and kv.v_scales.varies == "BY_TOKEN" and kv.v_scales.offset is not None:
        acc += tl.sum(p * _per_key(kv.v_scales.offset, kv.v_scales, rows, keys), 1, keep_dims=True)
    return acc


@triton.jit
def dequantise_out(kv: KVParams, rows: ProgramRows, out: tl.tensor) -> tl.tensor:
    """Apply the scales that all the values share to acc / row_sum."""
    if kv.v_scales is not None and (kv.v_scales.varies == "BY_CHANNEL" or kv.v_scales.varies == "BY_HEAD"):
        if kv.v_scales.offset is not None:
            out += _per_channel(kv.v_scales.offset, kv.v, rows, 0, kv.BLOCK_DV)
        out *= _per_channel(kv.v_scales.scale, kv.v, rows, 0, kv.BLOCK_DV)
    if kv.prob_steps is not None:
        out *= tl.abs(per_head(kv.prob_steps, rows))[:, None]
    if kv.value_scales is not None:
        out *= per_head(kv.value_scales, rows)[:, None]
    return out


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return acc + a @ b, without TF32."""
    if a.dtype == tl.float32 and a.shape[1] > _LONGEST_CHAIN:
        chains: tl.constexpr = a.shape[1] // _LONGEST_CHAIN
        lefts = tl.permute(tl.reshape(a, (a.shape[0], chains, _LONGEST_CHAIN)), (1, 0, 2))
        acc += tl.sum(tl.dot(lefts, tl.reshape(b, (chains, _LONGEST_CHAIN, b.shape[1])), input_precision="ieee"), 0)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def _dot_terms(q: QueryTerms, b: tl.tensor, acc: tl.tensor, terms: tl.constexpr) -> tl.tensor:
    """Return acc + q @ b, adding the smallest term first."""
    if terms == 3:
        acc = dot(q.rest, b, acc)
    if terms >= 2:
        acc = dot(q.low, b, acc)
    return dot(q.high, b, acc)


@triton.jit
def _high_and_low(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.bfloat16)
    return high, (x - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _per_channel(
    view: TensorRef, tensor: Stored, rows: ProgramRows, first: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    channel = first + tl.arange(0, width)[None, :]
    pointers = address(view, rows.sequence, rows.kv_head, 0) + channel_offset(view, channel)
    return tl.load(pointers, channel < tensor.channels, 0).to(tl.float32)


@triton.jit
def _per_key(view: TensorRef, scales: ScaleParams, rows: ProgramRows, keys: TokenIndex) -> tl.tensor:
    return tl.load(scale_address(view, scales, keys, rows.kv_head), keys.exists, 0).to(tl.float32)[None, :]


@triton.jit
def _apply_exponents(
    block: tl.tensor, tensor: Stored, scales: ScaleParams, rows: ProgramRows, keys: TokenIndex, first: tl.constexpr
) -> tl.tensor:
    """Apply float4's scales to a block of keys or values. Being powers of two, they alone leave it exact."""
    if tensor.element == "FLOAT4":
        group = first // GROUP_CHANNELS + tl.arange(0, block.shape[1] // GROUP_CHANNELS)
        starts = scale_address(scales.scale, scales, keys, rows.kv_head)[:, None]
        pointers = starts + channel_offset(scales.scale, group)
        exponent = tl.load(pointers, keys.exists[:, None] & (group < tensor.channels // GROUP_CHANNELS), 0)
        grouped = tl.reshape(block.to(tl.float32), (block.shape[0], group.shape[0], GROUP_CHANNELS))
        block = tl.reshape(grouped * from_e8m0(exponent)[:, :, None], block.shape)
    return block
