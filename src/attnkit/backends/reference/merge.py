"""Partial results, weighted by the softmax of their `lse`."""

import math

import torch

from attnkit.problem.attention import MergeProblem
from attnkit.problem.view import Operands


def merge_states(problem: MergeProblem, operands: Operands) -> None:
    outs = torch.stack([part.out.on(operands).double() for part in problem.partials])
    lses = torch.stack([part.lse.on(operands).double() for part in problem.partials])
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -math.inf)
    problem.result.out.on(operands).copy_((lses.softmax(0) * outs).masked_fill(empty, 0).sum(0))
    problem.result.lse.on(operands).copy_(lses.logsumexp(0).masked_fill(empty.all(0), math.inf))
