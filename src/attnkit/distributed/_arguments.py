"""The arguments of the distributed functions: which options each takes, which keys a query sees, and a checked prefill.

Masks are stated in the positions of whole sequences. They are turned into a run of keys for each query, and as a rank
holds its keys in order, the part of a run that it holds is again a run, which `flash_attn` takes as `key_ranges`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, cast

import torch
from torch import Tensor

from attnkit.distributed._collectives import Facts, agreement, check_sendable, describe_type, describe_value
from attnkit.distributed._sharding import Sharding
from attnkit.literals import KvLayout, KvQuantMode, Layout, MaskMode, OutDtype, QueryQuantMode
from attnkit.ops.checks import FLOATS, bad_shape, check_dtype
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.flash_attn.lower import lower_key_ranges
from attnkit.ops.flash_attn.options import ENCODING, LENGTHS, SCORES, checked_layouts, checked_mask, reaches
from attnkit.ops.layouts import LAYOUTS, layout_name, view_in
from attnkit.problem.view import Spec

Keywords = dict[str, Any]

_DEFAULTS: Keywords = flash_attn.__kwdefaults__ or {}
HINTS = ("max_seqlen_q", "max_seqlen_kv")
_PER_PAIR = ("attn_mask", "attn_bias")
_LAYOUTS = ("layout_q", "layout_kv", "layout_out")
_ROTARY, _USED = ("q_rope", "k_rope"), ("seqused_q", "seqused_kv")


class _CommonOptions(TypedDict, total=False):
    mask_mode: MaskMode
    win_left: int
    win_right: int
    key_ranges: Tensor | None
    max_seqlen_q: int
    max_seqlen_kv: int
    seqused_q: Tensor | None
    sinks: Tensor | None
    softmax_scale: float | None
    softcap: float
    q_rope: Tensor | None
    k_rope: Tensor | None
    layout_q: Layout
    layout_kv: KvLayout | None
    layout_out: Layout | None


class RingOptions(_CommonOptions, total=False):
    seqused_kv: Tensor | None


class HeadParallelOptions(RingOptions, total=False):
    attn_mask: Tensor | None
    attn_bias: Tensor | None
    alibi_slopes: Tensor | None
    batch_invariant: bool


class ShardedDecodeOptions(_CommonOptions, total=False):
    block_table: Tensor | None
    cu_seqlens_kv: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    k_offset: Tensor | None
    v_offset: Tensor | None
    cu_seqlens_q: Tensor | None
    q_scale: Tensor | None
    q_quant_mode: QueryQuantMode
    k_quant_mode: KvQuantMode
    v_quant_mode: KvQuantMode
    out_dtype: OutDtype | None


# The types above are what each function takes, but for the options that its overloads spell out.
RING = (*RingOptions.__annotations__, "return_softmax_lse")
HEAD_PARALLEL = (*HeadParallelOptions.__annotations__, "return_softmax_lse")
DECODE = (*ShardedDecodeOptions.__annotations__, "seqused_kv", "return_softmax_lse")


def accepted_options(function: str, given: Keywords, names: Collection[str]) -> Keywords:
    """Return the options of these names, with their defaults. Any other must be left at its default."""
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        if name not in names and (isinstance(value, Tensor) or value != _DEFAULTS[name]):
            advice = ": give it to the Sharding" if name.startswith("cu_seqlens") else ""
            advice = ": head_parallel_attention does" if name in HEAD_PARALLEL else advice
            raise NotImplementedError(f"{function} does not take {name}{advice}")
    options = {name: given.get(name, _DEFAULTS[name]) for name in names}
    check_tensors({name: options[name] for name in (*LENGTHS, *SCORES, *ENCODING) if options.get(name) is not None})
    return options


def layouts_of(options: Keywords) -> tuple[str, str, str]:
    paged = options.get("block_table") is not None
    return checked_layouts(options["layout_q"], options["layout_kv"], options["layout_out"], paged)


def facts_of(options: Keywords, own: Collection[str]) -> Facts:
    """Describe all options but those that are each rank's `own`. Dense masks are too large to read on every call."""
    return {
        name: describe_type(value) if name in _PER_PAIR and value is not None else describe_value(value)
        for name, value in options.items()
        if name not in own and name not in HINTS
    }


class VisibleKeys(NamedTuple):
    runs: Tensor
    """Each query sees the keys [first, end) of these (..., 2)."""
    live: Tensor
    """This is False for padding, and in a sequence without keys. Such a row has no sink either."""


def visible_keys(sequence: Tensor, position: Tensor, queries: Tensor, keys: Tensor, options: Keywords) -> VisibleKeys:
    """Return what the queries at `sequence` and `position` see. `queries` and `keys` are the (B,) lengths."""
    left, right = reaches(*checked_mask(options["mask_mode"], options["win_left"], options["win_right"]))
    diagonal = position + (keys - queries)[sequence]
    first, end = (diagonal - left).clamp(min=0), (diagonal + right + 1).minimum(keys[sequence])
    if options["key_ranges"] is not None:
        ranges = _checked_ranges(options["key_ranges"], len(queries), max(queries.tolist(), default=0))
        bounds = ranges[sequence.clamp(max=len(ranges) - 1), position.clamp(max=ranges.shape[1] - 1)]
        first, end = first.maximum(bounds[..., 0]), end.minimum(bounds[..., 1])
    live = (position < queries[sequence]) & (keys[sequence] > 0)
    return VisibleKeys(torch.stack([first, end], -1).where((live & (first < end))[..., None], 0), live)


def _checked_ranges(ranges: Tensor, batch: int, rows: int) -> Tensor:
    lower_key_ranges({"key_ranges": (spec := Spec.of("key_ranges", ranges))}, batch)
    if ranges.shape[1] != 1 and ranges.shape[1] < max(rows, 1):
        raise bad_shape(spec, f"({batch} or 1, at least {rows} or 1, 2)")
    return ranges.to("cpu", torch.int64)


def within_shard(runs: Tensor, held: Tensor) -> Tensor:
    """Turn (B, ...) positions into indices into a shard whose keys have the rising positions `held`, ([B,] keys)."""
    return torch.searchsorted(held, runs.flatten(1).to(held.device), out_int32=True).view(runs.shape)


def lengths_in_use(name: str, used: Tensor | None, capacity: Tensor) -> Tensor:
    if used is None:
        return capacity
    used = used.to("cpu", torch.int64)
    for index in ((used < 0) | (used > capacity)).nonzero().flatten()[:1].tolist():
        raise ValueError(f"{name}[{index}] is {int(used[index])}, but must be from 0 to {int(capacity[index])}")
    return used


def sink_lse(sinks: Tensor, live: Tensor) -> Tensor:
    """Return the lse, (..., heads, rows), that makes the sinks one more partial result, whose values are 0."""
    return sinks[:, None].where(live.to(sinks.device)[..., None, :], torch.inf)


@dataclass(frozen=True)
class PrefillCall:
    """A checked call on shards, in BSND. A packed batch is one row, and rotary channels are joined to q and k."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: Keywords
    layout_out: str
    visible: VisibleKeys
    """What this rank's (B, tokens) queries see, along the whole token axis."""
    keys_in_use: Tensor

    def result(self, out: Tensor, lse: Any) -> Tensor | tuple[Tensor, Tensor]:
        """Return what the caller asked for, in the caller's layout."""
        if self.layout_out == "TND":
            out, lse = out[0], None if lse is None else lse[0]
        elif self.layout_out == "BNSD":
            out = out.transpose(1, 2).contiguous()
        return (out, lse) if self.options["return_softmax_lse"] else out


def agreed_prefill(
    function: str, q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, given: Keywords, names: Collection[str]
) -> PrefillCall:
    """Check a call of ring or head-parallel attention, so that it returns on every rank or raises on every rank."""
    if not isinstance(sharding, Sharding):
        raise ValueError(f"sharding is of type {type(sharding).__name__}, but must be a Sharding")
    with agreement(function, sharding._group) as facts:
        allowed = ("TND",) if sharding._packed else ("BSND", "BNSD")
        options = accepted_options(function, {"layout_q": allowed[0]} | given, names)
        layout, layout_kv, layout_out = layouts_of({name: options.pop(name) for name in _LAYOUTS})
        layout_name("layout_q", layout, allowed, " with this sharding")
        layout_name("layout_kv", layout_kv, (layout,), ", like layout_q")
        rotary = {name: options.pop(name) for name in _ROTARY}
        shards = {"q": q, "k": k, "v": v} | {name: x for name, x in rotary.items() if x is not None}
        axis = LAYOUTS[layout].axes.index("S")
        _check_shards(shards, layout, axis, sharding)
        _rehearse({name: x.narrow(axis, 0, 0) for name, x in shards.items()}, layout, sharding, options)
        seen, keys_in_use = _visible_along_axis(sharding, len(q), options)
        facts |= {"sharding": sharding._description, "layout_q": layout, "layout_out": layout_out}
        facts |= {name: describe_type(x, axis) for name, x in shards.items()} | facts_of(options, own=())
    if "q_rope" in shards:
        q, k = (torch.cat([shards[name], shards[f"{name}_rope"]], -1) for name in "qk")
    q, k, v = (x[None] if layout == "TND" else x.movedim(axis, 1) for x in (q, k, v))
    return PrefillCall(q, k, v, options, layout_out, seen, keys_in_use)


def _check_shards(shards: dict[str, Tensor], layout: str, axis: int, sharding: Sharding) -> None:
    check_tensors(shards)
    for name, shard in shards.items():
        check_dtype(Spec.of(name, shard), FLOATS)
        view_in(layout, Spec.of(name, shard))
        sharding._token_axis(name, shard, axis, sharding._chunks.counts[sharding._group.rank()])
    check_sendable("q", shards["q"].device, sharding._group)


def _rehearse(empty: Keywords, layout: str, sharding: Sharding, options: Keywords) -> None:
    """Have `flash_attn` check the other arguments, in a call without tokens, while all ranks can still be told."""
    lengths: Keywords = {name: torch.zeros_like(options[name]) for name in _USED if options[name] is not None}
    if sharding._packed:
        starts = torch.zeros_like(sharding._starts, device=empty["q"].device)
        lengths |= {"cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    with torch.no_grad():
        flash_attn(**empty | options | lengths, layout_q=cast(Layout, layout))


def _visible_along_axis(sharding: Sharding, batch: int, options: Keywords) -> tuple[VisibleKeys, Tensor]:
    """Return what this rank's queries see along the whole token axis, and which of its keys are in use."""
    sequence, position = (x[None] for x in sharding._places())
    capacity, start = sharding._starts.diff(), sharding._starts[sequence]
    if not sharding._packed:
        sequence, capacity = torch.arange(batch)[:, None], capacity.expand(batch)
    queries, keys = (lengths_in_use(name, options[name], capacity) for name in _USED)
    runs, live = visible_keys(sequence, position, queries, keys, options)
    return VisibleKeys(runs + start[..., None], live), position < keys[sequence]
