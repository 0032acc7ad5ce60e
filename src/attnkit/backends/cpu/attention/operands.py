"""Finds a row block's queries, keys and values in any storage, packs them, and queues them for prefetching.

    padded or packed    key j of sequence b is at [b, start[b] + j]
    paged KV            it is at [block_table[b, j // page_size], j % page_size]
    listed, a prefix    it is in the tensor of the sequence's segment

With `key_indices`, key j of a row block is the key at the position that entry j of its list holds.

`stretch` knows the difference. The kernels get a list of addresses from `locate_tokens`.
"""

from typing import Annotated, Any

from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace, QuantisationRecord
from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS, locate_rows
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.blocks import token_of
from attnkit.backends.cpu.planner.key_lists import position_of
from attnkit.backends.cpu.planner.records import PlannerArgs, RowBlock
from attnkit.backends.cpu.planner.sequences import entry, unpack_row
from attnkit.backends.cpu.prefetch import Prefetcher, expect, expect_strided
from attnkit.backends.cpu.simd.lanes import store_spaced
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import RowOrder
from attnkit.problem.view import Varies
from attnkit.runtime.instructions import ceil_div, floor_div, invoke, local, prefetch, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Ints, Record
from attnkit.runtime.strided import Strided, integer_at, row_address, row_bytes
from attnkit.runtime.values import Pointer


class _Located(Record):
    addresses: Annotated[Ints, MAX_BLOCK_KEYS]


@step
def pack_queries(args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, count: int, pitch: int) -> None:
    """Pack the block's queries into `work.q` as float32, with any rotary part in the chunks after the rest."""
    locate_rows(args.plan, args.q, work.rows, count, work.addresses)
    invoke(args.q.stage, args.q, work.addresses, count, 0, args.q.channels, work.q, pitch)
    if args.dequantise.queries:
        invoke(args.dequantise.queries, args, block, work, count, pitch)
    if args.q_rope.address:
        locate_rows(args.plan, args.q_rope, work.rows, count, work.addresses)
        rotary = work.q + ceil_div(args.q.channels, LANES) * pitch
        invoke(args.q_rope.stage, args.q_rope, work.addresses, count, 0, args.q_rope.channels, rotary, pitch)


@step
def key_channels(args: AttentionArgs) -> int:
    """Return the channels of a packed query or key, in which a rotary part starts a chunk of its own."""
    return round_up(args.k.channels, LANES) + args.k_rope.channels if args.k_rope.channels else args.k.channels


@step
def key_chunks(args: AttentionArgs) -> int:
    return ceil_div(key_channels(args), LANES)


@step
def keys_of(args: AttentionArgs, block: RowBlock) -> Strided:
    segment = args.plan.sequences[block.sequence].segment
    return args.k if segment < 0 else args.segments[segment].k


@step
def values_of(args: AttentionArgs, block: RowBlock) -> Strided:
    segment = args.plan.sequences[block.sequence].segment
    return args.v if segment < 0 else args.segments[segment].v


@step
def values_inside_keys(args: AttentionArgs, block: RowBlock) -> bool:
    """Return whether V is the first channels of K, as in MLA, where one read of the cache serves both."""
    return args.values_follow_keys != 0 and values_of(args, block).address == keys_of(args, block).address


@step
def stretch(args: AttentionArgs, view: Strided, block: RowBlock, key: int, stop: int) -> tuple[int, int]:
    """Return the address of `key` in the block's first head, and how many keys before `stop` follow at one stride."""
    if block.listed:
        key = position_of(block.listed, key)
        stop = key + 1
    if not view.page_size:
        token, count = token_of(args.plan.frames, block, key, stop)
        first = args.plan.sequences[block.sequence].keys.start
        return row_address(view, block.sequence, block.head, first + token), count
    column = floor_div(key, view.page_size)
    page, slot = entry(args.plan.block_table, block.sequence, column), key - column * view.page_size
    return row_address(view, page, block.head, slot), min(stop - key, view.page_size - slot)


@step
def locate_tokens(args: AttentionArgs, view: Strided, block: RowBlock, start: int, stop: int, addresses: Ints) -> None:
    if block.listed:
        _locate_listed(args.plan, view, block, start, stop, addresses)
        return
    key, stride = start, view.token_stride
    while key < stop:
        address, count = stretch(args, view, block, key, stop)
        store_spaced(addresses + (key - start), address, stride, count)
        key += count


@step
def _locate_listed(plan: PlannerArgs, view: Strided, block: RowBlock, start: int, stop: int, addresses: Ints) -> None:
    """Find a list's keys in one tight loop, rather than with a `stretch` for each."""
    listed, stride, page_size, page_stride = block.listed, view.token_stride, view.page_size, view.outer_stride
    if not page_size:
        first = row_address(view, block.sequence, block.head, plan.sequences[block.sequence].keys.start)
        for key in range(start, stop):
            addresses[key - start] = first + position_of(listed, key) * stride
        return
    first, table = row_address(view, 0, block.head, 0), plan.block_table
    pages, step = row_address(table, block.sequence, 0, 0), table.token_stride
    for key in range(start, stop):
        position = position_of(listed, key)
        column = floor_div(position, page_size)
        page = integer_at(table, pages + column * step)
        addresses[key - start] = first + page * page_stride + (position - column * page_size) * stride


@step
def pack_tokens(
    args: AttentionArgs,
    view: Strided,
    scales: QuantisationRecord,
    block: RowBlock,
    head: int,
    start: int,
    count: int,
    work: AttentionWorkspace,
    panel: Pointer[Any],
) -> None:
    """Pack one of the block's heads, for the tokens that were located in `work.addresses`."""
    pitch = pitch_of(args.block_keys)
    invoke(view.stage, view, work.addresses, count, head * view.head_stride, view.channels, panel, pitch)
    if scales.varies == Varies.BY_GROUP:
        invoke(args.dequantise.groups, scales, block, head, start, count, panel, pitch)


# Queueing them for the prefetcher.


@step
def expect_block(plan: PlannerArgs, view: Strided, block: RowBlock, ahead: Prefetcher) -> None:
    """Queue the block's rows of a tensor such as q or out, rounded out to a rectangle of heads and positions."""
    sequence = plan.sequences[block.sequence]
    position, member = unpack_row(plan, sequence, block.row_start)
    last_position, last_member = unpack_row(plan, sequence, block.row_stop - 1)
    if plan.row_order == RowOrder.POSITION_MAJOR and position < last_position:
        member, last_member = 0, plan.group - 1
    elif plan.row_order == RowOrder.HEAD_MAJOR and member < last_member:
        position, last_position = 0, sequence.queries.length - 1
    address = row_address(view, block.sequence, block.head * plan.group + member, sequence.queries.start + position)
    expect_rows(view, address, last_member + 1 - member, last_position + 1 - position, ahead)


@step
def expect_keys(args: AttentionArgs, block: RowBlock, start: int, stop: int, ahead: Prefetcher) -> None:
    _expect_scales(args, args.k_scales, block, start, stop, ahead)
    _expect(args, keys_of(args, block), block, start, stop, ahead)
    _expect(args, args.k_rope, block, start, stop, ahead)


@step
def expect_values(args: AttentionArgs, block: RowBlock, start: int, stop: int, ahead: Prefetcher) -> None:
    _expect_scales(args, args.v_scales, block, start, stop, ahead)
    if not values_inside_keys(args, block):
        _expect(args, values_of(args, block), block, start, stop, ahead)


@step
def _expect_scales(
    args: AttentionArgs, scales: QuantisationRecord, block: RowBlock, start: int, stop: int, ahead: Prefetcher
) -> None:
    if scales.varies > Varies.BY_CHANNEL and not scales.token_bits:
        _expect(args, scales.scale, block, start, stop, ahead)
        _expect(args, scales.offset, block, start, stop, ahead)


@step
def _expect(args: AttentionArgs, view: Strided, block: RowBlock, start: int, stop: int, ahead: Prefetcher) -> None:
    """Queue the tokens from `start` to `stop`, of all the block's heads, for prefetching."""
    if block.listed and view.address and view.channel_stride <= view.item_size and not view.group_stride:
        _expect_listed(args.plan, view, block, start, stop, ahead)
        return
    together = 1 if _is_head_major(view) else block.heads
    for head in range(0, block.heads if view.address else 0, together):
        key = start
        while key < stop:
            address, count = stretch(args, view, block, key, stop)
            expect_rows(view, address + head * view.head_stride, together, count, ahead)
            key += count


@step
def _expect_listed(plan: PlannerArgs, view: Strided, block: RowBlock, start: int, stop: int, ahead: Prefetcher) -> None:
    """Queue a list's keys, and touch both ends of each at once.

    Each key is on a page that the TLB lacks, and a prefetch waits for the walk of the page table. In a burst the walks
    overlap. Spread over the microkernels they would stall those, one after another, and double a decode step's time.
    """
    addresses, size, heads = local(_Located).addresses, row_bytes(view), block.heads
    if view.head_stride == size:
        heads, size = 1, size * heads
    _locate_listed(plan, view, block, start, stop, addresses)
    for key in range(stop - start):
        prefetch(addresses[key])
        prefetch(addresses[key] + size - 1)
    for key in range(stop - start):
        expect_strided(ahead, addresses[key], size, view.head_stride, heads)


@step
def _is_head_major(view: Strided) -> bool:
    """Return whether a head's tokens follow each other in memory."""
    return view.token_stride == row_bytes(view)


@step
def expect_rows(view: Strided, address: int, heads: int, tokens: int, ahead: Prefetcher) -> None:
    if view.channel_stride > view.item_size:
        return
    width = min(view.channels, 1 << view.group_bits)
    size, groups = (width >> view.pack_bits) * view.item_size, ceil_div(view.channels, width)
    if view.head_stride == size:
        heads, size = 1, size * heads
    if view.token_stride == size:
        tokens, size = 1, size * tokens
    if tokens > 1 and heads * groups == 1:
        expect_strided(ahead, address, size, view.token_stride, tokens)
        return
    for token in range(tokens):
        for head in range(heads):
            for group in range(groups):
                offset = token * view.token_stride + head * view.head_stride + group * view.group_stride
                expect(ahead, address + offset, size)
