"""Describes a backward pass to the kernel once, and then plans and runs each call of it."""

import ctypes
from typing import cast

import torch
from torch import Tensor

from attnkit.backends.cpu.attention.backward.records import BLOCK_ROWS, GradientArgs, GradientWorkspace
from attnkit.backends.cpu.attention.backward.worker import run_shares
from attnkit.backends.cpu.attention.block_map import describe_block_map
from attnkit.backends.cpu.attention.dense_masks import MaskSummary
from attnkit.backends.cpu.attention.dropout import describe_dropout, drop_gradients
from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS
from attnkit.backends.cpu.attention.score_options import describe_gradients, describe_score_mod, describe_scores
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.panels import Packing, RowBindings, pack_rows, panel_floats
from attnkit.backends.cpu.planner import describe_plan
from attnkit.backends.cpu.planner.key_lists import attach_lists, read_lists
from attnkit.backends.cpu.planner.records import SequenceRecord
from attnkit.backends.cpu.planner.shares import Cut, plan_shares
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import AttentionGradientProblem, RowOrder
from attnkit.problem.lengths import checked_spans
from attnkit.problem.view import Element, Operands, View
from attnkit.runtime import threads
from attnkit.runtime.kernel import load
from attnkit.runtime.language import Target
from attnkit.runtime.record import pointer_to
from attnkit.runtime.threads import Buffers

_SHARES_EACH = 8  # for a worker, so that one that runs slowly can take fewer
_PARTIAL_BYTES_EACH = 4 << 20  # but no more than keep their partial results within this
_SKEW = 17 * LANES  # floats, which keep P and dP in different cache sets
_FLOAT = Element.FLOAT32.size


class GradientLauncher:
    """Holds a `GradientArgs` record that is filled in but for what changes between calls."""

    def __init__(self, problem: AttentionGradientProblem, isa: Isa) -> None:
        forward, storage = problem.forward, problem.forward.storage
        self._problem, self._bindings = problem, RowBindings(isa)
        self._args = args = GradientArgs()
        self._shares, self._plan, self._address = args.shares, args.shares.plan, ctypes.addressof(args)
        describe_plan(self._plan, forward, self._bindings)
        self._plan.row_order = RowOrder.POSITION_MAJOR  # 16 rows then span few positions, and skip the most keys
        self._packed = isa.dot(storage.k.element).element
        self._describe_operands()
        args.scale = forward.scores.scale
        describe_scores(args.scores, forward, self._bindings)
        describe_block_map(self._plan.block_map, forward.visibility.block_map, self._bindings)
        self._summary = MaskSummary(forward, self._plan, self._bindings) if MaskSummary.suits(forward) else None
        describe_gradients(args.scores, problem, self._bindings)
        self._captured = describe_score_mod(args.scores, problem, self._bindings)
        describe_dropout(args.dropout, forward.dropout, drop_gradients, self._bindings)
        self._bias = problem.dbias and _BiasSums(args, problem.dbias, forward.batch, forward.group)
        self._planner, self._worker = (
            load(plan_shares, Target()),
            load(run_shares, isa, isa.backward(storage.k.element)),
        )
        if self._plan.lists.heads:
            self._plan.lists.read = load(read_lists, Target()).address
        self._laid_out_for = -1

    def run(self, operands: Operands, buffers: Buffers) -> None:
        args, shares, team = self._args, self._shares, threads.available()
        self._bindings.bind(operands)
        if self._summary:
            self._summary.attach(buffers, team)
        if self._plan.lists.heads:
            attach_lists(self._plan, buffers.of_call["lists"])
        most_shares = self._captured.most_shares(team) or (team if team == 1 or self._bias else team * _SHARES_EACH)
        self._make_plan(operands, buffers, most_shares)
        if most_shares > team and shares.partials * args.dkv_bytes > team * _PARTIAL_BYTES_EACH:
            self._plan.block_map.summarise = 0  # the map is made
            self._make_plan(operands, buffers, team)
        team = team if shares.shares > 1 else 1
        args.workspaces = buffers.of_workers["attention"].reserve(team * args.workspace_bytes)
        args.partials = buffers.of_workers["partials"].reserve(shares.partials * args.dkv_bytes)
        sums = self._bias.begin(operands) if self._bias else None
        copies = self._captured.begin(operands, shares.shares)
        threads.launch(self._worker, self._address, team)
        self._captured.finish(operands, copies)
        if self._bias and sums is not None:
            self._bias.finish(operands, sums)

    def _make_plan(self, operands: Operands, buffers: Buffers, most_shares: int) -> None:
        shares, plan = self._shares, self._plan
        costs_at = plan.batch * SequenceRecord.size
        cuts_at = costs_at + plan.batch * plan.kv_heads * Element.INT64.size
        start = buffers.of_call["tables"].reserve(cuts_at + (most_shares + 1) * Cut.size)
        plan.sequences, shares.costs, shares.cuts = map(pointer_to, (start, start + costs_at, start + cuts_at))
        shares.most_shares = most_shares
        self._planner.run(self._address)
        if not plan.valid:
            checked_spans(self._problem.forward, operands)  # it raises the error for the rule that is broken
            raise RuntimeError("the lengths or the key indices changed during the call")
        if shares.longest != self._laid_out_for:
            self._lay_out(shares.longest)

    def _lay_out(self, longest: int) -> None:
        """Size what grows with the keys. Short sequences get short key blocks, which keep their memory together."""
        args = self._args
        args.block_keys = keys = min(MAX_BLOCK_KEYS, (longest // LANES + 1) * LANES)
        blocks, chunk_floats = -(-longest // keys), panel_floats(keys, LANES)
        plane = BLOCK_ROWS * keys + _SKEW
        args.scores.derivative_at = plane if args.scores.keeps_plane else 0
        args.dp_at = plane + args.scores.derivative_at
        args.stash_floats = BLOCK_ROWS + args.dp_at + plane
        dkv_block_bytes, lists = (args.key_chunks + args.value_chunks) * chunk_floats * _FLOAT, self._plan.lists
        args.dkv_bytes = blocks * dkv_block_bytes
        if lists.heads:  # only one list is packed at a time
            blocks = -(-lists.given.channels // keys)
        kv_bytes = blocks * (2 * args.key_chunks + args.value_chunks) * chunk_floats * self._packed.size
        args.dkv_at = GradientWorkspace.size + kv_bytes
        args.stash_at = args.dkv_at + args.dkv_bytes
        args.listed_dkv_at = args.stash_at + blocks * args.stash_floats * _FLOAT
        args.workspace_bytes = args.listed_dkv_at + (blocks * dkv_block_bytes if lists.heads else 0)
        self._laid_out_for = longest

    def _describe_operands(self) -> None:
        args, problem, storage = self._args, self._problem, self._problem.forward.storage
        for name in ("q", "k", "v", "q_rope", "k_rope"):
            self._bindings.reads(getattr(args, name), getattr(storage, name))
            self._bindings.writes(getattr(args, f"d{name}"), getattr(problem, f"d{name}"))
        pack_keys = self._bindings.stage(pack_rows, Packing(storage.k.element, self._packed))
        args.k.stage = args.v.stage = args.k_rope.stage = pack_keys
        self._bindings.reads(args.dout, problem.dout)
        self._bindings.describe(args.sinks, problem.forward.scores.sinks)
        for name in ("dlse", "dsinks", "dslopes"):
            self._bindings.describe(getattr(args, name), getattr(problem, name))
        plain_chunks = -(-args.k.channels // LANES)
        args.key_channels = plain_chunks * LANES + args.k_rope.channels if storage.k_rope else args.k.channels
        args.key_chunks, args.value_chunks = -(-args.key_channels // LANES), -(-args.v.channels // LANES)


class _BiasSums:
    """Where the workers add up the bias's gradient, in parts: a part is what one pair adds to.

    If the bias is broadcast, an entry is a long sum that several shares may add to. It is then kept in float64, and
    each share has a part of its own for the one that it begins in.
    """

    def __init__(self, args: GradientArgs, dbias: View, batch: int, group: int) -> None:
        sequences, heads, rows, _, keys = dbias.shape
        self._name, self._shares, self._options = dbias.name, args.shares, args.scores
        self._shape = (group if heads > 1 else 1, rows, keys)
        parts_per_sequence = heads // self._shape[0]
        self._parts = sequences * parts_per_sequence
        self._shares.heads_first = sequences < batch and parts_per_sequence > 1
        self._options.parts_per_sequence = parts_per_sequence if sequences > 1 else 0
        self._options.parts_per_head = parts_per_sequence > 1
        self._options.bias_parts = self._parts if args.scores.dbias.element == Element.FLOAT64 else 0

    def begin(self, operands: Operands) -> Tensor | None:
        """Point the kernel at the sums, and return them unless they are the gradient itself."""
        if not self._options.bias_parts:
            self._options.dbias.address = operands[self._name].data_ptr()
            return None
        sums = torch.zeros(self._parts + self._shares.shares, *self._shape, dtype=torch.float64, device="cpu")
        self._options.dbias.address = sums.data_ptr()
        return sums

    def finish(self, operands: Operands, sums: Tensor) -> None:
        shares, options = self._shares, self._options
        for share, cut in enumerate((Cut * shares.shares).from_address(cast(int, shares.cuts))):
            sequence, head = divmod(cut.pair, shares.plan.kv_heads)
            if shares.heads_first:
                head, sequence = divmod(cut.pair, shares.plan.batch)
            sums[sequence * options.parts_per_sequence + head * options.parts_per_head] += sums[self._parts + share]
        operands[self._name].view(self._parts, *self._shape).copy_(sums[: self._parts])
