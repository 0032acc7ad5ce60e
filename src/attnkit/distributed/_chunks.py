"""The arithmetic of a sharding: the token axis is cut into chunks, and each has an owner."""

import torch
from torch import Tensor


class Chunks:
    """A rank keeps its tokens in their order, so any run of the whole axis is a run of its shard too."""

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
        """The tokens of all ranks, one rank after another."""
        return self._owners.repeat_interleave(self._sizes).argsort(stable=True)

    def owners_within(self, runs: Tensor) -> Tensor:
        """The ranks that hold a token of any of these (..., 2) runs of [first, end)."""
        first, end = runs[runs[..., 0] < runs[..., 1]].T.contiguous()
        opened = torch.searchsorted(self._firsts, first, right=True) - 1
        closed = torch.searchsorted(self._firsts, end)
        bins = len(self._owners) + 1
        covering = (opened.bincount(minlength=bins) - closed.bincount(minlength=bins)).cumsum(0)
        return self._owners[covering[:-1] > 0].unique()
