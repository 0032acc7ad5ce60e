"""The kernel of rotary embedding. Each token's tables are widened once, with the signs folded into sin, and then

    out[d] = x[d] * cos[d] + x[partner of d] * sin[d]

for all its heads. A head is read into a float32 row, where it may be normalised, and where a vector's partners are
one more load away whatever the caller's strides. `problem.rope` has the formulas in full.
"""

import ctypes
import math
from typing import Annotated

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.panels import RowBindings, read_row
from attnkit.backends.cpu.simd.lanes import first_lanes, lane_sum
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, get, load, put, rounded_keeping_nan, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, select, splat
from attnkit.problem.rope import RopeProblem, check_positions
from attnkit.problem.view import Element, Operands
from attnkit.runtime import kernel, replay, threads
from attnkit.runtime.instructions import fetch_add, floats_at, flush_denormals, local, prefetch, set_float_mode
from attnkit.runtime.language import constant, instruction, step
from attnkit.runtime.record import CACHE_LINE, Counter, Floats, Record
from attnkit.runtime.strided import Strided, integer_at, row_address
from attnkit.runtime.threads import Buffers
from attnkit.runtime.values import Pointer

_IN_ORDER = constant(Element.FLOAT32)
_TASK_NUMBERS = 1 << 15
_LEAST_SHARED_NUMBERS = 1 << 16  # waking the team costs more than it saves below this
_MOST_PARTS = 3
_BUFFERS = 5 + _MOST_PARTS


class _HeadsRecord(Record):
    x: Strided
    out: Strided
    norm_weight: Strided
    heads: int
    rotary: int


class RopeArgs(Record):
    parts: Annotated[Pointer[_HeadsRecord], _MOST_PARTS]
    part_count: int
    cos: Strided
    sin: Strided
    positions: Strided
    table_rows: int
    half: int
    """The number of pairs."""
    interleaved: int
    half_tables: int
    transposed: int
    eps: float
    weight_offset: float
    round_first: int
    length: int
    """The tokens of one sequence."""
    tokens: int
    task_tokens: int
    workspaces: int
    pitch: int
    """The floats in each buffer of a workspace."""
    bad_position: int
    workers_arrived: Counter
    tokens_taken: Counter


class _Workspace(Record):
    """Where one thread's buffers are."""

    row: Floats
    """A spare buffer lies on either side, so that it can be read half a head further each way."""
    cos: Floats
    sin: Floats
    cos_source: int
    sin_source: int
    """The addresses that `cos` and `sin` were last read from."""
    weights: Floats
    """A buffer for each part."""


class RopeLauncher:
    """Runs the calls of one rope problem."""

    def __init__(self, problem: RopeProblem, isa: Isa) -> None:
        self._problem, self._args, self.bindings = problem, RopeArgs(), RowBindings(isa)
        args, bindings, first = self._args, self.bindings, problem.parts[0].x
        for index, part in enumerate(problem.parts):
            record = args.parts[index]
            bindings.describe(record.x, part.x)
            bindings.describe(record.out, part.out)
            bindings.reads(record.norm_weight, part.norm_weight)
            record.heads, record.rotary = part.x.shape.head, part.rotary
        bindings.reads(args.cos, problem.cos)
        bindings.reads(args.sin, problem.sin)
        bindings.describe(args.positions, problem.positions)
        args.part_count, args.table_rows, args.half = len(problem.parts), problem.cos.shape.token, problem.rotary // 2
        args.interleaved, args.half_tables, args.transposed = problem.pairing
        args.eps, args.weight_offset, args.round_first = problem.norm
        args.length, args.tokens = first.shape.token, first.shape.outer * first.shape.token
        per_token = sum(part.x.shape.head * part.x.channels for part in problem.parts)
        args.task_tokens = -(-_TASK_NUMBERS // per_token)
        args.pitch = (max(part.x.channels for part in problem.parts) // LANES + 2) * LANES
        self._shared = args.tokens > 1 and args.tokens * per_token >= _LEAST_SHARED_NUMBERS
        self._workspace_bytes, self._address = _BUFFERS * args.pitch * Element.FLOAT32.size, ctypes.addressof(args)
        self._kernel = kernel.load(run_rope, isa, first.element)

    def run(self, operands: Operands, buffers: Buffers) -> None:
        args, team = self._args, threads.available() if self._shared else 1
        self.bindings.bind(operands)
        args.workspaces = buffers.of_workers["rope"].reserve(team * self._workspace_bytes)
        args.workers_arrived[0] = args.tokens_taken[0] = 0
        threads.launch(self._kernel, self._address, team)
        if args.bad_position:
            check_positions(self._problem, operands)
            raise RuntimeError("the positions changed during the call")

    def script(self, team: int) -> list[replay.Action]:
        args = self._args
        return [
            *(replay.assign(args, counter, 0) for counter in ("workers_arrived", "tokens_taken")),
            replay.launch(self._kernel, args, team if self._shared else 1),
            *replay.expect(args, "bad_position"),
        ]


@step
def run_rope(args: RopeArgs, element: Element) -> None:
    """Run on each thread, which checks all the positions, and then takes a few tokens at a time."""
    for token in range(args.tokens if args.positions.address else 0):
        if not 0 <= _position(args, token // args.length, token % args.length) < args.table_rows:
            args.bad_position = 1
            return
    mode, work, pitch = flush_denormals(), local(_Workspace), args.pitch
    memory = floats_at(args.workspaces) + fetch_add(args.workers_arrived, 1) * _BUFFERS * pitch
    work.row, work.cos, work.sin = memory + pitch, memory + 3 * pitch, memory + 4 * pitch
    work.weights = memory + 5 * pitch
    work.cos_source = work.sin_source = 0
    for index in range(args.part_count):
        weight = args.parts[index].norm_weight
        if weight.address:
            read_row(weight, weight.address, weight.channels, work.weights + index * pitch)

    first = fetch_add(args.tokens_taken, args.task_tokens)
    while first < args.tokens:
        for token in range(first, min(first + args.task_tokens, args.tokens)):
            for index in range(args.part_count):
                _run_heads(args, index, token // args.length, token % args.length, work, element)
        first = fetch_add(args.tokens_taken, args.task_tokens)
    set_float_mode(mode)


@step
def _position(args: RopeArgs, sequence: int, token: int) -> int:
    return integer_at(args.positions, row_address(args.positions, sequence, 0, token))


@step
def _run_heads(args: RopeArgs, index: int, sequence: int, token: int, work: _Workspace, element: Element) -> None:
    """Do all the heads that a token has in one part."""
    part, table_row = args.parts[index], token
    if args.positions.address:  # another thread of the caller's may have changed it since the check
        table_row = min(max(_position(args, sequence, token), 0), args.table_rows - 1)
    for head in range(part.heads):
        cos, sin = row_address(args.cos, sequence, head, table_row), row_address(args.sin, sequence, head, table_row)
        if part.rotary and (cos != work.cos_source or sin != work.sin_source):
            _read_tables(args, cos, sin, work)
        x, out = row_address(part.x, sequence, head, token), row_address(part.out, sequence, head, token)
        for offset in range(0, part.x.channels * element.size if args.length > 1 else 0, CACHE_LINE):
            prefetch(x + part.x.token_stride + offset)  # in BNSD there are more streams than the CPU follows
            prefetch(out + part.out.token_stride + offset)
        _read_head(part.x, x, work.row, element)
        if part.norm_weight.address:
            _normalise(args, work.row, work.weights + index * args.pitch, part.x.channels, element)
        _write_head(args, part, out, work, element)


@step
def _read_tables(args: RopeArgs, cos: int, sin: int, work: _Workspace) -> None:
    _read_table(args, args.cos, cos, work.cos)
    _read_table(args, args.sin, sin, work.row)
    row, half, interleaved = work.row, args.half, args.interleaved
    for channel in range(0, 2 * half, LANES):
        sines = _partners(row, channel, half, interleaved) * -1.0 if args.transposed else load(row + channel)
        is_first = _even_lanes() if interleaved else first_lanes(half - channel)
        store(work.sin + channel, select(is_first, sines * -1.0, sines))
    work.cos_source, work.sin_source = cos, sin


@step
def _read_table(args: RopeArgs, table: Strided, address: int, row: Floats) -> None:
    """Read a row of a table, with an entry for each channel."""
    read_row(table, address, table.channels, row)
    if args.half_tables and args.interleaved:
        for channel in range((2 * args.half - 1) & -LANES, -1, -LANES):  # backwards, so that it can spread in place
            store(row + channel, _each_twice(load(row + channel // 2)))
    elif args.half_tables:
        read_row(table, address, table.channels, row + args.half)


@step
def _read_head(x: Strided, address: int, row: Floats, element: Element) -> None:
    source, channels = (address, x.channel_stride), x.channels
    whole = channels & -LANES if x.channel_stride == element.size else 0
    for channel in range(0, whole, LANES):
        store(row + channel, get(source, channel, channels, element, _IN_ORDER, WHOLE))
    for channel in range(whole, channels, LANES):
        store(row + channel, get(source, channel, channels, element, _IN_ORDER, PIECEMEAL))


@step
def _normalise(args: RopeArgs, row: Floats, weight: Floats, channels: int, element: Element) -> None:
    squares = splat(0.0)
    for channel in range(0, channels, LANES):
        squares = fma(load(row + channel), load(row + channel), squares)
    rstd = splat(1 / math.sqrt(lane_sum(squares) / channels + args.eps))
    for channel in range(0, channels, LANES):
        n = load(row + channel) * rstd
        n = rounded_keeping_nan(n, element) if args.round_first else n
        y = n * (load(weight + channel) + args.weight_offset)
        store(row + channel, rounded_keeping_nan(y, element))


@step
def _write_head(args: RopeArgs, part: _HeadsRecord, address: int, work: _Workspace, element: Element) -> None:
    target, channels, rotary = (address, part.out.channel_stride), part.out.channels, part.rotary
    row, cos, sin, interleaved = work.row, work.cos, work.sin, args.interleaved
    whole = channels & -LANES if part.out.channel_stride == element.size else 0
    for channel in range(0, whole, LANES):
        y = _rotated(row, cos, sin, channel, rotary, interleaved)
        put(target, channel, channels, y, element, _IN_ORDER, WHOLE)
    for channel in range(whole, channels, LANES):
        y = _rotated(row, cos, sin, channel, rotary, interleaved)
        put(target, channel, channels, y, element, _IN_ORDER, PIECEMEAL)


@step
def _rotated(row: Floats, cos: Floats, sin: Floats, channel: int, rotary: int, interleaved: int) -> Vector:
    x = load(row + channel)
    if channel >= rotary:
        return x
    y = fma(x, load(cos + channel), _partners(row, channel, rotary >> 1, interleaved) * load(sin + channel))
    return y if channel + LANES <= rotary else select(first_lanes(rotary - channel), y, x)


@step
def _partners(row: Floats, channel: int, half: int, interleaved: int) -> Vector:
    """Return the other member of each channel's pair."""
    if interleaved:
        return _neighbours(load(row + channel))
    if channel + LANES <= half:
        return load(row + (channel + half))
    if channel >= half:
        return load(row + (channel - half))
    return select(first_lanes(half - channel), load(row + (channel + half)), load(row + (channel - half)))


@instruction
def _neighbours(x: Vector) -> Vector:
    return x.shuffled(lane ^ 1 for lane in range(LANES))


@instruction
def _each_twice(x: Vector) -> Vector:
    return x.shuffled(lane // 2 for lane in range(LANES))


@instruction
def _even_lanes() -> Vector:
    return first_lanes(1).shuffled(lane % 2 for lane in range(LANES))
