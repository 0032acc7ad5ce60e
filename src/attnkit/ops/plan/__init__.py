"""The two ways to ask for a `Plan`.

`plan` has the arguments of Ascend's load balancer, and `flash_attn_metadata` those of the call that it plans for. Both
only check them and write a recipe (`problem.recipe`), from which a backend derives the work tiles.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor

from attnkit.literals import KvLayout, Layout, MaskMode, PagedLayout, PlanDtype, PlanLayout, SparseMode
from attnkit.ops.checks import as_python, check_one_device, flag, integer, one_of
from attnkit.ops.dispatch import check_tensors, present, register, specs_of, split
from attnkit.ops.flash_attn.lower import lower_extents
from attnkit.ops.flash_attn.options import checked_layouts, checked_mask, reaches, row_order
from attnkit.ops.plan.result import Plan, check_size
from attnkit.problem.attention import MAX_HEAD_SIZE, MAX_LENGTH, RowOrder
from attnkit.problem.lengths import checked_lengths, length_is_valid
from attnkit.problem.recipe import HEADER, MAX_SEQUENCES, MAX_WORKERS, Sizes, Tuning, write_recipe
from attnkit.runtime import threads

# Ascend numbers both of these in this order.
_LAYOUTS = ("BSND", "BNSD", "BSH", "NBSD", "TND", "NTD", "PA_NZ", "PA_BBND", "PA_BNBD")
_BITS = {
    **{"float32": 32, "float16": 16, "int4": 4, "int8": 8, "int32": 32},
    **{"bfloat16": 16, "float8_e4m3fn": 8, "float4": 4, "fp32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "fp4": 4},
}
_NUMBERED_DTYPES = 5
_ROW_ORDERS = {
    layout: RowOrder.POSITION_MAJOR if layout in ("BSND", "BSH", "TND") else RowOrder.HEAD_MAJOR
    for layout in _LAYOUTS
    if not layout.startswith("PA_")
}

_TENSORS = ("seqused_q", "cu_seqlens_q", "seqused_kv", "cu_seqlens_kv")
"""The tensors of `flash_attn_metadata`. The first that is given tells the batch size."""
_ASSUMED_BITS = 16
_MAX_HEADS = 2**16


def plan(
    q_lens: int | Sequence[int] | Tensor,
    kv_lens: int | Sequence[int] | Tensor,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    head_dim: int = 64,
    head_dim_v: int | None = None,
    batch_size: int | None = None,
    cumulative_q: bool = False,
    cumulative_kv: bool = False,
    sparse_mode: SparseMode | None = None,
    pre_tokens: int | None = None,
    next_tokens: int | None = None,
    layout_q: PlanLayout = "BSND",
    layout_kv: PlanLayout | PagedLayout = "BSND",
    q_dtype: PlanDtype = "float16",
    kv_dtype: PlanDtype = "float16",
    workers: int | None = None,
) -> Plan:
    """Spread one attention call over workers.

    Args:
        q_lens: The queries of each sequence, or one number for all.
        kv_lens: The same for keys.
        num_heads: Query heads.
        num_kv_heads: KV heads; `num_heads` if None.
        head_dim: Head size of q and k.
        head_dim_v: Head size of v; `head_dim` if None.
        batch_size: The number of sequences, where the lengths do not tell.
        cumulative_q: `q_lens` holds running totals.
        cumulative_kv: The same for `kv_lens`.
        sparse_mode: None or 1, no mask; 0, a band from the top left; 2, causal from the top left; 3, causal from the
            bottom right; 4, a band from the bottom right.
        pre_tokens: How far a band reaches before the diagonal; None for no bound. It may be negative.
        next_tokens: How far it reaches after the diagonal.
        layout_q: GQA packing goes position by position for BSND, BSH and TND, and head by head for BNSD, NBSD and NTD.
        layout_kv: One of those, or PA_NZ, PA_BBND or PA_BNBD. It does not change the plan.
        q_dtype: The dtype of q. Only its size matters.
        kv_dtype: The dtype of k and v, which may also be "int4" or "float4".
        workers: How many workers share the call; `torch.get_num_threads()` if None.

    Returns:
        A `Plan`, to inspect or to pass to `flash_attn` as its `metadata`.

    Example:
        ```python
        plan = attnkit.plan(1, [4096, 300, 1000], num_heads=8, num_kv_heads=1, workers=4)
        print(plan.imbalance, list(plan.pieces()))
        ```
    """
    kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    heads = _checked_heads(("num_heads", "num_kv_heads"), num_heads, kv_heads, head_dim, head_dim_v)
    sizes = Sizes(*heads, *_band(sparse_mode, pre_tokens, next_tokens))
    _look_up("layout_kv", layout_kv, dict.fromkeys(_LAYOUTS, 0), len(_LAYOUTS))
    tuning = Tuning(
        threads.available() if workers is None else integer("workers", workers, 1, MAX_WORKERS),
        _look_up("layout_q", layout_q, _ROW_ORDERS, len(_ROW_ORDERS)),
        _look_up("q_dtype", q_dtype, _BITS, _NUMBERED_DTYPES),
        _look_up("kv_dtype", kv_dtype, _BITS, _NUMBERED_DTYPES),
    )
    lengths = _both_sides(q_lens, kv_lens, cumulative_q, cumulative_kv, batch_size)
    check_size(sizes, *lengths)
    return Plan(write_recipe(sizes, tuning, *lengths))


def _band(sparse_mode: Any, pre_tokens: Any, next_tokens: Any) -> tuple[int, int, bool]:
    """Return the left and right reaches of the mask, and whether they count from the top left."""
    given = [
        MAX_LENGTH if reach is None else min(integer(name, reach, -MAX_LENGTH), MAX_LENGTH)
        for name, reach in (("pre_tokens", pre_tokens), ("next_tokens", next_tokens))
    ]
    mode = 1 if sparse_mode is None else integer("sparse_mode", sparse_mode, 0, 4)
    left, right = given if mode in (0, 4) else (MAX_LENGTH, MAX_LENGTH if mode == 1 else 0)
    return left, right, mode in (0, 2) and min(left, right) < MAX_LENGTH


def _look_up(argument: str, value: Any, table: Mapping[str, int], numbered: int) -> int:
    if type(value) is int and 0 <= value < numbered:
        return list(table.values())[value]
    for name, entry in table.items():
        if str(value).removeprefix("torch.").lower() == name.lower():
            return entry
    raise ValueError(f"{argument} is {value!r}, but must be {one_of(table)}, or a number below {numbered}")


def _both_sides(
    q_lens: Any, kv_lens: Any, cumulative_q: Any, cumulative_kv: Any, batch_size: Any
) -> tuple[list[int], list[int]]:
    """Return the query lengths and the key lengths, with an entry for each sequence."""
    cumulative = {"q_lens": flag("cumulative_q", cumulative_q), "kv_lens": flag("cumulative_kv", cumulative_kv)}
    entries = {"q_lens": _entries("q_lens", q_lens), "kv_lens": _entries("kv_lens", kv_lens)}
    # Totals that start at 0 have either a leading 0 or an empty first sequence, so they do not tell the batch size.
    unclear = [name for name, listed in entries.items() if cumulative[name] and len(listed) > 1 and listed[0] == 0]
    counts = [len(listed) for name, listed in entries.items() if len(listed) != 1 and name not in unclear]
    if batch_size is None and unclear and not counts:
        raise ValueError(f"{unclear[0]} starts with 0: give batch_size, to tell a leading 0 from an empty sequence")
    batch = (counts or [1])[0] if batch_size is None else integer("batch_size", batch_size, 0, MAX_SEQUENCES)
    queries, keys = (_per_sequence(name, listed, cumulative[name], batch) for name, listed in entries.items())
    return queries, keys


def _entries(name: str, given: Any) -> list[int]:
    """List the entries, counting them first: a range or an expanded tensor may have any number."""
    # One entry may be the leading 0 of running totals.
    _check_sequences(name, math.prod(size or 1 for size in getattr(given, "shape", ())) - 1)
    listed = as_python(name, given)
    listed = list(islice(listed, MAX_SEQUENCES + 2)) if isinstance(listed, Sequence) else [listed]
    _check_sequences(name, len(listed) - 1)
    return [n if type(n) is int and n >= 0 else integer(f"{name}[{index}]", n, 0) for index, n in enumerate(listed)]


def _per_sequence(name: str, entries: list[int], cumulative: bool, batch: int) -> list[int]:
    if len(entries) == 1:
        lengths = entries * batch
    elif cumulative:
        leading_zero = len(entries) == batch + 1 and entries[0] == 0
        lengths = [stop - start for start, stop in pairwise(entries if leading_zero else [0, *entries])]
    else:
        lengths = entries
    if len(lengths) != batch:
        raise ValueError(f"{name} has {len(entries)} entries, but there are {batch} sequences")
    _check_sequences(name, batch)
    for index, length in enumerate(lengths):
        if not length_is_valid(length, MAX_LENGTH):
            raise ValueError(
                f"{name} gives sequence {index} a length of {length}, but it must be from 0 to {MAX_LENGTH}"
            )
    return lengths


def flash_attn_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    *,
    head_dim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    batch_size: int | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    mask_mode: MaskMode | None = None,
    win_left: int | None = None,
    win_right: int | None = None,
    layout_q: Layout | None = None,
    layout_kv: KvLayout | None = None,
    layout_out: Layout | None = None,
) -> Plan:
    """Plan a call of `flash_attn`, for `torch.get_num_threads()` workers. Pass the result as its `metadata`.

    The arguments are those of that call, and None stands for its default. A side's lengths come from `seqused_*`, else
    from `cu_seqlens_*`, else every sequence has `max_seqlen_*` tokens.

    Args:
        num_heads_q: Query heads.
        num_heads_kv: KV heads.
        head_dim: Head size of q and k, with any rotary part.
        head_dim_v: Head size of v; `head_dim` if None.
        cu_seqlens_q: (B + 1,) where each sequence's queries start.
        cu_seqlens_kv: The same for keys.
        seqused_q: (B,) queries in use of each sequence.
        seqused_kv: The same for keys.
        batch_size: The number of sequences, where no tensor tells it.
        max_seqlen_q: The queries of every sequence, where no tensor gives them. Otherwise only a hint.
        max_seqlen_kv: The same for keys.
        mask_mode: 0 or "none", 3 or "causal", 4 or "band".
        win_left: How many keys before its own a query sees in a band; -1 for all.
        win_right: How many keys after its own a query sees in a band; -1 for all.
        layout_q: "BSND", "BNSD" or "TND", which sets the order of GQA packing.
        layout_kv: The layout of k and v. It is checked, but does not change the plan.
        layout_out: The layout of the result, likewise.

    Returns:
        A `Plan` for calls with these lengths, heads and mask.

    Example:
        ```python
        q, (k, v), lengths = torch.randn(2, 1, 32, 128), torch.randn(2, 2, 300, 8, 128), torch.tensor([300, 70])
        plan = attnkit.flash_attn_metadata(32, 8, 128, max_seqlen_q=1, seqused_kv=lengths)
        out = attnkit.flash_attn(q, k, v, seqused_kv=lengths, metadata=plan)
        ```
    """
    heads = _checked_heads(("num_heads_q", "num_heads_kv"), num_heads_q, num_heads_kv, head_dim, head_dim_v)
    mask = checked_mask(*(_or(*pair) for pair in ((mask_mode, 0), (win_left, -1), (win_right, -1))))
    order = row_order(checked_layouts(_or(layout_q, "BSND"), layout_kv, layout_out, paged=False)[0])
    given = (seqused_q, cu_seqlens_q, seqused_kv, cu_seqlens_kv)
    tensors = present(_TENSORS, given)
    check_tensors(tensors)
    longest = _padded_length("q", max_seqlen_q, tensors), _padded_length("kv", max_seqlen_kv, tensors)
    sizes = [*heads, *reaches(*mask), 0]
    return Plan(_operator(*given, sizes, int(order), _batch(tensors, batch_size), *longest))


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


def _padded_length(side: str, longest: Any, tensors: dict[str, Tensor]) -> int:
    """Return the capacity of a side: `longest`, unless a tensor gives the lengths and that is only a hint."""
    if f"seqused_{side}" in tensors or f"cu_seqlens_{side}" in tensors:
        if not isinstance(longest, Tensor):
            integer(f"max_seqlen_{side}", _or(longest, -1), -1)
        return MAX_LENGTH
    if longest is None:
        raise ValueError(f"max_seqlen_{side} is None, but is required without seqused_{side} and cu_seqlens_{side}")
    return integer(f"max_seqlen_{side}", longest, 0, MAX_LENGTH)


def _batch(tensors: dict[str, Tensor], batch_size: Any) -> int:
    for name, tensor in tensors.items():
        if name.endswith("_q") or batch_size is None:
            batch = max(tensor.numel() - 1, 0) if name.startswith("cu_") else tensor.numel()
            _check_sequences(name, batch)
            return batch
    return integer("batch_size", batch_size, 0, MAX_SEQUENCES)


def _real(*arguments: Any) -> Tensor:
    tensors, (sizes, order, batch, *longest) = split(_TENSORS, arguments)
    if specs := specs_of(tensors):
        check_one_device(specs.values())
    sides = []
    for side, capacity in zip(("q", "kv"), longest, strict=True):
        extents = lower_extents(specs, side, batch, capacity)
        if extents.starts:
            extents = lower_extents(specs, side, batch, int(tensors[extents.starts.name][-1]))
        sides.append(checked_lengths(extents, batch, tensors))
    tuning = Tuning(threads.available(), order, _ASSUMED_BITS, _ASSUMED_BITS)
    return write_recipe(Sizes(*sizes), tuning, *sides).to(_device(tensors))


def _fake(*arguments: Any) -> Tensor:
    batch = arguments[len(_TENSORS) + 2]
    return torch.empty(HEADER + 2 * batch, dtype=torch.int64, device=_device(present(_TENSORS, arguments)))


def _device(tensors: dict[str, Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors.values()), torch.device("cpu"))


_operator = register(
    "flash_attn_metadata",
    f"({', '.join(f'Tensor? {name}' for name in _TENSORS)}, SymInt[] sizes, int row_order, SymInt batch_size, "
    "SymInt max_seqlen_q, SymInt max_seqlen_kv) -> Tensor",
    _real,
    _fake,
)


def _checked_heads(
    names: tuple[str, str], heads: Any, kv_heads: Any, size: Any, value_size: Any
) -> tuple[int, int, int, int]:
    """Return the two head counts and the two head sizes. `names` are the caller's for the counts."""
    heads, kv_heads = integer(names[0], heads, 1, _MAX_HEADS), integer(names[1], kv_heads, 1, _MAX_HEADS)
    if heads % kv_heads:
        raise ValueError(f"{names[0]} is {heads}, but must be a multiple of {names[1]}, {kv_heads}")
    size = integer("head_dim", size, 1, MAX_HEAD_SIZE)
    return heads, kv_heads, size, size if value_size is None else integer("head_dim_v", value_size, 1, MAX_HEAD_SIZE)


def _check_sequences(name: str, count: int) -> None:
    """Refuse an argument that has lengths for `count` sequences, if a plan cannot have so many."""
    if count > MAX_SEQUENCES:
        raise ValueError(f"{name} has lengths for more than {MAX_SEQUENCES} sequences, the most that a plan may have")
