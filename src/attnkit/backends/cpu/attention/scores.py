"""What happens to scaled scores before the softmax. Both engines come here, a strip of 16 rows at a time."""

import math

from attnkit.backends.cpu.attention.records import Call, Workspace
from attnkit.backends.cpu.simd.functions import soft_cap
from attnkit.backends.cpu.simd.memory import load, load_integers, store
from attnkit.backends.cpu.simd.vector import LANES, fma, magnitude, select, splat, to_floats
from attnkit.backends.cpu.slabs import transpose_strips
from attnkit.runtime.instructions import ceil_div, invoke
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.strided import Strided

HIDDEN = -math.inf


@step
def modify_scores(call: Call, work: Workspace, row: int, scores: Floats, width: int, start: int, count: int) -> None:
    """`scores` holds the strip that begins at `row`, for `count` keys from `start` on, `width` floats apart."""
    rows = work.rows
    if call.softcap > 0:
        cap = splat(call.softcap)
        for key in range(count):
            at = scores + key * width
            store(at, soft_cap(load(at), cap))
    if call.alibi_slopes.address:
        slope, diagonal = load(rows.slope + row) * -1.0, load_integers(rows.diagonal + row)
        for key in range(count):
            at = scores + key * width
            store(at, fma(magnitude(to_floats(diagonal - (start + key))), slope, load(at)))
    if call.bias.address:
        _fetch_dense(call.bias, rows.bias + row, start, count, work.dense)
        for key in range(count):
            at, bias = scores + key * width, load(work.dense + key * LANES)
            store(at, select(bias <= HIDDEN, bias, load(at) + bias))
    if call.hidden.address:
        _fetch_dense(call.hidden, rows.hidden + row, start, count, work.dense)
        for key in range(count):
            at = scores + key * width
            store(at, select(magnitude(load(work.dense + key * LANES)) > 0.0, HIDDEN, load(at)))

    if start < rows.all_first[row // LANES] or start + count > rows.all_end[row // LANES]:
        first, end = load_integers(rows.first_key + row) - start, load_integers(rows.end_key + row) - start
        for key in range(count):
            at = scores + key * width
            store(at, select((first <= key) & (end > key), load(at), splat(HIDDEN)))


@step
def _fetch_dense(view: Strided, rows: Ints, start: int, count: int, lines: Floats) -> None:
    """One line for each key, with the strip's rows in the lanes."""
    invoke(view.stage, view, rows, LANES, start * view.channel_stride, count, lines, LANES * LANES)
    transpose_strips(lines, LANES * LANES, LANES, ceil_div(count, LANES))
