"""The attention operators of ATB, the Ascend Transformer Boost library. They write `out` and return nothing."""

import torch
from torch import Tensor

from attnkit.compat._torch_npu._operator import Written, as_tensor, as_tuple, fill, first_rows, operator
from attnkit.compat._torch_npu._translate import PACKED, PAGES, Keywords
from attnkit.ops.checks import integer
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.unpad_flash_attention import unpad_flash_attention

_FLASH = {"q": "query", "k": "key", "v": "value", "tor": "scale_value", "head_size": "num_heads"}
_FLASH |= {"kv_head": "num_kv_heads", "q_seq_len": "seq_len", "kv_seq_len": "seq_len"}
_PAGED = _FLASH | {"k": "key_cache", "v": "value_cache", "softmax_scale": "scale_value"}
_PAGED |= {"kv_seq_len": "context_lens", "seqused_kv": "context_lens"}


@operator("atb", names=_FLASH)
def _npu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Written,
) -> None:
    """Run self-attention on packed sequences. A bfloat16 or bool mask hides where it is not 0; any other is added."""
    q, k = PACKED.view("query", query, num_heads), PACKED.view("key", key, num_kv_heads or num_heads)
    fill(out=(out, unpad_flash_attention(q, k, value, mask=mask, kv_seq_len=seq_len, tor=scale_value)))


@operator("atb", names=_FLASH)
def _npu_flash_attention_unpad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Written,
) -> None:
    """Run self-attention on packed sequences, without a mask."""
    q, k = PACKED.view("query", query, num_heads), PACKED.view("key", key, num_kv_heads or num_heads)
    fill(out=(out, unpad_flash_attention(q, k, value, kv_seq_len=seq_len, tor=scale_value)))


@operator("atb", names=_PAGED)
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Written,
    *,
    workspace: Tensor | None = None,
) -> None:
    """Run decode attention, for one query in each sequence, over caches of (pages, page size, heads, head size)."""
    _decode(query, key_cache, value_cache, (num_heads, num_kv_heads), scale_value, block_table, context_lens, out)


@operator("atb", names=_PAGED)
def _npu_paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Written,
) -> None:
    """Run decode attention over a paged cache in which a value is the first `mla_vheadsize` channels of its key."""
    values = key_cache[..., : integer("mla_vheadsize", mla_vheadsize, 1, key_cache.shape[-1])]
    _decode(query, key_cache, values, (num_heads, num_kv_heads), scale_value, block_table, context_lens, out)


def _decode(
    q: Tensor, k: Tensor, v: Tensor, heads: tuple[int, int], scale: float, table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    q, k = PACKED.view("query", q, heads[0]), PAGES.view("key_cache", k, heads[1] or heads[0])
    table, starts = first_rows(table, q.shape[0]), as_tensor(tuple(range(q.shape[0] + 1)), q)
    lengths = lengths.to(q.device) if isinstance(lengths, Tensor) else as_tensor(as_tuple("context_lens", lengths), q)
    options: Keywords = {"cu_seqlens_q": starts, "seqused_kv": lengths, "block_table": table, "softmax_scale": scale}
    flash_attn(q, k, v, layout_q="TND", out=out, **options)


@operator("atb", names=_PAGED)
def _npu_paged_attention_splitfuse(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Written,
) -> None:
    """Run chunked prefill over a paged cache. The mask has a row for each packed query, and is added."""
    result = unpad_flash_attention(
        PACKED.view("query", query, num_heads),
        PAGES.view("key_cache", key_cache, num_kv_heads or num_heads),
        value_cache,
        type="prefix_cache",
        block_table=first_rows(block_table, len(as_tuple("seq_len", seq_len))),
        q_seq_len=seq_len,
        kv_seq_len=context_lens,
        mask=mask.float() if mask.dtype == torch.bfloat16 else mask,  # or it would be taken for flags
        mask_type="look_ahead",
        tor=scale_value,
    )
    fill(out=(out, result))
