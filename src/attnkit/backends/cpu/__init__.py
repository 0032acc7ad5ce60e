"""The CPU backend: Numba kernels with explicit SIMD."""

from attnkit.backends import Run
from attnkit.backends.cpu.attention.launch import Attention
from attnkit.backends.cpu.isa import select
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.cache_write import CacheWriteProblem
from attnkit.problem.merge import MergeProblem
from attnkit.problem.mla_preprocess import MlaPreprocessProblem
from attnkit.problem.norm import NormGradientProblem, NormProblem
from attnkit.runtime.threads import per_thread


class CpuBackend:
    """Kernels other than attention's are imported on demand, to keep a first call short."""

    def __init__(self, isa: str | None) -> None:
        self._isa = select(isa)

    def attention(self, problem: AttentionProblem) -> Run:
        return per_thread(Attention, problem, self._isa)

    def norm(self, problem: NormProblem) -> Run:
        from attnkit.backends.cpu.norm.launch import Norm

        return per_thread(Norm, problem, self._isa)

    def norm_gradient(self, problem: NormGradientProblem) -> Run:
        from attnkit.backends.cpu.norm.launch import NormGradient

        return per_thread(NormGradient, problem, self._isa)

    def merge(self, problem: MergeProblem) -> Run:
        from attnkit.backends.cpu.merge.launch import Merge

        return per_thread(Merge, problem, self._isa)

    def cache_write(self, problem: CacheWriteProblem) -> Run:
        from attnkit.backends.cpu.cache_write.launch import CacheWrite

        return per_thread(CacheWrite, problem, self._isa)

    def mla_preprocess(self, problem: MlaPreprocessProblem) -> Run:
        from attnkit.backends.cpu.mla_preprocess.launch import MlaPreprocess

        return per_thread(MlaPreprocess, problem, self._isa)


load = CpuBackend
