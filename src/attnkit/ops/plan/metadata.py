"""`attnkit.flash_attn_metadata`, with the arguments of the `flash_attn` call that it plans for."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from attnkit.ops.checks import check_one_device, integer
from attnkit.ops.dispatch import check_tensors, present, register, signature, specs_of
from attnkit.ops.flash_attn.options import checked_layouts, checked_mask, reaches, row_order
from attnkit.ops.flash_attn.storage import lower_extents
from attnkit.ops.plan.header import check_sequences, checked_batch, checked_heads
from attnkit.ops.plan.result import Plan
from attnkit.problem.attention import MAX_LENGTH, Extents
from attnkit.problem.lengths import spans_of
from attnkit.problem.recipe import HEADER, Sizes, Tuning, write_recipe
from attnkit.runtime import threads

_TENSORS = ("seqused_q", "cu_seqlens_q", "seqused_kv", "cu_seqlens_kv")
"""The first that is given tells the batch size."""
_ASSUMED_BITS = 16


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
    mask_mode: int | str | None = None,
    win_left: int | None = None,
    win_right: int | None = None,
    layout_q: str | None = None,
    layout_kv: str | None = None,
    layout_out: str | None = None,
) -> Plan:
    """Plan a call of `flash_attn`, for `torch.get_num_threads()` workers. Pass the result as its `metadata`.

    The arguments are those of that call, and None stands for its default. A side's lengths come from `seqused_*`, else
    from `cu_seqlens_*`, else every sequence has `max_seqlen_*` tokens. `head_dim` includes any rotary part.

    Example:
        plan = attnkit.flash_attn_metadata(32, 8, 128, max_seqlen_q=1, seqused_kv=lengths)
        out = attnkit.flash_attn(q, k, v, seqused_kv=lengths, metadata=plan)
    """
    heads = checked_heads(("num_heads_q", "num_heads_kv"), num_heads_q, num_heads_kv, head_dim, head_dim_v)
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
    """The length of every sequence if no tensor gives them. Otherwise `longest` is only a hint."""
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
            check_sequences(name, batch)
            return batch
    return checked_batch(batch_size)


def _real(*arguments: Any) -> Tensor:
    tensors, (sizes, order, batch, *longest) = present(_TENSORS, arguments), arguments[len(_TENSORS) :]
    specs = specs_of(signature(tensors))
    if specs:
        check_one_device(specs.values())
    sides = []
    for side, capacity in zip(("q", "kv"), longest, strict=True):
        extents = lower_extents(specs, side, batch, capacity)
        if extents.starts:
            extents = lower_extents(specs, side, batch, int(tensors[extents.starts.name][-1]))
        sides.append(_lengths(extents, batch, tensors))
    tuning = Tuning(threads.available(), order, _ASSUMED_BITS, _ASSUMED_BITS)
    return write_recipe(Sizes(*sizes), tuning, *sides).to(_device(tensors))


def _lengths(extents: Extents, batch: int, tensors: dict[str, Tensor]) -> ArrayLike:
    """Checked all at once. `spans_of` is many times slower, but words the error."""
    starts, used = (view and tensors[view.name].numpy(force=True) for view in (extents.starts, extents.lengths))
    room = np.full(batch, extents.capacity) if starts is None else np.diff(starts)
    lengths = room if used is None else used
    from_zero = starts is None or starts[0] == starts.min() == 0
    if from_zero and ((lengths >= 0) & (lengths <= np.minimum(room, MAX_LENGTH))).all():
        return lengths
    return [span.length for span in spans_of(extents, batch, tensors)]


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
