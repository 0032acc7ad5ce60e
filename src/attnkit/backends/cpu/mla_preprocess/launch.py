"""Runs each call of an MLA preprocessing, a batch of tokens at a time."""

import ctypes

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.mla_preprocess.describe import Describer, padded, pitch_for
from attnkit.backends.cpu.mla_preprocess.records import Call, Phase, Workspace
from attnkit.backends.cpu.mla_preprocess.worker import run_phase
from attnkit.problem.mla_preprocess import MlaPreprocessProblem, check_contents
from attnkit.problem.view import Element, Operands
from attnkit.runtime import threads
from attnkit.runtime.kernel import load
from attnkit.runtime.record import CACHE_LINE, Record, pointer_to
from attnkit.runtime.threads import Buffers, Scratch

_MOST_BATCH_TOKENS = 96  # it bounds the scratch memory. Each batch reads the weights again, behind its arithmetic
_LEAST_SHARED_TOKENS, _LEAST_SHARED_PRODUCTS = 4, 1 << 18  # waking the team costs more than it saves below these
_FLOAT = Element.FLOAT32.size

_Buffer = tuple[Record, str, int]
"""A record, its field that points at the buffer, and the buffer's bytes."""


class MlaPreprocess:
    """A `Call` record, filled in but for what changes between calls."""

    def __init__(self, problem: MlaPreprocessProblem, isa: Isa) -> None:
        self._problem, self._call = problem, Call()
        self._bindings, self._kernel = Describer(self._call, problem, isa).bindings, load(run_phase, isa)
        batches = -(-problem.tokens // _MOST_BATCH_TOKENS)
        self._batch = padded(-(-problem.tokens // batches), self._call.tile_tokens)
        self._blocks, self._heads = -(-problem.down.rows // self._call.down.block_rows), problem.q_nope.shape.head
        self._most_tickets = max(self._batch, self._blocks, self._heads)
        weights = sum(linear.rows * linear.weight.channels for linear in (problem.down, problem.up))
        self._shared = problem.tokens * weights >= _LEAST_SHARED_PRODUCTS
        self._team = self._address = 0

    def run(self, operands: Operands, buffers: Buffers) -> None:
        call, team = self._call, threads.available() if self._shared else 1
        self._bindings.bind(operands)
        check_contents(self._problem, operands)
        self._find_memory(team, buffers.of_workers["mla"])
        for call.first_token in range(0, self._problem.tokens, self._batch):
            call.tokens = tokens = min(self._batch, self._problem.tokens - call.first_token)
            for_tokens = team if tokens >= _LEAST_SHARED_TOKENS else 1
            self._run(Phase.INPUTS, tokens, for_tokens)
            self._run(Phase.DOWN, self._blocks, team)
            self._run(Phase.LATENTS, tokens, for_tokens)
            self._run(Phase.HEADS, self._heads, team)

    def _run(self, phase: Phase, tickets: int, workers: int) -> None:
        call = self._call
        call.phase, call.tickets, call.workers, call.workers_arrived[0] = phase, tickets, workers, 0
        ctypes.memset(call.claims, 0, tickets * Element.INT64.size)  # type: ignore[arg-type]
        threads.launch(self._kernel, ctypes.addressof(call), workers)

    def _find_memory(self, team: int, scratch: Scratch) -> None:
        """The buffers are cut from the scratch memory again only if that has moved, or the team has changed."""
        if team != self._team:
            self._team, self._address, self._workspaces = team, 0, (Workspace * team)()
            self._call.workspaces = pointer_to(ctypes.addressof(self._workspaces))
            self._buffers = [(record, field, padded(size, CACHE_LINE)) for record, field, size in self._needed()]
            self._size = sum(size for *_, size in self._buffers)
        if (address := scratch.reserve(self._size)) != self._address:
            self._address = address
            for record, field, size in self._buffers:
                setattr(record, field, address)
                address += size

    def _needed(self) -> list[_Buffer]:
        call, linears = self._call, (self._call.down, self._call.up)
        tokens = self._batch + call.tile_tokens  # for the token of ones, and the rest of its tile
        buffers: list[_Buffer] = [
            (call, "claims", self._most_tickets * Element.INT64.size),
            (call, "projected", tokens * call.projected_pitch * _FLOAT),
            (call, "angles", 2 * tokens * call.angle_pitch * _FLOAT),
        ]
        for linear in linears:
            buffers += [(linear, "inputs", tokens * linear.input_stride)]
            buffers += [(linear, field, tokens * _FLOAT) for field in ("token_scales", "token_offsets")]
        widest = max(pitch_for(call.x.channels), call.projected_pitch, call.sum_pitch)
        blocks = [(linear.weight, linear.block_rows) for linear in linears] + [(call.absorbed, call.absorbed.rows)]
        copied = max(0 if matrix.view.in_place else rows * matrix.padded_bytes for matrix, rows in blocks)
        for work in self._workspaces:
            buffers += [(work, field, widest * _FLOAT) for field in ("row", "weights", "biases")]
            buffers += [(work, "sums", tokens * call.sum_pitch * _FLOAT), (work, "copied_rows", copied)]
            buffers += [(work, "q_nope", call.tile_tokens * call.q_nope_pitch * _FLOAT)]
        return buffers
