"""What each thread does: its own pieces of the plan, and then any that others have not begun."""

from attnkit.backends.cpu.attention.finish import finish, write_padding
from attnkit.backends.cpu.attention.records import Call, Partial, Workspace
from attnkit.backends.cpu.attention.rows import describe_rows, is_shared, row_count
from attnkit.backends.cpu.attention.softmax import merge
from attnkit.planner.records import Engine, Piece
from attnkit.runtime.float_mode import flush_denormals, set_float_mode
from attnkit.runtime.instructions import fetch_add, invoke, record_at
from attnkit.runtime.language import step


@step
def run_pieces(call: Call) -> None:
    mode, job = flush_denormals(), call.job
    worker = fetch_add(job.workers_arrived, 1)
    work = record_at(call.workspaces + worker * Workspace.size, Workspace)
    for turn in range(2 * job.piece_count):
        # The second round goes backwards, away from where the owners are. It also stands in for absent threads.
        stealing = turn >= job.piece_count
        piece = job.pieces[2 * job.piece_count - 1 - turn if stealing else turn]
        if (stealing or piece.worker == worker) and piece.claims[0] == 0 and fetch_add(piece.claims, 1) == 0:
            _run_piece(call, piece, work)
    sequence = fetch_add(job.sequences_padded, 1)
    while sequence < job.batch:
        write_padding(call, sequence, work)
        sequence = fetch_add(job.sequences_padded, 1)
    set_float_mode(mode)


@step
def _run_piece(call: Call, piece: Piece, work: Workspace) -> None:
    """Parts are merged from left to right whoever did them, so timing never changes a result."""
    block = call.job.blocks[piece.block]
    engine = call.wide if block.engine == Engine.WIDE else call.narrow
    rows, result = row_count(block), work.result
    describe_rows(call, block, work.rows)
    if call.options.describe:
        invoke(call.options.describe, call, block, work)
    start, parts = piece.key_start, 0
    while start < piece.key_stop or parts == 0:
        stop = min(start + block.part_keys, piece.key_stop)
        state = work.part if parts else result
        if block.slots:
            state = _slot(call, piece.slot + parts)
        invoke(engine, call, block, start, stop, work, state)
        if call.dequantise.sums:
            invoke(call.dequantise.sums, call, block, work, state)
        if parts and not block.slots:
            merge(result, state, rows, call.v.channels, work.factors)
        start, parts = stop, parts + 1
    if block.slots:
        if fetch_add(block.filled_slots, parts) + parts < block.slots:
            return
        result = _slot(call, block.first_slot)
        for slot in range(block.first_slot + 1, block.first_slot + block.slots):
            merge(result, _slot(call, slot), rows, call.v.channels, work.factors)
    if call.relay:
        invoke(call.relay, call, block, work, result)
    if not is_shared(call, block):
        finish(call, block, work, result)


@step
def _slot(call: Call, index: int) -> Partial:
    return record_at(call.slots + index * call.slot_bytes, Partial)
