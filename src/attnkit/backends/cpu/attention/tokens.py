"""Finding the keys and values of a block, in any storage."""

from typing import Any

from attnkit.backends.cpu.attention.records import Call, QuantisationRecord, Workspace
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.frames import token_of
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.planner.sequences import entry
from attnkit.backends.cpu.prefetch import Prefetcher, expect, expect_strided
from attnkit.problem.view import Varies
from attnkit.runtime.instructions import ceil_div, invoke
from attnkit.runtime.language import step
from attnkit.runtime.record import Ints
from attnkit.runtime.strided import Strided, row_address, row_bytes
from attnkit.runtime.values import Pointer


@step
def keys_of(call: Call, block: Block) -> Strided:
    segment = call.job.sequences[block.sequence].segment
    return call.k if segment < 0 else call.segments[segment].k


@step
def values_of(call: Call, block: Block) -> Strided:
    segment = call.job.sequences[block.sequence].segment
    return call.v if segment < 0 else call.segments[segment].v


@step
def values_inside_keys(call: Call, block: Block) -> bool:
    """As in MLA, where one read of the cache serves both."""
    return call.values_follow_keys != 0 and values_of(call, block).address == keys_of(call, block).address


@step
def _stretch(call: Call, view: Strided, block: Block, key: int, stop: int) -> tuple[int, int]:
    """The address of `key` in the block's first head, and how many keys before `stop` follow it at one stride."""
    if not view.page_size:
        token, count = token_of(call.job.frames, block, key, stop)
        return row_address(
            view, block.sequence, block.head, call.job.sequences[block.sequence].keys.start + token
        ), count
    page, slot = entry(call.job.block_table, block.sequence, key // view.page_size), key % view.page_size
    return row_address(view, page, block.head, slot), min(stop - key, view.page_size - slot)


@step
def locate_tokens(call: Call, view: Strided, block: Block, start: int, stop: int, addresses: Ints) -> None:
    key, stride = start, view.token_stride
    while key < stop:
        address, count = _stretch(call, view, block, key, stop)
        for token in range(count):
            addresses[key - start + token] = address + token * stride
        key += count


@step
def decode_tokens(
    call: Call,
    view: Strided,
    scales: QuantisationRecord,
    block: Block,
    head: int,
    start: int,
    count: int,
    work: Workspace,
    slab: Pointer[Any],
) -> None:
    """Of the tokens that were located in `work.addresses`, one of the block's heads."""
    pitch = pitch_of(call.keys_at_once)
    invoke(view.stage, view, work.addresses, count, head * view.head_stride, view.channels, slab, pitch)
    if scales.varies == Varies.BY_GROUP:
        invoke(call.dequantise.groups, scales, block.sequence, block.head + head, start, count, slab, pitch)


@step
def expect_keys(call: Call, block: Block, start: int, stop: int, ahead: Prefetcher) -> None:
    _expect_scales(call, call.k_scales, block, start, stop, ahead)
    _expect(call, keys_of(call, block), block, start, stop, ahead)
    _expect(call, call.k_rope, block, start, stop, ahead)


@step
def expect_values(call: Call, block: Block, start: int, stop: int, ahead: Prefetcher) -> None:
    _expect_scales(call, call.v_scales, block, start, stop, ahead)
    if not values_inside_keys(call, block):
        _expect(call, values_of(call, block), block, start, stop, ahead)


@step
def _expect_scales(
    call: Call, scales: QuantisationRecord, block: Block, start: int, stop: int, ahead: Prefetcher
) -> None:
    if scales.varies > Varies.BY_CHANNEL and not scales.token_bits:
        _expect(call, scales.scale, block, start, stop, ahead)
        _expect(call, scales.offset, block, start, stop, ahead)


@step
def _expect(call: Call, view: Strided, block: Block, start: int, stop: int, ahead: Prefetcher) -> None:
    """Queue the tokens from `start` to `stop`, of all the block's heads, for prefetching."""
    together = 1 if is_head_major(view) else block.heads
    for head in range(0, block.heads if view.address else 0, together):
        key = start
        while key < stop:
            address, count = _stretch(call, view, block, key, stop)
            expect_rows(view, address + head * view.head_stride, together, count, ahead)
            key += count


@step
def is_head_major(view: Strided) -> bool:
    """Whether a head's tokens follow each other in memory."""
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
