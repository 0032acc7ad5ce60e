"""What each thread does in the backward pass: it takes shares of the plan until none is left.

for each pair in the share, a KV head of a sequence:
    pack K and V, and set dK = dV = 0
    for each row block of the pair's rows in this share:
        differentiate(...)                      writes dQ, and adds to dK and dV
    write dK and dV                             if it is cut, the last thread adds the partial results, in order

With `key_indices` a row block has the heads of one query. It packs the keys of its own list, and their gradients are
then added to the pair's, one entry after another.
"""

import math
from typing import Any

from attnkit.backends.cpu.attention.backward.kernel import differentiate
from attnkit.backends.cpu.attention.backward.records import BLOCK_ROWS, GradientArgs, GradientWorkspace, KeyMemory
from attnkit.backends.cpu.attention.operands import expect_block, expect_rows
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.panels import clear_rows, pitch_of
from attnkit.backends.cpu.planner.blocks import even_share
from attnkit.backends.cpu.planner.key_lists import position_of, take_list
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.planner.shares import Cut, unpack_pair
from attnkit.backends.cpu.prefetch import Prefetcher, forget
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, magnitude, select, splat
from attnkit.runtime import instructions
from attnkit.runtime.instructions import address_of, ceil_div, fetch_add, floats_at, invoke, local, record_at, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import Strided, row_address
from attnkit.runtime.values import Pointer

_MOST_EXPECTED_KEYS = 512  # more would leave the cache again, and longer sequences hardly wait for memory


@step
def run_shares(args: GradientArgs, micro: PrefillMicrokernels) -> None:
    mode, shares, memory = instructions.flush_denormals(), args.shares, local(KeyMemory)
    address = args.workspaces + fetch_add(shares.plan.workers_arrived, 1) * args.workspace_bytes
    work = record_at(address, GradientWorkspace)
    memory.kv, memory.stash = floats_at(address + GradientWorkspace.size), floats_at(address + args.stash_at)
    share = fetch_add(shares.shares_claimed, 1)
    while share < shares.shares:
        cut, following = shares.cuts[share], shares.cuts[share + 1]
        work.scores.positions.share = share
        for pair in range(cut.pair, following.pair + min(following.row, 1)):
            _choose_bias_sums(args, share, pair, work)
            _run_pair(args, pair, cut, following, work, memory, micro)
        share = fetch_add(shares.shares_claimed, 1)
    instructions.set_float_mode(mode)


@step
def _run_pair(
    args: GradientArgs,
    pair: int,
    cut: Cut,
    following: Cut,
    work: GradientWorkspace,
    memory: KeyMemory,
    micro: PrefillMicrokernels,
) -> None:
    """Differentiate the rows of a pair that lie between two cuts."""
    plan, block = args.shares.plan, local(RowBlock)
    (block.sequence, block.head), block.heads = unpack_pair(args.shares, pair), 1
    start = cut.row if pair == cut.pair else 0
    stop = following.row if pair == following.pair else plan.sequences[block.sequence].queries.length * plan.group
    is_cut = start > 0 or pair == following.pair
    memory.dkv = floats_at(address_of(work) + args.dkv_at)
    if is_cut:
        memory.dkv = _partial_result(args, cut.partial if start else following.partial - 1)

    pair_dkv, block.listed, block.key_stop = memory.dkv, 0, plan.sequences[block.sequence].keys.length
    if plan.lists.heads:
        chunks = ceil_div(block.key_stop, args.block_keys) * (args.key_chunks + args.value_chunks)
        clear_rows(pair_dkv, pitch_of(args.block_keys), args.block_keys, chunks * LANES)
        memory.dkv = floats_at(address_of(work) + args.listed_dkv_at)
    else:
        _pack_keys(args, block, work, memory, micro)
    block.row_stop = start
    while block.row_stop < stop:
        end = min(round_up(block.row_stop + 1, plan.group), stop) if plan.lists.heads else stop
        rows = round_up(even_share(end - block.row_stop, BLOCK_ROWS), LANES)
        block.row_start, block.row_stop = block.row_stop, min(block.row_stop + rows, end)
        if plan.lists.heads:
            take_list(plan, block)
            _pack_keys(args, block, work, memory, micro)
        _expect_next(args, block, pair, stop, work.ahead)
        differentiate(args, block, work, memory, micro)
        if plan.lists.heads:
            _add_listed(args, block, memory.dkv, pair_dkv)
    memory.dkv, block.listed = pair_dkv, 0

    if is_cut:
        leader = args.shares.cuts[cut.leader if start else following.leader]
        if fetch_add(leader.partials_done, 1) + 1 < leader.partials:
            return
        memory.dkv = _add_partials(args, block, leader)
    _write_keys(args, block, work, memory.dkv)


@step
def _add_listed(args: GradientArgs, block: RowBlock, listed: Floats, pair_dkv: Floats) -> None:
    """Add the gradients of a list's keys to those of the pair's."""
    chunks, pitch = args.key_chunks + args.value_chunks, pitch_of(args.block_keys)
    for key in range(block.key_stop):
        source, target = _gradient_of(args, listed, key), _gradient_of(args, pair_dkv, position_of(block.listed, key))
        for chunk in range(chunks):
            store(target + chunk * pitch, load(target + chunk * pitch) + load(source + chunk * pitch))


@step
def _gradient_of(args: GradientArgs, dkv: Floats, key: int) -> Floats:
    chunk = key // args.block_keys * (args.key_chunks + args.value_chunks)
    return dkv + (chunk * pitch_of(args.block_keys) + key % args.block_keys * LANES)


@step
def _expect_next(args: GradientArgs, block: RowBlock, pair: int, stop: int, ahead: Prefetcher) -> None:
    """Queue for prefetching what is written after this row block, and what is read for the next."""
    plan, following = args.shares.plan, local(RowBlock)
    forget(ahead)
    expect_block(plan, args.dq, block, ahead)
    following.sequence, following.head, following.row_start = block.sequence, block.head, block.row_stop
    if block.row_stop == stop:
        _expect_keys(args, (args.dk, args.dv), block, ahead)
        if pair + 1 == plan.batch * plan.kv_heads:
            return
        (following.sequence, following.head), following.row_start = unpack_pair(args.shares, pair + 1), 0
        stop = plan.sequences[following.sequence].queries.length * plan.group
        _expect_keys(args, (args.k, args.v), following, ahead)
    following.row_stop = min(following.row_start + BLOCK_ROWS, stop)
    for view in (args.q, args.dout):
        if stop:
            expect_block(plan, view, following, ahead)


@step
def _expect_keys(args: GradientArgs, views: tuple[Strided, Strided], block: RowBlock, ahead: Prefetcher) -> None:
    keys = args.shares.plan.sequences[block.sequence].keys
    for view in views:
        first = row_address(view, block.sequence, block.head, keys.start)
        expect_rows(view, first, 1, min(keys.length, _MOST_EXPECTED_KEYS), ahead)


@step
def _partial_result(args: GradientArgs, index: int) -> Floats:
    return floats_at(args.partials + index * args.dkv_bytes)


@step
def _choose_bias_sums(args: GradientArgs, share: int, pair: int, work: GradientWorkspace) -> None:
    """Point the worker at the pair's part of the bias's gradient, or at the share's own if another may be adding to it.

    Pairs with the same part follow each other, so only the part that a share begins in can be an earlier share's too.
    """
    dbias, part = args.scores.dbias, _bias_part(args, pair)
    if args.scores.bias_parts and part == _bias_part(args, args.shares.cuts[share].pair):
        part = args.scores.bias_parts + share
    work.scores.dbias[0] = dbias.address + part * dbias.outer_stride


@step
def _bias_part(args: GradientArgs, pair: int) -> int:
    sequence, head = unpack_pair(args.shares, pair)
    return sequence * args.scores.parts_per_sequence + head * args.scores.parts_per_head


@step
def _pack_keys(
    args: GradientArgs, block: RowBlock, work: GradientWorkspace, memory: KeyMemory, micro: PrefillMicrokernels
) -> None:
    """Pack the pair's or the list's keys and values, with zeros up to a multiple of 16, and clear their gradients."""
    length, pitch, dot = block.key_stop, pitch_of(args.block_keys), micro.dot
    k, dkv, chunks = dot.packed(memory.kv), memory.dkv, args.key_chunks + args.value_chunks
    for start in range(0, length, args.block_keys):
        count = min(args.block_keys, length - start)
        keys, v, finite_k = round_up(count, LANES), k + args.key_chunks * pitch, k + chunks * pitch
        for view, panel in ((args.k, k), (args.k_rope, k + ceil_div(args.k.channels, LANES) * pitch), (args.v, v)):
            if view.address:
                _locate_keys(args, view, block, start, count, work)
                invoke(view.stage, view, work.addresses, count, 0, view.channels, panel, pitch)
        clear_rows(k + count * LANES, pitch, keys - count, chunks * LANES)
        _copy_finite(finite_k, k, pitch, keys, args.key_chunks, micro)
        micro.pack_v(finite_k, finite_k, pitch, keys, args.key_chunks, dot)
        micro.pack_k(k, pitch, keys, chunks, dot)
        clear_rows(dkv, pitch, keys, chunks * LANES)
        k, dkv = finite_k + args.key_chunks * pitch, dkv + chunks * pitch


@step
def _copy_finite(
    target: Pointer[Any], k: Pointer[Any], pitch: int, keys: int, chunks: int, micro: PrefillMicrokernels
) -> None:
    """Copy K for dQ = dS K. A hidden key's NaN must not meet its dS of 0, and a visible one's is already in dS."""
    for chunk in range(chunks):
        for at in range(chunk * pitch, chunk * pitch + keys * LANES, LANES):
            x = load(k + at)
            micro.dot.store(target + at, select(magnitude(x) < math.inf, x, splat(0.0)))


@step
def _locate_keys(
    args: GradientArgs, view: Strided, block: RowBlock, start: int, count: int, work: GradientWorkspace
) -> None:
    first = row_address(view, block.sequence, block.head, args.shares.plan.sequences[block.sequence].keys.start)
    for key in range(count):
        work.addresses[key] = first + position_of(block.listed, start + key) * view.token_stride


@step
def _add_partials(args: GradientArgs, block: RowBlock, leader: Cut) -> Floats:
    """Add a pair's partial results, of dK and dV, into the first, and return it."""
    length, pitch = args.shares.plan.sequences[block.sequence].keys.length, pitch_of(args.block_keys)
    pair_dkv, chunks = _partial_result(args, leader.partial - 1), args.key_chunks + args.value_chunks
    for start in range(0, length, args.block_keys):
        for later in range(leader.partials - 1):
            partial, first = _partial_result(args, leader.partial + later), start // args.block_keys * chunks
            for chunk in range(first, first + chunks):
                for at in range(chunk * pitch, chunk * pitch + min(args.block_keys, length - start) * LANES, LANES):
                    store(pair_dkv + at, load(pair_dkv + at) + load(partial + at))
    return pair_dkv


@step
def _write_keys(args: GradientArgs, block: RowBlock, work: GradientWorkspace, dk: Floats) -> None:
    length, pitch = args.shares.plan.sequences[block.sequence].keys.length, pitch_of(args.block_keys)
    for start in range(0, length, args.block_keys):
        count, rotary = min(args.block_keys, length - start), dk + ceil_div(args.k.channels, LANES) * pitch
        for view, panel in ((args.dk, dk), (args.dk_rope, rotary), (args.dv, dk + args.key_chunks * pitch)):
            if view.address:
                _locate_keys(args, view, block, start, count, work)
                invoke(view.stage, view, work.addresses, count, panel, pitch)
        dk += (args.key_chunks + args.value_chunks) * pitch
