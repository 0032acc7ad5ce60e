"""Reading the tokens of sequences back from a paged cache, in PyTorch operators."""

import torch
from torch import Tensor

from attnkit.compat._torch_npu._arguments import Written, check_target, integers, listed, wrong_shape
from attnkit.compat._torch_npu._registry import operator
from attnkit.ops.checks import INDICES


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
    """Packs each sequence's cached tokens into the first rows of key and value. Pages out of range read as zeros."""
    if key_cache.dim() != 4 or 0 in key_cache.shape[:2]:
        raise wrong_shape("key_cache", key_cache, "(pages, page size, heads, head size)")
    if value_cache.dim() != 4 or value_cache.shape[:2] != key_cache.shape[:2]:
        raise wrong_shape("value_cache", value_cache, "that of key_cache, but for its last two axes")
    pages, rows = _places(block_tables, seq_lens, seq_offset, is_seq_lens_cumsum, page_size=key_cache.shape[1])
    sides = (("key", key, key_cache), ("value", value, value_cache))
    for name, target, cache in sides:
        check_target(name, target, (max([len(rows), *target.shape[:1]]), *cache.shape[2:]), cache)
    missing = (pages < 0) | (pages >= len(key_cache))
    for _, target, cache in sides:
        tokens = cache[pages.masked_fill(missing, 0), rows]
        target[: len(rows)] = tokens.where(~missing.view(-1, 1, 1), tokens.new_zeros(()))


def _places(
    table: Tensor, lengths: Tensor, offsets: Tensor | None, totals: bool, page_size: int
) -> tuple[Tensor, Tensor]:
    """The page and the row of each token."""
    if isinstance(lengths, list | tuple):
        lengths = integers(listed("seq_lens", lengths), table)
    for name, indices, rank in (("block_tables", table, 2), ("seq_lens", lengths, 1), ("seq_offset", offsets, 1)):
        if indices is not None and (indices.dim() != rank or indices.dtype not in INDICES):
            raise wrong_shape(name, indices, f"an int32 or int64 tensor of rank {rank}")
    if totals and lengths[:1].tolist() != [0]:
        raise ValueError(f"seq_lens is {lengths.tolist()}, but must begin with 0 when is_seq_lens_cumsum is True")
    lengths = (lengths.diff() if totals else lengths).to(table.device, torch.int64)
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
