"""The kernels that write tokens into paged caches:

cache[slot] = round(token / scale - offset),   or the token itself if the cache is not quantised

`find_places` first checks every slot and position, so that a bad call writes nothing. `write_tokens` then packs each
token into a float32 panel with a row for each head, quantises it there, and stores it in the cache's element.
"""

import ctypes
from typing import Annotated

from attnkit.backends.cpu.attention.records import QuantisationRecord
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.panels import RowBindings, clear_rows, panel_floats, pitch_of
from attnkit.backends.cpu.simd.convert import exponent_for_float4, power_of_two
from attnkit.backends.cpu.simd.lanes import first_lane, largest_lane
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, larger_size, maximum, select, splat
from attnkit.problem import cache_write as rules
from attnkit.problem.cache_write import LARGEST_QUANTISED, CacheWriteProblem, Transfer
from attnkit.problem.view import GROUP_CHANNELS, Element, Operands, Varies
from attnkit.runtime import instructions, kernel, replay, threads
from attnkit.runtime.instructions import address_of, ceil_div, fetch_add, floats_at, invoke, pointer
from attnkit.runtime.language import Target, constant, instruction, step
from attnkit.runtime.record import CACHE_LINE, Counter, Floats, Ints, Record, pointer_to
from attnkit.runtime.strided import Strided, integer_at, row_address
from attnkit.runtime.threads import Buffers
from attnkit.runtime.values import Pointer

_LEAST_SHARED_NUMBERS = 1 << 17  # waking the team costs more than it saves below this
_TASK_TOKENS = 32
_INT64, _E8M0 = constant(Element.INT64), constant(Element.E8M0)
_SCATTER = 0x61C8864680B583EB  # 2**64 over the square of the golden ratio: neighbours land far apart


class _PlaceRecord(Record):
    """Where a token goes in the cache, and in scales that go by sequence and position."""

    token: int
    page: int
    offset: int
    sequence: int
    position: int


class _TransferRecord(Record):
    """The keys of a write, or its values."""

    tokens: Strided
    cache: Strided
    scales: QuantisationRecord
    computes_scales: int
    largest_quantised: float
    heads_per_scale: int
    chunks_per_scale: int
    """The block of a token that shares a scale, unless scales vary by channel. A chunk is 16 channels."""
    quantise: int
    """The address of `quantise_by_channel` or `quantise_by_token`, or 0."""


class CacheWriteArgs(Record):
    transfers: Annotated[Pointer[_TransferRecord], 2]
    transfer_count: int
    slots: Strided
    positions: Strided
    tokens: int
    heads: int
    page_size: int
    slot_limit: int
    sequence_limit: int
    position_limit: int

    places: Pointer[_PlaceRecord]
    place_count: int
    """The number of tokens that are not skipped, or -1 if one is out of bounds."""
    seen: Ints
    seen_bits: int
    """A hash set with room for every slot and position, and the base-2 logarithm of its size."""
    workers: int

    workspaces: int
    workspace_bytes: int
    panel_floats: int
    """A workspace holds three panels with a row for each head (a token, scales, offsets), then an address for each."""
    workers_arrived: Counter
    places_taken: Counter


class CacheWriteLauncher:
    """Checks and runs the calls of one cache write problem."""

    def __init__(self, problem: CacheWriteProblem, isa: Isa) -> None:
        self._problem, self.bindings = problem, RowBindings(isa)
        self._args = args = CacheWriteArgs()
        for index, transfer in enumerate(problem.transfers):
            _describe(args.transfers[index], transfer, self.bindings, isa)
        self.bindings.describe(args.slots, problem.slots)
        self.bindings.describe(args.positions, problem.positions)
        args.transfer_count, args.tokens = len(problem.transfers), problem.slots.shape.token
        _, args.heads, args.page_size, *_ = problem.transfers[0].cache.shape
        args.slot_limit = problem.capacity
        args.sequence_limit = min((limit.sequences for limit in problem.position_limits), default=0)
        args.position_limit = min((limit.positions for limit in problem.position_limits), default=0)
        args.seen_bits = (3 * args.tokens).bit_length()

        channels = [transfer.tokens.channels for transfer in problem.transfers]
        args.panel_floats = panel_floats(args.heads, max(channels))
        address_lines = -(-args.heads * Element.INT64.size // CACHE_LINE)
        args.workspace_bytes = 3 * args.panel_floats * Element.FLOAT32.size + address_lines * CACHE_LINE
        self._shared = args.tokens > _TASK_TOKENS and args.tokens * args.heads * sum(channels) >= _LEAST_SHARED_NUMBERS
        self._find, self._write = kernel.load(find_places, Target()), kernel.load(write_tokens, isa)

    def run(self, operands: Operands, buffers: Buffers) -> None:
        args = self._args
        self.bindings.bind(operands)
        args.places, args.workers = pointer_to(buffers.of_call["places"].reserve(args.tokens * _PlaceRecord.size)), 1
        if self._shared:
            args.seen = pointer_to(buffers.of_call["seen"].reserve(Element.INT64.size << args.seen_bits))
            args.workers = threads.available()
        self._find.run(ctypes.addressof(args))
        if args.place_count < 0:
            rules.checked_places(self._problem, operands)
            raise RuntimeError("the slots or the positions changed during the call")
        rules.check_given_scales(self._problem, operands)
        args.workspaces = buffers.of_workers["cache write"].reserve(args.workers * args.workspace_bytes)
        threads.launch(self._write, ctypes.addressof(args), args.workers)

    def script(self, team: int) -> list[replay.Action]:
        args = self._args
        if self._shared or any(x.scales and not x.computes_scales for x in self._problem.transfers):
            return []
        return [replay.launch(self._find, args), *replay.expect(args, "place_count"), replay.launch(self._write, args)]


def _describe(target: _TransferRecord, transfer: Transfer, bindings: RowBindings, isa: Isa) -> None:
    tokens, cache, scales, target.computes_scales = transfer
    bindings.reads(target.tokens, tokens)
    bindings.writes(target.cache, cache)
    if scales is None:
        return
    describe = bindings.reads if scales.varies is Varies.BY_CHANNEL else bindings.describe
    describe(target.scales.scale, scales.scale)
    describe(target.scales.offset, scales.offset)
    target.scales.varies, target.scales.token_bits = scales.varies, scales.tokens_per_scale.bit_length() - 1
    if scales.varies is Varies.BY_CHANNEL:
        target.quantise = kernel.load(quantise_by_channel, isa).address
    else:
        target.largest_quantised = LARGEST_QUANTISED[cache.element]
        target.heads_per_scale = cache.shape.head // scales.scale.shape.head
        target.chunks_per_scale = -(-(GROUP_CHANNELS if scales.varies is Varies.BY_GROUP else cache.channels) // LANES)
        target.quantise = kernel.load(quantise_by_token, isa).address


# Checking the slots


@step
def find_places(args: CacheWriteArgs) -> None:
    """Fill `args.places`. `problem.cache_write` states the same rules, and words the error when one is broken."""
    args.place_count = _read_places(args)
    args.workers_arrived[0] = args.places_taken[0] = 0
    if args.workers > 1 and _any_repeat(args):
        args.workers = 1  # one thread writes in order, so the last token wins


@step
def _read_places(args: CacheWriteArgs) -> int:
    slots, positions, count = args.slots, args.positions, 0
    for token in range(args.tokens):
        slot, place = integer_at(slots, row_address(slots, 0, 0, token)), args.places[count]
        if slot < 0:
            continue
        if slot >= args.slot_limit:
            return -1
        place.token, place.page, place.offset = token, slot // args.page_size, slot % args.page_size
        if positions.address:
            pair = row_address(positions, 0, 0, token)
            place.sequence = integer_at(positions, pair)
            place.position = integer_at(positions, pair + positions.channel_stride)
            if not (0 <= place.sequence < args.sequence_limit and 0 <= place.position < args.position_limit):
                return -1
        count += 1
    return count


@step
def _any_repeat(args: CacheWriteArgs) -> bool:
    """Tell whether two tokens have the same slot, or the same position."""
    for index in range(1 << args.seen_bits):
        args.seen[index] = 0
    for index in range(args.place_count):
        place = args.places[index]
        if _seen_before(args, 1 + place.page * args.page_size + place.offset):
            return True
        if args.positions.address and _seen_before(args, -1 - place.sequence * args.position_limit - place.position):
            return True
    return False


@step
def _seen_before(args: CacheWriteArgs, key: int) -> bool:
    """Add a key other than 0 to the hash set, and tell whether it was there already."""
    last = (1 << args.seen_bits) - 1
    index = (key * _SCATTER >> (64 - args.seen_bits)) & last
    while args.seen[index] != 0:
        if args.seen[index] == key:
            return True
        index = (index + 1) & last
    args.seen[index] = key
    return False


# Writing


@step
def write_tokens(args: CacheWriteArgs) -> None:
    """Run on each thread, which takes a few tokens at a time."""
    mode = instructions.flush_denormals()
    panel = floats_at(args.workspaces + fetch_add(args.workers_arrived, 1) * args.workspace_bytes)
    rows = pointer(address_of(panel + 3 * args.panel_floats), _INT64)
    first = fetch_add(args.places_taken, _TASK_TOKENS)
    while first < args.place_count:
        for index in range(args.transfer_count):
            _write_task(args, args.transfers[index], first, min(first + _TASK_TOKENS, args.place_count), panel, rows)
        first = fetch_add(args.places_taken, _TASK_TOKENS)
    instructions.set_float_mode(mode)


@step
def _write_task(
    args: CacheWriteArgs, transfer: _TransferRecord, first: int, stop: int, panel: Floats, rows: Ints
) -> None:
    scales, cache, channels = transfer.scales, transfer.cache, transfer.tokens.channels
    if scales.varies == Varies.BY_CHANNEL:
        _read_heads(args, scales.scale, 0, channels, rows, panel + args.panel_floats)
        if scales.offset.address:
            _read_heads(args, scales.offset, 0, channels, rows, panel + 2 * args.panel_floats)
        else:
            clear_rows(panel + 2 * args.panel_floats, pitch_of(args.heads), args.heads, channels)
    for index in range(first, stop):
        place = args.places[index]
        _read_heads(args, transfer.tokens, place.token, channels, rows, panel)
        if transfer.quantise:
            invoke(transfer.quantise, args, transfer, place, panel)
        _locate_heads(args, cache, place.page, place.offset, rows)
        invoke(cache.stage, cache, rows, args.heads, panel, pitch_of(args.heads))


@step
def _locate_heads(args: CacheWriteArgs, view: Strided, outer: int, token: int, rows: Ints) -> None:
    for head in range(args.heads):
        rows[head] = row_address(view, outer, head, token)


@step
def _read_heads(args: CacheWriteArgs, view: Strided, token: int, channels: int, rows: Ints, panel: Floats) -> None:
    _locate_heads(args, view, 0, token, rows)
    invoke(view.stage, view, rows, args.heads, 0, channels, panel, pitch_of(args.heads))


# Quantising a panel in place, to number / scale - offset. Storing it then rounds


@step
def quantise_by_channel(args: CacheWriteArgs, transfer: _TransferRecord, place: _PlaceRecord, panel: Floats) -> None:
    """Quantise with the scales and the offsets that are in the next two panels."""
    scales, offsets, pitch = panel + args.panel_floats, panel + 2 * args.panel_floats, pitch_of(args.heads)
    for chunk in range(ceil_div(transfer.tokens.channels, LANES)):
        for head in range(args.heads):
            at = chunk * pitch + head * LANES
            store(panel + at, _divide(load(panel + at), load(scales + at)) - load(offsets + at))


@step
def quantise_by_token(args: CacheWriteArgs, transfer: _TransferRecord, place: _PlaceRecord, panel: Floats) -> None:
    """Quantise with one scale for each block of the token, which is either given or chosen here."""
    scales, pitch = transfer.scales, pitch_of(args.heads)
    heads, chunks = transfer.heads_per_scale, transfer.chunks_per_scale
    for head in range(0, args.heads, heads):
        scale_at = _scale_address(scales.scale, place, head, scales.token_bits)
        for first in range(0, ceil_div(transfer.tokens.channels, LANES), chunks):
            block = panel + (first * pitch + head * LANES)
            if transfer.computes_scales:
                offset_at = _scale_address(scales.offset, place, head, 0)
                scale, offset = _choose_scale(transfer, block, pitch, scale_at, offset_at)
            else:
                scale, offset = splat(floats_at(scale_at)[0]), splat(0.0)
            for chunk in range(chunks):
                for row in range(heads):
                    at = block + (chunk * pitch + row * LANES)
                    store(at, _divide(load(at), scale) - offset)
            scale_at += scales.scale.channel_stride


@step
def _scale_address(view: Strided, place: _PlaceRecord, head: int, token_bits: int) -> int:
    if view.page_size:
        return row_address(view, place.page, head, place.offset)
    return row_address(view, place.sequence, head, place.position >> token_bits)


@step
def _choose_scale(
    transfer: _TransferRecord, block: Floats, pitch: int, scale_at: int, offset_at: int
) -> tuple[Vector, Vector]:
    """Choose and store a scale and an offset with which the values span the block, and zero, which pads it."""
    above = below = zero = splat(0.0)
    for chunk in range(transfer.chunks_per_scale):
        for row in range(transfer.heads_per_scale):
            numbers = load(block + (chunk * pitch + row * LANES))
            above = larger_size(above, maximum(zero, numbers))
            below = larger_size(below, maximum(zero, zero - numbers))
    largest, offset = transfer.largest_quantised, zero
    if transfer.scales.varies == Varies.BY_GROUP:
        exponent = exponent_for_float4(largest_lane(larger_size(above, below)))
        pointer(scale_at, _E8M0)[0] = exponent
        return power_of_two(exponent), offset
    if transfer.scales.offset.address:
        above, below, steps = largest_lane(above), largest_lane(below), 2 * largest + 1
        scale = above / steps + below / steps  # their sum could overflow
        offset = splat(largest + 1) - _divide(below, scale)
        floats_at(offset_at)[0] = first_lane(offset)
    else:
        scale = largest_lane(larger_size(above, below)) / largest
    floats_at(scale_at)[0] = first_lane(scale)
    return scale, offset


@instruction
def _divide(numbers: Vector, scale: Vector) -> Vector:
    """Divide, but give 0 for a scale of 0, with which every stored value but NaN reads as 0 anyway."""
    return select(scale.equals(0.0), 0.0, numbers / scale)
