"""What happens to scaled scores before the softmax. Both engines come here, a strip of 16 rows at a time."""

import math

from attnkit.backends.cpu.attention.records import Call, Workspace
from attnkit.backends.cpu.simd.memory import keep_lanes, load_integers
from attnkit.backends.cpu.simd.vector import LANES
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
    first, end = load_integers(rows.first_key + row) - start, load_integers(rows.end_key + row) - start
    common_first = min(max(rows.all_first[row // LANES] - start, 0), count)
    common_end = max(rows.all_end[row // LANES] - start, common_first)
    for edge_first, edge_end in ((0, common_first), (common_end, count)):  # every row sees the keys between
        for key in range(edge_first, edge_end):
            keep_lanes(scores + key * width, (first <= key) & (end > key), HIDDEN)
