"""From a block's partial result to its rows of `out` and `lse`, and the rows that no block has."""

from attnkit.backends.cpu.attention.records import MAX_ROWS, Call, PartialResult, Workspace
from attnkit.backends.cpu.attention.rows import locate_rows
from attnkit.backends.cpu.attention.softmax import EMPTY_LSE, absorb, logsumexp
from attnkit.backends.cpu.attention.weights import worth_of_sums
from attnkit.backends.cpu.panels import clear_rows, divide_rows, pitch_of
from attnkit.backends.cpu.planner.blocks import has_blocks, row_count
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, select, splat
from attnkit.runtime.instructions import floats_at, invoke
from attnkit.runtime.language import step
from attnkit.runtime.strided import row_address


@step
def finish(call: Call, block: Block, work: Workspace, state: PartialResult) -> None:
    rows, divisors = row_count(block), work.factors
    pitch = pitch_of(rows)
    for row in range(0, rows, LANES):
        seen = divisor = load(state.row_sum + row)
        if call.sinks.address:
            for lane in range(row, row + LANES):
                divisors[lane] = floats_at(row_address(call.sinks, 0, work.rows.head[lane], 0))[0]
            own, _ = absorb(state, row, load(divisors + row), splat(1.0))
            divisor = load(state.row_sum + row) / own
        store(divisors + row, select(seen <= 0.0, 0.0, divisor))
    if call.options.value_scales.address:
        for row in range(rows):
            divisors[row] /= worth_of_sums(call.options, work.rows.head[row]) if divisors[row] != 0 else 1

    divide_rows(state.acc, pitch, rows, call.out.channels, divisors)
    locate_rows(call, call.out, work.rows, rows, work.addresses)
    invoke(call.out.stage, call.out, work.addresses, rows, state.acc, pitch)

    if call.lse.address:
        locate_rows(call, call.lse, work.rows, rows, work.addresses)
        for row in range(rows):
            floats_at(work.addresses[row])[0] = logsumexp(state, row)


@step
def write_padding(call: Call, sequence: int, work: Workspace) -> None:
    """The rows past a sequence's length, or all of them if it has no keys."""
    queries = call.job.sequences[sequence].queries
    token = queries.start + (queries.length if has_blocks(call.job, call.job.sequences[sequence]) else 0)
    while token < queries.start + queries.capacity:
        count = min(queries.start + queries.capacity - token, MAX_ROWS)
        clear_rows(work.queries, 0, count, LANES)
        for head in range(call.job.kv_heads * call.job.group):
            for row in range(count):
                work.addresses[row] = row_address(call.out, sequence, head, token + row)
                if call.lse.address:
                    floats_at(row_address(call.lse, sequence, head, token + row))[0] = EMPTY_LSE
            invoke(call.out.stage, call.out, work.addresses, count, work.queries, 0)
        token += count
