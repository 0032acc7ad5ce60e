"""The backward kernel: the gradients that one row block contributes, in two sweeps over its keys.

    for each key block:
        S  = scale * Q K^T                      then the score options, and the mask
        dP = dO V^T                             times dropout's mask and factor
        P, rescale, row_max, row_sum            the online softmax, as in `prefill`
        delta = rescale * delta + sum over keys of P * dP
        stash P, dP and row_max

    delta = delta / row_sum
    delta += sum over keys of P * (dP - delta)  which is 0 but for rounding; only for float32
    delta -= dlse

    for each key block:
        P  = stashed P * exp(stashed row_max - row_max) / row_sum
        dS = P * (dP - delta)                   then back through the score options, and times scale
        dQ += dS K      dV += P^T dO      dK += dS^T Q

These are the five GEMMs of FlashAttention-2. But that takes P from the forward pass's lse, and delta from its output.
Here the stash lets the pass find both for itself. So they agree with its own scores, however large those are, and
the forward pass saves nothing but its inputs. The stash has `BLOCK_ROWS` rows, and so is linear in the length.

S, dP and dQ have rows in the lanes, and use the microkernels of `prefill`, whose file has the layouts. dV and dK have
channels in the lanes, and broadcast from P and dS. So no score is transposed, and the query heads that are packed into
the rows sum into their KV head for free.
"""

from typing import Any

from attnkit.backends.cpu.attention.backward.records import (
    BLOCK_ROWS,
    ROW_STRIDE,
    GradientArgs,
    GradientWorkspace,
    KeyMemory,
)
from attnkit.backends.cpu.attention.block_map import enter_key_block
from attnkit.backends.cpu.attention.rows import RowTable, apply_mask, describe_rows, locate_rows, seen_by
from attnkit.backends.cpu.attention.slopes import SUMS, begin_slopes, finish_slopes
from attnkit.backends.cpu.attention.softmax import merge_statistics, online_softmax, reset
from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.panels import clear_rows, pitch_of, transpose_blocks
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.prefetch import fetch
from attnkit.backends.cpu.simd.exp import exp
from attnkit.backends.cpu.simd.memory import clear, keep_lanes, load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, magnitude, maximum, select, splat
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, floats_at, invoke, local, round_up
from attnkit.runtime.language import constant, instruction, step
from attnkit.runtime.record import CACHE_LINE, Floats, Record
from attnkit.runtime.strided import Strided, row_address
from attnkit.runtime.values import Pointer, loop

_FLOAT32 = constant(Dot())  # the stash keeps P unrounded, whatever the GEMMs take


class _Tile(Record):
    """A micro-panel of `rows` rows from `row` on, by `keys` keys from `key` on, in the key block at `start`."""

    row: int
    rows: int
    start: int
    key: int
    keys: int
    row_max: Floats
    p: Floats
    dp: Floats
    """The tile's places in the stash. P and dP are [key][row]."""
    prefetch_bytes: int
    """How much to prefetch before a call of a microkernel."""


@step
def differentiate(
    args: GradientArgs, block: RowBlock, work: GradientWorkspace, memory: KeyMemory, micro: PrefillMicrokernels
) -> None:
    """Write the block's rows of dQ, and add its part to `memory.dkv`."""
    rows, tile = round_up(row_count(block), LANES), local(_Tile)
    first, end = _begin(args, block, work, micro)
    calls = ceil_div(rows, isa().prefill_rows) * ceil_div(end - first + 1, LANES)
    tile.prefetch_bytes = round_up(work.ahead.queued // (2 * calls), CACHE_LINE)

    for start in range(first, end, args.block_keys):
        if not _enter(args, tile, start, work):
            continue
        while _next_tile(args, tile, rows, work.rows, memory):
            if tile.keys > 0:
                _scores(args, tile, rows, work, memory, micro)  # S and dP
                _softmax(args, tile, work)  # P, row_max, row_sum and delta

    _finish_statistics(args, block, work)
    for start in range(first, end if args.q.element == Element.FLOAT32 else first, args.block_keys):
        if not _enter(args, tile, start, work):
            continue
        while _next_tile(args, tile, rows, work.rows, memory):
            if tile.keys > 0:
                _correct_delta(tile, work)
    _finish_delta(args, block, work)

    for start in range(first, end, args.block_keys):
        keys = min(args.block_keys, end - start)
        if not _enter(args, tile, start, work):
            continue
        while _next_tile(args, tile, rows, work.rows, memory):
            _score_gradients(args, block, tile, keys, work, micro.dot)  # P and dS
            if tile.keys > 0:
                _add_dq(args, tile, rows, work, memory, micro)
        _add_dkv(args, block, start, keys, work, memory, micro)

    _write_rows(args, block, work)


@step
def _enter(args: GradientArgs, tile: _Tile, start: int, work: GradientWorkspace) -> bool:
    """Go to just before the first micro-panel of the key block at `start`. Return False if a block map hides it."""
    tile.row, tile.rows, tile.start = 0, 0, start
    return enter_key_block(args.shares.plan, work.scores.map, work.rows, start, start + args.block_keys)


@step
def _next_tile(args: GradientArgs, tile: _Tile, rows: int, table: RowTable, memory: KeyMemory) -> bool:
    """Move on to the next micro-panel, and narrow the key block to the keys that it sees. Tell whether there is one."""
    tile.row, tile.rows = tile.row + tile.rows, isa().prefill_rows
    if tile.row >= rows:
        return False
    while tile.row + tile.rows > rows:  # the last micro-panels are narrower
        tile.rows //= 2
    first, end = seen_by(table, tile.row, tile.rows)
    tile.key = max(first & -LANES, tile.start)
    tile.keys = min(end, tile.start + args.block_keys) - tile.key
    stash = memory.stash + tile.start // args.block_keys * args.stash_floats
    tile.row_max, tile.p = stash + tile.row, stash + (BLOCK_ROWS + tile.row * args.block_keys)
    tile.dp = tile.p + args.dp_at
    return True


# The first sweep.


@step
def _scores(
    args: GradientArgs, tile: _Tile, rows: int, work: GradientWorkspace, memory: KeyMemory, micro: PrefillMicrokernels
) -> None:
    """Compute S = scale * Q K^T in P's place, and dP = factor * dO V^T."""
    k, row = _keys_at(args, tile, memory, micro.dot), tile.row * LANES
    v = k + args.key_chunks * pitch_of(args.block_keys)
    for s, by_row, by_key, channels, scale in (
        (tile.p, work.q + row, k, args.key_channels, args.scale),
        (tile.dp, work.dout + row, v, args.v.channels, args.dropout.factor),
    ):
        row_pitch, key_pitch, depth = pitch_of(rows), pitch_of(args.block_keys), micro.dot.depth
        keys = round_up(tile.keys, micro.dot.key_step)
        at_once = micro.dot.chunks_at_once(ceil_div(channels, LANES))
        for chunk in range(0, ceil_div(channels, LANES), at_once):
            taken = min(at_once * LANES, channels - chunk * LANES)
            left = by_row + chunk // depth * row_pitch, row_pitch
            for key in range(0, keys, LANES):
                fetch(work.ahead, tile.prefetch_bytes)
                right = by_key + (chunk * key_pitch + key * LANES), key_pitch
                micro.qk((s + key * tile.rows, tile.rows), chunk, left, s, right, keys - key, taken, scale)


@step
def _keys_at(args: GradientArgs, tile: _Tile, memory: KeyMemory, dot: Dot) -> Pointer[Any]:
    chunks = tile.start // args.block_keys * (2 * args.key_chunks + args.value_chunks)
    return dot.packed(memory.kv) + (chunks * pitch_of(args.block_keys) + (tile.key - tile.start) * LANES)


@step
def _softmax(args: GradientArgs, tile: _Tile, work: GradientWorkspace) -> None:
    stride, keys = tile.rows, tile.keys
    for lane in range(0, tile.rows, LANES):
        row, s, dp = tile.row + lane, tile.p + lane, tile.dp + lane
        if args.scores.apply:
            invoke(args.scores.apply, args.scores, work.scores, row, s, stride, tile.key, keys)
        apply_mask(work.rows, row, s, stride, tile.key, keys)
        online_softmax(work.state, row, LANES, s, stride, keys, work.rescale, 0, _FLOAT32)
        store(tile.row_max + lane, load(work.state.row_max + row))
        if args.dropout.apply:
            invoke(args.dropout.apply, args.dropout, work.kept, work.rows, row, s, dp, stride, tile.key, keys)
        store(work.delta + row, fma(load(work.delta + row), load(work.rescale + row), _sum_p_dp(s, dp, stride, keys)))


@instruction
def _sum_p_dp(p: Floats, dp: Floats, stride: int, keys: int) -> Vector:
    """Return the sum of P * dP. Where P is 0, dP becomes 0 too, so that a hidden value's NaN goes no further."""

    def take_four(iteration: int, sums: list[Vector]) -> list[Vector]:
        for key, acc in enumerate(sums):
            at = (iteration * 4 + key) * stride
            prob = load(p + at)
            keep_lanes(dp + at, magnitude(prob) > 0.0, 0.0)
            sums[key] = fma(prob, load(dp + at), acc)
        return sums

    sums = loop(ceil_div(keys, 4), [filled(0.0)] * 4, take_four)
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


@step
def _finish_statistics(args: GradientArgs, block: RowBlock, work: GradientWorkspace) -> None:
    """Add any sink to `row_sum`, and divide `delta` by it. A sink is a score whose dP is 0."""
    count, table, spare = row_count(block), work.rows, work.rescale
    for row in range(0, count, LANES):
        delta, sink_prob = load(work.delta + row), splat(0.0)
        if args.sinks.address:
            for lane in range(row, row + LANES):
                spare[lane] = floats_at(row_address(args.sinks, 0, table.head[lane], 0))[0]
            own, sink_prob = merge_statistics(work.state, row, load(spare + row), splat(1.0))
            delta = delta * own
        row_sum = load(work.state.row_sum + row)
        inverse = select(row_sum <= 0.0, 0.0, splat(1.0) / row_sum)
        store(work.inverse_sum + row, inverse)
        store(work.delta + row, select(row_sum <= 0.0, 0.0, delta / row_sum))
        store(spare + row, sink_prob * inverse)
        store(work.correction + row, splat(0.0) - sink_prob * inverse * load(work.delta + row))


@step
def _correct_delta(tile: _Tile, work: GradientWorkspace) -> None:
    """Add the tile's sum of dS, which would be 0 but for rounding, to the correction of `delta`.

    Where one key has most of a row's P, its dP - delta cancels, and would leave only the rounding of two sums.
    """
    for lane in range(0, tile.rows, LANES):
        row = tile.row + lane
        left = _sum_ds(tile.p + lane, tile.dp + lane, tile.rows, tile.keys, load(work.delta + row))
        store(work.correction + row, fma(left, _stash_factor(tile, lane, work), load(work.correction + row)))


@instruction
def _sum_ds(p: Floats, dp: Floats, stride: int, keys: int, delta: Vector) -> Vector:
    """Return the sum of P * (dP - delta)."""

    def take_two(iteration: int, sums: list[Vector]) -> list[Vector]:
        places = [(iteration * 2 + key) * stride for key in range(2)]
        return [fma(magnitude(load(p + at)), load(dp + at) - delta, x) for at, x in zip(places, sums, strict=True)]

    even, odd = loop(ceil_div(keys, 2), [filled(0.0)] * 2, take_two)
    return even + odd


@step
def _stash_factor(tile: _Tile, lane: int, work: GradientWorkspace) -> Vector:
    """Return what turns the stashed P of 16 rows into their final one."""
    row = tile.row + lane
    return exp(load(tile.row_max + lane) - load(work.state.row_max + row)) * load(work.inverse_sum + row)


@step
def _finish_delta(args: GradientArgs, block: RowBlock, work: GradientWorkspace) -> None:
    """Add the correction to `delta`, take dlse from it, and write the sinks' gradient."""
    plan, count, table, sink_probs = args.shares.plan, row_count(block), work.rows, work.rescale
    for row in range(0, count if args.q.element == Element.FLOAT32 else 0, LANES):
        store(work.delta + row, load(work.delta + row) + load(work.correction + row))
    dlse = work.correction
    if args.dlse.address:
        locate_rows(plan, args.dlse, table, count, work.addresses)
    for row in range(count):
        dlse[row] = floats_at(work.addresses[row])[0] if args.dlse.address and work.inverse_sum[row] != 0 else 0
        work.delta[row] -= dlse[row]
    for row in range(0, count if args.scores.alibi_slopes.address else 0, LANES):
        begin_slopes(work.scores.slope_sums + row * SUMS, load(dlse + row))
    if args.dsinks.address and plan.sequences[block.sequence].keys.length:
        locate_rows(plan, args.dsinks, table, count, work.addresses)
        for row in range(count):
            floats_at(work.addresses[row])[0] = -sink_probs[row] * work.delta[row]
    for row in range(0, count, LANES):
        store(work.rescale + row, splat(1.0))  # dQ is only added to


# The second sweep.


@step
def _score_gradients(
    args: GradientArgs, block: RowBlock, tile: _Tile, block_keys: int, work: GradientWorkspace, dot: Dot
) -> None:
    """Turn dP into dS in place, packed as the GEMM of dQ wants it. Fill the rows' part of `work.p` and `work.ds`."""
    stride, skipped = tile.rows, tile.key - tile.start
    keys = round_up(max(tile.keys, 0), dot.key_step)
    for lane in range(0, tile.rows, LANES):
        row, dp = tile.row + lane, tile.dp + lane
        p_out, ds_out = dot.packed(work.p) + row, dot.packed(work.ds) + row
        for low, high in ((0, skipped if keys else 0), (skipped + keys if keys else 0, round_up(block_keys, LANES))):
            for key in range(low, high):
                clear(p_out + key * ROW_STRIDE)
                clear(ds_out + key * ROW_STRIDE)
        if keys:
            factor = _stash_factor(tile, lane, work)
            terms = factor, factor * args.dropout.factor, load(work.delta + row)
            _through_softmax(tile.p + lane, dp, stride, keys, terms, p_out + skipped * ROW_STRIDE, dot)
            if args.scores.differentiate:
                real = min(row_count(block) - row, LANES)
                invoke(args.scores.differentiate, args.scores, work.scores, row, real, dp, stride, tile.key, tile.keys)
            _pack_ds(dp, stride, keys, args.scale, ds_out + skipped * ROW_STRIDE, dot)


@instruction
def _through_softmax(
    p: Floats, dp: Floats, stride: int, keys: int, terms: tuple[Vector, ...], kept_probs: Pointer[Any], dot: Dot
) -> None:
    """Replace dP by dS, and pack the probabilities that dropout kept. It has made the others negative."""
    factor, kept_factor, delta = terms

    def take_key(key: int, _: list[Vector]) -> list[Vector]:
        prob, at = load(p + key * stride), dp + key * stride
        store(at, magnitude(prob) * factor * (load(at) - delta))
        dot.store_rounded(kept_probs + key * ROW_STRIDE, maximum(prob.like(0.0), prob) * kept_factor)
        return []

    loop(keys, [], take_key)


@instruction
def _pack_ds(ds: Floats, stride: int, keys: int, scale: float, by_row: Pointer[Any], dot: Dot) -> None:
    """Multiply dS by the scale, and pack it twice: in place with neighbouring keys in a lane, and into `by_row`."""

    def take_lane(index: int, _: list[Vector]) -> list[Vector]:
        own = [index * dot.depth + key for key in range(dot.depth)]
        scaled = [load(ds + key * stride) * scale for key in own]
        for key, x in zip(own, scaled, strict=True):
            dot.store_rounded(by_row + key * ROW_STRIDE, x)
        store(ds + index * stride, *dot.pack_probs(scaled))
        return []

    loop(ceil_div(keys, dot.depth), [], take_lane)


@step
def _add_dq(
    args: GradientArgs, tile: _Tile, rows: int, work: GradientWorkspace, memory: KeyMemory, micro: PrefillMicrokernels
) -> None:
    """Compute dQ += dS K, for one chunk of the channels at a time."""
    key_pitch, ones, ds = pitch_of(args.block_keys), work.rescale + tile.row, (tile.dp, tile.rows)
    k = _keys_at(args, tile, memory, micro.dot) + (args.key_chunks + args.value_chunks) * key_pitch
    micro.pack_p(ds, tile.keys)
    for chunk in range(args.key_chunks):
        dq = work.state.acc + (chunk * pitch_of(rows) + tile.row * LANES)
        fetch(work.ahead, tile.prefetch_bytes)
        micro.pv(dq, ones, ds, ones, k + chunk * key_pitch, tile.keys, args.key_channels - chunk * LANES)


@step
def _add_dkv(
    args: GradientArgs,
    block: RowBlock,
    start: int,
    keys: int,
    work: GradientWorkspace,
    memory: KeyMemory,
    micro: PrefillMicrokernels,
) -> None:
    """Compute dK += dS^T Q and dV += P^T dO, for 16 keys at a time, over the rows that see any of them."""
    row_pitch, key_pitch, dot = pitch_of(row_count(block)), pitch_of(args.block_keys), micro.dot
    dk = memory.dkv + start // args.block_keys * (args.key_chunks + args.value_chunks) * key_pitch
    for key in range(0, keys, LANES):
        first, end = _rows_that_see(work.rows, row_count(block), start + key)
        for target, by_key, by_row, chunks in (
            (dk, work.ds, work.q_rows, args.key_chunks),
            (dk + args.key_chunks * key_pitch, work.p, work.dout_rows, args.value_chunks),
        ):
            scores, chunk, width = dot.packed(by_key) + (key * ROW_STRIDE + first), 0, isa().prefill_rows
            while chunk < chunks and first < end:
                while chunk * LANES + width > chunks * LANES:
                    width //= 2
                acc = target + (chunk * key_pitch + key * LANES), key_pitch
                x = dot.packed(by_row) + (chunk * row_pitch + first * LANES), row_pitch
                micro.ptx(acc, (scores, ROW_STRIDE), x, keys - key, end - first, width)
                chunk += width // LANES


@step
def _rows_that_see(table: RowTable, count: int, key: int) -> tuple[int, int]:
    """Return a run of rows outside which none sees any of the 16 keys from `key` on."""
    first, end = count, 0
    for row in range(0, count, LANES):
        if table.some_first[row // LANES] < key + LANES and table.some_end[row // LANES] > key:
            first, end = min(first, row), min(row + LANES, count)
    return first, end


# Reading and writing the rows.


@step
def _begin(args: GradientArgs, block: RowBlock, work: GradientWorkspace, micro: PrefillMicrokernels) -> tuple[int, int]:
    """Pack Q and dO, and clear the sums. Return the keys that the block sees, from the start of a key block."""
    plan, count, dot = args.shares.plan, row_count(block), micro.dot
    rows, pitch = round_up(count, LANES), pitch_of(count)
    describe_rows(plan, block, work.rows)
    if args.scores.look_up:
        invoke(args.scores.look_up, args.scores, work.scores, plan, work.rows, count)
    _read(args, args.q, count, work, work.q)
    _read(args, args.q_rope, count, work, work.q + ceil_div(args.q.channels, LANES) * pitch)
    _read(args, args.dout, count, work, work.dout)
    for panel, copy, chunks in ((work.q, work.q_rows, args.key_chunks), (work.dout, work.dout_rows, args.value_chunks)):
        clear_rows(panel + count * LANES, pitch, rows - count, chunks * LANES)  # so these rows' P dO and dS are 0
        for chunk in range(chunks):
            for at in range(chunk * pitch, chunk * pitch + rows * LANES, LANES):
                dot.store(dot.packed(copy) + at, load(panel + at))
        micro.pack_v(dot.packed(copy), dot.packed(copy), pitch, rows, chunks, dot)
        micro.pack_q(panel, pitch, rows, chunks, panel, dot)
    reset(work.state, rows, args.key_channels)
    for row in range(0, rows, LANES):
        clear(work.delta + row)
    first, end = seen_by(work.rows, 0, rows)
    return first - first % args.block_keys, end


@step
def _read(args: GradientArgs, view: Strided, count: int, work: GradientWorkspace, panel: Floats) -> None:
    if view.address:
        locate_rows(args.shares.plan, view, work.rows, count, work.addresses)
        invoke(view.stage, view, work.addresses, count, 0, view.channels, panel, pitch_of(count))


@step
def _write_rows(args: GradientArgs, block: RowBlock, work: GradientWorkspace) -> None:
    plan, count, dq = args.shares.plan, row_count(block), work.state.acc
    pitch = pitch_of(count)
    transpose_blocks(dq, pitch, count, args.key_chunks)
    for view, panel in ((args.dq, dq), (args.dq_rope, dq + ceil_div(args.q.channels, LANES) * pitch)):
        if view.address:
            locate_rows(plan, view, work.rows, count, work.addresses)
            invoke(view.stage, view, work.addresses, count, panel, pitch)
    if args.dslopes.address:
        locate_rows(plan, args.dslopes, work.rows, count, work.addresses)
        for row in range(0, count, LANES):
            dslope = finish_slopes(work.scores.slope_sums + row * SUMS, splat(0.0 if args.sinks.address else 1.0))
            store(work.delta + row, dslope * args.scores.alibi_sign)
        for row in range(count):
            floats_at(work.addresses[row])[0] = work.delta[row]
