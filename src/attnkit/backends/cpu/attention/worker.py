"""What each thread does: its own work tiles of the plan, and then any that others have not begun.

for each work tile, a row block by a run of its keys:
    for each KV split of those keys:
        partial = prefill(...) or decode(...)               row_max, row_sum and acc
    result = merge(partials of the row block, in order)     by the thread that finishes the last one
    out = acc / row_sum, lse = row_max + log(row_sum)       the epilogue; a sink joins row_sum first
"""

from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace
from attnkit.backends.cpu.attention.rows import describe_rows, is_prefix, locate_rows
from attnkit.backends.cpu.attention.score_options import of_head
from attnkit.backends.cpu.attention.softmax import (
    EMPTY_LSE,
    HIDDEN,
    PartialResult,
    logsumexp,
    merge,
    merge_statistics,
    reset,
)
from attnkit.backends.cpu.panels import clear_rows, divide_rows, pitch_of
from attnkit.backends.cpu.planner.blocks import MAX_BLOCK_ROWS, has_blocks, row_count
from attnkit.backends.cpu.planner.records import KernelKind, RowBlock, WorkTile
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, select, splat
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.view import Element
from attnkit.runtime import instructions
from attnkit.runtime.instructions import ceil_div, fetch_add, floats_at, invoke, record_at
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import row_address


@step
def run_work_tiles(args: AttentionArgs) -> None:
    mode, plan = instructions.flush_denormals(), args.plan
    worker = fetch_add(plan.workers_arrived, 1)
    work = record_at(args.workspaces + worker * AttentionWorkspace.size, AttentionWorkspace)
    for visit in range(2 * plan.tile_count):
        # The second round goes backwards, away from where the owners are. It also stands in for absent threads.
        stealing = visit >= plan.tile_count
        tile = plan.tiles[2 * plan.tile_count - 1 - visit if stealing else visit]
        while (stealing or tile.worker == worker) and tile.claims[0] < tile.tasks:
            task = fetch_add(tile.claims, 1)
            if task < tile.tasks:
                _run_task(args, tile, task, work)
    sequence = fetch_add(plan.sequences_padded, 1)
    while sequence < plan.batch:
        _write_padding(args, sequence, work)
        sequence = fetch_add(plan.sequences_padded, 1)
    instructions.set_float_mode(mode)


@step
def _run_task(args: AttentionArgs, tile: WorkTile, task: int, work: AttentionWorkspace) -> None:
    """Compute one KV split of a block that threads share, or all those of a block that they do not.

    Splits are merged from left to right whoever computed them, so timing never changes a result.
    """
    block, result = args.plan.blocks[tile.block], work.result
    describe_rows(args.plan, block, work.rows)
    if args.scores.look_up:
        invoke(args.scores.look_up, args.scores, work.scores, args.plan, work.rows, row_count(block))
    if block.partials:
        start = tile.key_start + task * block.split_keys
        _attend(args, block, tile, start, work, _partial(args, tile.first_partial + task))
        if fetch_add(block.partials_done, 1) + 1 < block.partials:
            return
        result = _partial(args, block.first_partial)
        for index in range(block.first_partial + 1, block.first_partial + block.partials):
            merge(result, _partial(args, index), row_count(block), args.v.channels, work.factors)
    else:
        _attend(args, block, tile, tile.key_start, work, result)
        for start in range(tile.key_start + block.split_keys, tile.key_stop, block.split_keys):
            _attend(args, block, tile, start, work, work.split)
            merge(result, work.split, row_count(block), args.v.channels, work.factors)
    if args.cascade:
        invoke(args.cascade, args, block, work, result)
    if not is_prefix(args.plan, block):
        _epilogue(args, block, work, result)


@step
def _attend(
    args: AttentionArgs, block: RowBlock, tile: WorkTile, start: int, work: AttentionWorkspace, state: PartialResult
) -> None:
    """Run the block's kernel over the KV split that begins at `start`."""
    kernel = args.prefill if block.kernel == KernelKind.PREFILL else args.decode
    invoke(kernel, args, block, start, min(start + block.split_keys, tile.key_stop), work, state)
    if args.dequantise.acc:
        invoke(args.dequantise.acc, args, block, work, state)


@step
def _partial(args: AttentionArgs, index: int) -> PartialResult:
    return record_at(args.partials + index * args.partial_bytes, PartialResult)


@step
def _epilogue(args: AttentionArgs, block: RowBlock, work: AttentionWorkspace, state: PartialResult) -> None:
    """Write the block's rows of `out` and `lse`. A row that saw no key gets zeros."""
    rows, divisors = row_count(block), work.factors
    pitch = pitch_of(rows)
    for row in range(0, rows, LANES):
        seen = divisor = load(state.row_sum + row)
        if args.sinks.address:
            for lane in range(row, row + LANES):
                divisors[lane] = floats_at(row_address(args.sinks, 0, work.rows.head[lane], 0))[0]
            own, _ = merge_statistics(state, row, load(divisors + row), splat(1.0))
            divisor = load(state.row_sum + row) / own
        store(divisors + row, select(seen <= 0.0, 0.0, divisor / args.dropout.factor))
    if args.scores.value_scales.address:  # acc is in units of int8 values times int8 probabilities
        for row in range(rows):
            head = work.rows.head[row]
            unit = of_head(args.scores.value_scales, head) * abs(of_head(args.scores.prob_steps, head))
            divisors[row] /= unit if divisors[row] != 0 else 1

    divide_rows(state.acc, pitch, rows, args.out.channels, divisors)
    locate_rows(args.plan, args.out, work.rows, rows, work.addresses)
    invoke(args.out.stage, args.out, work.addresses, rows, state.acc, pitch)

    if args.lse.address:
        locate_rows(args.plan, args.lse, work.rows, rows, work.addresses)
        for row in range(rows):
            lse = floats_at(work.addresses[row])
            if args.lse.channels == 1:
                lse[0] = logsumexp(state, row)
            elif state.row_sum[row] != 0:
                lse[0], lse[1] = state.row_max[row], state.row_sum[row] + state.shortfall[row]
            else:
                _write_empty_lse(args, lse)


@step
def _write_empty_lse(args: AttentionArgs, lse: Floats) -> None:
    if args.lse.channels == 1:
        lse[0] = EMPTY_LSE
    else:
        lse[0], lse[1] = HIDDEN, 0.0


@step
def _write_padding(args: AttentionArgs, sequence: int, work: AttentionWorkspace) -> None:
    """Write the rows that no block has: those past a sequence's length, or all of them if it has no keys."""
    plan = args.plan
    queries = plan.sequences[sequence].queries
    token = queries.start + (queries.length if has_blocks(plan, plan.sequences[sequence]) else 0)
    while token < queries.start + queries.capacity:
        count = min(queries.start + queries.capacity - token, MAX_BLOCK_ROWS)
        clear_rows(work.q, 0, count, LANES)
        for head in range(plan.kv_heads * plan.group):
            for row in range(count):
                work.addresses[row] = row_address(args.out, sequence, head, token + row)
                if args.lse.address:
                    _write_empty_lse(args, floats_at(row_address(args.lse, sequence, head, token + row)))
            invoke(args.out.stage, args.out, work.addresses, count, work.q, 0)
        token += count


# Cascade attention: sequences that share a prefix read it once. A first pass attends to each prefix, with the queries
# of all who share it as the rows (see `planner.blocks`). A second attends to each sequence's own keys.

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
