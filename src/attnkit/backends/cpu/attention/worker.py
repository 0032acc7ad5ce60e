"""What each thread does: its own pieces of the plan, and then any shares that others have not begun."""

from attnkit.backends.cpu.attention.finish import finish, write_padding
from attnkit.backends.cpu.attention.records import Call, PartialResult, Workspace
from attnkit.backends.cpu.attention.rows import describe_rows, is_shared
from attnkit.backends.cpu.attention.softmax import merge
from attnkit.backends.cpu.planner.blocks import row_count
from attnkit.backends.cpu.planner.records import Block, Engine, Piece
from attnkit.runtime.instructions import fetch_add, flush_denormals, invoke, record_at, set_float_mode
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
        while (stealing or piece.worker == worker) and piece.claims[0] < piece.shares:
            share = fetch_add(piece.claims, 1)
            if share < piece.shares:
                _run_share(call, piece, share, work)
    sequence = fetch_add(job.sequences_padded, 1)
    while sequence < job.batch:
        write_padding(call, sequence, work)
        sequence = fetch_add(job.sequences_padded, 1)
    set_float_mode(mode)


@step
def _run_share(call: Call, piece: Piece, share: int, work: Workspace) -> None:
    """Parts are merged from left to right whoever did them, so timing never changes a result."""
    block, result = call.job.blocks[piece.block], work.result
    describe_rows(call, block, work.rows)
    if call.options.describe:
        invoke(call.options.describe, call, block, work)
    if block.slots:
        _attend(call, block, piece, piece.key_start + share * block.part_keys, work, _slot(call, piece.slot + share))
        if fetch_add(block.filled_slots, 1) + 1 < block.slots:
            return
        result = _slot(call, block.first_slot)
        for slot in range(block.first_slot + 1, block.first_slot + block.slots):
            merge(result, _slot(call, slot), row_count(block), call.v.channels, work.factors)
    else:
        _attend(call, block, piece, piece.key_start, work, result)
        for start in range(piece.key_start + block.part_keys, piece.key_stop, block.part_keys):
            _attend(call, block, piece, start, work, work.part)
            merge(result, work.part, row_count(block), call.v.channels, work.factors)
    if call.relay:
        invoke(call.relay, call, block, work, result)
    if not is_shared(call, block):
        finish(call, block, work, result)


@step
def _attend(call: Call, block: Block, piece: Piece, start: int, work: Workspace, state: PartialResult) -> None:
    """To the part of a piece's keys that begins at `start`."""
    engine = call.wide if block.engine == Engine.WIDE else call.narrow
    invoke(engine, call, block, start, min(start + block.part_keys, piece.key_stop), work, state)
    if call.dequantise.sums:
        invoke(call.dequantise.sums, call, block, work, state)


@step
def _slot(call: Call, index: int) -> PartialResult:
    return record_at(call.slots + index * call.slot_bytes, PartialResult)
