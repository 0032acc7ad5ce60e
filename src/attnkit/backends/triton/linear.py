"""Linear layers on a GPU."""

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu
from attnkit.problem.linear import LinearProblem


def linear(problem: LinearProblem, gpu: Gpu) -> Run:
    raise NotImplementedError("the triton backend has no kernel for linear")
