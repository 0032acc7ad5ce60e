"""From an `AttentionProblem` to the records that the kernel takes."""

from typing import NamedTuple

import triton.language as tl

from attnkit.backends.triton.attention.cache import Cache, Pages, Prefixes
from attnkit.backends.triton.attention.host import QUERIES_BEFORE, SEGMENTS, counts_queries_before, like_segments
from attnkit.backends.triton.attention.kernel import Call
from attnkit.backends.triton.attention.queries import Queries
from attnkit.backends.triton.attention.results import Results
from attnkit.backends.triton.attention.rows import Batch, Extents, per_row
from attnkit.backends.triton.attention.schedule import LEAST_TILE, Cut, is_quantised, only_scales
from attnkit.backends.triton.attention.scores import options_of
from attnkit.backends.triton.attention.values import Values
from attnkit.backends.triton.attention.visibility import Visibility
from attnkit.backends.triton.codes import coded
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Operand, power_of_two
from attnkit.backends.triton.merge import Stack
from attnkit.backends.triton.scales import scales_of
from attnkit.backends.triton.strided import strided
from attnkit.problem import attention
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem, Storage
from attnkit.problem.lengths import Limit, key_limits, query_limits
from attnkit.problem.view import Addressing, Element

_FACTORS = {Element.FLOAT32: tl.float32, Element.FLOAT16: tl.float16}


class Placement(NamedTuple):
    """What the addresses of a call's keys and values allow."""

    v_in_k: bool
    aligned: bool


class Widths(NamedTuple):
    """Of the tiles of channels."""

    lead: int
    tail: int
    rope: int
    value: int

    @staticmethod
    def of(storage: Storage) -> "Widths":
        least = LEAST_TILE if storage.k.element.dtype.itemsize > 1 else 2 * LEAST_TILE
        channels, whole = storage.k.channels, max(power_of_two(storage.k.channels), least)
        tail = max(power_of_two(channels - whole // 2), least)
        rope = max(power_of_two(storage.k_rope.channels), LEAST_TILE) if storage.k_rope else 0
        parts = (whole // 2, tail) if tail < whole // 2 else (whole, 0)
        return Widths(*parts, rope, max(power_of_two(storage.v.channels), least))


def describe(problem: AttentionProblem, cut: Cut, placement: Placement, stack: Stack, gpu: Gpu) -> Call:
    storage, integers, widths = problem.storage, problem.integers, Widths.of(problem.storage)
    quantised = is_quantised(problem)
    factor = _FACTORS.get(storage.q.element, tl.bfloat16)
    cache = _cache(storage, cut, placement, tl.bfloat16 if quantised and factor == tl.float16 else factor, gpu)
    by_channel = cache.k_scales is not None and cache.k_scales.varies.value == "BY_CHANNEL"
    inexact = quantised and factor != tl.float32 and (by_channel or storage.q.element is Element.FLOAT16)
    in_three = inexact and by_channel and storage.lse is not None
    constants = map(tl.constexpr, (widths.lead, widths.tail, widths.rope, quantised, inexact, in_three))
    queries = Queries(coded(storage.q, gpu), coded(storage.q_rope, gpu), scales_of(storage.q_scales), *constants)
    value_scales = map(strided, (integers.value_scales, integers.prob_steps) if integers else (None, None))
    values = Values(tl.constexpr(widths.value), tl.constexpr(quantised), *value_scales)
    packed = tl.constexpr(storage.out.addressing is Addressing.PACKED)
    results = Results(stack, storage.out.shape.outer, packed, strided(problem.scores.sinks))
    options, pending = (None, problem.scores.scale) if only_scales(problem) else (options_of(problem), None)
    only_if = strided(problem.schedule.only_if)
    return Call(_batch(problem, cut), queries, cache, _visibility(problem), options, pending, values, results, only_if)


def _batch(problem: AttentionProblem, cut: Cut) -> Batch:
    storage = problem.storage
    no_pages = [Limit(storage.k.name, 0)] if storage.block_table and storage.k.shape.outer == 0 else []
    return Batch(
        problem.batch,
        cut.blocks,
        _extents(storage.queries, query_limits(problem)),
        _extents(storage.keys, key_limits(problem) + no_pages),
        strided(QUERIES_BEFORE) if counts_queries_before(problem) else None,
        *map(tl.constexpr, (storage.k.shape.head, problem.group, cut.tiles.rows)),
    )


def _extents(extents: attention.Extents, limits: list[Limit]) -> Extents:
    limit = min([MAX_LENGTH, *(limit.tokens for limit in limits)])
    return Extents(extents.capacity, limit, strided(extents.starts), strided(extents.lengths))


def _cache(storage: Storage, cut: Cut, placement: Placement, factor: tl.dtype, gpu: Gpu) -> Cache:
    k, v = coded(storage.k, gpu), coded(storage.v, gpu)
    if storage.segments:
        k, v = (x._replace(at=like_segments(storage, side, placement.aligned)) for side, x in enumerate((k, v)))
    table, prefixes = storage.block_table, storage.prefixes
    return Cache(
        *(k, v, coded(storage.k_rope, gpu), scales_of(storage.k_scales), scales_of(storage.v_scales)),
        Pages(strided(table), storage.k.shape.outer, tl.constexpr(storage.k.shape.token)) if table else None,
        Operand(SEGMENTS) if storage.segments else None,
        Prefixes(strided(prefixes.lengths), strided(prefixes.chosen)) if prefixes else None,
        tl.constexpr(placement.v_in_k),
        tl.constexpr(factor),
        tl.constexpr(cut.tiles.keys),
    )


def _visibility(problem: AttentionProblem) -> Visibility:
    given = problem.visibility
    left, right = (reach if reach < MAX_LENGTH else None for reach in (given.left, given.right))
    has_left_edge = left is not None or any((given.key_ranges, given.frames, problem.storage.prefixes))
    return Visibility(left, right, per_row(given.key_ranges), given.frames, tl.constexpr(has_left_edge))
