"""Describes linear layers to their kernel once, cuts the tasks, and runs each call, a batch of tokens at a time."""

import ctypes

from attnkit.backends.cpu import gemm
from attnkit.backends.cpu.gemm import Method, padded
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.linear.kernel import COUNTERS, TRANSPOSED_TOKENS, LayerRecord, LinearArgs, run_linear
from attnkit.backends.cpu.panels import RowBindings
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.linear import LinearProblem
from attnkit.problem.view import Element, Operands
from attnkit.runtime import replay, threads
from attnkit.runtime.kernel import load
from attnkit.runtime.record import CACHE_LINE, pointer_to
from attnkit.runtime.threads import Buffers

_BATCH_BYTES = 4 << 20  # of packed activations. It bounds the scratch memory
_MOST_RUN_TOKENS, _LEAST_RUN_TOKENS = 576, 48  # each run packs the weights again; a longer one's C would leave L2
_TASKS_EACH = 6
_STREAMED_BLOCK_BYTES, _STREAMED_BLOCK_ROWS = 1 << 20, 1024  # in larger blocks, a slow thread could not be helped
_START_BYTES = 16 << 10  # starting a block's streams takes as long as reading this much
_LEAST_SHARED_WORK = (
    1 << 16
)  # weights, times an eighth of the tokens. Below it, waking the team costs more than it saves
_FLOAT = Element.FLOAT32.size


class LinearLauncher:
    """Holds a `LinearArgs` record that is filled in but for the tensors' addresses."""

    def __init__(self, problem: LinearProblem, isa: Isa) -> None:
        self._problem, self._args, self.bindings = problem, LinearArgs(), RowBindings(isa)
        self._layers, self._address = (LayerRecord * len(problem.layers))(), ctypes.addressof(self._args)
        self._method = gemm.method_for([layer.weight for layer in problem.layers], problem.x, isa)
        self._is_x_transposed = problem.x.strides.channel != 1 and problem.x.channels > 1
        self._describe(isa)
        self._kernel, first = load(run_linear, isa, problem.x.element), self._layers[0].gemm
        if self._is_x_packed_already():
            self._args.reads_x = True
            for record in self._layers:
                record.gemm.a_stride = self._args.x.token_stride
        batches = (
            1 if self._args.reads_x else -(-problem.tokens // max(_BATCH_BYTES // first.a_stride, _MOST_RUN_TOKENS))
        )
        self._batch = -(-problem.tokens // batches)
        weights = sum(layer.outputs for layer in problem.layers) * problem.x.channels
        self._shared = weights * -(-problem.tokens // 8) >= _LEAST_SHARED_WORK
        self._memory = self._size = self._counter_bytes = self._workspaces_at = self._partials_at = 0

    def run(self, operands: Operands, buffers: Buffers) -> None:
        args, team = self._args, threads.available() if self._shared else 1
        self.bindings.bind(operands)
        if team != args.workers:
            self._cut(team)
        if (memory := buffers.of_workers["linear"].reserve(self._size)) != self._memory:
            self._point_at(memory)
        for record in self._layers if args.reads_x else ():
            record.gemm.a = args.x.address
        tokens = self._problem.tokens
        for args.first_token in range(0, tokens, self._batch):
            args.tokens = min(self._batch, tokens - args.first_token)
            ctypes.memset(memory, 0, self._counter_bytes)
            threads.launch(self._kernel, self._address, team)

    def script(self, team: int) -> list[replay.Action]:
        args = self._args
        if self._batch < self._problem.tokens:
            return []
        return [
            *(replay.copy(record.gemm, "a", args.x, "address") for record in self._layers if args.reads_x),
            replay.clear(self._memory, self._counter_bytes),
            replay.launch(self._kernel, args, args.workers),
        ]

    def _describe(self, isa: Isa) -> None:
        args, problem, bindings = self._args, self._problem, self.bindings
        args.layers = pointer_to(ctypes.addressof(self._layers))
        args.activation, args.gated = problem.activation, problem.gated
        bindings.describe(args.x, problem.x)
        bindings.reads(args.columns, gemm.swapped(problem.x) if self._is_x_transposed else None)
        bindings.describe(args.residual, problem.residual)
        for record, layer in zip(self._layers, problem.layers, strict=True):
            by_row = layer.weight.element is Element.INT8
            scales = None if by_row else layer.scale
            gemm.describe_product(record.gemm, self._method, problem.x, layer.weight, scales, bindings, isa)
            bindings.reads(record.row_scales, layer.scale if by_row else None)
            bindings.reads(record.bias, layer.bias)
            bindings.describe(record.out, layer.out)
        if norm := problem.norm:
            bindings.reads(args.norm.weight, norm.weight)
            bindings.reads(args.norm.bias, norm.bias)
            args.norm.eps, args.norm.centred = norm.eps, norm.centred
            args.norm.weight_offset, args.norm.round_first = norm.weight_plus_one, norm.round_first

    def _is_x_packed_already(self) -> bool:
        x, first = self._problem.x, self._layers[0].gemm
        alike = first.a_format == x.element and first.padded_channels == x.channels and not self._is_x_transposed
        return alike and self._method is Method.PACKED and not self._problem.norm

    def _cut(self, team: int) -> None:
        """Choose the tasks for so many threads, and size the scratch memory."""
        args, first = self._args, self._layers[0].gemm
        args.splits = max(first.splits, 1)
        args.block_rows = self._block_rows(team)
        for record, layer in zip(self._layers, self._problem.layers, strict=True):
            record.blocks = -(-layer.outputs // args.block_rows) if layer.out else 0
        args.blocks = sum(record.blocks for record in self._layers)
        runs = max(-(-self._batch // _MOST_RUN_TOKENS), -(-_TASKS_EACH * team // args.blocks) if team > 1 else 1)
        args.run_tokens = padded(max(-(-self._batch // runs), min(self._batch, _LEAST_RUN_TOKENS)), first.tile_tokens)
        args.c_pitch = (padded(args.block_rows, 4 * LANES) + LANES) | LANES
        args.c_floats = args.run_tokens * args.c_pitch
        args.row_pitch = gemm.pitch_for(max(first.padded_channels, args.block_rows))
        args.transposed_floats = TRANSPOSED_TOKENS * args.row_pitch if self._is_x_transposed else 0
        floats = 3 * args.row_pitch + (1 + args.gated) * args.c_floats + args.transposed_floats
        for_gemms = max(gemm.workspace_bytes(record.gemm) for record in self._layers)
        args.workspace_bytes = padded(floats * _FLOAT + for_gemms, CACHE_LINE)
        split_blocks = args.blocks if args.splits > 1 else 0
        self._counter_bytes = (COUNTERS + team + split_blocks) * CACHE_LINE
        self._workspaces_at = self._counter_bytes + (
            0 if args.reads_x else gemm.padded_tokens(first, self._batch) * first.a_stride
        )
        self._partials_at = self._workspaces_at + team * args.workspace_bytes
        self._size = self._partials_at + split_blocks * args.splits * (1 + args.gated) * args.c_floats * _FLOAT
        self._memory, args.workers = 0, team

    def _block_rows(self, team: int) -> int:
        first, outputs = self._layers[0].gemm, [layer.outputs for layer in self._problem.layers if layer.out]
        if self._method is Method.TRANSPOSED:  # memory is read in runs that are as long as a block is wide
            return min(padded(-(-sum(outputs) // -(-team // first.splits)), first.unroll), first.block_rows)
        if not first.streamed:
            return first.block_rows
        size = first.padded_bytes

        def longest_stretch(rows: int) -> int:
            return -(-sum(-(-count // rows) for count in outputs) // team) * (rows * size + _START_BYTES)

        most = min(max(_STREAMED_BLOCK_BYTES // size, LANES), _STREAMED_BLOCK_ROWS, padded(max(outputs), LANES))
        return min(range(LANES, most + 1, LANES), key=longest_stretch)

    def _point_at(self, memory: int) -> None:
        self._args.counters, self._args.workspaces = memory, memory + self._workspaces_at
        self._args.partials = memory + self._partials_at
        for record in self._layers:
            record.gemm.a = memory + self._counter_bytes
        self._memory = memory
