"""Queries, keys, values and their lengths, as arguments of `flash_attn`."""

from itertools import pairwise
from typing import Any

from torch import Tensor

from attnkit.compat._torch_npu._arguments import Lengths, first_rows, integers, listed
from attnkit.compat._torch_npu._layouts import FLAT_PAGES, Axes, page_axes

Call = dict[str, Any]
"""Keywords for `flash_attn`."""

NAMES = {"q": "query", "k": "key", "v": "value", "q_rope": "query_rope", "k_rope": "key_rope"}
NAMES |= {"attn_mask": "atten_mask", "attn_bias": "pse_shift"}
TOKEN_AXIS = {"TND": 0, "BSND": 1, "BNSD": 2}


def length_names(of_queries: str, of_keys: str) -> dict[str, str]:
    totals = {"cu_seqlens_q": f"[0, *{of_queries}]", "cu_seqlens_kv": f"[0, *{of_keys}]"}
    return totals | {"seqused_q": of_queries, "seqused_kv": of_keys}


def storage(
    axes: Axes,
    tensors: tuple[Tensor, Tensor, Tensor],
    heads: tuple[int, int],
    lengths: tuple[Lengths, Lengths],
    ropes: tuple[Tensor | None, Tensor | None] = (None, None),
    block_table: Tensor | None = None,
    block_size: int = 0,
) -> Call:
    """Each pair is that of the queries and that of the keys."""
    (query, key, value), query_heads, key_heads = tensors, heads[0], heads[1] or heads[0]
    kv_axes, q = axes if block_table is None else page_axes("key", key), axes.view("query", query, query_heads)
    k_rope = ropes[1]
    # flash_attn finds the heads of flat pages itself, in less time than it takes to make their views.
    if kv_axes is not FLAT_PAGES or key.shape[2] != key_heads * q.shape[-1]:
        key, value = kv_axes.view("key", key, key_heads), kv_axes.view("value", value, key_heads)
        k_rope = None if k_rope is None else kv_axes.view("key_rope", k_rope, key_heads)
    call: Call = {"q": q, "k": key, "v": value, "k_rope": k_rope, "layout_q": axes.native, "layout_kv": kv_axes.native}
    if ropes[0] is not None:
        call["q_rope"] = axes.view("query_rope", ropes[0], query_heads)

    add_lengths = _add_packed_lengths if axes.native == "TND" else _add_padded_lengths
    batch = add_lengths(call, *lengths, paged=block_table is not None)
    if block_table is not None:
        call["block_table"] = first_rows(block_table, batch)
        if block_size and block_size != (rows := tensors[1].shape[-2]):
            raise ValueError(f"block_size is {block_size}, but the pages of key have {rows} rows")
    return call


def query_rows(call: Call) -> int:
    """S, or T if the queries are packed."""
    return call["q"].shape[TOKEN_AXIS[call["layout_q"]]]


def _add_packed_lengths(call: Call, of_queries: Lengths, of_keys: Lengths, paged: bool) -> int:
    """Running totals without the leading 0, except that paged keys have plain lengths. Returns the batch size."""
    q, totals, keys = call["q"], listed("seqused_q", of_queries), listed("seqused_kv", of_keys)
    _add_totals(call, "q", totals, q)
    if paged:
        call["seqused_kv"] = integers(keys, q)
    else:
        _add_totals(call, "kv", keys, call["k"])
    return len(totals)


def _add_totals(call: Call, side: str, totals: tuple[int, ...], tokens: Tensor) -> None:
    starts = (0, *totals)
    if totals and max(totals) == totals[-1] < tokens.shape[0]:  # the tokens after the last sequence become its padding
        call[f"seqused_{side}"] = integers(tuple([end - start for start, end in pairwise(starts)]), tokens)
        starts = (*starts[:-1], tokens.shape[0])
    call[f"cu_seqlens_{side}"] = integers(starts, tokens)


def _add_padded_lengths(call: Call, of_queries: Lengths, of_keys: Lengths, paged: bool) -> int:
    batch = call["q"].shape[0]
    if of_queries is not None and query_rows(call) != 1:
        call["seqused_q"] = _for_each("seqused_q", of_queries, batch, call["q"])
    if of_keys is not None or paged:
        call["seqused_kv"] = _for_each("seqused_kv", of_keys, batch, call["q"])
    return batch


def _for_each(name: str, lengths: Lengths, batch: int, q: Tensor) -> Tensor:
    values = listed(name, lengths)
    return integers(values * batch if len(values) == 1 else values[:batch], q)
