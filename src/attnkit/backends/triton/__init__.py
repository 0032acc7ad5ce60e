"""The GPU backend: Triton kernels. The host never reads what a GPU holds, so grids depend on shapes alone."""

import torch

from attnkit.backends import Run
from attnkit.backends.triton import backport
from attnkit.backends.triton.attention.launch import Attention
from attnkit.backends.triton.cache_write.launch import cache_write
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.merge import merge
from attnkit.backends.triton.mla_preprocess.launch import MlaPreprocess
from attnkit.backends.triton.norm.launch import norm, norm_gradient
from attnkit.problem.attention import AttentionProblem, MergeProblem
from attnkit.problem.cache_write import CacheWriteProblem
from attnkit.problem.mla_preprocess import MlaPreprocessProblem
from attnkit.problem.norm import NormGradientProblem, NormProblem


class TritonBackend:
    def __init__(self, device: torch.device) -> None:
        backport.apply()
        self._gpu = Gpu.of(device)

    def attention(self, problem: AttentionProblem) -> Run:
        return Attention(problem, self._gpu)

    def norm(self, problem: NormProblem) -> Run:
        return norm(problem, self._gpu)

    def norm_gradient(self, problem: NormGradientProblem) -> Run:
        return norm_gradient(problem, self._gpu)

    def merge(self, problem: MergeProblem) -> Run:
        return merge(problem, self._gpu)

    def cache_write(self, problem: CacheWriteProblem) -> Run:
        return cache_write(problem, self._gpu)

    def mla_preprocess(self, problem: MlaPreprocessProblem) -> Run:
        return MlaPreprocess(problem, self._gpu)
