"""What happens to scaled scores before the softmax. Both engines come here, a strip of 16 rows at a time."""

import math

from attnkit.backends.cpu.attention.records import Call, Workspace
from attnkit.backends.cpu.simd.memory import load, load_integers, store
from attnkit.backends.cpu.simd.vector import LANES, select, splat
from attnkit.runtime.instructions import invoke
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats

HIDDEN = -math.inf


@step
def modify_scores(call: Call, work: Workspace, row: int, scores: Floats, width: int, start: int, count: int) -> None:
    """`scores` holds the strip that begins at `row`, for `count` keys from `start` on, `width` floats apart."""
    rows = work.rows
    if call.options.apply:
        invoke(call.options.apply, call.options, work, row, scores, width, start, count)
    if start < rows.all_first[row // LANES] or start + count > rows.all_end[row // LANES]:
        first, end = load_integers(rows.first_key + row) - start, load_integers(rows.end_key + row) - start
        for key in range(count):
            at = scores + key * width
            store(at, select((first <= key) & (end > key), load(at), splat(HIDDEN)))
