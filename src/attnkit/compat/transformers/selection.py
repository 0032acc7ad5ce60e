"""The keys that a sparse model's indexer has selected for each query, on their way to `flash_attn`.

Such a model turns its lists into a dense mask with `build_attention_mask_from_topk`. Under attnkit that returns the
lists themselves, as a *listing*: (B, Nkv or 1, Sq, topk, 1), in the dtype of a compact mask.

transformers' lists are sets: a repeat counts once, and an entry that is no key is skipped wherever it stands. They
already allow for causality and padding.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, masking_utils

from attnkit.compat.transformers.families import NAME, MaskUse, mask_use
from attnkit.compat.transformers.mask import COMPACT
from attnkit.runtime.torch_internals import is_watched

_BUILDER = "build_attention_mask_from_topk"
_MINIMAX = "transformers.models.minimax_m3_vl.modeling_minimax_m3_vl"
_GATHER_ROWS = 20  # gathering a key takes as long as multiplying it by so many rows: 10 to 30, on Zen 5
NEGLIGIBLE = 1 << 20
"""So many multiplications take less time than a few of PyTorch's operators do."""


def register() -> None:
    """Wrap the function that builds the dense mask, also in the models that have already imported it."""
    if (stock := getattr(masking_utils, _BUILDER, None)) is None:
        return

    @wraps(stock)
    def build(config: PreTrainedConfig, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if config._attn_implementation == NAME and mask_use(config) is MaskUse.PASSES_ON:
            return _listing(topk_indices)
        return stock(config, topk_indices, *args, **kwargs)

    for name, file in list(sys.modules.items()):
        if name.startswith("transformers.") and getattr(file, "__dict__", {}).get(_BUILDER) is stock:
            setattr(file, _BUILDER, build)


def prepare_for_blocks() -> None:
    """Call this before a model gets attnkit's attention, in case it is MiniMax-M3."""
    if indexer := getattr(sys.modules.get(_MINIMAX), "MiniMaxM3VLIndexer", None):
        _list_keys_of_blocks(indexer)


@cache
def _list_keys_of_blocks(indexer: Any) -> None:
    """MiniMax-M3 would pass on only its blocks, and drop the padding. Put a listing in place of the blocks."""
    stock: Callable[..., tuple[Tensor, Tensor | None]] = indexer.forward

    @wraps(stock)
    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        blocks, keys = stock(self, hidden_states, position_embeddings, attention_mask, *args, **kwargs)
        if self.config._attn_implementation != NAME:
            return blocks, keys
        return _listing(_keys_of_blocks(blocks, self.block_size, attention_mask)), None

    indexer.forward = forward


def _keys_of_blocks(blocks: Tensor, size: int, counts: Tensor) -> Tensor:
    """Return the visible keys of (B, Nkv, Sq, n) blocks. `counts` are running totals of the tokens that are real."""
    slots, start, device = counts.shape[1] - 1, counts[0, 0], counts.device  # a static cache starts below 0
    keys = (blocks[..., None] * size + torch.arange(size, device=device)).flatten(-2)
    last = torch.arange(slots - blocks.shape[2], slots, device=device)[:, None] + start
    is_real = (counts.diff() > 0).gather(1, (keys.flatten(1) - start).clamp(0, slots - 1)).view_as(keys)
    return keys.where(is_real & (keys <= last), -1)


def _listing(indices: Tensor) -> Tensor:
    return (indices if indices.ndim == 4 else indices[:, None]).int()[..., None].view(COMPACT)


def is_listing(mask: Any) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.dtype == COMPACT and mask.ndim == 5


def unpack(listing: Tensor) -> Tensor:
    """Return the lists as (B, Nkv or 1, Sq, topk)."""
    return listing.view(torch.int32).squeeze(-1)


def lists_in(indices: Any, query: Tensor) -> Tensor | None:
    """Return the keyword `indices` as lists, if it has one for each of the (B, Nq, Sq, D) queries."""
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64) or indices.ndim != 3:
        return None
    return indices[:, None] if indices.shape[:2] == (query.shape[0], query.shape[2]) else None


def as_mask(lists: Tensor, heads: int, keys: int) -> Tensor:
    """Return (B, Nq or 1, Sq, Skv) flags of the listed keys."""
    columns = lists.where((lists >= 0) & (lists < keys), keys).long()
    listed = lists.new_zeros(*lists.shape[:-1], keys + 1, dtype=torch.bool).scatter_(-1, columns, True)[..., :keys]
    return listed if lists.shape[1] == 1 else listed.repeat_interleave(heads // lists.shape[1], dim=1)


def as_key_indices(lists: Tensor, keys: int) -> Tensor:
    """Return the same sets for `flash_attn`, which counts a repeat twice and stops at the first -1."""
    ordered = _sorted(lists.where((lists >= 0) & (lists < keys), keys).int())
    repeats = ordered[..., 1:] == ordered[..., :-1]
    ordered = _sorted(torch.cat([ordered[..., :1], ordered[..., 1:].masked_fill(repeats, keys)], dim=-1))[..., :keys]
    return ordered.masked_fill(ordered == keys, -1)


def _sorted(lists: Tensor) -> Tensor:
    if type(lists) is Tensor and lists.is_cpu and not is_watched():  # NumPy sorts with SIMD, and keeps no permutation
        return torch.from_numpy(np.sort(lists.numpy()))
    return lists.sort().values


def mask_is_faster(lists: Tensor, query: Tensor, keys: int, group: int, widths: tuple[int, int]) -> bool:
    """Whether to attend to all earlier keys under a dense mask, as in a prefill that lists many of them.

    A mask lets all queries share each block of keys, where a list serves only the `group` of heads of one query.
    `widths` are the multiplications that a head spends on a key, with lists and with a mask.
    """
    batch, heads, queries, _ = query.shape
    gathered = _pairs(queries, keys, lists.shape[-1]) * widths[0] * (1 + _GATHER_ROWS / group)
    masked = _pairs(queries, keys, keys) * widths[1] * (1 + _GATHER_ROWS / (group * queries))
    return queries > 1 and batch * heads * (gathered - masked) > NEGLIGIBLE


def _pairs(queries: int, keys: int, most: int) -> int:
    """Count the pairs of a causal mask in which no query sees more than `most` keys."""
    first = max(keys - queries, 0)
    growing = min(max(most - first, 0), queries)
    return growing * first + growing * (growing + 1) // 2 + (queries - growing) * most
