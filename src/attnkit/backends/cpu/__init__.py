"""The CPU backend: Numba kernels with explicit SIMD."""

from attnkit.backends import Run
from attnkit.problem.attention import AttentionProblem, MergeProblem
from attnkit.problem.cache_write import CacheWriteProblem
from attnkit.problem.mla_preprocess import MlaPreprocessProblem
from attnkit.problem.norm import NormGradientProblem, NormProblem
from attnkit.runtime.process import imported
from attnkit.runtime.threads import reentrant


class CpuBackend:
    """Imports its kernels and instruction sets on demand, to keep `import attnkit` and a first call short."""

    def __init__(self, isa: str | None) -> None:
        self._isa = imported(f"{__name__}.isa").select(isa)

    def attention(self, problem: AttentionProblem) -> Run:
        return reentrant(imported(f"{__name__}.attention.launch").AttentionLauncher, problem, self._isa)

    def norm(self, problem: NormProblem) -> Run:
        return reentrant(imported(f"{__name__}.norm.launch").NormLauncher, problem, self._isa)

    def norm_gradient(self, problem: NormGradientProblem) -> Run:
        return reentrant(imported(f"{__name__}.norm.launch").NormGradientLauncher, problem, self._isa)

    def merge(self, problem: MergeProblem) -> Run:
        return reentrant(imported(f"{__name__}.merge").MergeLauncher, problem, self._isa)

    def cache_write(self, problem: CacheWriteProblem) -> Run:
        return reentrant(imported(f"{__name__}.cache_write").CacheWriteLauncher, problem, self._isa)

    def mla_preprocess(self, problem: MlaPreprocessProblem) -> Run:
        return reentrant(imported(f"{__name__}.mla_preprocess.launch").MlaPreprocessLauncher, problem, self._isa)
