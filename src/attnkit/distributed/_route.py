"""How blocks of keys and values go round the ring."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from attnkit.distributed._group import control_device
from attnkit.distributed._sharding import Sharding
from attnkit.distributed._transport import Shift
from attnkit.distributed._visibility import within_shard


class Route:
    """A block stops at each distance from its owner at which some rank needs one.

    That is every distance under a causal mask, so it passes from neighbour to neighbour. Under a window it is a few.
    """

    def __init__(self, sharding: Sharding, runs: Tensor) -> None:
        self.group, self._chunks, self._runs = sharding._group, sharding._chunks, runs
        needed = torch.zeros(self.group.size(), dtype=torch.int32)
        needed[0] = 1
        needed[(self.group.rank() - self._chunks.owners_within(runs)) % self.group.size()] = 1
        needed = needed.to(control_device(self.group))
        dist.all_reduce(needed, dist.ReduceOp.MAX, group=self.group)
        self._stops: list[int] = needed.nonzero().flatten().tolist()

    def visits(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block, with the `key_ranges` of this rank's queries in it. The next arrives while the caller works.

        A caller that lets go of a block before it asks for the next one holds only two at a time.
        """
        block = torch.cat([k, v], -1)
        for stop in range(len(self._stops)):
            arrival = self.onwards(stop, block) if stop + 1 < len(self._stops) else None
            ranges = within_shard(self._runs, self._chunks.tokens_of(self._owner(stop)))
            yield block, ranges.to(block.device, non_blocking=True)
            if arrival:
                block = arrival()

    def onwards(self, stop: int, block: Tensor, tag: int = 0) -> Callable[[], Tensor]:
        """Starts to move a block to its next stop, or home from the last. The result waits for the one that comes."""
        following = (stop + 1) % len(self._stops)
        if following == stop:
            return lambda: block
        shape = (len(block), self._chunks.counts[self._owner(following)], *block.shape[2:])
        return Shift(block, shape, self._stops[following] - self._stops[stop], self.group, tag).wait

    def _owner(self, stop: int) -> int:
        return (self.group.rank() - self._stops[stop]) % self.group.size()
