"""torch_npu's MLA prologs: all of a layer that comes before the attention. Their weights are (in, out).

    c            = rms_norm(x @ weight_dq) * gamma_cq * qc_qr_scale
    [u, r]       = c @ weight_uq_qr, for each head
    q, q_rope    = u @ weight_uk[head], rope(r)
    [latent, k]  = x @ weight_dkv_kr
    the caches   = rms_norm(latent) * gamma_ckv * kc_scale, rope(k)

`mla_preprocess` wants the first and the last weight as one matrix, so these are put together from `linear` instead.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.compat._shared import unimplemented, wrong_shape
from attnkit.compat._torch_npu._latent_cache import npu_kv_rmsnorm_rope_cache
from attnkit.compat._torch_npu._matmul import batched_product
from attnkit.compat._torch_npu._operator import Dtype, Written, operator, without_autocast
from attnkit.compat._torch_npu._rotary import npu_interleave_rope
from attnkit.ops.checks import FLOATS, check_choice, check_dtype, check_one_device, check_shape, checked_epsilon, finite
from attnkit.ops.dispatch import specs_of
from attnkit.ops.linear import linear
from attnkit.ops.norm import rms_norm

_NAMES = {"index": "cache_index", "k_cache": "kr_cache", "ckv_cache": "kv_cache"}
_SCALES = ("dequant_scale_x", "dequant_scale_w_dq", "dequant_scale_w_uq_qr", "dequant_scale_w_dkv_kr")
_QUANTISATION = (*_SCALES, "quant_scale_ckv", "quant_scale_ckr", "smooth_scales_cq")
_MODES = ("weight_quant_mode", "kv_cache_quant_mode", "query_quant_mode", "ckvkr_repo_mode", "quant_scale_repo_mode")
_DTYPES = ("token_x_dtype", "weight_dq_dtype", "weight_uq_qr_dtype", "weight_dkv_kr_dtype", "kv_cache_dtype")
_PAGED = {"PA_BSND": "PA", "PA_NZ": "PA_NZ"}


class _Tensors(NamedTuple):
    token_x: Tensor
    weight_dq: Tensor
    weight_uq_qr: Tensor
    weight_uk: Tensor
    weight_dkv_kr: Tensor
    rmsnorm_gamma_cq: Tensor
    rmsnorm_gamma_ckv: Tensor
    rope_sin: Tensor
    rope_cos: Tensor
    kv_cache: Tensor
    kr_cache: Tensor


@operator("npu", names=_NAMES, lacks=_QUANTISATION)
def npu_mla_prolog(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    cache_index: Tensor,
    kv_cache: Written,
    kr_cache: Written,
    *,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Write both caches, and return `(q, q_rope, kv_cache, kr_cache)`. The sines come before the cosines."""
    tensors = _Tensors(
        token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin,
        rope_cos, kv_cache, kr_cache,
    )  # fmt: skip
    q, q_rope, _ = _prolog(tensors, cache_index, cache_mode, (rmsnorm_epsilon_cq, rmsnorm_epsilon_ckv))
    return q, q_rope, kv_cache, kr_cache


@operator("npu", names=_NAMES, lacks=_QUANTISATION)
def npu_mla_prolog_v2(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    cache_index: Tensor,
    kv_cache: Written,
    kr_cache: Written,
    *,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """As `npu_mla_prolog`, with a placeholder for the scale of q as a fifth result."""
    tensors = _Tensors(
        token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin,
        rope_cos, kv_cache, kr_cache,
    )  # fmt: skip
    q, q_rope, _ = _prolog(tensors, cache_index, cache_mode, (rmsnorm_epsilon_cq, rmsnorm_epsilon_ckv))
    return q, q_rope, kv_cache, kr_cache, q.new_zeros(1, dtype=torch.float32)


@operator("npu", names=_NAMES, lacks=(*_QUANTISATION, *_MODES, *_DTYPES, "actual_seq_len", "k_nope_clip_alpha"))
def npu_mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Written,
    kr_cache: Written,
    *,
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    actual_seq_len: Tensor | None = None,
    k_nope_clip_alpha: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    token_x_dtype: Dtype = None,
    weight_dq_dtype: Dtype = None,
    weight_uq_qr_dtype: Dtype = None,
    weight_dkv_kr_dtype: Dtype = None,
    kv_cache_dtype: Dtype = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Write both caches, and return `(q, q_rope, q_scale, c, c_scale)`. The scales are empty; so is c, by default."""
    tensors = _Tensors(
        token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin,
        rope_cos, kv_cache, kr_cache,
    )  # fmt: skip
    scales = finite("qc_qr_scale", qc_qr_scale), finite("kc_scale", kc_scale)
    q, q_rope, c = _prolog(tensors, cache_index, cache_mode, (rmsnorm_epsilon_cq, rmsnorm_epsilon_ckv), scales)
    q_scale, c_scale = (q.new_empty(0, dtype=torch.float32) for _ in range(2))
    return q, q_rope, q_scale, c if query_norm_flag else c.new_empty(0), c_scale


def _prolog(
    given: _Tensors,
    index: Tensor | None,
    mode: str,
    epsilons: tuple[float, float],
    scales: tuple[float, float] = (1, 1),
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, q_rope and c. The caches are written last, when all else has been checked."""
    _check(given)
    caches, slots = _pages_and_slots(given, index, mode)
    eps_cq, eps_ckv = map(checked_epsilon, ("rmsnorm_epsilon_cq", "rmsnorm_epsilon_ckv"), epsilons)
    gammas = zip((given.rmsnorm_gamma_cq, given.rmsnorm_gamma_ckv), scales, strict=True)
    x, rows = given.token_x.flatten(0, -2), given.token_x.shape[:-1]
    gamma_cq, gamma_ckv = (y if scale == 1 and y.dtype == x.dtype else y.float() * scale for y, scale in gammas)
    (heads, plain, _), rotary, tokens = given.weight_uk.shape, given.rope_cos.shape[-1], x.shape[0]
    cos, sin = (table.reshape(tokens, 1, 1, rotary) for table in (given.rope_cos, given.rope_sin))

    with without_autocast(x):
        c = rms_norm(linear(x, given.weight_dq.T), gamma_cq, eps=eps_cq)
        queries, kv = linear(c, given.weight_uq_qr.T), linear(x, given.weight_dkv_kr.T)[:, None, None]
    u, r = queries.view(tokens, heads, plain + rotary).split_with_sizes((plain, rotary), -1)
    q = batched_product(u.transpose(0, 1), given.weight_uk).transpose(0, 1).contiguous()
    q_rope = npu_interleave_rope(r[:, None], cos, sin)[:, 0]
    npu_kv_rmsnorm_rope_cache(
        kv, gamma_ckv, cos, sin, slots, *caches, epsilon=eps_ckv, cache_mode=_PAGED.get(mode, "PA")
    )
    return q.unflatten(0, rows), q_rope.unflatten(0, rows), c.unflatten(0, rows)


def _check(given: _Tensors) -> None:
    specs = specs_of(given._asdict())
    check_one_device(specs.values())
    x, dq, uq_qr, uk, dkv_kr, gamma_cq, gamma_ckv, sin, cos, *caches = specs.values()
    for spec in (x, gamma_cq, gamma_ckv, sin, cos):
        check_dtype(spec, FLOATS)
    for spec in (dq, uq_qr, uk, dkv_kr, *caches):
        check_dtype(spec, [x.dtype], ", like token_x")
    if len(x.shape) not in (2, 3):
        raise wrong_shape("token_x", given.token_x, "(T, He) or (B, S, He)")
    if len(uk.shape) != 3:
        raise wrong_shape("weight_uk", given.weight_uk, "(N, D, C)")
    if len(dq.shape) != 2 or dq.shape[0] != x.shape[-1]:
        raise wrong_shape("weight_dq", given.weight_dq, f"({x.shape[-1]}, Cq)")
    if cos.shape[:-1] != x.shape[:-1] or cos.shape[-1] % 2:
        raise wrong_shape("rope_cos", given.rope_cos, f"{tuple(x.shape[:-1])} and an even number of channels")
    (hidden, rank), (heads, plain, latent), rotary = dq.shape, uk.shape, cos.shape[-1]
    check_shape(sin, tuple(cos.shape), why=", like rope_cos")
    check_shape(uq_qr, (rank, heads * (plain + rotary)), why=", which is (Cq, N * (D + Dr))")
    check_shape(dkv_kr, (hidden, latent + rotary), why=", which is (He, C + Dr)")
    check_shape(gamma_cq, (rank,))
    check_shape(gamma_ckv, (latent,))


def _pages_and_slots(given: _Tensors, index: Tensor | None, mode: str) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the rotary and the latent cache as pages, and each token's slot. An unpaged cache has a row for each."""
    if mode in ("PA_BLK_BSND", "PA_BLK_NZ"):
        raise unimplemented("cache_mode", mode)
    check_choice("cache_mode", mode, (*_PAGED, "BSND", "TND"))
    if (index is not None) != (mode in _PAGED):
        raise ValueError(f"cache_index must be given if cache_mode is paged, and only then, but that is {mode!r}")
    if index is not None:
        return (given.kr_cache, given.kv_cache), index.flatten()
    rows = given.token_x.shape[:-1]
    for name, cache in (("kv_cache", given.kv_cache), ("kr_cache", given.kr_cache)):
        if cache.dim() != len(mode) or cache.shape[:-2] != rows:
            raise wrong_shape(name, cache, f"({', '.join(mode)}), with a row for each of token_x: {tuple(rows)}")
    pages = (given.kr_cache, given.kv_cache) if mode == "BSND" else (given.kr_cache[None], given.kv_cache[None])
    return pages, torch.arange(rows.numel(), device=given.token_x.device)
