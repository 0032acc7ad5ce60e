"""The prefill kernel: FlashAttention's forward pass for one row block, over a run of its keys.

    row_max, row_sum, acc = lowest float, 0, 0         finite, so that a row with no visible key gives no NaN
    for each key block:                                64 or 128 keys, packed once for all the rows
        for each micro-panel of rows:                  16 to 64 rows
            S       = scale * Q K^T                    then the score options, and -inf where the mask hides a key
            new_max = max(row_max, max over keys of S)
            P       = exp(S - new_max)
            rescale = exp(row_max - new_max)
            row_sum = rescale * row_sum + sum over keys of P
            acc     = rescale * acc + P V              without the probabilities that dropout zeroes
            row_max = new_max

The mask gives each row one run of keys: causal, a window, or `key_ranges`. The score options are all else that changes
S, such as softcap, ALiBi, a bias or a dense mask. With a block map, the loops skip its hidden tiles (see `block_map`).

The result is partial, and not yet divided. With split-KV, several calls take different keys of one row block. `worker`
merges their results, adds any sink, and only then writes out = acc / row_sum and the log-sum-exp, lse.

GQA packing: a row is one query head at one position, in the order of q's layout. Here a row block's rows, up to 512,
belong to one KV head, so they share each key that is packed. That is why the decode of DeepSeek's MLA, with its many
heads, comes here too. Its key is a latent part, which is also the value, and a rotary part.

Layouts: a vector has 16 lanes, and here they hold 16 rows, so the softmax needs no sum across lanes. A chunk is 16
channels, and a panel is a packed matrix whose chunks lie `pitch` elements apart (see `cpu.panels`).

    Q, acc    panels [chunk][vector of rows][channel][row]; acc ends as [chunk][row][channel]
    K, V      panels [chunk][key][channel], whose numbers the microkernels broadcast
    S, P      [key][row], for one micro-panel. P overwrites S

All are float32, unless the instruction set multiplies bfloat16 or int8. Then Q, K, V and P are packed as those, and
`dot.depth` neighbouring channels (for Q K^T) or keys (for P V) share a lane. So Q's panel, which is addressed in lanes,
has that many times fewer chunks. P V takes keys in multiples of `dot.key_step`.

A `@step` is compiled code. `args` describes the call, `work` is this thread's scratch memory, and `micro` holds the
instruction set's microkernels, which multiply in registers and take a matrix as (pointer, stride). `invoke` calls an
optional stage by its address, `local` puts a record on the stack, and `dot.packed` is a pointer cast.
"""

from typing import Any

from attnkit.backends.cpu.attention.block_map import enter_key_block, next_key_block
from attnkit.backends.cpu.attention.operands import (
    expect_block,
    expect_keys,
    expect_values,
    key_channels,
    key_chunks,
    keys_of,
    locate_tokens,
    pack_queries,
    pack_tokens,
    values_inside_keys,
    values_of,
)
from attnkit.backends.cpu.attention.quantisation import quantise_probs
from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace, QuantisationRecord
from attnkit.backends.cpu.attention.rows import RowTable, apply_mask, is_prefix, seen_by
from attnkit.backends.cpu.attention.softmax import PartialResult, online_softmax, reset
from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.panels import clear_rows, pitch_of, transpose_blocks
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.prefetch import Prefetcher, fetch, forget
from attnkit.backends.cpu.simd.vector import LANES, isa
from attnkit.runtime.instructions import address_of, ceil_div, invoke, local, record_at, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import CACHE_LINE, Record
from attnkit.runtime.strided import Strided
from attnkit.runtime.values import Pointer


class ScoreTile(Record):
    """The part of S in hand: a micro-panel of `rows` rows from `row` on, by `keys` keys from `key` on."""

    row: int
    rows: int
    key: int
    keys: int
    skipped: int
    """How many keys of the key block come before `key`. The mask hides them from all these rows."""
    prefetch_bytes: int
    """How much of the next key block to prefetch before each call of a microkernel."""


@step
def prefill(
    args: AttentionArgs,
    block: RowBlock,
    start: int,
    stop: int,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: PrefillMicrokernels,
) -> None:
    """Leave in `state` the attention of the block's rows over the keys from `start` to `stop`."""
    rows, tile = round_up(row_count(block), LANES), local(ScoreTile)
    pitch = pitch_of(rows)
    pack_queries(args, block, work, rows, pitch)
    micro.pack_q(work.q, pitch, rows, key_chunks(args), work.offset_terms, micro.dot)
    reset(state, rows, args.v.channels)
    claimed = micro.dot.claim()

    origin, tiles = start, work.scores.map
    start, end = next_key_block(args.plan, tiles, origin, args.block_keys, start, stop)
    while start < stop:
        v = _pack_key_block(args, block, start, end, work, micro)
        next_start, next_end = next_key_block(args.plan, tiles, origin, args.block_keys, end, stop)
        expect_next_key_block(args, block, next_start, next_end, work.ahead)
        enter_key_block(args.plan, tiles, work.rows, start, end)
        tile.row, tile.rows = 0, isa().prefill_rows
        prefetch_share = ceil_div(work.ahead.queued, ceil_div(rows, tile.rows))
        while tile.row < rows:
            while tile.row + tile.rows > rows:  # the last micro-panels are narrower
                tile.rows //= 2
            skip_hidden_keys(tile, work.rows, start, end, micro.dot)
            if tile.keys > 0:
                pace_prefetch(args, tile, prefetch_share, micro.dot)
                qk(args, block, tile, work, micro)  # S = scale * Q K^T
                softmax(args, block, tile, work, state, micro.dot)  # the mask; P, row_max, row_sum and rescale
                pv(args, block, tile, v, work, state, micro)  # acc = rescale * acc + P V
            tile.row += tile.rows
        start, end = next_start, next_end
    micro.dot.restore(claimed)
    transpose_blocks(state.acc, pitch, rows, ceil_div(args.v.channels, LANES))


@step
def skip_hidden_keys(tile: ScoreTile, table: RowTable, start: int, end: int, dot: Dot) -> None:
    """Narrow the key block, `start` to `end`, to the keys that some row sees. A causal mask so halves the work."""
    visible_start, visible_end = seen_by(table, tile.row, tile.rows)
    tile.skipped = max(visible_start - start, 0) & -dot.key_step  # rounded down to a multiple
    tile.key = start + tile.skipped
    tile.keys = min(visible_end, end) - tile.key


@step
def qk(
    args: AttentionArgs, block: RowBlock, tile: ScoreTile, work: AttentionWorkspace, micro: PrefillMicrokernels
) -> None:
    """Compute S = scale * Q K^T into `work.s`, for a few chunks of the channels and 16 keys at a time."""
    q_pitch, k_pitch, dot = pitch_of(row_count(block)), pitch_of(args.block_keys), micro.dot
    chunk, chunks = 0, key_chunks(args)
    # A quantised K is multiplied as it is stored, and S is dequantised before the rotary part is added.
    quantised_chunks = ceil_div(args.k.channels, LANES) if args.dequantise.scores else 0
    while chunk < chunks:
        taken = min((quantised_chunks if chunk < quantised_chunks else chunks) - chunk, _chunks_at_once(args, dot))
        channels = min(taken * LANES, key_channels(args) - chunk * LANES)
        accumulate = chunk  # a flag: all chunks but the first add to S
        q = (work.q + (chunk // dot.depth * q_pitch + tile.row * LANES), q_pitch)
        offset_terms = work.offset_terms + tile.row  # what making int8 keys unsigned adds to each row's scores
        keys = dot.packed(work.k) + (chunk * k_pitch + tile.skipped * micro.key_stride)
        for key in range(0, tile.keys, LANES):
            fetch(work.ahead, tile.prefetch_bytes)
            s, k = (work.s + key * tile.rows, tile.rows), (keys + key * micro.key_stride, k_pitch)
            micro.qk(s, accumulate, q, offset_terms, k, tile.keys - key, channels, args.scale)
        chunk += taken
        if chunk == quantised_chunks:
            invoke(args.dequantise.scores, args, block, work, tile.row, tile.rows, tile.key, tile.keys)


@step
def softmax(
    args: AttentionArgs, block: RowBlock, tile: ScoreTile, work: AttentionWorkspace, state: PartialResult, dot: Dot
) -> None:
    """Turn S into P in place, 16 rows at a time. Update `row_max` and `row_sum`, and leave `work.rescale` for P V."""
    stride, keys = tile.rows, tile.keys
    for lane in range(0, tile.rows, LANES):
        row, s = tile.row + lane, work.s + lane
        if args.scores.apply:
            invoke(args.scores.apply, args.scores, work.scores, row, s, stride, tile.key, keys)
        apply_mask(work.rows, row, s, stride, tile.key, keys)
        wants_lse = args.lse.address  # a flag: an lse needs a finer `row_sum` than bfloat16's rough exponential gives
        log_max_prob = online_softmax(state, row, LANES, s, stride, keys, work.rescale, wants_lse, dot)
        if args.dropout.apply:
            invoke(args.dropout.apply, args.dropout, work.kept, work.rows, row, s, stride, tile.key, keys, dot.depth)
        if dot.is_integer:  # this leaves each row's unit in `prob_steps`
            quantise_probs(args, work, row, s, stride, keys, log_max_prob, dot)
    if args.dequantise.probs and not dot.is_integer:  # V's scales go into P, if they vary by token
        invoke(args.dequantise.probs, args, block, work, tile.row, stride, tile.key, keys)


@step
def pv(
    args: AttentionArgs,
    block: RowBlock,
    tile: ScoreTile,
    v: Pointer[Any],
    work: AttentionWorkspace,
    state: PartialResult,
    micro: PrefillMicrokernels,
) -> None:
    """Compute acc = rescale * acc + P V, for one chunk of V's channels at a time."""
    acc_pitch, v_pitch = pitch_of(row_count(block)), pitch_of(args.block_keys)
    p, p_steps, rescale = (work.s, tile.rows), work.prob_steps + tile.row, work.rescale + tile.row
    micro.pack_p(p, tile.keys)
    for chunk in range(ceil_div(args.v.channels, LANES)):
        fetch(work.ahead, tile.prefetch_bytes)
        acc, values = state.acc + (chunk * acc_pitch + tile.row * LANES), v + (chunk * v_pitch + tile.skipped * LANES)
        micro.pv(acc, rescale, p, p_steps, values, tile.keys, args.v.channels - chunk * LANES)


@step
def _chunks_at_once(args: AttentionArgs, dot: Dot) -> int:
    return key_chunks(args) if dot.is_integer else dot.chunks_at_once(key_chunks(args))


# Packing. K and V are always copied, so that one microkernel serves every dtype, layout and page size.


@step
def _pack_key_block(
    args: AttentionArgs, block: RowBlock, start: int, end: int, work: AttentionWorkspace, micro: PrefillMicrokernels
) -> Pointer[Any]:
    """Pack K into `work.k`, and return the panel of V. In MLA, V is K's first channels, and is read only once.

    `pack` gathers the tokens. The microkernels may then rearrange them: V first, as it may lie inside K.
    """
    pitch, dot = pitch_of(args.block_keys), micro.dot
    k, v_buffer, keys = dot.packed(work.k), dot.packed(work.v), round_up(end - start, dot.key_step)
    pack(args, keys_of(args, block), args.k_scales, block, start, end, keys, work, k)
    if args.k_rope.address:
        rotary = k + ceil_div(args.k.channels, LANES) * pitch
        pack(args, args.k_rope, args.no_scales, block, start, end, keys, work, rotary)
    v = k
    if not values_inside_keys(args, block):
        v = v_buffer
        pack(args, values_of(args, block), args.v_scales, block, start, end, keys, work, v)
    v = micro.pack_v(v, v_buffer, pitch, keys, ceil_div(args.v.channels, LANES), dot)
    micro.pack_k(k, pitch, keys, key_chunks(args), dot)
    return v


@step
def pack(
    args: AttentionArgs,
    view: Strided,
    scales: QuantisationRecord,
    block: RowBlock,
    start: int,
    end: int,
    padded: int,
    work: AttentionWorkspace,
    panel: Pointer[Any],
) -> None:
    """Pack the tokens from `start` to `end`, and then zeros up to `padded` rows: P is 0 there, but 0 * NaN is NaN."""
    count = end - start
    locate_tokens(args, view, block, start, end, work.addresses)
    pack_tokens(args, view, scales, block, 0, start, count, work, panel)  # the block's KV head 0, its only one
    clear_rows(panel + count * LANES, pitch_of(args.block_keys), padded - count, view.channels)


# Prefetching. What will be packed next is fetched a little at a time, between the microkernels. It changes no result.


@step
def expect_next_key_block(args: AttentionArgs, block: RowBlock, start: int, end: int, ahead: Prefetcher) -> None:
    """Queue the keys from `start` to `end`. After the last come `out` and, most likely, the next row block."""
    forget(ahead)
    if start >= end:
        if not is_prefix(args.plan, block):
            expect_block(args.plan, args.out, block, ahead)
        following = address_of(block) + RowBlock.size
        if following >= address_of(args.plan.blocks + args.plan.block_count):
            return
        block = record_at(following, RowBlock)
        if block.heads != 1 or is_prefix(args.plan, block):  # a decode block or a shared prefix, packed otherwise
            return
        expect_block(args.plan, args.q, block, ahead)
        start, end = block.key_start, min(block.key_start + args.block_keys, block.key_stop)
    expect_keys(args, block, start, end, ahead)
    expect_values(args, block, start, end, ahead)


@step
def pace_prefetch(args: AttentionArgs, tile: ScoreTile, share: int, dot: Dot) -> None:
    """Spread a micro-panel's share of the queued bytes over its calls of the two microkernels."""
    qk_calls = ceil_div(tile.keys, LANES) * ceil_div(key_chunks(args), _chunks_at_once(args, dot))
    tile.prefetch_bytes = round_up(ceil_div(share, qk_calls + ceil_div(args.v.channels, LANES)), CACHE_LINE)
