"""Describes an attention problem to the kernel once, and then plans and runs each call of it."""

import ctypes

from attnkit.backends.cpu.attention import quantisation
from attnkit.backends.cpu.attention.block_map import describe_block_map
from attnkit.backends.cpu.attention.decode import add_rotary_scores, decode
from attnkit.backends.cpu.attention.dense_masks import MaskSummary
from attnkit.backends.cpu.attention.dropout import describe_dropout, drop_probs
from attnkit.backends.cpu.attention.int8_prefill import describe_int8, int8_prefill, load_int8_stages, uses_int8_prefill
from attnkit.backends.cpu.attention.prefill import prefill
from attnkit.backends.cpu.attention.quantised_decode import microkernels_for, quantised_decode
from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace, SegmentRecord
from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS
from attnkit.backends.cpu.attention.score_options import describe_scores
from attnkit.backends.cpu.attention.softmax import PartialResult
from attnkit.backends.cpu.attention.worker import carried_bytes, carry_prefix, run_work_tiles
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.panels import Packing, RowBindings, pack_rows, unpack_rows
from attnkit.backends.cpu.planner import PlanTables, describe_plan, planners, tune
from attnkit.backends.cpu.planner.blocks import BLOCK_ROWS, LARGE_HEAD, MAX_BLOCK_ROWS, MAX_DECODE_ROWS, SMALL_HEAD
from attnkit.backends.cpu.planner.key_lists import attach_lists
from attnkit.backends.cpu.planner.records import KernelKind
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.lengths import checked_spans_by_head
from attnkit.problem.recipe import HEADER, Sizes, checked_tuning
from attnkit.problem.view import Element, Operands
from attnkit.runtime import replay, threads
from attnkit.runtime.kernel import load, load_together
from attnkit.runtime.language import Variant
from attnkit.runtime.record import pointer_to
from attnkit.runtime.threads import Buffers
from attnkit.runtime.torch_internals import tensor_abi

_Header = ctypes.c_int64 * HEADER
_TALL_BLOCKS_EACH = 8  # for each thread. Fewer could not be shared evenly


class AttentionLauncher:
    """Holds an `AttentionArgs` record that is filled in but for what changes between calls."""

    def __init__(self, problem: AttentionProblem, isa: Isa) -> None:
        self._problem, self._isa, self.bindings = problem, isa, RowBindings(isa)
        self._args, self._stage = AttentionArgs(), self.bindings.stage
        self._plan = self._args.plan
        self._args_address, self._plan_address = ctypes.addressof(self._args), ctypes.addressof(self._plan)
        storage = problem.storage
        widened = storage.k.element is Element.INT8 and not problem.integers  # an int8 cache, for float queries
        self._multiplied = Element.FLOAT32 if widened else storage.k.element
        self._packed = isa.prefill(self._multiplied).dot.element
        describe_plan(self._plan, problem, self.bindings)
        self._plan.decode_rows = isa.decode_rows
        self._load_ahead()
        self._describe_operands()
        self._describe_scores()
        self._summary = MaskSummary(problem, self._plan, self.bindings) if MaskSummary.suits(problem) else None
        self._choose_layout()
        self._describe_segments()
        self._carried_bytes = carried_bytes(problem) if storage.prefixes else 0
        queries = storage.queries
        self._tables = PlanTables(self._plan, queries.capacity * (1 if queries.starts else problem.batch))
        self._planners = [load(planner.step, planner.target) for planner in planners(problem)]
        self._worker = load(run_work_tiles, isa)
        self._kernels = 0
        self._recipe, self._sizes = problem.schedule.recipe, Sizes.of(problem)
        self._may_be_tall = self._suits_tall_blocks()

    def run(self, operands: Operands, buffers: Buffers) -> None:
        args, plan, team = self._args, self._plan, threads.available()
        self.bindings.bind(operands)
        if self._carried_bytes:
            args.carried = pointer_to(buffers.of_call["carried"].reserve(self._carried_bytes))
        if plan.lists.heads:
            attach_lists(plan, buffers.of_call["lists"])
        args.workspaces = buffers.of_workers["attention"].reserve(team * AttentionWorkspace.size)
        if self._summary:
            self._summary.attach(buffers, team)
        if self._may_be_tall:
            is_long = self._tables.rows >= _TALL_BLOCKS_EACH * team * MAX_BLOCK_ROWS
            plan.block_rows = MAX_BLOCK_ROWS if is_long else BLOCK_ROWS
        for planner in self._planners:
            plan.workers = team
            if self._recipe:
                tune(plan, checked_tuning(self._recipe.name, _Header.from_address(plan.recipe.address)[:], self._sizes))
            self._tables.attach(plan, buffers.of_call["tables"])
            planner.run(self._plan_address)
            if not plan.valid:
                checked_spans_by_head(self._problem, operands)  # it raises the error for the rule that is broken
                raise RuntimeError("the lengths, the block table or the key indices changed during the call")
            if plan.kernels & ~self._kernels:
                self._load_kernels(plan.kernels)
            if plan.partials:
                args.partial_bytes = PartialResult.size_for(plan.partial_rows, args.v.channels)
                args.partials = buffers.of_workers["partials"].reserve(plan.partials * args.partial_bytes)
            threads.launch(self._worker, self._args_address, team if plan.workers > 1 else 1)

    def script(self, team: int) -> list[replay.Action]:
        plan, (planner, *further) = self._plan, self._planners
        if further or self._recipe:
            return []
        return [
            replay.assign(plan, "workers", team),
            replay.launch(planner, plan),
            *replay.expect(plan, "valid", "kernels", "workers", "partials", "partial_rows"),
            replay.launch(self._worker, self._args, team if plan.workers > 1 else 1),
        ]

    def _suits_tall_blocks(self) -> bool:
        """Tell whether long calls may get them. A block map would hide less from one, and a plan has its own blocks."""
        is_small = max(self._sizes.head_dim, self._sizes.head_dim_v) <= SMALL_HEAD
        is_fixed = self._summary or self._problem.visibility.block_map or self._recipe or self._plan.batch_invariant
        return self._isa.tall_blocks and is_small and not is_fixed

    def _load_ahead(self) -> None:
        """Load together the kernels that every call needs, as they then compile faster."""
        storage, isa = self._problem.storage, self._isa
        rows = (1 if self._plan.lists.heads else storage.queries.capacity) * self._plan.group
        surely_prefill = rows > MAX_DECODE_ROWS and not (storage.queries.starts or storage.queries.lengths)
        known = [self._prefill_variant()] if surely_prefill else []
        small = (
            Variant(pack_rows, isa, (Packing(storage.q.element),)),
            Variant(unpack_rows, isa, (storage.out.element,)),
        )
        player = [replay.PLAYER] if tensor_abi else []
        load_together(*known, *planners(self._problem), Variant(run_work_tiles, isa), *small, *player)

    def _prefill_variant(self) -> Variant:
        isa = self._isa
        if uses_int8_prefill(self._problem):
            return Variant(int8_prefill, isa, (isa.int8_prefill(bool(self._problem.storage.q_scales)),))
        return Variant(prefill, isa, (isa.prefill(self._multiplied),))

    def _load_kernels(self, kernels: int) -> None:
        """Load the prefill or the decode kernel only once a plan needs it: each takes seconds to compile."""
        args, isa, storage = self._args, self._isa, self._problem.storage
        if kernels & KernelKind.PREFILL:
            kernel, _, constants = self._prefill_variant()
            args.prefill = self._stage(kernel, *constants)
            if kernel is int8_prefill:
                load_int8_stages(args.int8, isa, self.bindings)
        if kernels & KernelKind.DECODE and (micro := microkernels_for(self._problem, args, isa)):
            args.decode = self._stage(quantised_decode, micro)
        elif kernels & KernelKind.DECODE:
            args.decode = self._stage(decode, isa.decode(storage.k.element if args.k.in_place else self._packed))
            if storage.k_rope:
                args.decode_rotary = self._stage(add_rotary_scores, isa.decode(self._packed))
        self._kernels |= kernels

    def _describe_operands(self) -> None:
        args, storage = self._args, self._problem.storage
        for name in ("q", "k", "v", "q_rope", "k_rope"):
            self.bindings.reads(getattr(args, name), getattr(storage, name))
        if self._packed is not Element.FLOAT32:
            pack = self._stage(pack_rows, Packing(storage.k.element, self._packed))
            args.k.stage = args.v.stage = args.k_rope.stage = pack
        for name in ("q_scales", "k_scales", "v_scales"):
            if scales := getattr(storage, name):
                record = getattr(args, name)
                record.varies, record.token_bits = scales.varies, scales.tokens_per_scale.bit_length() - 1
                self.bindings.reads(record.scale, scales.scale)
                self.bindings.reads(record.offset, scales.offset)
        if storage.k_scales and storage.v_scales:
            for name, stage in quantisation.stages_for(storage.k_scales, storage.v_scales).items():
                setattr(args.dequantise, name, self._stage(stage))
        if uses_int8_prefill(self._problem):
            describe_int8(args.int8, self._problem, self._isa, self.bindings)
        self.bindings.describe(args.lse, storage.lse)
        self.bindings.writes(args.out, storage.out)
        if storage.prefixes:
            args.cascade = self._stage(carry_prefix)

    def _describe_scores(self) -> None:
        args, scores, integers = self._args, self._problem.scores, self._problem.integers
        args.scale = scores.scale
        self.bindings.describe(args.sinks, scores.sinks)
        describe_scores(args.scores, self._problem, self.bindings)
        describe_block_map(self._plan.block_map, self._problem.visibility.block_map, self.bindings)
        describe_dropout(args.dropout, self._problem.dropout, drop_probs, self.bindings)
        if integers and integers.prob_steps:
            args.dequantise.probs = self._stage(quantisation.round_probs)

    def _choose_layout(self) -> None:
        """Choose the size of a key block, and whether the decode kernel may read k and v where they lie."""
        args, storage = self._args, self._problem.storage
        k, v = storage.k, storage.v
        in_int8 = uses_int8_prefill(self._problem)
        widens = self._packed is Element.FLOAT32 or in_int8
        large = widens and storage.key_channels + v.channels > LARGE_HEAD
        args.block_keys = MAX_BLOCK_KEYS // (2 if large else 1)  # to stay in L2
        if in_int8:
            args.block_keys = min(args.block_keys, self._isa.int8_prefill(bool(storage.q_scales)).span)
        # A list's k and v have no tokens, and stand for all its segments.
        segments = storage.segments if storage.listed else ((k, v), *storage.segments)
        unscaled = not args.dequantise.groups
        args.values_follow_keys = (
            unscaled and v.channels <= k.channels and all(x.strides == y.strides for x, y in segments)
        )
        args.k.in_place = args.v.in_place = unscaled and all(
            x.strides.channel == 1 and x.channels >= LANES for segment in segments for x in segment
        )

    def _describe_segments(self) -> None:
        args, segments = self._args, self._problem.storage.segments
        self._segments = (SegmentRecord * len(segments))()
        for record, segment in zip(self._segments, segments, strict=True):
            for strided, view, like in zip((record.k, record.v), segment, (args.k, args.v), strict=True):
                self.bindings.describe(strided, view)
                strided.stage, strided.in_place = like.stage, like.in_place
        args.segments = pointer_to(ctypes.addressof(self._segments))
