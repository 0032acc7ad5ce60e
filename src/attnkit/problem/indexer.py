"""DeepSeek's lightning indexer: the keys that each query's sparse attention will read.

    score[i, j] = sum over heads h of weights[i, h] * relu(q[i, h] . k[j]), in float32

A query lists its visible keys by falling score, and equal scores by rising position. -0 equals 0. relu keeps a NaN, and
a NaN score ranks above all others, as in `torch.topk`. The list is cut at `topk` keys, or filled up with -1.
"""

from dataclasses import dataclass

from attnkit.problem.attention import AttentionProblem
from attnkit.problem.view import View


@dataclass(frozen=True)
class IndexerProblem:
    products: AttentionProblem
    """Where q and k are, and which keys a query sees. They are floats of one dtype, and k has one head. There are no
    score options, `v` is `k`, and `out` is `indices`."""
    weights: View
    """Addressed like q, with one channel; float32, or of q's element."""
    indices: View
    """Contiguous int32, addressed like q, with one head and `topk` channels. Padding rows are written too."""
    scores: View | None
    """Like `indices`, in float32; -inf beside a -1."""

    @property
    def topk(self) -> int:
        return self.indices.channels
