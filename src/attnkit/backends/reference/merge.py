"""The merge of attention states: out = sum(softmax(lse) * out) and lse = log(sum(exp(lse))), over the partials."""

import math

import torch

from attnkit.problem.attention import (
    MergeProblem,
)
from attnkit.problem.view import Operands


def merge_states(problem: MergeProblem, operands: Operands, dtype: torch.dtype) -> None:
    outs = torch.stack([partial.out.on(operands).to(dtype) for partial in problem.partials])
    lses = torch.stack([partial.lse.on(operands).to(dtype) for partial in problem.partials])
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -math.inf)
    problem.result.out.on(operands).copy_((lses.softmax(0) * outs).masked_fill(empty, 0).sum(0))
    problem.result.lse.on(operands).copy_(lses.logsumexp(0).masked_fill(empty.all(0), math.inf))
