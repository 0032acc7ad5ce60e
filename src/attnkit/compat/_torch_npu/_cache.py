"""torch_npu's operators that write tokens to a paged KV cache, read them back, and change its format."""

import math
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._shared import refuse, renamed, wrong_shape
from attnkit.compat._torch_npu._operator import Dtype, Written, as_tensor, as_tuple, can_read, check_target, operator
from attnkit.literals import PagedLayout
from attnkit.ops.checks import INDICES, check_choice
from attnkit.ops.write_kv_cache import write_kv_cache

_NAMES = {"k": "key", "v": "value", "k_cache": "key_cache", "v_cache": "value_cache"}
_QUANTISED = (torch.int8, torch.float8_e4m3fn)


@operator("atb", names=_NAMES | {"slots": "slot_indices"})
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slot_indices: Tensor
) -> None:
    """Store tokens in caches of (pages, page size, heads, head size)."""
    _check_dtypes(key, value, key_cache, value_cache)
    store(key, value, key_cache, value_cache, slot_indices, "PA_BBND")


@operator("npu", names=_NAMES | {"slots": "slot_mapping"})
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Written,
    value_cache: Written,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Store tokens in NZ caches of (pages, heads * head size / w, page size, w), or in plain ones in mode "Norm"."""
    refuse(compress_lens=compress_lens, compress_seq_offsets=compress_seq_offsets, seq_lens=seq_lens)
    check_choice("cache_mode", cache_mode, ("PA_NZ", "Norm", None))
    _check_dtypes(key, value, key_cache, value_cache)
    if cache_mode != "PA_NZ":
        return store(key, value, key_cache, value_cache, slot_mapping, "PA_BBND")
    for name, tokens, cache in (("key", key, key_cache), ("value", value, value_cache)):
        given, held = tokens.shape, cache.shape
        if len(given) != 3 or given[1] == 0:
            raise wrong_shape(name, tokens, "(tokens, heads, head size)")
        if len(held) != 4 or held[1] * held[3] != given[1] * given[2]:
            raise wrong_shape(f"{name}_cache", cache, "(pages, heads * head size / w, page size, w) in mode 'PA_NZ'")
    # A group of w channels may span heads. Only the flat order matters, so such heads are written as one.
    if (heads := math.gcd(key.shape[1], key_cache.shape[1], value_cache.shape[1])) != key.shape[1]:
        key, value = (tokens.flatten(1).unflatten(1, (heads, -1)) for tokens in (key, value))
    store(key, value, _by_head(key_cache, heads), _by_head(value_cache, heads), slot_mapping, "PA_NZ")


def _by_head(cache: Tensor, heads: int) -> Tensor:
    pages, groups, rows, width = cache.shape
    return cache.view(pages, heads, groups // heads, rows, width)


def _check_dtypes(key: Tensor, value: Tensor | None, key_cache: Tensor, value_cache: Tensor) -> None:
    for name, tokens, cache in (("key", key, key_cache), ("value", value, value_cache)):
        if tokens is not None and cache.dtype in _QUANTISED and tokens.dtype != cache.dtype:
            raise ValueError(f"{name} is {tokens.dtype}, but must already be quantised, like its cache: {cache.dtype}")


def store(k: Tensor, v: Any, k_cache: Tensor, v_cache: Any, slots: Tensor, layout: PagedLayout) -> None:
    """Call `write_kv_cache` without scales, so that a quantised cache gets the numbers, rounded. v may be None."""
    if v is not None and v_cache.dtype != k_cache.dtype:
        return _store_apart(k, v, k_cache, v_cache, slots, layout)
    if k_cache.dtype not in _QUANTISED:
        return write_kv_cache(k, v, k_cache, v_cache, slots, layout_kv=layout)
    one = torch.ones(1, dtype=torch.float32, device=k.device)
    v, v_scale = (None, None) if v is None else (v.float(), one)
    write_kv_cache(k.float(), v, k_cache, v_cache, slots, layout_kv=layout, k_scale=one, v_scale=v_scale)


def _store_apart(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, layout: PagedLayout) -> None:
    """Write caches of two dtypes in a launch each, and make the second launch's checks before the first writes."""
    rows = slice(1, 2) if layout == "PA_BBND" else slice(-2, -1)
    if v.shape[:1] != k.shape[:1]:
        raise wrong_shape("v", v, "(tokens, heads, head size), with as many tokens as k")
    if (v_cache.shape[:1], v_cache.shape[rows]) != (k_cache.shape[:1], k_cache.shape[rows]):
        raise wrong_shape("v_cache", v_cache, "one with the pages and the page size of k_cache")
    try:
        store(v[:0], None, v_cache, None, slots[:0], layout)
    except ValueError as error:
        raise renamed(error, {"k": "v", "k_cache": "v_cache"}) from None
    store(k, None, k_cache, None, slots, layout)
    store(v, None, v_cache, None, slots, layout)


@operator("npu")
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Written,
    value: Written,
    *,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    """Pack each sequence's cached tokens into the first rows of key and value. Pages out of range read as zeros."""
    if key_cache.dim() != 4 or 0 in key_cache.shape[:2]:
        raise wrong_shape("key_cache", key_cache, "(pages, page size, heads, head size)")
    if value_cache.dim() != 4 or value_cache.shape[:2] != key_cache.shape[:2]:
        raise wrong_shape("value_cache", value_cache, "that of key_cache, but for its last two axes")
    pages, rows = _pages_and_rows(block_tables, seq_lens, seq_offset, is_seq_lens_cumsum, page_size=key_cache.shape[1])
    sides = (("key", key, key_cache), ("value", value, value_cache))
    for name, target, cache in sides:
        check_target(name, target, (max([len(rows), *target.shape[:1]]), *cache.shape[2:]), cache)
    missing = (pages < 0) | (pages >= len(key_cache))
    for _, target, cache in sides:
        tokens = cache[pages.masked_fill(missing, 0), rows]
        target[: len(rows)] = tokens.where(~missing.view(-1, 1, 1), tokens.new_zeros(()))


def _pages_and_rows(
    table: Tensor, lengths: Tensor, offsets: Tensor | None, cumulative: bool, page_size: int
) -> tuple[Tensor, Tensor]:
    """Return the page of each token, and its row in that page."""
    if isinstance(lengths, list | tuple):
        lengths = as_tensor(as_tuple("seq_lens", lengths), table)
    for name, indices, rank in (("block_tables", table, 2), ("seq_lens", lengths, 1), ("seq_offset", offsets, 1)):
        if indices is not None and (indices.dim() != rank or indices.dtype not in INDICES):
            raise wrong_shape(name, indices, f"an int32 or int64 tensor of rank {rank}")
    if cumulative and lengths[:1].tolist() != [0]:
        raise ValueError(f"seq_lens is {lengths.tolist()}, but must begin with 0 when is_seq_lens_cumsum is True")
    lengths = (lengths.diff() if cumulative else lengths).to(table.device, torch.int64)
    if len(lengths) > len(table) or (offsets is not None and len(offsets) != len(lengths)):
        raise ValueError(
            f"seq_lens has {len(lengths)} sequences, and each needs a row of block_tables and any seq_offset"
        )
    first = torch.zeros_like(lengths) if offsets is None else offsets.to(table.device) // page_size * page_size
    if ((lengths < 0) | (first < 0) | ((lengths > 0) & (first + lengths > table.shape[1] * page_size))).any():
        raise ValueError(f"seq_lens, from seq_offset, must stay inside the {table.shape[1]} pages of block_tables")
    sequences = torch.repeat_interleave(lengths)
    positions = torch.arange(len(sequences), device=table.device) + (first + lengths - lengths.cumsum(0))[sequences]
    return table[sequences, positions // page_size], positions % page_size


@operator("npu")
def npu_scatter_nd_update_(self: Written, indices: Tensor, updates: Tensor) -> Tensor:
    """Write `updates` where each row of `indices` points in the leading axes. A negative index writes nothing."""
    if not indices.dim() or not 0 < indices.shape[-1] <= self.dim() or indices.dtype not in INDICES:
        raise wrong_shape("indices", indices, f"int32 or int64, with rows of 1 to {self.dim()} indices")
    depth = indices.shape[-1]
    check_target("updates", updates, (*indices.shape[:-1], *self.shape[depth:]), self)
    rows, values = indices.reshape(-1, depth), updates.reshape(indices.shape[:-1].numel(), *self.shape[depth:])
    wanted = (rows >= 0).all(1)
    if not can_read(rows) or not wanted.all():
        rows, values = rows[wanted], values[wanted]
    if can_read(rows) and (rows >= as_tensor(tuple(self.shape[:depth]), rows)).any():
        raise ValueError(f"indices reach {rows.amax(0).tolist()}, but must stay inside {tuple(self.shape[:depth])}")
    return self.index_put_(rows.unbind(1), values)


class Format(IntEnum):
    """The orders in which an NPU may store a tensor."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    FRACTAL_NZ = 29


@operator("npu")
def get_npu_format(tensor: Tensor) -> int:
    """Return `Format.ND`, the plain order, which is the only one off an NPU."""
    return Format.ND


@operator("npu")
def npu_format_cast(
    self: Tensor | None = None,
    acl_format: int | None = None,
    *,
    customize_dtype: Dtype = None,
    input_dtype: Dtype = None,
    tensor: Tensor | None = None,
    format: int | None = None,
) -> Tensor:
    """Return the tensor, as formats matter only on an NPU. `tensor` and `format` are aliases of the first two."""
    given = self if tensor is None else tensor
    if given is None or (self is None) == (tensor is None) or (acl_format is None) == (format is None):
        raise ValueError("npu_format_cast takes one tensor and one acl_format")
    return given
