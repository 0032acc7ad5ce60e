"""All of a Multi-head Latent Attention layer that comes before the attention."""

from typing import Any

from torch import Tensor

from attnkit.ops.mla_preprocess.operator import call
from attnkit.ops.mla_preprocess.options import CACHES, PER_TOKEN, WEIGHTS, checked_options, used_tensors

_NAMES = (*PER_TOKEN, *CACHES, *WEIGHTS)


def mla_preprocess(
    x: Tensor,
    w_down: Tensor,
    q_norm_weight: Tensor | None,
    w_uq: Tensor,
    kv_norm_weight: Tensor,
    w_uk: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    rope_cache: Tensor | None = None,
    *,
    eps: float = 1e-6,
    input_norm_weight: Tensor | None = None,
    input_norm_bias: Tensor | None = None,
    q_norm_bias: Tensor | None = None,
    quant_mode: str | int = "none",
    input_scale: Tensor | None = None,
    input_offset: Tensor | None = None,
    down_descale: Tensor | None = None,
    down_bias: Tensor | None = None,
    q_scale: Tensor | None = None,
    q_offset: Tensor | None = None,
    uq_descale: Tensor | None = None,
    uq_bias: Tensor | None = None,
    cache_mode: str | int = "split",
    kv_cache_scale: Tensor | None = None,
    q_nope_scale: Tensor | None = None,
    return_q_latent: bool = False,
) -> Any:
    """Return an MLA layer's queries with `w_uk` absorbed, and write each token's latent and rotary key to a cache.

    There are N tokens of size E and H heads. Lq is the queries' rank, Lkv the latent's width, and a head's query has
    Dn plain channels and R rotary ones. Float tensors have x's dtype unless stated.

    Args:
        x: (N, E); float16, bfloat16 or float32.
        w_down: (Lkv + R + Lq, E), plain or NZ; int8 if quantised. Its rows make the latent, the key and the query.
        q_norm_weight: (Lq,), or None without query compression: Lq is then 0, and `w_uq` has E columns.
        w_uq: (H * (Dn + R), Lq), plain or NZ; int8 if quantised.
        kv_norm_weight: (Lkv,).
        w_uk: (H, Dn, Lkv), plain or NZ.
        cos: (N, R), also in float32; channel j pairs with j + R / 2. None for no rotation.
        sin: Like `cos`.
        slot_mapping: (N,) int32 or int64: block * block size + offset. A negative slot writes nothing.
        kv_cache: Changed in place. Its shape depends on `cache_mode`.
        rope_cache: The same for the rotary keys, or None in mode "combined".
        eps: For all three RMS norms.
        input_norm_weight: (E,), to normalise x first.
        input_norm_bias: (E,), added after that norm.
        q_norm_bias: (Lq,), added after the queries' norm.
        quant_mode: How both projections quantise their input: "per_tensor_asymm" (0), "per_token_symm" (1),
            "per_token_asymm" (2) or "none" (3). Arguments that a mode does not use are ignored.
        input_scale: (1,) in any float dtype. Mode 0 multiplies `w_down` by int8(x / input_scale + input_offset).
        input_offset: (1,) int8.
        down_descale: One for each row of `w_down`: float32, or its bits in an int64.
        down_bias: One int32 for each row, added in mode 0 before the descale.
        q_scale: As `input_scale`, for `w_uq`.
        q_offset: As `input_offset`.
        uq_descale: As `down_descale`.
        uq_bias: As `down_bias`.
        cache_mode: For B blocks of S slots, "combined" (0): (B, S, 1, Lkv + R); "split" (1): (B, S, 1, Lkv) and
            (B, S, 1, R); "int8_nz" (2): (B, Lkv / 32, S, 32) in int8 and (B, R / 16, S, 16); "nz" (3):
            (B, Lkv / 16, S, 16) and (B, R / 16, S, 16).
        kv_cache_scale: (1,) in any float dtype. Mode "int8_nz" caches int8(latent / kv_cache_scale).
        q_nope_scale: (H,) or (1,). That mode returns int8(q_nope * q_nope_scale).
        return_q_latent: Also return what `w_uq` multiplies, (N, Lq).

    Returns:
        `(q_nope, q_rope)`, (N, H, Lkv) and (N, H, R); in mode "combined", the two in one tensor.

    Example:
        q_nope, q_rope = attnkit.mla_preprocess(x, w_down, q_norm, w_uq, kv_norm, w_uk, cos, sin, slots, latents, keys)
    """
    given = (
        *(x, cos, sin, slot_mapping, kv_cache, rope_cache, w_down, w_uq, kv_norm_weight, w_uk),
        *(input_norm_weight, input_norm_bias, q_norm_weight, q_norm_bias, down_descale, uq_descale),
        *(input_scale, input_offset, down_bias, q_scale, q_offset, uq_bias, kv_cache_scale, q_nope_scale),
    )
    options = checked_options(eps, quant_mode, cache_mode, return_q_latent)
    return call(used_tensors(dict(zip(_NAMES, given, strict=True)), options), options)
