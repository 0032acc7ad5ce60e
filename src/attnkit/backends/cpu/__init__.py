"""The CPU backend: Numba kernels with explicit SIMD."""

from attnkit.backends import Run
from attnkit.backends.cpu.attention.launch import Attention
from attnkit.backends.cpu.isa import select
from attnkit.problem.attention import AttentionProblem


class CpuBackend:
    def __init__(self, isa: str | None) -> None:
        self._isa = select(isa)

    def attention(self, problem: AttentionProblem) -> Run:
        return Attention(problem, self._isa)


load = CpuBackend
