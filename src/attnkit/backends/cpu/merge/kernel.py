"""Each thread takes a block of rows at a time, and turns every state back into the partial result it came from."""

import math
from typing import Annotated

from attnkit.backends.cpu.attention.records import PartialResult
from attnkit.backends.cpu.attention.softmax import logsumexp, merge, reset
from attnkit.backends.cpu.panels import clear_rows, divide_rows, pitch_of
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.runtime.instructions import fetch_add, floats_at, flush_denormals, invoke, record_at, set_float_mode
from attnkit.runtime.language import step
from attnkit.runtime.record import Counter, Floats, Ints, Record, record
from attnkit.runtime.strided import Strided, row_address
from attnkit.runtime.values import Pointer

_BLOCK_ROWS = 2 * LANES


@record
class State(Record):
    out: Strided
    lse: Strided


@record
class Call(Record):
    parts: Pointer[State]
    part_count: int
    result: State
    heads: int
    tokens: int
    rows: int
    """Of all sequences, tokens and heads, in that order."""
    workspaces: int
    workers_arrived: Counter
    rows_taken: Counter


@record
class Workspace(Record):
    sequence: Annotated[Ints, _BLOCK_ROWS]
    head: Annotated[Ints, _BLOCK_ROWS]
    token: Annotated[Ints, _BLOCK_ROWS]
    addresses: Annotated[Ints, _BLOCK_ROWS]
    factors: Annotated[Floats, 2 * LANES]
    result: PartialResult
    part: PartialResult


@step
def merge_blocks(call: Call) -> None:
    mode, channels = flush_denormals(), call.result.out.channels
    work = record_at(call.workspaces + fetch_add(call.workers_arrived, 1) * Workspace.size, Workspace)
    first = fetch_add(call.rows_taken, _BLOCK_ROWS)
    while first < call.rows:
        rows = min(_BLOCK_ROWS, call.rows - first)
        for row in range(rows):
            token = (first + row) // call.heads
            work.head[row] = first + row - token * call.heads
            work.sequence[row], work.token[row] = token // call.tokens, token % call.tokens
        reset(work.result, rows, channels)
        for index in range(call.part_count):
            _read(call.parts[index], work, rows, work.part)
            merge(work.result, work.part, rows, channels, work.factors)
        _write(call.result, work, rows, work.result)
        first = fetch_add(call.rows_taken, _BLOCK_ROWS)
    set_float_mode(mode)


@step
def _locate(view: Strided, work: Workspace, rows: int) -> Ints:
    for row in range(rows):
        work.addresses[row] = row_address(view, work.sequence[row], work.head[row], work.token[row])
    return work.addresses


@step
def _read(state: State, work: Workspace, rows: int, partial: PartialResult) -> None:
    """With `lse` for its peak, a row's weights add up to 1 and its sums are `out`."""
    out, pitch = state.out, pitch_of(rows)
    reset(partial, rows, 0)
    invoke(out.stage, out, _locate(out, work, rows), rows, 0, out.channels, partial.acc, pitch)
    lses = _locate(state.lse, work, rows)
    for row in range(rows):
        lse = floats_at(lses[row])[0]
        if lse == math.inf or lse == -math.inf:
            clear_rows(partial.acc + row * LANES, pitch, 1, out.channels)  # a weight of 0 would not cancel NaN
        else:
            partial.row_max[row], partial.row_sum[row] = lse, 1.0


@step
def _write(state: State, work: Workspace, rows: int, partial: PartialResult) -> None:
    out, pitch, lses = state.out, pitch_of(rows), _locate(state.lse, work, rows)
    for row in range(rows):
        floats_at(lses[row])[0] = logsumexp(partial, row)
    divide_rows(partial.acc, pitch, rows, out.channels, partial.row_sum)
    invoke(out.stage, out, _locate(out, work, rows), rows, partial.acc, pitch)
