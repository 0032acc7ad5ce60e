"""`Sharding`, which says which rank holds which tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnkit.distributed import _collectives as collectives
from attnkit.ops.checks import INDICES, check_dtype, flag, integer
from attnkit.ops.dispatch import check_tensors
from attnkit.problem.view import Spec


class Sharding:
    """An assignment of the tokens of a batch to the ranks of a group. Making one sends nothing.

    Args:
        length: The padded length of the sequences, for layouts BSND and BNSD.
        cu_seqlens: In place of `length`, for layout TND: (B + 1,) where each sequence of the whole packed batch starts.
        balanced: Cut each sequence into two chunks for each rank, and give a rank one from either end, which
            evens out the work under a causal mask. If False, each rank has one run of the token axis.
        group: The process group, or None for the default one.

    Example:
        ```python
        from attnkit.distributed import Sharding, ring_attention

        sharding = Sharding(1000)
        q, k, v = (sharding.shard(x) for x in torch.randn(3, 1, 1000, 4, 64))
        out = sharding.gather(ring_attention(q, k, v, sharding, mask_mode="causal"))
        ```
    """

    def __init__(
        self,
        length: int | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        balanced: bool = True,
        group: ProcessGroup | None = None,
    ) -> None:
        if (length is None) == (cu_seqlens is None):
            raise ValueError("exactly one of length and cu_seqlens must be given")
        self._group, self._packed = collectives.checked_group(group), cu_seqlens is not None
        self._starts = (
            torch.tensor([0, integer("length", length, 0)]) if cu_seqlens is None else _checked_starts(cu_seqlens)
        )
        self._length = int(self._starts[-1])
        self._chunks = _Chunks(self._starts, self._group.size(), flag("balanced", balanced))
        tokens = (
            f"packed by {collectives.describe_value(self._starts)}" if self._packed else f"of length {self._length}"
        )
        self._description = f"{'balanced' if balanced else 'contiguous'}, {tokens}"

    @property
    def positions(self) -> Tensor:
        """The position of each of this rank's tokens in its own sequence, as a rotary embedding needs it."""
        return self._places()[1]

    def shard(self, whole: Tensor, dim: int | None = None) -> Tensor:
        """Return a copy of this rank's tokens.

        Args:
            whole: A tensor that holds all the tokens.
            dim: Its token axis: by default 1, or 0 in a packed batch.
        """
        axis = self._token_axis("whole", whole, dim, self._length)
        return whole.index_select(axis, self._chunks.tokens_of(self._group.rank()).to(whole.device))

    def gather(self, shard: Tensor, dim: int | None = None) -> Tensor:
        """Return the whole tensor, on every rank. All ranks must call it.

        Args:
            shard: This rank's tokens.
            dim: Their axis: by default 1, or 0 in a packed batch.
        """
        with collectives.agreement("gather", self._group) as facts:
            axis = self._token_axis("shard", shard, dim, self._chunks.counts[self._group.rank()])
            collectives.check_sendable("shard", shard.device, self._group)
            facts |= {"sharding": self._description, "shard": collectives.describe_type(shard, axis)}
        shapes = [[(*shard.shape[:axis], count, *shard.shape[axis + 1 :])] for count in self._chunks.counts]
        received = collectives.exchange("gather", [[shard]] * len(shapes), shapes, self._group)
        return self._joined([x for (x,) in received], axis)

    def _places(self) -> tuple[Tensor, Tensor]:
        """Return the sequence and the position of each of this rank's tokens."""
        tokens = self._chunks.tokens_of(self._group.rank())
        sequences = torch.searchsorted(self._starts, tokens, right=True) - 1
        return sequences, tokens - self._starts[sequences]

    def _joined(self, shards: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(shards), axis).index_select(axis, self._chunks.order().argsort().to(shards[0].device))

    def _split(self, whole: Tensor, axis: int) -> Sequence[Tensor]:
        return whole.index_select(axis, self._chunks.order().to(whole.device)).split(self._chunks.counts, axis)

    def _token_axis(self, name: str, tensor: Tensor, dim: int | None, tokens: int) -> int:
        check_tensors({name: tensor})
        dim = (0 if self._packed else 1) if dim is None else dim
        axis = integer("dim", dim, -tensor.ndim, tensor.ndim - 1) % tensor.ndim
        if tensor.shape[axis] != tokens:
            raise ValueError(f"{name} has {tensor.shape[axis]} tokens on axis {axis}, but the sharding says {tokens}")
        return axis


def _checked_starts(cu_seqlens: Tensor) -> Tensor:
    check_tensors({"cu_seqlens": cu_seqlens})
    check_dtype(Spec.of("cu_seqlens", cu_seqlens), INDICES)
    starts = cu_seqlens.to("cpu", torch.int64, copy=True)
    if starts.ndim != 1 or len(starts) == 0 or starts[0] != 0 or (starts.diff() < 0).any():
        raise ValueError(f"cu_seqlens is {cu_seqlens}, but must have one axis, start at 0 and never decrease")
    return starts


class _Chunks:
    """The token axis is cut into chunks, and each has a rank that owns it.

    A rank keeps its tokens in their order, so its tokens in any run of the whole axis are a run of its shard.
    """

    def __init__(self, starts: Tensor, ranks: int, balanced: bool) -> None:
        owners = torch.arange(ranks)
        if balanced:
            owners = torch.cat([owners, owners.flip(0)])
        else:
            starts = starts[[0, -1]]
        lengths = starts.diff()[:, None]
        edges = starts[:-1, None] + lengths * torch.arange(len(owners) + 1) // len(owners)
        # Each sequence starts at the next rank, or one rank would get the odd tokens of them all.
        owners = (owners + torch.arange(len(lengths))[:, None]) % ranks
        filled = edges.diff() > 0
        self._firsts, self._sizes, self._owners = edges[:, :-1][filled], edges.diff()[filled], owners[filled]
        self.counts: list[int] = edges.new_zeros(ranks).index_add_(0, self._owners, self._sizes).tolist()

    def tokens_of(self, rank: int) -> Tensor:
        firsts, sizes = (x[self._owners == rank] for x in (self._firsts, self._sizes))
        return torch.arange(self.counts[rank]) + (firsts - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes)

    def order(self) -> Tensor:
        """Return the tokens of all ranks, one rank after another."""
        return self._owners.repeat_interleave(self._sizes).argsort(stable=True)

    def owners_within(self, runs: Tensor) -> Tensor:
        """Return the ranks that hold a token of any of these (..., 2) runs of [first, end)."""
        first, end = runs[runs[..., 0] < runs[..., 1]].T.contiguous()
        opened = torch.searchsorted(self._firsts, first, right=True) - 1
        closed = torch.searchsorted(self._firsts, end)
        bins = len(self._owners) + 1
        covering = (opened.bincount(minlength=bins) - closed.bincount(minlength=bins)).cumsum(0)
        return self._owners[covering[:-1] > 0].unique()
