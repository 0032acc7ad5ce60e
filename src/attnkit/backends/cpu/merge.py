"""The kernel that merges attention states which callers hold:

lse = log(sum(exp(lse_i))),   out = sum(exp(lse_i - lse) * out_i)

A state (out_i, lse_i) is the partial result with row_max = lse_i, row_sum = 1 and acc = out_i. So states are merged
by the online softmax's own `merge`, as the KV splits of an attention call are.
"""

import ctypes
import math
from typing import Annotated

from attnkit.backends.cpu.attention.softmax import PartialResult, logsumexp, merge, reset
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.panels import RowBindings, clear_rows, divide_rows, pitch_of
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import MergeProblem
from attnkit.problem.view import Operands
from attnkit.runtime import threads
from attnkit.runtime.instructions import fetch_add, floats_at, flush_denormals, invoke, record_at, set_float_mode
from attnkit.runtime.kernel import load
from attnkit.runtime.language import step
from attnkit.runtime.record import Counter, Floats, Ints, Record, pointer_to
from attnkit.runtime.strided import Strided, row_address
from attnkit.runtime.threads import Buffers
from attnkit.runtime.values import Pointer

_BLOCK_ROWS = 2 * LANES
_LEAST_SHARED_NUMBERS = 1 << 16  # waking the team costs more than it saves below this


class _StateRecord(Record):
    out: Strided
    lse: Strided


class MergeArgs(Record):
    partials: Pointer[_StateRecord]
    partial_count: int
    result: _StateRecord
    heads: int
    tokens: int
    rows: int
    """The number of rows, which go by sequence, then token, then head."""
    workspaces: int
    workers_arrived: Counter
    rows_taken: Counter


class MergeWorkspace(Record):
    sequence: Annotated[Ints, _BLOCK_ROWS]
    head: Annotated[Ints, _BLOCK_ROWS]
    token: Annotated[Ints, _BLOCK_ROWS]
    addresses: Annotated[Ints, _BLOCK_ROWS]
    factors: Annotated[Floats, 2 * LANES]
    result: PartialResult
    partial: PartialResult


class MergeLauncher:
    """Runs the calls of one merge problem."""

    def __init__(self, problem: MergeProblem, isa: Isa) -> None:
        self._args = args = MergeArgs()
        self._partials, self._bindings = (_StateRecord * len(problem.partials))(), RowBindings(isa)
        for target, state in zip(self._partials, problem.partials, strict=True):
            self._bindings.reads(target.out, state.out)
            self._bindings.describe(target.lse, state.lse)
        self._bindings.writes(args.result.out, problem.result.out)
        self._bindings.describe(args.result.lse, problem.result.lse)
        shape = problem.result.out.shape
        args.partials, args.partial_count = pointer_to(ctypes.addressof(self._partials)), len(problem.partials)
        args.heads, args.tokens, args.rows = shape.head, shape.token, math.prod(shape[:3])
        self._shared = math.prod(shape) * len(problem.partials) >= _LEAST_SHARED_NUMBERS
        self._kernel = load(merge_blocks, isa)

    def run(self, operands: Operands, buffers: Buffers) -> None:
        args, team = self._args, threads.available() if self._shared else 1
        self._bindings.bind(operands)
        args.workspaces = buffers.of_workers["merge"].reserve(team * MergeWorkspace.size)
        args.workers_arrived[0] = args.rows_taken[0] = 0
        threads.launch(self._kernel, ctypes.addressof(args), team)


@step
def merge_blocks(args: MergeArgs) -> None:
    """Run on each thread, which takes a block of rows at a time."""
    mode, channels = flush_denormals(), args.result.out.channels
    work = record_at(args.workspaces + fetch_add(args.workers_arrived, 1) * MergeWorkspace.size, MergeWorkspace)
    first = fetch_add(args.rows_taken, _BLOCK_ROWS)
    while first < args.rows:
        rows = min(_BLOCK_ROWS, args.rows - first)
        for row in range(rows):
            token = (first + row) // args.heads
            work.head[row] = first + row - token * args.heads
            work.sequence[row], work.token[row] = token // args.tokens, token % args.tokens
        reset(work.result, rows, channels)
        for index in range(args.partial_count):
            _read(args.partials[index], work, rows, work.partial)
            merge(work.result, work.partial, rows, channels, work.factors)
        _write(args.result, work, rows, work.result)
        first = fetch_add(args.rows_taken, _BLOCK_ROWS)
    set_float_mode(mode)


@step
def _locate(view: Strided, work: MergeWorkspace, rows: int) -> Ints:
    """Return the address in `view` of each row of the block."""
    for row in range(rows):
        work.addresses[row] = row_address(view, work.sequence[row], work.head[row], work.token[row])
    return work.addresses


@step
def _read(state: _StateRecord, work: MergeWorkspace, rows: int, partial: PartialResult) -> None:
    """Load a block of a state as a partial result. A row whose lse is infinite saw no key, and stays empty."""
    out, pitch = state.out, pitch_of(rows)
    reset(partial, rows, 0)
    invoke(out.stage, out, _locate(out, work, rows), rows, 0, out.channels, partial.acc, pitch)
    lses = _locate(state.lse, work, rows)
    for row in range(rows):
        lse = floats_at(lses[row])[0]
        if lse == math.inf or lse == -math.inf:
            clear_rows(partial.acc + row * LANES, pitch, 1, out.channels)  # a factor of 0 would not cancel NaN
        else:
            partial.row_max[row], partial.row_sum[row] = lse, 1.0


@step
def _write(state: _StateRecord, work: MergeWorkspace, rows: int, partial: PartialResult) -> None:
    """Store a partial result as a state: out = acc / row_sum, and lse = row_max + log(row_sum)."""
    out, pitch, lses = state.out, pitch_of(rows), _locate(state.lse, work, rows)
    for row in range(rows):
        floats_at(lses[row])[0] = logsumexp(partial, row)
    divide_rows(partial.acc, pitch, rows, out.channels, partial.row_sum)
    invoke(out.stage, out, _locate(out, work, rows), rows, partial.acc, pitch)
