"""Carries each row's partial result from the pass over a shared prefix to the pass over its own keys."""

from attnkit.backends.cpu.attention.records import Call, PartialResult, Workspace
from attnkit.backends.cpu.attention.rows import is_shared
from attnkit.backends.cpu.attention.softmax import merge, reset
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats

_PEAK, _TOTAL, _SUMS = 0, 1, LANES
"""Where a carried row has them."""


def carried_bytes(problem: AttentionProblem) -> int:
    rows, chunks = problem.batch * problem.storage.q.shape.head, -(-problem.storage.v.channels // LANES)
    return rows * (_SUMS + chunks * LANES) * Element.FLOAT32.size


@step
def relay(call: Call, block: Block, work: Workspace, state: PartialResult) -> None:
    rows, chunks = row_count(block), ceil_div(call.v.channels, LANES)
    pitch = pitch_of(rows)
    if is_shared(call, block):
        for row in range(rows):
            carried = _carried_row(call, work, row, chunks)
            carried[_PEAK], carried[_TOTAL] = state.row_max[row], state.row_sum[row]
            _copy_row(carried + _SUMS, LANES, state.acc + row * LANES, pitch, chunks)
    elif call.job.sequences[block.sequence].shared_keys:
        prefix = work.part
        reset(prefix, rows, call.v.channels)
        for row in range(rows):
            carried = _carried_row(call, work, row, chunks)
            prefix.row_max[row], prefix.row_sum[row] = carried[_PEAK], carried[_TOTAL]
            _copy_row(prefix.acc + row * LANES, pitch, carried + _SUMS, LANES, chunks)
        merge(state, prefix, rows, call.v.channels, work.factors)


@step
def _carried_row(call: Call, work: Workspace, row: int, chunks: int) -> Floats:
    index = work.rows.sequence[row] * call.job.kv_heads * call.job.group + work.rows.head[row]
    return call.carried + index * (_SUMS + chunks * LANES)


@step
def _copy_row(target: Floats, target_pitch: int, source: Floats, source_pitch: int, chunks: int) -> None:
    for chunk in range(chunks):
        store(target + chunk * target_pitch, load(source + chunk * source_pitch))
