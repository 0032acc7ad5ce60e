"""The reference backend: float64 PyTorch, written to be read beside the formulas."""

from functools import partial

from attnkit.backends import Run
from attnkit.backends.reference.attention import attend
from attnkit.problem.attention import AttentionProblem


class ReferenceBackend:
    def attention(self, problem: AttentionProblem) -> Run:
        return partial(attend, problem)


def load(isa: str | None) -> ReferenceBackend:
    return ReferenceBackend()
