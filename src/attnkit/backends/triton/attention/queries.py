"""The queries of a program, and their products with a tile of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.cache import Cache, Run, read_channels, read_tokens, source_of
from attnkit.backends.triton.attention.products import (
    Pair,
    pair_of,
    pair_product,
    per_channel,
    per_key,
    product,
    with_exponents,
)
from attnkit.backends.triton.attention.rows import Rows, token_address
from attnkit.backends.triton.codes import Coded
from attnkit.backends.triton.scales import Place, Scales, scale_address
from attnkit.backends.triton.strided import address


class Queries(NamedTuple):
    q: Coded
    rope: Coded | None
    scales: Scales | None
    lead: tl.constexpr
    tail: tl.constexpr
    """Tiles are powers of two, so a head of 192 or 576 channels is cut in two rather than padded."""
    rope_width: tl.constexpr
    quantised_keys: tl.constexpr
    inexact: tl.constexpr
    """Whether one bfloat16 cannot hold a query, with any scales of the keys' channels."""
    in_three: tl.constexpr
    """Whether two are too few: a scaled query has 24 bits, and the lse shows them all."""


class Held(NamedTuple):
    """The queries of a program. Fields that its options do not need hold anything."""

    lead: Pair
    tail: Pair
    lead_rest: tl.tensor
    tail_rest: tl.tensor
    """What the pairs leave out."""
    rope: tl.tensor
    scale: tl.tensor
    offset_weight: tl.tensor
    """What the keys' offsets add to a score: in all if they go by channel, else for each unit of a key's."""


@triton.jit
def hold_queries(queries: Queries, cache: Cache, rows: Rows) -> Held:
    lead, lead_rest, offset_weight = _query_part(queries, cache, rows, 0, queries.lead)
    tail, tail_rest, rope, scale = lead, lead_rest, lead.high, tl.full(rows.used.shape, 1.0, tl.float32)
    if queries.tail > 0:
        tail, tail_rest, more = _query_part(queries, cache, rows, queries.lead, queries.tail)
        offset_weight += more
    if queries.rope is not None:
        starts = token_address(queries.rope.at, rows, rows.sequence)
        rope = read_channels(queries.rope, starts, queries.rope.at.channel, rows.used, 0, queries.rope_width)
    if queries.scales is not None:
        place = Place(0, rows.queries.start + rows.position, rows.sequence, rows.position, rows.used)
        scale = tl.load(scale_address(queries.scales.scale, queries.scales, place, rows.head), rows.used, 0).to(
            tl.float32
        )
    if cache.k_scales is not None and cache.k_scales.varies == "BY_HEAD":
        scale *= tl.load(address(cache.k_scales.scale, rows.sequence, rows.kv_head, 0)).to(tl.float32)
    return Held(lead, tail, lead_rest, tail_rest, rope, scale[:, None], offset_weight[:, None])


@triton.jit
def _query_part(queries: Queries, cache: Cache, rows: Rows, first: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    q = read_channels(
        queries.q, token_address(queries.q.at, rows, rows.sequence), queries.q.at.channel, rows.used, first, width
    )
    pair, rest, offset_weight = Pair(q, q), q, tl.zeros(rows.used.shape, tl.float32)
    if queries.quantised_keys:
        q = q.to(tl.float32)
        if cache.k_scales is not None and cache.k_scales.varies == "BY_CHANNEL":
            q *= per_channel(cache.k_scales.scale, cache.k, rows, first, width)
        pair = Pair(q, q) if cache.factor == tl.float32 else pair_of(q)
        if queries.in_three:
            rest = (q - pair.high.to(tl.float32) - pair.low.to(tl.float32)).to(tl.bfloat16)
        if cache.k_scales is not None and cache.k_scales.offset is not None:
            if cache.k_scales.varies != "BY_TOKEN":
                q *= per_channel(cache.k_scales.offset, cache.k, rows, first, width)
            offset_weight = tl.sum(q, 1)
    return pair, rest, offset_weight


@triton.jit
def query_products(
    queries: Queries, held: Held, cache: Cache, rows: Rows, run: Run, place: Place, lead: tl.tensor
) -> tl.tensor:
    """q.k, given the first channels of the keys."""
    scores = tl.zeros((rows.used.shape[0], cache.tile_keys), tl.float32)
    lead = with_exponents(lead, cache.k, cache.k_scales, rows, place, 0).to(cache.factor)
    if queries.in_three:
        scores = product(held.lead_rest, tl.trans(lead), scores)
    scores = pair_product(held.lead, tl.trans(lead), scores, queries.inexact)
    if queries.tail > 0:
        tail = read_tokens(cache.k, run.k, place, queries.lead, queries.tail)
        tail = with_exponents(tail, cache.k, cache.k_scales, rows, place, queries.lead).to(cache.factor)
        if queries.in_three:
            scores = product(held.tail_rest, tl.trans(tail), scores)
        scores = pair_product(held.tail, tl.trans(tail), scores, queries.inexact)
    if cache.k_scales is not None:
        if cache.k_scales.varies == "BY_TOKEN":
            if cache.k_scales.offset is not None:
                scores += held.offset_weight * per_key(cache.k_scales.offset, cache.k_scales, rows, place)
            scores *= per_key(cache.k_scales.scale, cache.k_scales, rows, place)
        elif cache.k_scales.offset is not None:
            scores += held.offset_weight
        scores *= held.scale
    if cache.rope is not None:
        rope = read_tokens(cache.rope, source_of(cache.rope, rows), place, 0, queries.rope_width)
        scores = product(held.rope, tl.trans(rope), scores)
    return scores
