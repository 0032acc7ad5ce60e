"""The twelve attention types of Ascend's UnpadFlashAttention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.ops.dispatch import needs_dispatcher, present
from attnkit.ops.unpad_flash_attention.operator import OPTIONAL, list_items, run_directly, run_registered


def unpad_flash_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    type: str | int = "encoder",
    layer_id: int | Tensor | None = None,
    mask: Tensor | None = None,
    alibi_coeff: Tensor | None = None,
    block_table: Tensor | None = None,
    logn: Tensor | None = None,
    qk_descale: Tensor | None = None,
    qk_offset: Tensor | None = None,
    pv_descale: Tensor | None = None,
    pv_offset: Tensor | None = None,
    p_scale: Tensor | None = None,
    head_size: int = 0,
    kv_head: int = 0,
    head_dim_v: int = 0,
    q_seq_len: Sequence[int] | Tensor | None = None,
    kv_seq_len: Sequence[int] | Tensor | None = None,
    batch_run_status: Sequence[int] | Tensor | None = None,
    tor: float | None = None,
    scale_type: str | int = "tor",
    is_clamp: bool = False,
    clamp_min: float = 0.0,
    clamp_max: float = 0.0,
    mask_type: str | int | None = None,
    is_triu_mask: bool = False,
    is_alibi_mask_sqrt: bool = False,
    alibi_left_align: bool = False,
    window_size: int = 0,
    cache_type: str | int = "norm",
    compress_head: bool = False,
    data_shape_type: str | int = "bsnd",
    quant_type: str | int = "undefined",
    out_data_type: torch.dtype | str | int = "float16",
    k_tensor_list: Sequence[Tensor] | None = None,
    v_tensor_list: Sequence[Tensor] | None = None,
    k_share_tensor_list: Sequence[Tensor] | None = None,
    v_share_tensor_list: Sequence[Tensor] | None = None,
    kv_share_map: Sequence[int] | Tensor | None = None,
    kv_share_len: Sequence[int] | Tensor | None = None,
    razor_len: int = 0,
    pre_tokens: int = 0,
    next_tokens: int = 0,
    tile_q: int = 0,
    tile_kv: int = 0,
    text_q_len: int = 0,
    text_kv_len: int = 0,
) -> Tensor:
    """Forward attention over a batch of unpadded sequences. Enums take our string, or upstream's number or name.

    Args:
        q: (T, H * D) or (T, H, D), sequences end to end; (B, H, Sq, D) for "bnsd" outside the decoder types.
        k: Ragged (Tk, Hk * D), padded ([L,] B, S, Hk * D) or paged (pages, page size, Hk * D), as the type says.
        v: Shaped like k but for its head size Dv. None for the MLA types, where it is k's first Dv channels.
        type: "nd", "dynamic_batch", "encoder", "alibi", "decoder", "dynamic_batch_decoder", "relay", "fp32", "mla",
            "mla_high_precision", "prefix_cache" or "razor_fusion".
        layer_id: The layer of a cache that has a layer axis.
        mask: Read only by the dense mask types and "alibi_compress_128".
        alibi_coeff: (H,) float32, for the compressed ALiBi forms.
        block_table: (B, W) pages of each sequence, for "prefix_cache".
        logn: A factor on the scores for each row; for each sequence in the decoder types and "relay".
        qk_descale: (H,) scale of q times that of k; for "dequant_fusion", (Hk * D,) scales of k.
        qk_offset: For "dequant_fusion": int32, added to k before its scale.
        pv_descale: (H,) scale of v; for "dequant_fusion", (Hk * Dv,).
        pv_offset: The same for v.
        p_scale: (H,) step of the int8 probabilities, for "qkv_offline".
        head_size: H, the number of query heads. Needed if q has two dimensions.
        kv_head: Hk; 0 takes it from k.
        head_dim_v: Dv; 0 takes it from v, or D for the MLA types.
        q_seq_len: Queries of each sequence: by default 1 when decoding, and otherwise `kv_seq_len`.
        kv_seq_len: Keys of each sequence, the new ones and any shared prefix included.
        batch_run_status: 0 skips a sequence, whose rows are then 0.
        tor: The softmax scale; 1 / sqrt(D) if None.
        scale_type: "tor", or "logn" or "logn_fp32" to apply `logn`.
        is_clamp: Clamp the scaled scores, before any mask.
        clamp_min: The lower bound.
        clamp_max: The upper bound.
        mask_type: "none", "norm", "alibi", "look_ahead", "swa_norm", "swa_compress", "alibi_compress" with its
            "_sqrt", "_left_align" and "_128" forms, or "causal_mask". By default "norm" if there is a mask.
        is_triu_mask: Hide the keys after the diagonal, which is aligned to the bottom right.
        is_alibi_mask_sqrt: With "alibi" and `alibi_coeff`, take the square root of the distance.
        alibi_left_align: Or take the key's position.
        window_size: Keys in a sliding window, the query's own included.
        cache_type: "norm", or "cycle" for a ring of `window_size` slots in the decoder types.
        compress_head: Let `kv_seq_len` have an entry for each KV head of each sequence.
        data_shape_type: "bsnd" or "bnsd".
        quant_type: "undefined"; "dequant_fusion" for an int8 cache; "qkv_offline" or "qkv_online" for int8 q, k and v.
        out_data_type: For an int8 q: float16 or bfloat16.
        k_tensor_list: In place of a padded k, a tensor for each sequence.
        v_tensor_list: The same for v.
        k_share_tensor_list: For "relay", the keys of each shared prefix.
        v_share_tensor_list: Their values.
        kv_share_map: The prefix of each sequence, or -1.
        kv_share_len: Keys in each prefix.
        razor_len: For "razor_fusion", tokens in an image frame.
        pre_tokens: Within frames, a query sees the tiles of 128 keys that start less than this before its own tile.
        next_tokens: And less than this after it.
        tile_q: Frames of queries.
        tile_kv: Frames of keys.
        text_q_len: Queries after the frames, which see all keys.
        text_kv_len: Keys after the frames, which all queries see.

    Returns:
        A new tensor, shaped like q but for its head size Dv. Rows without a visible key are 0.

    Example:
        q, k, v = torch.randn(30, 8, 64), torch.randn(30, 2, 64), torch.randn(30, 2, 64)
        out = attnkit.unpad_flash_attention(q, k, v, kv_seq_len=[20, 10], mask_type="causal_mask")
    """
    optional = k, v, mask, alibi_coeff, block_table, logn, qk_descale, qk_offset, pv_descale, pv_offset, p_scale
    tensors = {"q": q, **present(OPTIONAL, optional)}
    lists = k_tensor_list, v_tensor_list, k_share_tensor_list, v_share_tensor_list
    tensors.update(list_items(lists))
    lengths = q_seq_len, kv_seq_len, batch_run_status, kv_share_map, kv_share_len
    options = (
        *(type, mask_type, scale_type, quant_type, cache_type, data_shape_type, out_data_type),
        *(tor, clamp_min, clamp_max, is_clamp, is_triu_mask, is_alibi_mask_sqrt, alibi_left_align, compress_head),
        *(head_size, kv_head, head_dim_v, window_size),
        *(razor_len, pre_tokens, next_tokens, tile_q, tile_kv, text_q_len, text_kv_len),
    )
    if needs_dispatcher(tensors):
        return run_registered(tensors, layer_id, lists, lengths, options)
    return run_directly(tensors, layer_id, lengths, options)
