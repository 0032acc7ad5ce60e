"""A running merge whose error does not grow with the number of parts, and its gradient."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnkit.distributed._arguments import RING, agreed_prefill, sink_lse, within_shard
from attnkit.distributed._collectives import Shift, agree_on_call, backward_of, control_device
from attnkit.distributed._sharding import Sharding
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.merge_attention_states import merge_attention_states

State = tuple[Tensor, Tensor]
"""A float32 BSND result and its lse. Or their gradients."""


def merged(running: State, part: State) -> State:
    """The running lse is float64. Both are measured from the larger, where float32 has far more digits to spare."""
    lses = torch.stack([running[1], part[1].double()])
    origin = lses.where(lses.isfinite(), -torch.inf).amax(0).nan_to_num(neginf=0)
    out, lse = merge_attention_states([running[0], part[0]], (lses - origin).float().unbind())
    return out, origin + lse


def gradient_of_part(part: State, whole: State, gradient: State) -> State:
    (part_out, part_lse), (out, lse), (of_out, of_lse) = part, whole, gradient
    weight = (part_lse - lse).exp().float().where(~part_lse.isinf(), 0)
    return of_out * weight.mT[..., None], weight * (of_lse + (of_out * (part_out - out)).sum(-1).mT)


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


def ring_attention(q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, **options: Any) -> Any:
    """This rank's shard of `flash_attn` over the whole sequences. All ranks must call it.

    Args:
        q: This rank's shard of the queries, (B, tokens, Nq, D), or (tokens, Nq, D) in a packed batch.
        k: The same tokens' keys.
        v: Their values.
        sharding: How the tokens were dealt out.
        options: Keywords of `flash_attn`. `q_rope` and `k_rope` are shards. The others are about the whole
            sequences, and are the same on every rank. One that is not supported raises, naming itself.

    Returns:
        `out`, or `(out, lse)` with `return_softmax_lse`, for this rank's tokens.

    Example:
        out = ring_attention(q, k, v, Sharding(16384), mask_mode="causal")
    """
    call = agreed_prefill("ring_attention", q, k, v, sharding, options, RING)
    q, k, v, given = call.q, call.k, call.v, call.options
    if given["seqused_q"] is not None or given["seqused_kv"] is not None:  # padding may hold NaN
        q, (k, v) = _cleared(q, call.sight.live), (_cleared(x, call.keys_in_use) for x in (k, v))
    sinks = given["sinks"]
    if sinks is None or len(sinks) == 0:
        sinks = q.new_full((q.shape[2],), -torch.inf, dtype=torch.float32)
    scores = {name: given[name] for name in ("softmax_scale", "softcap")}
    out, lse = _Ring.apply(q, k, v, sink_lse(sinks, call.sight.live), Route(sharding, call.sight.runs), scores)
    return call.result(out.to(q.dtype), lse)


def _cleared(shard: Tensor, in_use: Tensor) -> Tensor:
    return shard.where(in_use.to(shard.device)[..., None, None], 0)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, route: Route, scores: dict[str, Any]
    ) -> State:
        state = q.new_zeros((), dtype=torch.float32).expand(*q.shape[:-1], v.shape[-1]), sinks.double()
        for block, ranges in route.visits(k, v):
            state = merged(state, _attend(q, block, ranges, scores))
            del block
        ctx.route, ctx.scores, ctx.name = route, scores, backward_of("ring_attention", route.group)
        ctx.save_for_backward(q, k, v, sinks, *state)
        return state[0], state[1].float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_out: Tensor, of_lse: Tensor) -> tuple[Tensor | None, ...]:
        """Each part is computed again and differentiated. A block's gradient follows it round, and home."""
        q, k, v, sinks, out, lse = ctx.saved_tensors
        agree_on_call(ctx.name, ctx.route.group)
        q = q.detach().float().requires_grad_()
        of_q, following = torch.zeros_like(q), None
        for stop, (block, ranges) in enumerate(ctx.route.visits(k, v)):
            block = block.detach().float().requires_grad_()
            with torch.enable_grad():
                part = _attend(q, block, ranges, ctx.scores)
            of_part = gradient_of_part(part, (out, lse), (of_out, of_lse))
            more, of_block = torch.autograd.grad(part, (q, block), of_part)
            of_q += more
            following = ctx.route.onwards(stop, of_block + following() if following else of_block, tag=1)
        assert following is not None
        of_k, of_v = following().split([k.shape[-1], v.shape[-1]], -1)
        _, of_sinks = gradient_of_part((out.new_zeros(()), sinks), (out, lse), (of_out, of_lse))
        return of_q, of_k, of_v, of_sinks, None, None


def _attend(q: Tensor, block: Tensor, ranges: Tensor, scores: dict[str, Any]) -> State:
    k, v = block.tensor_split([q.shape[-1]], -1)
    out, lse = flash_attn(q, k, v, key_ranges=ranges, return_softmax_lse=True, **scores)
    return out.float(), lse
