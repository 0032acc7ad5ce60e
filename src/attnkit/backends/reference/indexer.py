"""The lightning indexer, by sequence and block of queries. Tensors are (heads, tokens, channels).

S       = sum over heads of W * relu(Q K^T)
indices = the first `topk` visible keys in a stable sort by falling S
"""

import math

import torch
from torch import Tensor

from attnkit.backends.reference.sequence import SequenceOperands, visible_pairs
from attnkit.problem.attention import END_OF_LIST
from attnkit.problem.indexer import IndexerProblem
from attnkit.problem.lengths import checked_spans
from attnkit.problem.view import Operands

_PRODUCTS_AT_ONCE = 1 << 20


def select_keys(problem: IndexerProblem, operands: Operands, dtype: torch.dtype) -> None:
    products = problem.products
    spans = checked_spans(products, operands)
    problem.indices.on(operands).fill_(END_OF_LIST)
    if problem.scores:
        problem.scores.on(operands).fill_(-math.inf)
    for index, (queries, keys) in enumerate(spans):
        sequence = SequenceOperands(products, operands, dtype, index, queries, keys, 0)
        if not (blocks := sequence.row_blocks()):
            continue
        q, k, weights = sequence.q(), sequence.k()[0], sequence.result(problem.weights).to(dtype)
        for positions in blocks:
            scores = _scores(q[:, positions], k, weights[:, positions])
            visible = visible_pairs(products.visibility, sequence, positions, sequence.columns(positions))
            indices, best = _best(scores.float(), visible.view(scores.shape), problem.topk)
            sequence.result(problem.indices)[0, positions, : indices.shape[1]] = indices.int()
            if problem.scores:
                sequence.result(problem.scores)[0, positions, : indices.shape[1]] = best


def _scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    """Return (queries, keys). The heads are summed for one block of keys at a time."""
    blocks = k.split(max(_PRODUCTS_AT_ONCE // weights.numel(), 1))
    return torch.cat([((q @ block.mT).relu_() * weights).sum(0) for block in blocks], -1)


def _best(scores: Tensor, visible: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """Rank each row's visible keys, which are a range. It moves to the front, so that they win every tie at -inf."""
    keys = scores.shape[1]
    rank = torch.arange(keys, device=scores.device)
    first, filler = rank.where(visible, keys).amin(-1, keepdim=True), rank >= visible.sum(-1, keepdim=True)
    scores = scores.gather(1, (first + rank).clamp(max=keys - 1)).masked_fill(filler, -math.inf)
    order = scores.sort(descending=True, stable=True).indices[:, :topk]
    return (first + order).masked_fill(filler[:, :topk], END_OF_LIST), scores.gather(1, order)
