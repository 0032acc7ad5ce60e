"""Split-KV decode across ranks: each attends to the keys that it holds, and all merge the partial results."""

from typing import Any, Literal, cast, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from attnkit.distributed import _arguments as arguments
from attnkit.distributed._arguments import Keywords, ShardedDecodeOptions, VisibleKeys
from attnkit.distributed._collectives import agreement, all_gather, check_sendable, checked_group, describe_value
from attnkit.literals import Layout
from attnkit.ops.checks import INDICES, bad_shape, check_dtype, check_one_device, check_shape
from attnkit.ops.dispatch import check_no_gradient, check_tensors, specs_of
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.layouts import view_in
from attnkit.ops.merge_attention_states import merge_attention_states
from attnkit.problem.attention import MAX_LENGTH
from attnkit.problem.view import Spec

_MASKS = ("mask_mode", "win_left", "win_right", "key_ranges")
_CACHE_OPTIONS = ("block_table", "cu_seqlens_kv", "k_rope", "k_scale", "v_scale", "k_offset", "v_offset")


# fmt: off
@overload
def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, key_positions: Tensor, *, seqused_kv: Tensor, group: ProcessGroup | None = None,
    return_softmax_lse: Literal[False] = False, **options: Unpack[ShardedDecodeOptions],
) -> Tensor: ...
@overload
def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, key_positions: Tensor, *, seqused_kv: Tensor, group: ProcessGroup | None = None,
    return_softmax_lse: Literal[True], **options: Unpack[ShardedDecodeOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, key_positions: Tensor, *, seqused_kv: Tensor, group: ProcessGroup | None = None,
    return_softmax_lse: bool, **options: Unpack[ShardedDecodeOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_positions: Tensor,
    *,
    seqused_kv: Tensor,
    group: ProcessGroup | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `flash_attn` of a few queries over a cache that is sharded by keys. All ranks must call it.

    Args:
        q: The queries, the same on every rank.
        k: This rank's shard of the keys, in any layout and quantisation that `flash_attn` takes.
        v: Their values.
        key_positions: (slots,) or (B, slots), rising: where each of this rank's keys is in its whole sequence.
            A slot at or beyond the sequence's length is not read.
        seqused_kv: (B,) the lengths of the whole sequences.
        group: The process group, or None for the default one.
        **options: Keywords of `flash_attn`. Tensors that describe the cache are this rank's own. The rest is about
            the whole sequences, and is the same on every rank.

    Returns:
        `out`, or `(out, lse)` with `return_softmax_lse`, whole and on every rank.

    Raises:
        NotImplementedError: For an option that is not supported, or a tensor that requires a gradient.
        ValueError: If this rank's arguments are wrong, the ranks disagree, or a key is missing or held twice.
        RuntimeError: If another rank's arguments are wrong.

    Example:
        ```python
        from attnkit.distributed import Sharding, decode_attention

        sharding, q = Sharding(1000), torch.randn(1, 1, 4, 64)  # all ranks need the same seed
        k, v = (sharding.shard(x) for x in torch.randn(2, 1, 1000, 4, 64))
        out = decode_attention(q, k, v, sharding.positions, seqused_kv=torch.tensor([900]))
        ```
    """
    group = checked_group(group)
    with agreement("decode_attention", group) as facts:
        options = arguments.accepted_options("decode_attention", options | {"seqused_kv": seqused_kv}, arguments.DECODE)
        _check_tensors({"q": q, "k": k, "v": v, "key_positions": key_positions, "seqused_kv": seqused_kv}, options)
        check_sendable("q", q.device, group)
        layout_q, _, layout_out = arguments.layouts_of(options)
        runs, live = _visible_keys(q, layout_q, options)
        out, lse, found = _attend_own(q, k, v, key_positions, runs, options)
        facts |= {"q": describe_value(q), "v's head size": str(out.shape[-1])} | arguments.facts_of(
            options, own=_CACHE_OPTIONS
        )

    outs, lses, counts = all_gather([out, lse, found], group)
    _check_all_found(torch.stack(counts).sum(0).cpu(), runs)
    if options["sinks"] is not None and len(options["sinks"]):
        outs.append(torch.zeros_like(out))
        lses.append(arguments.sink_lse(options["sinks"], live))
    out, lse = merge_attention_states(outs, lses, layout=cast(Layout, layout_out))  # all at once, to round only once
    return (out, lse) if options["return_softmax_lse"] else out


def _check_tensors(required: dict[str, Tensor], options: Keywords) -> None:
    check_tensors(required)
    tensors = required | {
        name: x for name, x in options.items() if isinstance(x, Tensor) and name not in arguments.HINTS
    }
    check_one_device(specs_of(tensors).values())
    for name, tensor in tensors.items():
        if name in ("key_positions", "seqused_kv", "seqused_q", "cu_seqlens_q"):
            check_dtype(Spec.of(name, tensor), INDICES)
    check_no_gradient(tensors, "but decode_attention has no backward pass")


def _visible_keys(q: Tensor, layout: str, options: Keywords) -> VisibleKeys:
    """Return what each query sees. The runs are (B, rows, 2), and `live` is laid out like the lse without heads."""
    batch, heads, rows, *_ = view_in(layout, Spec.of("q", q)).shape
    capacity = torch.full((batch,), rows)
    if layout == "TND":
        if (starts := options["cu_seqlens_q"]) is None or starts.ndim != 1:
            raise ValueError(f"cu_seqlens_q is {starts}, but must be (B + 1,) when layout_q is TND")
        capacity = starts.cpu().long().diff().clamp(0, rows)  # `flash_attn` reports any fault in it
    for name in ("seqused_q", "seqused_kv"):
        if options[name] is not None:
            check_shape(Spec.of(name, options[name]), tuple(capacity.shape))
    if options["sinks"] is not None:
        check_shape(sinks := Spec.of("sinks", options["sinks"]), (heads,), (0,))
        check_dtype(sinks, [torch.float32])
    queries = arguments.lengths_in_use("seqused_q", options["seqused_q"], capacity)
    keys = arguments.lengths_in_use("seqused_kv", options["seqused_kv"], torch.full_like(capacity, MAX_LENGTH))
    position = torch.arange(max(capacity.tolist(), default=0))
    runs, live = arguments.visible_keys(torch.arange(len(capacity))[:, None], position, queries, keys, options)
    return VisibleKeys(runs, live[position < capacity[:, None]] if layout == "TND" else live)


def _attend_own(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, runs: Tensor, options: Keywords) -> list[Tensor]:
    """Return this rank's `out` and lse, and for each query the count and the sum of the positions that it found."""
    if positions.ndim == 0 or positions.shape[:-1] not in ((), (len(runs),)):
        raise bad_shape(Spec.of("key_positions", positions), f"(slots,) or ({len(runs)}, slots)")
    if (positions[..., 1:] < positions[..., :-1]).any():
        raise ValueError("key_positions decreases, but a rank must hold its keys in the order of their positions")
    positions = positions.contiguous()
    ranges = arguments.within_shard(runs, positions)
    held = arguments.within_shard(options["seqused_kv"][:, None], positions)[:, 0]
    local = {name: value for name, value in options.items() if name not in (*_MASKS, "sinks")}
    local |= {"key_ranges": ranges, "seqused_kv": held, "return_softmax_lse": True}
    sums_before = torch.nn.functional.pad(positions.cumsum(-1), (1, 0)).expand(len(ranges), -1)
    sums = sums_before.gather(1, ranges.flatten(1).long()).view(ranges.shape)
    return [*flash_attn(q, k, v, **local), torch.cat([ranges.diff(), sums.diff()], -1)]


def _check_all_found(found: Tensor, runs: Tensor) -> None:
    """Check, by the count and the sum of their positions, that the ranks hold each visible key once between them."""
    wanted = torch.cat([runs.diff(), (runs * (runs - 1) // 2).diff()], -1)
    for sequence, row, _ in (found != wanted).nonzero()[:1].tolist():
        (first, end), count = runs[sequence, row].tolist(), int(found[sequence, row, 0])
        raise ValueError(
            f"key_positions of all ranks have {count} keys from {first} to {end - 1} of sequence "
            f"{sequence}, but must have each of those {end - first} once"
        )
