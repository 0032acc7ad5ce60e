"""Which keywords of `flash_attn` each function takes, and which of them the ranks must give alike."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attnkit.distributed._collectives import Facts, agreement, check_carried, content, form
from attnkit.distributed._sharding import Sharding
from attnkit.literals import Layout
from attnkit.ops.checks import FLOATS, bad_shape, check_dtype
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.flash_attn.lower import lower_key_ranges
from attnkit.ops.flash_attn.options import ENCODING, LENGTHS, SCORES, checked_layouts, checked_mask, reaches
from attnkit.ops.layouts import LAYOUTS, layout_name, view_in
from attnkit.problem.view import Spec

Options = dict[str, Any]

_DEFAULTS: Options = flash_attn.__kwdefaults__ or {}
HINTS = ("max_seqlen_q", "max_seqlen_kv")
_PER_PAIR = ("attn_mask", "attn_bias")

MASKS = ("mask_mode", "win_left", "win_right", "key_ranges")
RING = (
    *(*MASKS, *HINTS, "seqused_q", "seqused_kv", "sinks", "softmax_scale", "softcap", "q_rope", "k_rope"),
    *("layout_q", "layout_kv", "layout_out", "return_softmax_lse"),
)
HEAD_PARALLEL = (*RING, *_PER_PAIR, "alibi_slopes", "batch_invariant")
OF_THE_CACHE = ("block_table", "cu_seqlens_kv", "k_rope", "k_scale", "v_scale", "k_offset", "v_offset")
DECODE = (*RING, *OF_THE_CACHE, "cu_seqlens_q", "q_scale", "q_quant_mode", "k_quant_mode", "v_quant_mode", "out_dtype")


def taken(function: str, given: Options, names: Collection[str]) -> Options:
    """The options of these names, with their defaults. Any other must be left at its default."""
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


def layouts_of(options: Options) -> tuple[str, str, str]:
    paged = options.get("block_table") is not None
    return checked_layouts(options["layout_q"], options["layout_kv"], options["layout_out"], paged)


def facts_of(options: Options, own: Collection[str]) -> Facts:
    """Of all but the options that are each rank's `own`. Dense masks are too large to read on every call."""
    return {
        name: form(value) if name in _PER_PAIR and value is not None else content(value)
        for name, value in options.items()
        if name not in own and name not in HINTS
    }


class Sight(NamedTuple):
    runs: Tensor
    """(..., 2) the keys [first, end) that each query sees."""
    live: Tensor
    """False for padding, and in a sequence without keys: such a row has no sink either."""


def sight(sequence: Tensor, position: Tensor, queries: Tensor, keys: Tensor, options: Options) -> Sight:
    """Of the queries at `sequence` and `position`, which broadcast. `queries` and `keys` are the (B,) lengths."""
    left, right = reaches(*checked_mask(options["mask_mode"], options["win_left"], options["win_right"]))
    diagonal = position + (keys - queries)[sequence]
    first, end = (diagonal - left).clamp(min=0), (diagonal + right + 1).minimum(keys[sequence])
    if options["key_ranges"] is not None:
        ranges = _checked_ranges(options["key_ranges"], len(queries), max(queries.tolist(), default=0))
        bounds = ranges[sequence.clamp(max=len(ranges) - 1), position.clamp(max=ranges.shape[1] - 1)]
        first, end = first.maximum(bounds[..., 0]), end.minimum(bounds[..., 1])
    live = (position < queries[sequence]) & (keys[sequence] > 0)
    return Sight(torch.stack([first, end], -1).where((live & (first < end))[..., None], 0), live)


def within_shard(runs: Tensor, held: Tensor) -> Tensor:
    """(B, ...) positions as indices into a shard, whose keys are at the rising positions `held`, ([B,] keys)."""
    return torch.searchsorted(held, runs.flatten(1).to(held.device), out_int32=True).view(runs.shape)


def lengths_in_use(name: str, used: Tensor | None, capacity: Tensor) -> Tensor:
    if used is None:
        return capacity
    used = used.to("cpu", torch.int64)
    for index in ((used < 0) | (used > capacity)).nonzero().flatten()[:1].tolist():
        raise ValueError(f"{name}[{index}] is {int(used[index])}, but must be from 0 to {int(capacity[index])}")
    return used


def sink_lse(sinks: Tensor, live: Tensor) -> Tensor:
    """Sinks are one more part of a merge, whose values are 0. This is its lse, (..., heads, rows)."""
    return sinks[:, None].where(live.to(sinks.device)[..., None, :], torch.inf)


def _checked_ranges(ranges: Tensor, batch: int, rows: int) -> Tensor:
    lower_key_ranges({"key_ranges": (spec := Spec.of("key_ranges", ranges))}, batch)
    if ranges.shape[1] != 1 and ranges.shape[1] < max(rows, 1):
        raise bad_shape(spec, f"({batch} or 1, at least {rows} or 1, 2)")
    return ranges.to("cpu", torch.int64)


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
        flash_attn(**empty | options | lengths, layout_q=cast(Layout, layout))


def _sight_along_axis(sharding: Sharding, batch: int, options: Options) -> tuple[Sight, Tensor]:
    """What this rank's queries see, and which of its keys are in use."""
    sequence, position = (x[None] for x in sharding._places())
    capacity, start = sharding._starts.diff(), sharding._starts[sequence]
    if not sharding._packed:
        sequence, capacity = torch.arange(batch)[:, None], capacity.expand(batch)
    queries, keys = (lengths_in_use(name, options[name], capacity) for name in _USED)
    runs, live = sight(sequence, position, queries, keys, options)
    return Sight(runs + start[..., None], live), position < keys[sequence]
