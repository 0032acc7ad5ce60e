"""Writing tokens to a paged cache, and its format."""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._errors import refuse
from attnkit.compat._torch_npu._arguments import Written, check_choice, wrong_shape
from attnkit.compat._torch_npu._registry import operator
from attnkit.ops.write_kv_cache import write_kv_cache

_NAMES = {"k": "key", "v": "value", "k_cache": "key_cache", "v_cache": "value_cache"}
_BYTE_CODES = (torch.int8, torch.float8_e4m3fn)


def store(k: Tensor, v: Any, k_cache: Tensor, v_cache: Any, slots: Tensor, layout: str) -> None:
    """`write_kv_cache` without scales: a quantised cache gets the numbers themselves, rounded. v may be None."""
    if k_cache.dtype not in _BYTE_CODES:
        return write_kv_cache(k, v, k_cache, v_cache, slots, layout_kv=layout)
    one = torch.ones(1, dtype=torch.float32, device=k.device)
    v, v_scale = (None, None) if v is None else (v.float(), one)
    write_kv_cache(k.float(), v, k_cache, v_cache, slots, layout_kv=layout, k_scale=one, v_scale=v_scale)


def _check_dtypes(key: Tensor, value: Tensor | None, key_cache: Tensor) -> None:
    for name, tokens in (("key", key), ("value", value)) if key_cache.dtype in _BYTE_CODES else ():
        if tokens is not None and tokens.dtype != key_cache.dtype:
            raise ValueError(
                f"{name} is {tokens.dtype}, but must already be quantised, like key_cache: {key_cache.dtype}"
            )


@operator("atb", names=_NAMES | {"slots": "slot_indices"})
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slot_indices: Tensor
) -> None:
    """Stores tokens in caches of (pages, page size, heads, head size)."""
    _check_dtypes(key, value, key_cache)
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
    """The same, but by default in NZ caches of (pages, heads * head size / w, page size, w)."""
    refuse(compress_lens=compress_lens, compress_seq_offsets=compress_seq_offsets, seq_lens=seq_lens)
    check_choice("cache_mode", cache_mode, ("PA_NZ", "Norm", None))
    _check_dtypes(key, value, key_cache)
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


@operator("npu")
def npu_format_cast(tensor: Tensor, format: int) -> Tensor:
    """A format changes only how an NPU stores the tensor."""
    return tensor
