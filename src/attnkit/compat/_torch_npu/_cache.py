"""Writing tokens to a paged cache, and its format."""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._errors import refuse, renamed
from attnkit.compat._torch_npu._arguments import Written, check_choice, wrong_shape
from attnkit.compat._torch_npu._dtypes import Dtype
from attnkit.compat._torch_npu._registry import operator
from attnkit.ops.write_kv_cache import write_kv_cache

_NAMES = {"k": "key", "v": "value", "k_cache": "key_cache", "v_cache": "value_cache"}
_BYTE_CODES = (torch.int8, torch.float8_e4m3fn)


def store(k: Tensor, v: Any, k_cache: Tensor, v_cache: Any, slots: Tensor, layout: str) -> None:
    """`write_kv_cache` without scales: a quantised cache gets the numbers themselves, rounded. v may be None."""
    if v is not None and v_cache.dtype != k_cache.dtype:
        return _store_apart(k, v, k_cache, v_cache, slots, layout)
    if k_cache.dtype not in _BYTE_CODES:
        return write_kv_cache(k, v, k_cache, v_cache, slots, layout_kv=layout)
    one = torch.ones(1, dtype=torch.float32, device=k.device)
    v, v_scale = (None, None) if v is None else (v.float(), one)
    write_kv_cache(k.float(), v, k_cache, v_cache, slots, layout_kv=layout, k_scale=one, v_scale=v_scale)


def _store_apart(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, layout: str) -> None:
    """One launch writes one dtype. All that the second launch checks is checked before the first."""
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


def _check_dtypes(key: Tensor, value: Tensor | None, key_cache: Tensor, value_cache: Tensor) -> None:
    for name, tokens, cache in (("key", key, key_cache), ("value", value, value_cache)):
        if tokens is not None and cache.dtype in _BYTE_CODES and tokens.dtype != cache.dtype:
            raise ValueError(f"{name} is {tokens.dtype}, but must already be quantised, like its cache: {cache.dtype}")


@operator("atb", names=_NAMES | {"slots": "slot_indices"})
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slot_indices: Tensor
) -> None:
    """Stores tokens in caches of (pages, page size, heads, head size)."""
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
    """The same, but by default in NZ caches of (pages, heads * head size / w, page size, w)."""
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
    """A format changes only how an NPU stores the tensor. `tensor` and `format` are other names for the first two."""
    given = self if tensor is None else tensor
    if given is None or (self is None) == (tensor is None) or (acl_format is None) == (format is None):
        raise ValueError("npu_format_cast takes one tensor and one acl_format")
    return given
