"""The prefill kernel with int8 GEMMs, after SageAttention. Its loop and layouts are those of `prefill`.

    Q8 = round((Q - q_mean) / balance / q_scale)             a scale for each row; balance = sqrt(mean |Q - q_mean|)
    for each key block:
        K8 = round((K - k_mean) * balance / k_scale)         a scale for each key
        V8 = round((V - v_mean) / v_scale)                   a scale for each channel
        for each micro-panel of rows:
            S   = scale * (Q8 K8^T * q_scale * k_scale + Q . k_mean + q_mean . (K - k_mean))
                                                             then the score options, and the mask
            P8  = round(P / p_scale)                         a scale for each row; P as in the online softmax
            acc = rescale * acc + P8 V8 * p_scale * v_scale + sum of P * v_mean

Real models have large channels that hardly vary. The means, over the block's rows or keys, take them out, and are
added back in float32, so the softcap, the sinks and the lse see whole scores. `balance` moves half of the unevenness
of Q's channels into K, as SmoothQuant does. A key block is quantised as it is packed: there is no pass beforehand, and
no copy of a cache.

If q, k and v are stored as int8, they are Q8, K8 and V8 as they are. P V then stays in float32, unless the call allows
P to be rounded. A rotary part is always multiplied in float32.
"""

import math
from typing import Any

from attnkit.backends.cpu.attention.block_map import enter_key_block, next_key_block
from attnkit.backends.cpu.attention.operands import key_chunks, pack_queries
from attnkit.backends.cpu.attention.prefill import (
    ScoreTile,
    expect_next_key_block,
    pace_prefetch,
    pack,
    pv,
    skip_hidden_keys,
    softmax,
)
from attnkit.backends.cpu.attention.quantisation import stored_score_scale
from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace, Int8Record, Int8Workspace
from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS, apply_mask, locate_rows
from attnkit.backends.cpu.attention.softmax import PartialResult, block_maximum, merge_statistics, reset
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.isa.micro_int8 import Int8Microkernels
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.panels import Packing, RowBindings, pack_rows, pitch_of, transpose_blocks
from attnkit.backends.cpu.planner.blocks import MAX_BLOCK_ROWS, row_count
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.prefetch import fetch
from attnkit.backends.cpu.simd.convert import ROUNDER
from attnkit.backends.cpu.simd.lanes import first_lane, lane_sum
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, isa, magnitude, select, splat, square_root
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, invoke, local, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.values import Pointer

_LEAST_SIDE = 80  # with fewer rows for each KV head, or fewer keys, quantising takes longer than it saves
_LEAST_MEAN = (
    1 / 8
)  # as a share of a channel's energy. A smaller mean may be one huge row's, and would coarsen the rest
_INFINITY = math.inf


def uses_int8_prefill(problem: AttentionProblem) -> bool:
    storage = problem.storage
    if storage.q_scales:
        return storage.q.element is Element.INT8
    is_small = min(storage.queries.capacity * problem.group, storage.keys.capacity) < _LEAST_SIDE
    return problem.may_round_to_int8 and (problem.schedule.batch_invariant or not is_small)


def describe_int8(record: Int8Record, problem: AttentionProblem, target: Isa, bindings: RowBindings) -> None:
    """Give the kernel views of its own, which pack floats as float32, and int8 as the GEMM that takes them wants."""
    storage, integers = problem.storage, target.dot(Element.INT8).element
    record.stored, record.rounds_probs = bool(storage.q_scales), problem.may_round_to_int8
    for name in ("k", "v", "k_rope"):
        bindings.reads(getattr(record, name), getattr(storage, name))
    if record.stored:
        record.k.stage = bindings.stage(pack_rows, Packing(Element.INT8, integers))
        record.v.stage = record.k.stage if record.rounds_probs else record.v.stage


def load_int8_stages(record: Int8Record, target: Isa, bindings: RowBindings) -> None:
    integers, floats = target.int8_prefill(bool(record.stored)), target.prefill(Element.FLOAT32)
    record.attend = bindings.stage(*((attend_in_int8, integers) if record.rounds_probs else (attend_in_floats, floats)))
    if record.k_rope.channels:
        record.add_rotary = bindings.stage(add_rotary_scores, floats)


@step
def int8_prefill(
    args: AttentionArgs,
    block: RowBlock,
    start: int,
    stop: int,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: Int8Microkernels,
) -> None:
    """Leave in `state` the attention of the block's rows over the keys from `start` to `stop`."""
    rows, tile = round_up(row_count(block), LANES), local(ScoreTile)
    _pack_queries(args, block, work, rows, micro)
    reset(state, rows, args.v.channels)
    claimed = micro.dot.claim()

    start, end = _next_key_block(args, block, start, stop, work)
    while start < stop:
        _pack_key_block(args, block, start, end, work, micro)
        next_start, next_end = _next_key_block(args, block, end, stop, work)
        expect_next_key_block(args, block, next_start, next_end, work.ahead)
        enter_key_block(args.plan, work.scores.map, work.rows, start, end)
        tile.row, tile.rows = 0, isa().prefill_rows
        prefetch_share = ceil_div(work.ahead.queued, ceil_div(rows, tile.rows))
        while tile.row < rows:
            while tile.row + tile.rows > rows:
                tile.rows //= 2
            skip_hidden_keys(tile, work.rows, start, end, micro.dot)
            if tile.keys > 0:
                pace_prefetch(args, tile, prefetch_share, micro.dot)
                _qk(args, block, tile, work, micro)
                if args.int8.add_rotary:
                    invoke(args.int8.add_rotary, args, block, tile, work)
                invoke(args.int8.attend, args, block, tile, work, state)
            tile.row += tile.rows
        start, end = next_start, next_end
    micro.dot.restore(claimed)
    transpose_blocks(state.acc, pitch_of(rows), rows, ceil_div(args.v.channels, LANES))


@step
def _next_key_block(
    args: AttentionArgs, block: RowBlock, key: int, stop: int, work: AttentionWorkspace
) -> tuple[int, int]:
    """Give the first key a block of its own, where it is its own mean, and so exact.

    It is often an attention sink, which would coarsen P's scale, and whose weight sets the size of the whole result.
    """
    start, end = next_key_block(args.plan, work.scores.map, block.key_start, args.block_keys, key, stop)
    if start == block.key_start and not args.int8.stored:
        return start, min(start + 1, end)
    return start, min(start + args.block_keys - (start - block.key_start) % args.block_keys, end)


@step
def _qk(
    args: AttentionArgs, block: RowBlock, tile: ScoreTile, work: AttentionWorkspace, micro: Int8Microkernels
) -> None:
    own, chunks, dot = work.int8, ceil_div(args.k.channels, LANES), micro.dot
    q_pitch, k_pitch = pitch_of(row_count(block)), pitch_of(args.block_keys)
    for row in range(tile.row, tile.row + tile.rows, LANES):
        term = splat(0.0) if args.int8.stored else _times_mean(work.q + row * LANES, q_pitch, chunks, own.k_mean)
        store(own.mean_terms + row, term * args.scale)
    for chunk in range(0, chunks, micro.span // LANES):
        q = (own.q + (chunk // dot.depth * q_pitch + tile.row * LANES), q_pitch), own.q_scales + tile.row
        starts, taken = _starts_of(own, chunk, micro) + tile.row, min(chunks - chunk, micro.span // LANES)
        for key in range(0, tile.keys, LANES):
            fetch(work.ahead, tile.prefetch_bytes)
            s, first = work.s + key * tile.rows, tile.skipped + key
            added = (s if chunk else own.mean_terms + tile.row), (tile.rows if chunk else 0)
            k = (dot.packed(work.k) + (chunk * k_pitch + first * micro.key_stride), k_pitch), own.k_scales + first
            terms = added, _key_terms_of(own, chunk, micro) + first
            micro.scaled_qk((s, tile.rows), terms, q, starts, k, tile.keys - key, taken)


@step
def _starts_of(own: Int8Workspace, chunk: int, micro: Int8Microkernels) -> Floats:
    return own.starts + chunk * LANES // micro.span * MAX_BLOCK_ROWS


@step
def _key_terms_of(own: Int8Workspace, chunk: int, micro: Int8Microkernels) -> Floats:
    return own.key_terms + chunk * LANES // micro.span * MAX_BLOCK_KEYS


@step
def _times_mean(q: Floats, pitch: int, chunks: int, mean: Floats) -> Vector:
    """Return Q . mean for 16 rows, in four chains of sums."""
    a = b = c = d = splat(0.0)
    for chunk in range(chunks):
        for channel in range(0, LANES, 4):
            at, means = q + (chunk * pitch + channel * LANES), mean + (chunk * LANES + channel)
            a, b = fma(load(at), means[0], a), fma(load(at + LANES), means[1], b)
            c, d = fma(load(at + 2 * LANES), means[2], c), fma(load(at + 3 * LANES), means[3], d)
    return (a + b) + (c + d)


@step
def add_rotary_scores(
    args: AttentionArgs, block: RowBlock, tile: ScoreTile, work: AttentionWorkspace, micro: PrefillMicrokernels
) -> None:
    q_pitch, k_pitch = pitch_of(row_count(block)), pitch_of(args.block_keys)
    q = work.q + (ceil_div(args.k.channels, LANES) * q_pitch + tile.row * LANES), q_pitch
    for key in range(0, tile.keys, LANES):
        s, k = (work.s + key * tile.rows, tile.rows), (work.int8.floats + (tile.skipped + key) * LANES, k_pitch)
        micro.qk(s, 1, q, work.int8.starts, k, tile.keys - key, args.k_rope.channels, args.scale)


@step
def attend_in_int8(
    args: AttentionArgs,
    block: RowBlock,
    tile: ScoreTile,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: Int8Microkernels,
) -> None:
    """Turn the tile's S into P8, and add P8 V8 to `acc`."""
    own, stride, keys = work.int8, tile.rows, tile.keys
    for lane in range(0, tile.rows, LANES):
        row, s = tile.row + lane, work.s + lane
        if args.scores.apply:
            invoke(args.scores.apply, args.scores, work.scores, row, s, stride, tile.key, keys)
        apply_mask(work.rows, row, s, stride, tile.key, keys)
        block_max = block_maximum(s, stride, keys, micro.dot)
        block_sum = micro.exponentiate(s, stride, keys, block_max, work.prob_steps + row)
        rescale, weight = merge_statistics(state, row, block_max, block_sum)
        store(work.rescale + row, rescale)
        store(work.prob_steps + row, load(work.prob_steps + row) * weight)
        store(own.p_sums + row, block_sum * weight)

    acc_pitch, v_pitch = pitch_of(row_count(block)), pitch_of(args.block_keys)
    p, p_sums, rescales = ((work.s, stride), work.prob_steps + tile.row), own.p_sums + tile.row, work.rescale + tile.row
    claimed = micro.dot.claim()
    micro.pack_p(p[0], keys)
    for chunk in range(ceil_div(args.v.channels, LANES)):
        fetch(work.ahead, tile.prefetch_bytes)
        acc, first = state.acc + (chunk * acc_pitch + tile.row * LANES), chunk * LANES
        v = (micro.dot.packed(work.v) + (chunk * v_pitch + tile.skipped * LANES), keys), own.v_scales + first
        micro.scaled_pv(acc, rescales, p, p_sums, v, own.v_mean + first, args.v.channels - first)
    micro.dot.restore(claimed)


@step
def attend_in_floats(
    args: AttentionArgs,
    block: RowBlock,
    tile: ScoreTile,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: PrefillMicrokernels,
) -> None:
    """Turn the tile's S into P, and add P V to `acc`, as `prefill` does."""
    softmax(args, block, tile, work, state, micro.dot)
    pv(args, block, tile, work.v, work, state, micro)


# Packing and quantising.


@step
def _pack_queries(
    args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, rows: int, micro: Int8Microkernels
) -> None:
    """Pack Q8 into `work.int8.q`, and Q itself, for the mean and the rotary part, into `work.q`."""
    own, pitch, chunks = work.int8, pitch_of(rows), ceil_div(args.q.channels, LANES)
    pack_queries(args, block, work, rows, pitch)
    if args.int8.stored:
        locate_rows(args.plan, args.q, work.rows, rows, work.addresses)
        invoke(args.q.stage, args.q, work.addresses, rows, 0, args.q.channels, own.q, pitch)
        for row in range(rows):
            own.q_scales[row] = stored_score_scale(args, work, row) * args.scale
        _fill(own.k_scales, MAX_BLOCK_KEYS, 1.0)
        _fill(own.key_terms, MAX_BLOCK_KEYS, 0.0)
        _fill(own.v_scales, args.v.channels, 1.0)
        _fill(own.v_mean, args.v.channels, 0.0)
    else:
        _smooth_queries(work.q, pitch, row_count(block), chunks, args.scale, own)
        _quantise_queries(pitch, rows, chunks, args.scale, own, micro)
    micro.pack_q(own.q, pitch, rows, chunks, own.starts, micro.dot)
    for chunk in range(0, chunks, micro.span // LANES):
        for row in range(0, rows, LANES):
            q = own.q + (chunk // micro.dot.depth * pitch + row * LANES), pitch
            store(_starts_of(own, chunk, micro) + row, micro.starting_sums(q, min(chunks - chunk, micro.span // LANES)))
    transpose_blocks(work.q, pitch, rows, key_chunks(args))


@step
def _pack_key_block(
    args: AttentionArgs, block: RowBlock, start: int, end: int, work: AttentionWorkspace, micro: Int8Microkernels
) -> None:
    """Pack K8 into `work.k`, V8 or V into `work.v`, and any rotary part into `work.int8.floats`."""
    views, floats, pitch, dot = args.int8, work.int8.floats, pitch_of(args.block_keys), micro.dot
    k, v, keys, none = dot.packed(work.k), dot.packed(work.v), round_up(end - start, dot.key_step), args.no_scales
    k_chunks, v_chunks = ceil_div(args.k.channels, LANES), ceil_div(args.v.channels, LANES)
    if views.stored:
        pack(args, views.k, none, block, start, end, keys, work, k)
    else:
        pack(args, views.k, none, block, start, end, keys, work, floats)
        _quantise_keys(k, pitch, end - start, k_chunks, work.int8, micro)
    micro.pack_k(k, pitch, keys, k_chunks, dot)

    if not views.stored:
        pack(args, views.v, none, block, start, end, keys, work, floats)
        _quantise_values(v, pitch, end - start, v_chunks, work.int8, micro)
    elif views.rounds_probs:
        pack(args, views.v, none, block, start, end, keys, work, v)
    else:
        pack(args, views.v, none, block, start, end, keys, work, work.v)
    if views.rounds_probs:
        micro.pack_v(v, v, pitch, keys, v_chunks, dot)

    if views.k_rope.address:
        pack(args, views.k_rope, none, block, start, end, keys, work, floats)


@step
def _smooth_queries(q: Floats, pitch: int, rows: int, chunks: int, softmax_scale: float, own: Int8Workspace) -> None:
    """Leave (Q - q_mean) / balance in `own.q`."""
    for chunk in range(chunks):
        first, total = chunk * pitch, splat(0.0)
        mean = _large_means(q + first, rows)
        for row in range(rows):
            total += magnitude(_if_finite(load(q + (first + row * LANES)) - mean))
        balance = square_root(total * (1.0 / rows))
        store(own.q_mean + chunk * LANES, mean * softmax_scale)
        store(own.balance + chunk * LANES, balance)
        factor = select(balance > 0.0, splat(1.0) / balance, splat(0.0))
        for at in range(first, first + round_up(rows, LANES) * LANES, LANES):
            store(own.q + at, (load(q + at) - mean) * factor)


@step
def _large_means(chunk: Floats, rows: int) -> Vector:
    total = squares = splat(0.0)
    for row in range(rows):
        x = _if_finite(load(chunk + row * LANES))
        total, squares = total + x, fma(x, x, squares)
    mean = total * (1.0 / rows)
    return select(mean * total > squares * _LEAST_MEAN, mean, splat(0.0))


@step
def _quantise_queries(
    pitch: int, rows: int, chunks: int, softmax_scale: float, own: Int8Workspace, micro: Int8Microkernels
) -> None:
    for row in range(rows):
        own.q_scales[row] = first_lane(micro.row_scale(own.q + row * LANES, pitch, chunks))
    for row in range(rows):
        inverse = 1.0 / own.q_scales[row]
        own.q_scales[row] *= softmax_scale
        for chunk in range(chunks):
            integers = own.q + (chunk * pitch + row * LANES)
            store(integers, load(integers) * inverse + ROUNDER - ROUNDER)


@step
def _quantise_keys(
    k: Pointer[Any], pitch: int, keys: int, chunks: int, own: Int8Workspace, micro: Int8Microkernels
) -> None:
    for chunk in range(chunks):
        _centre(own.floats + chunk * pitch, keys, own.k_mean + chunk * LANES)
    for first in range(0, chunks, micro.span // LANES):
        terms = _key_terms_of(own, first, micro)
        for key in range(keys):
            term = splat(0.0)
            for chunk in range(first, min(first + micro.span // LANES, chunks)):
                centred = own.floats + (chunk * pitch + key * LANES)
                term = fma(load(centred), load(own.q_mean + chunk * LANES), term)
                store(centred, load(centred) * load(own.balance + chunk * LANES))
            terms[key] = lane_sum(term)
    for key in range(keys):
        own.k_scales[key] = first_lane(micro.row_scale(own.floats + key * LANES, pitch, chunks))
    for key in range(keys):
        factor = splat(1.0 / own.k_scales[key])
        for chunk in range(chunks):
            at = chunk * pitch + key * LANES
            micro.store_rounded(k + at, load(own.floats + at) * factor)


@step
def _quantise_values(
    v: Pointer[Any], pitch: int, keys: int, chunks: int, own: Int8Workspace, micro: Int8Microkernels
) -> None:
    padded = round_up(keys, micro.dot.key_step)
    for chunk in range(chunks):
        _centre(own.floats + chunk * pitch, keys, own.v_mean + chunk * LANES)
        scales = micro.channel_scales(own.floats + chunk * pitch, padded)
        store(own.v_scales + chunk * LANES, scales)
        factor = splat(1.0) / scales
        for at in range(chunk * pitch, chunk * pitch + padded * LANES, LANES):
            micro.store_rounded(v + at, load(own.floats + at) * factor)


@step
def _centre(chunk: Floats, keys: int, means: Floats) -> None:
    """Replace one chunk of the key block by x - mean, and store the mean."""
    total = splat(0.0)
    for key in range(keys):
        total += _if_finite(load(chunk + key * LANES))
    mean = total * (1.0 / keys)
    store(means, mean)
    for key in range(keys):
        store(chunk + key * LANES, load(chunk + key * LANES) - mean)


@step
def _if_finite(x: Vector) -> Vector:
    """Return 0 for the rest, which must not spread to other rows and keys by way of a mean."""
    return select(magnitude(x) < _INFINITY, x, splat(0.0))


@step
def _fill(target: Floats, count: int, number: float) -> None:
    for at in range(0, count, LANES):
        store(target + at, splat(number))
