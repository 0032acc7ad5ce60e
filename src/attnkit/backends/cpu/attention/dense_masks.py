"""Dense masks and biases: the scan that sums them up in a block map, and the masking of edge tiles.

    for each strip of 16 rows, of each head and sequence that has a mask of its own:
        for each tile of 16 keys that the rows could see without it:
            hidden, if the mask hides every pair, or the bias is all -inf
            whole, if the mask hides none, and the bias is all 0
            edge, otherwise

Callers change masks in place, so the planner scans them at every call, once it has checked the lengths.
"""

import ctypes
from typing import Annotated

from attnkit.backends.cpu.attention.block_map import load_stages
from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS
from attnkit.backends.cpu.attention.softmax import HIDDEN
from attnkit.backends.cpu.panels import RowBindings
from attnkit.backends.cpu.planner.records import PlannerArgs
from attnkit.backends.cpu.planner.sequences import hull, keys_of_positions, row_in
from attnkit.backends.cpu.simd.flags import PANEL, WORD, Columns, Entries, copy_item, nonzero_bits, scan_columns
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, keep_lanes, load_integers
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled
from attnkit.problem.attention import AttentionProblem, Tile
from attnkit.problem.view import Addressing, Element, View
from attnkit.runtime import openmp
from attnkit.runtime.instructions import address_of, ceil_div, fetch_add, invoke, local, pointer, prefetch, record_at
from attnkit.runtime.kernel import load
from attnkit.runtime.language import Target, Variant, constant, instruction, step
from attnkit.runtime.record import Counter, Floats, Int32s, Ints, Record
from attnkit.runtime.strided import Strided, row_address
from attnkit.runtime.threads import Buffers
from attnkit.runtime.values import I32, loop

_TILE = LANES
_BYTE = constant(Element.UINT8)
_LEAST_SCORES = 1 << 16  # a smaller call could not gain the time that the scan's kernels take to load
_LEAST_SHARERS = 8  # rows for each row of the map: with fewer, as in decode with a bias for each head, scans cost more
_LEAST_SHARED_PAIRS = 1 << 18  # waking the team takes as long as scanning so many
_TASK_PAIRS = 1 << 16
_EDGE, _HIDDEN, _WHOLE = int(Tile.EDGE), int(Tile.HIDDEN), int(Tile.WHOLE)


def flag_element(view: View | None) -> Element:
    """Return the element as which a mask is read. All bytes are alike, and so are floats of 16 bits."""
    if view is None or view.element.size == 1:
        return Element.UINT8
    return Element.BFLOAT16 if view.element is Element.FLOAT16 else view.element


class _Scanned(Record):
    view: Strided
    scan: int
    """The address of `_scan_strip` for its element, or 0 if the call has no such tensor."""


class _SummaryArgs(Record):
    plan: int
    hidden: _Scanned
    bias: _Scanned
    outer: int
    heads: int
    """The first two sizes of the map."""
    team: int
    worker: int
    fork: int
    fork_context: int
    rows: int
    keys: int
    """How many of the masks' rows and keys this call uses."""
    strips_each: int
    strips_claimed: Counter


class MaskSummary:
    """Gives a launcher's plan a block map of its dense masks, in the calls that are large enough to gain by one."""

    @staticmethod
    def suits(problem: AttentionProblem) -> bool:
        storage, visibility, lengths = problem.storage, problem.visibility, problem.storage.keys.lengths
        if visibility.block_map or visibility.key_indices or visibility.frames or storage.prefixes:
            return False
        # Keys that are skipped leave the int8 kernel's means, so the size of the batch would show in the result.
        if (problem.may_round_to_int8 and problem.schedule.batch_invariant) or (lengths and lengths.shape.head > 1):
            return False
        return bool(problem.scores.hidden or problem.scores.bias)

    def __init__(self, problem: AttentionProblem, plan: PlannerArgs, bindings: RowBindings) -> None:
        self._plan, self._map, self._bindings = plan, plan.block_map, bindings
        self._args = args = _SummaryArgs(ctypes.addressof(plan))
        self._masks: list[tuple[_Scanned, Entries]] = []
        for scanned, view in ((args.hidden, problem.scores.hidden), (args.bias, problem.scores.bias)):
            if view:
                bindings.describe(scanned.view, view)
                are_flags = view is problem.scores.hidden
                self._masks.append((scanned, Entries(flag_element(view) if are_flags else view.element, are_flags)))
        self._map.queries = self._map.keys = _TILE
        self._map.is_summary, self._map.summary = True, ctypes.addressof(args)
        self._summarise = 0
        self.lay_out()

    def lay_out(self) -> None:
        """Size the map for the plan's capacities. An axis that no mask strides along is shared."""
        plan, args, tiles = self._plan, self._args, self._map.tiles
        views, heads = [mask.view for mask, _ in self._masks], plan.kv_heads * plan.group
        queries, keys = (min(side.capacity, side.limit) for side in (plan.queries, plan.keys))
        all_queries = plan.queries.capacity * (1 if plan.queries.starts.item_size else plan.batch)
        self._bytes = tiles.address = tiles.head_stride = self._map.summarise = 0
        args.outer = plan.batch if any(view.outer_stride for view in views) else 1
        args.heads = heads if any(view.head_stride for view in views) else 1
        all_rows = all_queries * heads
        if keys < PANEL or all_rows * keys < _LEAST_SCORES or all_rows < _LEAST_SHARERS * args.outer * args.heads:
            return
        tiles.addressing = views[0].addressing
        rows = {Addressing.PACKED: all_queries, Addressing.DIAGONAL: keys}.get(Addressing(tiles.addressing), queries)
        strips = -(-rows // _TILE) if any(view.token_stride for view in views) else 1
        self._bytes, strides = -(-keys // _TILE), []
        for size in (strips, args.heads, args.outer):
            strides.append(self._bytes if size > 1 else 0)
            self._bytes *= size
        tiles.token_stride, tiles.head_stride, tiles.outer_stride = strides

    def attach(self, buffers: Buffers, team: int) -> None:
        """Have the next plan scan the masks first."""
        if self._bytes:
            self._summarise = self._summarise or self._load()
            self._args.team, self._map.summarise = team, self._summarise
            self._map.tiles.address = buffers.of_call["block map"].reserve(self._bytes)

    def _load(self) -> int:
        args, stage = self._args, self._bindings.stage
        load_stages(self._map, self._bindings, Variant(_summarise, Target()), Variant(_scan_strips, Target()))
        for mask, entries in self._masks:
            mask.scan = stage(_scan_strip, entries)
        args.worker, (args.fork, args.fork_context, _) = load(_scan_strips, Target()).address, openmp.fork()
        return load(_summarise, Target()).address


@step
def _summarise(args: _SummaryArgs) -> None:
    plan = record_at(args.plan, PlannerArgs)
    tiles, args.rows, args.keys, args.strips_claimed[0] = plan.block_map.tiles, 0, 0, 0
    for index in range(plan.batch):
        sequence = plan.sequences[index]
        if sequence.queries.length:
            args.rows = max(args.rows, row_in(tiles, sequence, sequence.queries.length - 1) + 1)
            args.keys = max(args.keys, sequence.keys.length)
    rows = args.rows if args.hidden.view.token_stride or args.bias.view.token_stride else 1
    args.strips_each = _TASK_PAIRS // max(min(rows, _TILE) * args.keys, 1) + 1
    if args.team > 1 and args.outer * args.heads * rows * args.keys >= _LEAST_SHARED_PAIRS:
        invoke(args.fork, args.worker, args, args.team, args.fork_context)
    else:
        invoke(args.worker, args)


@step
def _scan_strips(args: _SummaryArgs) -> None:
    """What each thread does: it takes a few strips at a time, until none is left."""
    plan = record_at(args.plan, PlannerArgs)
    tiles = plan.block_map.tiles
    height = _TILE if tiles.token_stride else max(args.rows, 1)
    strips = ceil_div(args.rows, height)
    total, first = args.outer * args.heads * strips, fetch_add(args.strips_claimed, args.strips_each)
    while first < total:
        for task in range(first, min(first + args.strips_each, total)):
            outer, head, strip = task // strips // args.heads, task // strips % args.heads, task % strips
            row = strip * height
            rows, start, stop = _reach(plan, outer, args.outer, row, height)
            kinds = pointer(row_address(tiles, outer, head, strip), _BYTE)
            for tile in range(ceil_div(args.keys, _TILE)):
                kinds[tile] = _WHOLE if start // _TILE <= tile < ceil_div(stop, _TILE) else _HIDDEN
            for mask in (args.hidden, args.bias):
                if mask.scan:
                    address = row_address(mask.view, outer, head, row)
                    invoke(mask.scan, mask.view, address, rows, start // _TILE * _TILE, stop, kinds)
        first = fetch_add(args.strips_claimed, args.strips_each)


@step
def _reach(plan: PlannerArgs, outer: int, outer_size: int, row: int, rows: int) -> tuple[int, int, int]:
    """Return how many of these rows of a mask have queries, and the keys that the lengths, mode and ranges leave them.

    Padding must not decide a tile's kind, as that moves the cuts in the work, and so the last bits of the result.
    """
    used, first, end = 0, 0, 0
    for index in range(outer, outer + 1 if outer_size > 1 else plan.batch):
        sequence = plan.sequences[index]
        last = sequence.queries.length - 1
        shift = row_in(plan.block_map.tiles, sequence, last) - last
        low, high = max(row - shift, 0) if row else 0, min(row + rows - 1 - shift, last)
        if low <= high:
            own_first, own_end = keys_of_positions(plan, sequence, low, high)
            first, end = hull(first, end, own_first, own_end)
            used = max(used, high + shift + 1 - row)
    return used, first, end


class _Panel(Record):
    gathered: Annotated[Ints, _TILE * PANEL]
    """Room for entries that cannot be read where they lie."""


@step
def _scan_strip(view: Strided, address: int, rows: int, start: int, stop: int, kinds_at: int, entries: Entries) -> None:
    """Lower each tile's kind to what this tensor makes it, for the keys from `start` to `stop`."""
    kinds, found, element = pointer(kinds_at, _BYTE), local(Columns), entries.element
    rows, gathered = rows if view.token_stride else 1, address_of(local(_Panel).gathered)
    for key in range(start, stop, PANEL):
        keys = min(stop - key, PANEL)
        early = PANEL - keys  # the last panel overlaps the one before, so that nothing is read past a row's end
        first, stride = address + (key - early) * element.size, view.token_stride
        if view.channel_stride != element.size or key < early:
            for column in range(PANEL):
                source = address + max(key - early + column, 0) * view.channel_stride
                for row in range(rows):
                    copy_item(gathered + (row * PANEL + column) * element.size, source + row * stride, element)
            first, stride = gathered, PANEL * element.size
        for height in (1, rows):  # the first row alone shows the edges of a random mask, or of a learned bias
            scan_columns(found, first, stride, height, entries)
            edges = 0
            for tile in range(ceil_div(keys, _TILE)):
                own = (1 << min(keys - tile * _TILE, _TILE)) - 1 << early + tile * _TILE
                kind = _HIDDEN if not found.shown & own else _EDGE if found.touched & own else _WHOLE
                edges += kind == _EDGE
                if height == rows or kind == _EDGE:
                    kinds[key // _TILE + tile] = min(kinds[key // _TILE + tile], kind)
            if height == rows or edges * _TILE >= keys:
                break


# Edge tiles.


class _Words(Record):
    bits: Annotated[Int32s, MAX_BLOCK_KEYS // WORD * LANES]
    """A vector for each 32 keys, whose lanes have a bit for each key that their row does not see."""


@step
def hide_pairs(view: Strided, rows: Ints, s: Floats, stride: int, start: int, count: int, element: Element) -> None:
    """Apply a mask to the scores of 16 rows. It becomes bits, which are in the scores' layout without a transpose."""
    words = local(_Words).bits
    for key in range(0, count, WORD):
        keys, own = min(count - key, WORD), words + key // WORD * LANES
        first = start + key + keys - WORD  # a last word starts early, so that nothing is read past a row's end
        if view.channel_stride == element.size and first >= 0:
            for lane in range(LANES):
                prefetch(rows[lane] + (first + MAX_BLOCK_KEYS) * element.size)
                own[lane] = nonzero_bits(rows[lane] + first * element.size, element, WHOLE) >> WORD - keys
        else:
            for lane in range(LANES):
                bits = 0
                for index in range(keys):
                    at = rows[lane] + (start + key + index) * view.channel_stride
                    bits |= nonzero_bits(at, element, PIECEMEAL) << index
                own[lane] = bits
    for key in range(0, count, WORD):
        _hide_word(s + key * stride, stride, min(count - key, WORD), load_integers(words + key // WORD * LANES))


@instruction
def _hide_word(s: Floats, stride: int, keys: int, bits: Vector) -> None:
    def take_key(key: int, bit: list[Vector]) -> list[Vector]:
        keep_lanes(s + key * stride, (bits & bit[0]).equals(0), HIDDEN)
        return [bit[0] + bit[0]]

    loop(keys, [filled(1, I32)], take_key)
