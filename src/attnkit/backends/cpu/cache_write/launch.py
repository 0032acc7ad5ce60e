"""Checks and runs each call of a cache write."""

import ctypes

from attnkit.backends.cpu.cache_write import records
from attnkit.backends.cpu.cache_write.places import find_places
from attnkit.backends.cpu.cache_write.quantise import quantise_by_channel, quantise_by_token
from attnkit.backends.cpu.cache_write.worker import RUN_TOKENS, write_places
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.panels import pack_rows, panel_floats, unpack_rows
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.cache_write import (
    LARGEST_QUANTISED,
    CacheWriteProblem,
    Transfer,
    check_given_scales,
    checked_places,
)
from attnkit.problem.view import GROUP_CHANNELS, Element, Operands, Varies
from attnkit.runtime import threads
from attnkit.runtime.kernel import load
from attnkit.runtime.language import Target
from attnkit.runtime.record import CACHE_LINE, pointer_to
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Buffers

_LEAST_SHARED_NUMBERS = 1 << 17  # waking the team costs more than it saves below this


class CacheWrite:
    """A `Call` record, filled in but for what changes between calls."""

    def __init__(self, problem: CacheWriteProblem, isa: Isa) -> None:
        self._problem, self._bindings = problem, Bindings()
        self._call = call = records.Call()
        for index, transfer in enumerate(problem.transfers):
            _describe(call.transfers[index], transfer, self._bindings, isa)
        self._bindings.describe(call.slots, problem.slots)
        self._bindings.describe(call.positions, problem.positions)
        call.transfer_count, call.tokens = len(problem.transfers), problem.slots.shape.token
        _, call.heads, call.page_size, *_ = problem.transfers[0].cache.shape
        call.slot_limit = problem.capacity
        call.sequence_limit = min((limit.sequences for limit in problem.position_limits), default=0)
        call.position_limit = min((limit.positions for limit in problem.position_limits), default=0)
        call.seen_bits = (3 * call.tokens).bit_length()

        channels = [transfer.tokens.channels for transfer in problem.transfers]
        call.panel_floats = panel_floats(call.heads, max(channels))
        address_lines = -(-call.heads * Element.INT64.size // CACHE_LINE)
        call.workspace_bytes = 3 * call.panel_floats * Element.FLOAT32.size + address_lines * CACHE_LINE
        self._shared = call.tokens > RUN_TOKENS and call.tokens * call.heads * sum(channels) >= _LEAST_SHARED_NUMBERS
        self._find, self._write = load(find_places, Target()), load(write_places, isa)

    def run(self, operands: Operands, buffers: Buffers) -> None:
        call = self._call
        self._bindings.bind(operands)
        call.places, call.workers = pointer_to(buffers.of_call["places"].reserve(call.tokens * records.Place.size)), 1
        if self._shared:
            call.seen = pointer_to(buffers.of_call["seen"].reserve(Element.INT64.size << call.seen_bits))
            call.workers = threads.available()
        self._find.run(ctypes.addressof(call))
        if call.place_count < 0:
            checked_places(self._problem, operands)
            raise RuntimeError("the slots or the positions changed during the call")
        check_given_scales(self._problem, operands)
        call.workspaces = buffers.of_workers["cache write"].reserve(call.workers * call.workspace_bytes)
        threads.launch(self._write, ctypes.addressof(call), call.workers)


def _describe(record: records.Transfer, transfer: Transfer, bindings: Bindings, isa: Isa) -> None:
    tokens, cache, scales, record.computes_scales = transfer
    bindings.describe(record.tokens, tokens)
    bindings.describe(record.cache, cache)
    record.tokens.stage = load(pack_rows, isa, tokens.element).address
    record.cache.stage = load(unpack_rows, isa, cache.element).address
    if scales is None:
        return
    bindings.describe(record.scales.scale, scales.scale)
    bindings.describe(record.scales.offset, scales.offset)
    record.scales.varies, record.scales.token_bits = scales.varies, scales.tokens_per_scale.bit_length() - 1
    if scales.varies is Varies.BY_CHANNEL:
        record.scales.scale.stage = record.scales.offset.stage = load(pack_rows, isa, scales.scale.element).address
        record.quantise = load(quantise_by_channel, isa).address
    else:
        record.largest_code = LARGEST_QUANTISED[cache.element]
        record.heads_per_scale = cache.shape.head // scales.scale.shape.head
        record.chunks_per_scale = -(-(GROUP_CHANNELS if scales.varies is Varies.BY_GROUP else cache.channels) // LANES)
        record.quantise = load(quantise_by_token, isa).address
