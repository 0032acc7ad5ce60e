"""Describes an indexer's problem to the kernels, and runs its calls. Each thread does this:

for each block of queries:
    for each KV split of its keys that no other thread has taken:
        score_keys(...)
    for each query:                         by the thread that finishes the last split
        list_best(...)
"""

import ctypes

from attnkit.backends.cpu.indexer.blocks import plan_blocks
from attnkit.backends.cpu.indexer.records import MAX_BLOCK_QUERIES, IndexerArgs, IndexerWorkspace, QueryBlock
from attnkit.backends.cpu.indexer.scoring import score_keys
from attnkit.backends.cpu.indexer.selection import list_best, most_entries, write_indices, write_scores
from attnkit.backends.cpu.indexer.sorting import LARGEST_BLOCK
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.panels import SQUARE, Packing, RowBindings, pack_rows
from attnkit.backends.cpu.planner import describe_plan
from attnkit.backends.cpu.planner.records import SequenceRecord
from attnkit.backends.cpu.planner.sequences import visible_keys
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.indexer import IndexerProblem
from attnkit.problem.lengths import checked_spans
from attnkit.problem.view import Element, Operands, View
from attnkit.runtime import threads
from attnkit.runtime.instructions import (
    address_of,
    fetch_add,
    floats_at,
    flush_denormals,
    invoke,
    pointer,
    record_at,
    set_float_mode,
)
from attnkit.runtime.kernel import load, load_together
from attnkit.runtime.language import Target, Variant, constant, step
from attnkit.runtime.record import CACHE_LINE, Floats, pointer_to
from attnkit.runtime.strided import row_address
from attnkit.runtime.threads import Buffers

_BLOCK_FLOATS = 64 << 10
"""A block's packed queries stay in L2 while the keys go by."""
_FLOAT, _ENTRY = Element.FLOAT32.size, Element.INT64.size
_INT32, _INT64 = constant(Element.INT32), constant(Element.INT64)


class IndexerLauncher:
    """Holds an `IndexerArgs` record that is filled in but for what changes between calls."""

    def __init__(self, problem: IndexerProblem, isa: Isa) -> None:
        self._problem, self._args, self._bindings = problem, IndexerArgs(), RowBindings(isa)
        args, bindings, storage = self._args, self._bindings, problem.products.storage
        micro = isa.prefill(storage.q.element)
        load_together(Variant(score_keys, isa, (micro,)), Variant(plan_blocks, Target()), Variant(run_blocks, isa))
        self._planner, self._worker = load(plan_blocks, Target()), load(run_blocks, isa)
        args.score_keys = bindings.stage(score_keys, micro)

        describe_plan(args.plan, problem.products, bindings)
        bindings.describe(args.q, storage.q)
        args.q.stage = bindings.stage(pack_rows, Packing(storage.q.element, micro.dot.element))
        bindings.describe(args.k, storage.k)
        if micro.dot.depth == 2 and _lies_in_pairs(storage.k):  # copied as they are, they need no conversion
            args.k.element, args.k.channels = Element.FLOAT32, storage.k.channels // 2
            args.k.item_size = args.k.channel_stride = _FLOAT
        args.k.stage = bindings.stage(pack_rows, Packing(Element(args.k.element)))
        bindings.reads(args.weights, _heads_as_channels(problem.weights))
        bindings.describe(args.indices, problem.indices)
        bindings.describe(args.scores, problem.scores)

        args.heads = storage.q.shape.head
        args.group_queries, args.query_groups = max(LANES // args.heads, 1), -(-args.heads // LANES)
        args.group_floats = -(-storage.q.channels // (LANES * micro.dot.depth)) * SQUARE
        lots = max(_BLOCK_FLOATS // (args.query_groups * args.group_floats), 1)
        lots = min(lots, MAX_BLOCK_QUERIES // args.group_queries)
        args.block_queries = lots * args.group_queries
        args.lines_at = IndexerWorkspace.size
        args.weights_at = args.lines_at + lots * args.query_groups * args.group_floats * _FLOAT
        args.scores_at = args.weights_at + args.block_queries * args.query_groups * LANES * _FLOAT
        self._blocks_at = problem.products.batch * SequenceRecord.size
        self._table_bytes = self._blocks_at + storage.q.shape.outer * storage.q.shape.token * QueryBlock.size

    def run(self, operands: Operands, buffers: Buffers) -> None:
        args, plan, team = self._args, self._args.plan, threads.available()
        self._bindings.bind(operands)
        tables = buffers.of_call["tables"].reserve(self._table_bytes)
        plan.sequences, args.blocks, plan.workers = pointer_to(tables), pointer_to(tables + self._blocks_at), team
        self._planner.run(ctypes.addressof(args))
        if not plan.valid:
            checked_spans(self._problem.products, operands)  # it raises the error for the rule that is broken
            raise RuntimeError("the lengths or the block table changed during the call")

        entries = min(most_entries(self._problem.topk), args.most_keys) + LARGEST_BLOCK
        args.entries_at = args.scores_at + args.own_scores * _FLOAT
        args.workspace_bytes = args.entries_at + -(-entries * _ENTRY // CACHE_LINE) * CACHE_LINE
        shared_at = plan.workers * args.workspace_bytes
        args.workspaces = buffers.of_workers["indexer"].reserve(shared_at + args.shared_score_count * _FLOAT)
        args.shared_scores = pointer_to(args.workspaces + shared_at)
        threads.launch(self._worker, ctypes.addressof(args), plan.workers)


def _lies_in_pairs(view: View) -> bool:
    return view.strides.channel == 1 and view.shape.group == 1 and view.channels % 2 == 0


def _heads_as_channels(view: View) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(
        shape=shape._replace(head=1, channel=shape.head), strides=strides._replace(head=0, channel=strides.head)
    )


@step
def run_blocks(args: IndexerArgs) -> None:
    mode = flush_denormals()
    work = record_at(args.workspaces + fetch_add(args.plan.workers_arrived, 1) * args.workspace_bytes, IndexerWorkspace)
    for index in range(args.block_count - 1, -1, -1):  # under a causal mask, the longest first
        block = args.blocks[index]
        while block.claims[0] < block.splits:
            split = fetch_add(block.claims, 1)
            if split < block.splits:
                _run_split(args, block, split, work)
    set_float_mode(mode)


@step
def _run_split(args: IndexerArgs, block: QueryBlock, split: int, work: IndexerWorkspace) -> None:
    _find_visible_keys(args, block, work)
    scores = (
        args.shared_scores + block.first_score if block.splits > 1 else floats_at(address_of(work) + args.scores_at)
    )
    start = block.key_start + split * block.split_keys
    if start < block.key_stop:
        invoke(args.score_keys, args, block, start, min(start + block.split_keys, block.key_stop), work, scores)
    if fetch_add(block.splits_done, 1) + 1 == block.splits:
        for query in range(block.queries):
            _list_keys(args, block, query, scores + query * block.pitch, work)


@step
def _find_visible_keys(args: IndexerArgs, block: QueryBlock, work: IndexerWorkspace) -> None:
    """They stay within the block's keys, for which there is room, even if `key_ranges` changed since the plan."""
    for query in range(block.queries):
        first, end = 0, 0
        if query < block.in_use:
            first, end = visible_keys(args.plan, args.plan.sequences[block.sequence], block.position + query)
            first, end = max(first, block.key_start), min(end, block.key_stop)
        work.first_key[query], work.end_key[query] = (first, end) if first < end else (0, 0)


@step
def _list_keys(args: IndexerArgs, block: QueryBlock, query: int, row: Floats, work: IndexerWorkspace) -> None:
    first, keys, topk = work.first_key[query], work.end_key[query] - work.first_key[query], args.indices.channels
    entries = pointer(address_of(work) + args.entries_at, _INT64)
    count = list_best(row + (first - block.key_start), first, keys, topk, entries) if keys else 0
    token = args.plan.sequences[block.sequence].queries.start + block.position + query
    write_indices(entries, count, topk, pointer(row_address(args.indices, block.sequence, 0, token), _INT32))
    if args.scores.address:
        write_scores(entries, count, topk, pointer(row_address(args.scores, block.sequence, 0, token), _INT32))
