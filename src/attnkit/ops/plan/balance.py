"""`attnkit.plan`, with the arguments of Ascend's load balancer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.checks import integer, one_of
from attnkit.ops.plan.header import checked_heads
from attnkit.ops.plan.lengths import checked_lengths
from attnkit.ops.plan.result import Plan, check_size
from attnkit.problem.attention import MAX_LENGTH, RowOrder
from attnkit.problem.recipe import MAX_WORKERS, Sizes, Tuning, write_recipe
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

Lengths = int | Sequence[int] | Tensor


def plan(
    q_lens: Lengths,
    kv_lens: Lengths,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    head_dim: int = 64,
    head_dim_v: int | None = None,
    batch_size: int | None = None,
    cumulative_q: bool = False,
    cumulative_kv: bool = False,
    sparse_mode: int | None = None,
    pre_tokens: int | None = None,
    next_tokens: int | None = None,
    layout_q: str | int = "BSND",
    layout_kv: str | int = "BSND",
    q_dtype: str | int | torch.dtype = "float16",
    kv_dtype: str | int | torch.dtype = "float16",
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
        next_tokens: How far after it.
        layout_q: Rows fold position by position for BSND, BSH and TND, and head by head for BNSD, NBSD and NTD.
        layout_kv: One of those, or PA_NZ, PA_BBND or PA_BNBD. It does not change the plan.
        q_dtype: Only its size matters.
        kv_dtype: Likewise; also "int4" or "float4".
        workers: `torch.get_num_threads()` if None.

    Example:
        plan = attnkit.plan(1, [4096, 300, 1000], num_heads=8, num_kv_heads=1, workers=4)
        print(plan.imbalance, list(plan.pieces()))
    """
    kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    heads = checked_heads(("num_heads", "num_kv_heads"), num_heads, kv_heads, head_dim, head_dim_v)
    sizes = Sizes(*heads, *_band(sparse_mode, pre_tokens, next_tokens))
    _look_up("layout_kv", layout_kv, dict.fromkeys(_LAYOUTS, 0), len(_LAYOUTS))
    tuning = Tuning(
        threads.available() if workers is None else integer("workers", workers, 1, MAX_WORKERS),
        _look_up("layout_q", layout_q, _ROW_ORDERS, len(_ROW_ORDERS)),
        _look_up("q_dtype", q_dtype, _BITS, _NUMBERED_DTYPES),
        _look_up("kv_dtype", kv_dtype, _BITS, _NUMBERED_DTYPES),
    )
    lengths = checked_lengths(q_lens, kv_lens, cumulative_q, cumulative_kv, batch_size)
    check_size(sizes, *lengths)
    return Plan(write_recipe(sizes, tuning, *lengths))


def _band(sparse_mode: Any, pre_tokens: Any, next_tokens: Any) -> tuple[int, int, bool]:
    """The last three fields of `Sizes`."""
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
