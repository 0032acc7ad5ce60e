"""Cascade attention: sequences that share a prefix read it once.

A first pass attends to each prefix, with the queries of all who share it as the rows (see `planner.blocks`). A second
attends to each sequence's own keys. This stage carries each row's partial result from the first to the second.
"""

from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace
from attnkit.backends.cpu.attention.rows import is_prefix
from attnkit.backends.cpu.attention.softmax import PartialResult, merge, reset
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats

_ROW_MAX, _ROW_SUM, _ACC = 0, 1, LANES
"""Where a carried row has its `row_max`, `row_sum` and `acc`."""


def carried_bytes(problem: AttentionProblem) -> int:
    rows, chunks = problem.batch * problem.storage.q.shape.head, -(-problem.storage.v.channels // LANES)
    return rows * (_ACC + chunks * LANES) * Element.FLOAT32.size


@step
def carry_prefix(args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, state: PartialResult) -> None:
    """In the first pass, save each row's result. In the second, merge the saved result into `state`."""
    rows, chunks = row_count(block), ceil_div(args.v.channels, LANES)
    pitch = pitch_of(rows)
    if is_prefix(args.plan, block):
        for row in range(rows):
            carried = _carried_row(args, work, row, chunks)
            carried[_ROW_MAX], carried[_ROW_SUM] = state.row_max[row], state.row_sum[row]
            _copy_row(carried + _ACC, LANES, state.acc + row * LANES, pitch, chunks)
    elif args.plan.sequences[block.sequence].shared_keys:
        prefix = work.split
        reset(prefix, rows, args.v.channels)
        for row in range(rows):
            carried = _carried_row(args, work, row, chunks)
            prefix.row_max[row], prefix.row_sum[row] = carried[_ROW_MAX], carried[_ROW_SUM]
            _copy_row(prefix.acc + row * LANES, pitch, carried + _ACC, LANES, chunks)
        merge(state, prefix, rows, args.v.channels, work.factors)


@step
def _carried_row(args: AttentionArgs, work: AttentionWorkspace, row: int, chunks: int) -> Floats:
    index = work.rows.sequence[row] * args.plan.kv_heads * args.plan.group + work.rows.head[row]
    return args.carried + index * (_ACC + chunks * LANES)


@step
def _copy_row(target: Floats, target_pitch: int, source: Floats, source_pitch: int, chunks: int) -> None:
    for chunk in range(chunks):
        store(target + chunk * target_pitch, load(source + chunk * source_pitch))
