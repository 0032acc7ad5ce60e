"""Sparse attention: the kernels' side of a `BlockMap`, whose tiles need not line up with theirs.

    next_key_block      skips the key blocks, and the ends of one, that no row of the row block sees
    enter_key_block     narrows it further for each vector of 16 rows, so that micro-panels skip keys too
    apply_block_map     hides what is left of hidden tiles, and runs the mask on edge tiles alone

Key blocks keep their places, and in a batch-invariant call their first keys too, so that a map then changes no bit of a
result. The work is in stages, which a call without a map never compiles.
"""

from typing import Annotated

from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS, VECTORS, RowTable
from attnkit.backends.cpu.attention.softmax import HIDDEN
from attnkit.backends.cpu.panels import RowBindings
from attnkit.backends.cpu.planner.block_map import survey_block
from attnkit.backends.cpu.planner.blocks import MAX_BLOCK_ROWS
from attnkit.backends.cpu.planner.records import BlockMapRecord, PlannerArgs
from attnkit.backends.cpu.planner.sequences import row_in
from attnkit.backends.cpu.simd.memory import keep_lanes, load, load_integers, store
from attnkit.backends.cpu.simd.vector import LANES, select
from attnkit.problem.attention import BlockMap, Tile
from attnkit.problem.view import Element
from attnkit.runtime import kernel
from attnkit.runtime.instructions import ceil_div, floor_div, invoke, local, pointer
from attnkit.runtime.language import Target, Variant, constant, step
from attnkit.runtime.record import Floats, Int32s, Ints, Record
from attnkit.runtime.strided import row_address

_BYTE = constant(Element.UINT8)
_HAS_HIDDEN, _HAS_EDGE, _HAS_WHOLE = 1 << Tile.HIDDEN, 1 << Tile.EDGE, 1 << Tile.WHOLE
_WHOLE, _HIDDEN = int(Tile.WHOLE), int(Tile.HIDDEN)


class MapRows(Record):
    """The rows of the map that a row block reads."""

    of_row: Annotated[Ints, MAX_BLOCK_ROWS]
    """The address of each row's tiles."""
    distinct: Annotated[Ints, MAX_BLOCK_ROWS]
    starts: Annotated[Ints, VECTORS + 8]
    """Those of vector v, without repeats, are in `distinct` from `starts[v]` to `starts[v + 1]`."""
    band_first: Annotated[Ints, VECTORS]
    band_end: Annotated[Ints, VECTORS]
    """The keys that each vector would see without the map."""
    vectors: int
    width: int
    apply: int
    is_summary: int
    """Those three are the `BlockMapRecord`'s. `apply` is 0 if the call has no map."""
    found_start: int
    found_end: int
    """The result of `_seek`."""
    grain: int
    """A key block loses its first keys in multiples of this."""
    spare: int


def describe_block_map(record: BlockMapRecord, given: BlockMap | None, bindings: RowBindings) -> None:
    if given:
        bindings.describe(record.tiles, given.tiles)
        record.queries, record.keys = given.queries, given.keys
        load_stages(record, bindings)


def load_stages(record: BlockMapRecord, bindings: RowBindings, *others: Variant) -> None:
    """Load the map's stages. `others` are loaded with them, as they then compile faster."""
    scalar = {"survey": survey_block, "look_up": _look_up, "seek": _seek, "narrow": _narrow}
    kernel.load_together(*others, *(Variant(stage, Target()) for stage in scalar.values()))
    for name, stage in scalar.items():
        setattr(record, name, kernel.load(stage, Target()).address)
    record.apply = bindings.stage(apply_block_map)


@step
def look_up_tiles(plan: PlannerArgs, own: MapRows, rows: RowTable, count: int) -> None:
    own.apply = 0
    if plan.block_map.tiles.address:
        invoke(plan.block_map.look_up, plan, own, rows, count)


@step
def next_key_block(plan: PlannerArgs, own: MapRows, origin: int, width: int, key: int, stop: int) -> tuple[int, int]:
    """Return the next keys to visit from `key` on, or `stop` twice. Key blocks lie `width` apart from `origin` on."""
    if not plan.block_map.tiles.address:
        return key, min(key + width, stop)
    invoke(plan.block_map.seek, own, origin, width, key, stop)
    return own.found_start, own.found_end


@step
def enter_key_block(plan: PlannerArgs, own: MapRows, rows: RowTable, start: int, end: int) -> bool:
    """Make `seen_by` answer for the keys from `start` to `end`. Return False if the map hides them from every row."""
    if not plan.block_map.tiles.address:
        return True
    invoke(plan.block_map.narrow, own, rows, start, end)
    return own.found_end != 0


@step
def _look_up(plan: PlannerArgs, own: MapRows, rows: RowTable, count: int) -> None:
    given, listed = plan.block_map, 0
    own.vectors, own.width, own.apply, own.is_summary = count // LANES, given.keys, given.apply, given.is_summary
    own.grain = MAX_BLOCK_KEYS if plan.batch_invariant else LANES
    sequence, top, tile = plan.sequences[rows.sequence[0]], 0, 0  # `top` is the first row of the latest tile
    for vector in range(own.vectors):
        own.starts[vector] = listed
        own.band_first[vector], own.band_end[vector] = rows.some_first[vector], rows.some_end[vector]
        for row in range(vector * LANES, (vector + 1) * LANES):
            query = row_in(given.tiles, sequence, rows.position[row])
            if not top <= query < top + given.queries:
                tile = floor_div(query, given.queries)
                top = tile * given.queries
            own.of_row[row] = own.distinct[listed] = row_address(given.tiles, sequence.index, rows.head[row], tile)
            twin = own.starts[vector]
            while own.distinct[twin] != own.of_row[row]:
                twin += 1
            listed += twin == listed
    own.starts[own.vectors] = listed


@step
def _seek(own: MapRows, origin: int, width: int, key: int, stop: int) -> None:
    start = key - (key - origin) % width
    while key < stop:
        end = min(start + width, stop)
        first, own.found_end = _seen(own, 0, own.vectors, key, end)
        if own.found_end:
            own.found_start = max(first - (first - start) % own.grain, key)
            return
        key = start = end
    own.found_start = own.found_end = stop


@step
def _narrow(own: MapRows, rows: RowTable, start: int, end: int) -> None:
    own.found_end = 0
    for vector in range(own.vectors):
        first, last = max(start, own.band_first[vector]), min(end, own.band_end[vector])
        rows.some_first[vector], rows.some_end[vector] = _seen(own, vector, vector + 1, first, last)
        own.found_end = max(own.found_end, rows.some_end[vector])


@step
def _seen(own: MapRows, vector: int, vector_stop: int, start: int, stop: int) -> tuple[int, int]:
    """Return the shortest run that holds the keys from `start` to `stop` that these vectors see, or (0, 0)."""
    if start >= stop:
        return 0, 0
    low, high = floor_div(start, own.width), ceil_div(stop, own.width)
    first, end = high, low
    for index in range(own.starts[vector], own.starts[vector_stop]):
        kinds = pointer(own.distinct[index], _BYTE)
        for tile in range(low, first):
            if kinds[tile] != Tile.HIDDEN:
                first = tile
                break
        for tile in range(high, max(first, end), -1):
            if kinds[tile - 1] != Tile.HIDDEN:
                end = tile
                break
        if first == low and end == high:
            break
    return (max(first * own.width, start), min(end * own.width, stop)) if first < end else (0, 0)


class _Mixed(Record):
    kinds: Annotated[Int32s, LANES]
    scores: Annotated[Floats, MAX_BLOCK_KEYS * LANES]


@step
def apply_block_map(
    own: MapRows, mask: int, options: int, work: int, row: int, s: Floats, stride: int, start: int, count: int
) -> None:
    """Mask the scores of 16 rows. `mask` is the stage for edge tiles, or 0, and takes the arguments that follow it."""
    key, stop, tile, mixed = start, start + count, floor_div(start, own.width), local(_Mixed)
    while key < stop:
        kinds, following = _kinds_of(own, row, tile), tile + 1
        uniform = kinds & (kinds - 1) == 0
        while uniform and following * own.width < stop and _kinds_of(own, row, following) == kinds:
            following += 1
        at, keys = s + (key - start) * stride, min(following * own.width, stop) - key
        if kinds == _HAS_EDGE and mask:
            invoke(mask, options, work, row, at, stride, key, keys)
        elif kinds != _HAS_EDGE and kinds != _HAS_WHOLE:
            for lane in range(LANES):
                mixed.kinds[lane] = pointer(own.of_row[row + lane], _BYTE)[tile]
            lanes = load_integers(mixed.kinds)
            if kinds & _HAS_EDGE and mask:  # the rows of whole tiles get their scores back
                for index in range(keys):
                    store(mixed.scores + index * LANES, load(at + index * stride))
                invoke(mask, options, work, row, at, stride, key, keys)
                for index in range(keys):
                    masked = at + index * stride
                    store(masked, select(lanes < _WHOLE, load(masked), load(mixed.scores + index * LANES)))
            for index in range(keys):
                keep_lanes(at + index * stride, lanes > _HIDDEN, HIDDEN)
        key, tile = key + keys, following


@step
def _kinds_of(own: MapRows, row: int, tile: int) -> int:
    """Return a bit for each kind that the 16 rows have in a tile of keys."""
    kinds = 0
    for index in range(own.starts[row // LANES], own.starts[row // LANES + 1]):
        kinds |= 1 << min(pointer(own.distinct[index], _BYTE)[tile], _WHOLE)
    return _HAS_EDGE if own.is_summary and kinds & (kinds - 1) else kinds
