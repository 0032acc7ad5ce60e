"""Describes an MLA preprocessing to its kernel once, and then runs each call, a batch of tokens at a time."""

import ctypes

from attnkit.backends.cpu.gemm import describe_gemm, describe_gemm_nn, padded, padded_tokens, pitch_for, workspace_bytes
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.mla_preprocess.kernel import MlaPreprocessArgs, MlaPreprocessWorkspace, Phase, run_phase
from attnkit.backends.cpu.panels import RowBindings
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.mla_preprocess import Activations, MlaPreprocessProblem, check_contents
from attnkit.problem.view import Axes, Element, Operands
from attnkit.runtime import threads
from attnkit.runtime.kernel import load
from attnkit.runtime.record import CACHE_LINE, Record, pointer_to
from attnkit.runtime.threads import Buffers, Scratch

_MOST_BATCH_TOKENS = 96  # it bounds the scratch memory. Each batch reads the weights again, behind its arithmetic
_LEAST_SHARED_TOKENS, _LEAST_SHARED_PRODUCTS = 4, 1 << 18  # waking the team costs more than it saves below these
_FLOAT = Element.FLOAT32.size

_Buffer = tuple[Record, str, int]
"""A record, its field that points at the buffer, and the buffer's bytes."""


class MlaPreprocessLauncher:
    """Holds an `MlaPreprocessArgs` record that is filled in but for what changes between calls."""

    def __init__(self, problem: MlaPreprocessProblem, isa: Isa) -> None:
        self._problem, self._isa, self._args, self._bindings = problem, isa, MlaPreprocessArgs(), RowBindings(isa)
        self._describe_operands()
        self._describe_gemms()
        self._kernel, down = load(run_phase, isa), self._args.down.gemm
        batches = -(-problem.tokens // _MOST_BATCH_TOKENS)
        self._batch = padded(-(-problem.tokens // batches), down.tile_tokens)
        self._blocks, self._heads = -(-down.rows // down.block_rows), problem.q_nope.shape.head
        self._most_tasks = max(self._batch, self._blocks, self._heads)
        weights = sum(linear.rows * linear.weight.channels for linear in (problem.down, problem.up))
        self._shared = problem.tokens * weights >= _LEAST_SHARED_PRODUCTS
        self._team = self._address = 0

    def run(self, operands: Operands, buffers: Buffers) -> None:
        args, team = self._args, threads.available() if self._shared else 1
        self._bindings.bind(operands)
        check_contents(self._problem, operands)
        self._find_memory(team, buffers.of_workers["mla"])
        for args.first_token in range(0, self._problem.tokens, self._batch):
            args.tokens = tokens = min(self._batch, self._problem.tokens - args.first_token)
            for_tokens = team if tokens >= _LEAST_SHARED_TOKENS else 1
            self._run(Phase.INPUTS, tokens, for_tokens)
            self._run(Phase.DOWN, self._blocks, team)
            self._run(Phase.LATENTS, tokens, for_tokens)
            self._run(Phase.HEADS, self._heads, team)

    def _run(self, phase: Phase, tasks: int, workers: int) -> None:
        args = self._args
        args.phase, args.tasks, args.workers, args.workers_arrived[0] = phase, tasks, workers, 0
        ctypes.memset(args.claims, 0, tasks * Element.INT64.size)  # type: ignore[arg-type]
        threads.launch(self._kernel, ctypes.addressof(args), workers)

    def _describe_operands(self) -> None:
        args, problem = self._args, self._problem
        args.activations, args.eps, args.capacity = problem.activations, problem.eps, problem.capacity
        self._bindings.describe(args.slots, problem.slots)
        self._describe_inputs(args, problem, "x", "latent_scale", "q_nope_scale")
        self._describe_inputs(args, problem.rotation, "cos", "sin")
        for name in ("input_norm", "q_norm", "kv_norm"):
            self._describe_inputs(getattr(args, name), getattr(problem, name), "weight", "bias")
        for name in ("latent_cache", "rope_cache", "q_nope", "q_rope", "q_latent"):
            self._bindings.writes(getattr(args, name), getattr(problem, name))

    def _describe_inputs(self, record: Record, owner: object, *names: str) -> None:
        """Describe the owner's tensors of these names, whose rows the kernel reads as float32. Any may be absent."""
        for name in names if owner else ():
            if view := getattr(owner, name):
                if view.element in (Element.INT32, Element.INT64):  # their low words are copied as they are
                    words = view.element.size // _FLOAT
                    view = view._replace(element=Element.FLOAT32, strides=Axes(*(words * x for x in view.strides)))
                self._bindings.reads(getattr(record, name), view)

    def _describe_gemms(self) -> None:
        args, problem = self._args, self._problem
        asymmetric = problem.activations is Activations.PER_TOKEN_ASYMM
        for record, linear in ((args.down, problem.down), (args.up, problem.up)):
            describe_gemm(
                record.gemm, linear.weight, problem.tokens, self._bindings, self._isa, sums_weights=asymmetric
            )
            self._describe_inputs(record, linear, "descale", "bias", "scale", "offset")
        absorbed, down = args.absorbed, args.down.gemm
        describe_gemm_nn(absorbed, problem.absorbed, self._bindings, self._isa, tile_tokens=down.tile_tokens)
        head_rows = absorbed.rows + args.q_rope.channels
        args.packed_at = padded(head_rows, LANES) if absorbed.a_item_size < _FLOAT else 0
        args.acc_pitch = pitch_for(max(down.block_rows, head_rows, args.packed_at + absorbed.rows // 2))
        args.projected_pitch, args.angle_pitch = pitch_for(down.rows), pitch_for(args.q_rope.channels)
        args.q_nope_pitch = pitch_for(args.q_nope.channels)

    def _find_memory(self, team: int, scratch: Scratch) -> None:
        """Cut the buffers from the scratch memory, but only if that has moved or the team has changed."""
        if team != self._team:
            self._team, self._address, self._workspaces = team, 0, (MlaPreprocessWorkspace * team)()
            self._args.workspaces = pointer_to(ctypes.addressof(self._workspaces))
            self._buffers = [(record, field, padded(size, CACHE_LINE)) for record, field, size in self._needed()]
            self._size = sum(size for *_, size in self._buffers)
        if (address := scratch.reserve(self._size)) != self._address:
            self._address = address
            for record, field, size in self._buffers:
                setattr(record, field, address)
                address += size

    def _needed(self) -> list[_Buffer]:
        args = self._args
        tokens = padded_tokens(args.down.gemm, self._batch)
        buffers: list[_Buffer] = [
            (args, "claims", self._most_tasks * Element.INT64.size),
            (args, "projected", tokens * args.projected_pitch * _FLOAT),
            (args, "angles", 2 * tokens * args.angle_pitch * _FLOAT),
        ]
        for linear in (args.down, args.up):
            buffers += [(linear.gemm, "a", tokens * linear.gemm.a_stride)]
            buffers += [(linear, field, tokens * _FLOAT) for field in ("token_scales", "token_offsets")]
        widest = max(pitch_for(args.x.channels), args.projected_pitch, args.acc_pitch)
        for_gemms = max(map(workspace_bytes, (args.down.gemm, args.up.gemm, args.absorbed)))
        for work in self._workspaces:
            buffers += [(work, field, widest * _FLOAT) for field in ("row", "weights", "biases")]
            buffers += [(work, "acc", tokens * args.acc_pitch * _FLOAT), (work, "gemm", for_gemms)]
            buffers += [(work, "q_nope", args.absorbed.tile_tokens * args.q_nope_pitch * _FLOAT)]
        return buffers
