"""The reference backend: each operator's formula in plain float64 PyTorch, which the tests hold the kernels to."""

from functools import partial

from attnkit.backends import Run
from attnkit.backends.reference.attention import attend, merge_states
from attnkit.backends.reference.cache_write import write_cache
from attnkit.backends.reference.mla_preprocess import preprocess
from attnkit.backends.reference.norm import differentiate, normalise
from attnkit.problem.attention import AttentionProblem, MergeProblem
from attnkit.problem.cache_write import CacheWriteProblem
from attnkit.problem.mla_preprocess import MlaPreprocessProblem
from attnkit.problem.norm import NormGradientProblem, NormProblem


class ReferenceBackend:
    def attention(self, problem: AttentionProblem) -> Run:
        return partial(attend, problem)

    def norm(self, problem: NormProblem) -> Run:
        return partial(normalise, problem)

    def norm_gradient(self, problem: NormGradientProblem) -> Run:
        return partial(differentiate, problem)

    def merge(self, problem: MergeProblem) -> Run:
        return partial(merge_states, problem)

    def cache_write(self, problem: CacheWriteProblem) -> Run:
        return partial(write_cache, problem)

    def mla_preprocess(self, problem: MlaPreprocessProblem) -> Run:
        return partial(preprocess, problem)
