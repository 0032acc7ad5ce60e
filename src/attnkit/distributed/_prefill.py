"""What the ring and the all-to-all share: a checked call on shards, brought to one layout and back."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnkit.distributed._agreement import agreement, form
from attnkit.distributed._group import check_carried
from attnkit.distributed._options import Options, facts_of, layouts_of, taken
from attnkit.distributed._sharding import Sharding
from attnkit.distributed._visibility import Sight, lengths_in_use, sight
from attnkit.ops.checks import FLOATS, check_dtype
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.layouts import LAYOUTS, layout_name, view_in
from attnkit.problem.view import Spec

_LAYOUTS = ("layout_q", "layout_kv", "layout_out")
_ROTARY, _USED = ("q_rope", "k_rope"), ("seqused_q", "seqused_kv")


@dataclass(frozen=True)
class Prefill:
    """The tensors are BSND. A packed batch is one row of them, and rotary parts are joined to q and k."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: Options
    layout_out: str
    sight: Sight
    """Of this rank's queries, (B, tokens), along the whole token axis."""
    keys_in_use: Tensor

    def result(self, out: Tensor, lse: Tensor | None) -> Any:
        if self.layout_out == "TND":
            out, lse = out[0], None if lse is None else lse[0]
        elif self.layout_out == "BNSD":
            out = out.transpose(1, 2).contiguous()
        return (out, lse) if self.options["return_softmax_lse"] else out


def agreed_prefill(
    function: str, q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, given: Options, names: Collection[str]
) -> Prefill:
    """Returns on every rank, or raises on every rank."""
    if not isinstance(sharding, Sharding):
        raise ValueError(f"sharding is of type {type(sharding).__name__}, but must be a Sharding")
    with agreement(function, sharding._group) as facts:
        allowed = ("TND",) if sharding._packed else ("BSND", "BNSD")
        options = taken(function, {"layout_q": allowed[0]} | given, names)
        layout, layout_kv, layout_out = layouts_of({name: options.pop(name) for name in _LAYOUTS})
        layout_name("layout_q", layout, allowed, " with this sharding")
        layout_name("layout_kv", layout_kv, (layout,), ", like layout_q")
        rotary = {name: options.pop(name) for name in _ROTARY}
        shards = {"q": q, "k": k, "v": v} | {name: x for name, x in rotary.items() if x is not None}
        axis = LAYOUTS[layout].axes.index("S")
        _check_shards(shards, layout, axis, sharding)
        _rehearse({name: x.narrow(axis, 0, 0) for name, x in shards.items()}, layout, sharding, options)
        seen, keys_in_use = _sight_along_axis(sharding, len(q), options)
        facts |= {"sharding": sharding._description, "layout_q": layout, "layout_out": layout_out}
        facts |= {name: form(x, axis) for name, x in shards.items()} | facts_of(options, own=())
    if "q_rope" in shards:
        q, k = (torch.cat([shards[name], shards[f"{name}_rope"]], -1) for name in "qk")
    q, k, v = (x[None] if layout == "TND" else x.movedim(axis, 1) for x in (q, k, v))
    return Prefill(q, k, v, options, layout_out, seen, keys_in_use)


def _check_shards(shards: dict[str, Tensor], layout: str, axis: int, sharding: Sharding) -> None:
    check_tensors(shards)
    for name, shard in shards.items():
        check_dtype(Spec.of(name, shard), FLOATS)
        view_in(layout, Spec.of(name, shard))
        sharding._token_axis(name, shard, axis, sharding._chunks.counts[sharding._group.rank()])
    check_carried("q", shards["q"].device, sharding._group)


def _rehearse(empty: Options, layout: str, sharding: Sharding, options: Options) -> None:
    """A call without tokens has `flash_attn` check the rest, while all ranks can still be told."""
    lengths: Options = {name: torch.zeros_like(options[name]) for name in _USED if options[name] is not None}
    if sharding._packed:
        starts = torch.zeros_like(sharding._starts, device=empty["q"].device)
        lengths |= {"cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    with torch.no_grad():
        flash_attn(**empty | options | lengths, layout_q=layout)


def _sight_along_axis(sharding: Sharding, batch: int, options: Options) -> tuple[Sight, Tensor]:
    """What this rank's queries see, and which of its keys are in use."""
    sequence, position = (x[None] for x in sharding._places())
    capacity, start = sharding._starts.diff(), sharding._starts[sequence]
    if not sharding._packed:
        sequence, capacity = torch.arange(batch)[:, None], capacity.expand(batch)
    queries, keys = (lengths_in_use(name, options[name], capacity) for name in _USED)
    runs, live = sight(sequence, position, queries, keys, options)
    return Sight(runs + start[..., None], live), position < keys[sequence]
