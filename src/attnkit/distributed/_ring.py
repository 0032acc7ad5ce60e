"""Ring attention: queries stay, and each rank's block of keys and values visits the others.

    for each block that arrives:
        out_b, lse_b = flash_attn(q, k_b, v_b)
        lse' = log(exp(lse) + exp(lse_b))
        out = exp(lse - lse') * out + exp(lse_b - lse') * out_b

The next block travels while this one is used.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from typing_extensions import Unpack

from attnkit.distributed._arguments import RING, RingOptions, agreed_prefill, sink_lse, within_shard
from attnkit.distributed._collectives import Shift, agree_on_call, backward_of, control_device
from attnkit.distributed._sharding import Sharding
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.merge_attention_states import merge_attention_states

_OutAndLse = tuple[Tensor, Tensor]
"""A float32 BSND result with its lse, or the gradients of the two."""


# fmt: off
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding,
    *, return_softmax_lse: Literal[False] = False, **options: Unpack[RingOptions],
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding,
    *, return_softmax_lse: Literal[True], **options: Unpack[RingOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding,
    *, return_softmax_lse: bool, **options: Unpack[RingOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Return this rank's shard of `flash_attn` over the whole sequences. All ranks must call it.

    Args:
        q: This rank's shard of the queries, (B, tokens, Nq, D), or (tokens, Nq, D) in a packed batch.
        k: The same tokens' keys.
        v: Their values.
        sharding: Which rank holds which tokens.
        **options: Keywords of `flash_attn`. `q_rope` and `k_rope` are shards. The others are about the whole
            sequences, and are the same on every rank.

    Returns:
        `out`, or `(out, lse)` with `return_softmax_lse`, for this rank's tokens.

    Raises:
        NotImplementedError: For an option that is not supported, which it names.
        ValueError: If this rank's arguments are wrong, or the ranks disagree.
        RuntimeError: If another rank's arguments are wrong.

    Example:
        ```python
        from attnkit.distributed import Sharding, ring_attention

        sharding = Sharding(1000)
        q, k, v = (sharding.shard(x) for x in torch.randn(3, 1, 1000, 4, 64))
        out = ring_attention(q, k, v, sharding, mask_mode="causal")
        ```
    """
    call = agreed_prefill("ring_attention", q, k, v, sharding, options, RING)
    q, k, v, given = call.q, call.k, call.v, call.options
    if given["seqused_q"] is not None or given["seqused_kv"] is not None:  # padding may hold NaN
        q, (k, v) = _cleared(q, call.visible.live), (_cleared(x, call.keys_in_use) for x in (k, v))
    sinks = given["sinks"]
    if sinks is None or len(sinks) == 0:
        sinks = q.new_full((q.shape[2],), -torch.inf, dtype=torch.float32)
    scores = {name: given[name] for name in ("softmax_scale", "softcap")}
    runs, live = call.visible
    out, lse = _RingAttention.apply(q, k, v, sink_lse(sinks, live), _Route(sharding, runs), scores)
    return call.result(out.to(q.dtype), lse)


def _cleared(shard: Tensor, in_use: Tensor) -> Tensor:
    return shard.where(in_use.to(shard.device)[..., None, None], 0)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, route: "_Route", scores: dict[str, Any]
    ) -> _OutAndLse:
        state = q.new_zeros((), dtype=torch.float32).expand(*q.shape[:-1], v.shape[-1]), sinks.double()
        for block, ranges in route.visits(k, v):
            state = merged(state, _attend(q, block, ranges, scores))
            del block
        ctx.route, ctx.scores, ctx.name = route, scores, backward_of("ring_attention", route.group)
        ctx.save_for_backward(q, k, v, sinks, *state)
        return state[0], state[1].float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        """Recompute and differentiate each partial result. A block's gradient follows it round the ring, and home."""
        q, k, v, sinks, out, lse = ctx.saved_tensors
        agree_on_call(ctx.name, ctx.route.group)
        q = q.detach().float().requires_grad_()
        dq, following = torch.zeros_like(q), None
        for stop, (block, ranges) in enumerate(ctx.route.visits(k, v)):
            block = block.detach().float().requires_grad_()
            with torch.enable_grad():
                partial = _attend(q, block, ranges, ctx.scores)
            dpartial = _merge_backward(partial, (out, lse), (dout, dlse))
            more_dq, dblock = torch.autograd.grad(partial, (q, block), dpartial)
            dq += more_dq
            following = ctx.route.onwards(stop, dblock + following() if following else dblock, tag=1)
        assert following is not None
        dk, dv = following().split([k.shape[-1], v.shape[-1]], -1)
        _, dsinks = _merge_backward((out.new_zeros(()), sinks), (out, lse), (dout, dlse))
        return dq, dk, dv, dsinks, None, None


def _attend(q: Tensor, block: Tensor, ranges: Tensor, scores: dict[str, Any]) -> _OutAndLse:
    k, v = block.tensor_split([q.shape[-1]], -1)
    out, lse = flash_attn(q, k, v, key_ranges=ranges, return_softmax_lse=True, **scores)
    return out.float(), lse


def merged(running: _OutAndLse, partial: _OutAndLse) -> _OutAndLse:
    """Merge one more partial result, with an error that does not grow with their number.

    The running lse is float64. Both are measured from the larger, where float32 has far more digits to spare.
    """
    lses = torch.stack([running[1], partial[1].double()])
    origin = lses.where(lses.isfinite(), -torch.inf).amax(0).nan_to_num(neginf=0)
    out, lse = merge_attention_states([running[0], partial[0]], (lses - origin).float().unbind())
    return out, origin + lse


def _merge_backward(partial: _OutAndLse, whole: _OutAndLse, gradient: _OutAndLse) -> _OutAndLse:
    """Return the gradients of one partial result, given those of the whole that it was merged into."""
    (partial_out, partial_lse), (out, lse), (dout, dlse) = partial, whole, gradient
    fraction = (partial_lse - lse).exp().float().where(~partial_lse.isinf(), 0)
    return dout * fraction.mT[..., None], fraction * (dlse + (dout * (partial_out - out)).sum(-1).mT)


class _Route:
    """The stops that a block makes: one at each distance from its owner at which some rank needs a block.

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
        """Yield each block, and the `key_ranges` of this rank's queries in it. The next arrives as the caller works.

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
        """Start to send a block to its next stop, or home from the last. Return what waits for the one that comes."""
        following = (stop + 1) % len(self._stops)
        if following == stop:
            return lambda: block
        shape = (len(block), self._chunks.counts[self._owner(following)], *block.shape[2:])
        return Shift(block, shape, self._stops[following] - self._stops[stop], self.group, tag).wait

    def _owner(self, stop: int) -> int:
        return (self.group.rank() - self._stops[stop]) % self.group.size()
