"""torch_npu's rotary embeddings, and the operator that normalises, rotates and caches MLA's latents and keys.

The rotations are PyTorch operators. Their tables cover every channel, and their results are rounded once.
"""

import torch
from torch import Tensor

from attnkit.compat._shared import check_choice, refuse, rotate_half, wrong_shape
from attnkit.compat._torch_npu._cache import store
from attnkit.compat._torch_npu._operator import Written, operator
from attnkit.ops.checks import INDICES
from attnkit.ops.layouts import nz_group
from attnkit.ops.norm import rms_norm
from attnkit.problem.view import Spec

_CACHE_MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")


@operator("npu", names={"x": "self", "cos": "r1", "sin": "r2"})
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Return x * r1 + rot(x) * r2, where rot rotates the two halves or adjacent pairs, or is x @ `rotate`."""
    check_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    x = _checked(self, r1, r2, paired=rotate is None)
    if rotate is None:
        rotated = rotate_half(x, interleaved=rotary_mode == "interleave")
    elif rotate.shape == (x.shape[-1],) * 2:
        rotated = x @ rotate.to(x.dtype)
    else:
        raise wrong_shape("rotate", rotate, (x.shape[-1],) * 2)
    return torch.addcmul(x * r1, rotated, r2).to(self.dtype)


@operator("npu")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Put the even channels before the odd ones, and rotate those two halves, which stay in that order."""
    upcast = _checked(x, cos, sin, paired=True)
    even, odd = upcast[..., ::2], upcast[..., 1::2]
    return torch.addcmul(torch.cat([even, odd], -1) * cos, torch.cat([-odd, even], -1), sin).to(x.dtype)


def _checked(x: Tensor, cos: Tensor, sin: Tensor, paired: bool) -> Tensor:
    """Check x and its tables, and return x in float32 at least."""
    if not x.is_floating_point() or not x.dim() or (paired and x.shape[-1] % 2):
        raise wrong_shape("x", x, "a float tensor with an even number of channels")
    for name, table in (("cos", cos), ("sin", sin)):
        sizes = zip(reversed(table.shape), reversed(x.shape), strict=False)
        broadcasts = table.dim() <= x.dim() and all(size in (1, full) for size, full in sizes)
        if not broadcasts or table.shape[-1:] != x.shape[-1:]:
            raise wrong_shape(name, table, f"{tuple(x.shape)}, or broadcast to that but for its last axis")
    return x.to(torch.promote_types(x.dtype, torch.float32))


@operator("npu", names={"x": "kv", "weight": "gamma", "eps": "epsilon", "slots": "index"})
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Written,
    ckv_cache: Written,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Normalise the latent channels of `kv`, rotate the others, and store both. A scaled cache holds int8(x * scale).

    The results are `(k_cache, ckv_cache, k_rope, c_kv)`.
    """
    refuse(k_rope_offset=k_rope_offset, c_kv_offset=c_kv_offset, v=v)
    check_choice("cache_mode", cache_mode, _CACHE_MODES)
    if kv.dim() != 4 or kv.shape[1] != 1 or gamma.dim() != 1 or len(gamma) >= kv.shape[3]:
        raise wrong_shape(
            "kv", kv, f"(B, 1, S, latent + rotary channels), where gamma is (latent,): {tuple(gamma.shape)}"
        )
    for name, cache in (("k_cache", k_cache), ("ckv_cache", ckv_cache)):
        check_choice(f"the dtype of {name}", cache.dtype, (kv.dtype, torch.int8))
    upcast = kv.float()
    c_kv = rms_norm(upcast[..., : len(gamma)], gamma.float(), eps=epsilon)
    k_rope = npu_interleave_rope(upcast[..., len(gamma) :], cos, sin)

    rope_pages = _pages("k_cache", k_cache, k_rope, cache_mode)
    latent_pages = _pages("ckv_cache", ckv_cache, c_kv, cache_mode)
    if k_cache.shape[:3] != ckv_cache.shape[:3]:
        raise wrong_shape("ckv_cache", ckv_cache, "that of k_cache, but for its last axis")
    slots = _slots(index, kv.shape[0], kv.shape[2], rope_pages.shape[-2], cache_mode)
    keys = _scaled("k_rope_scale", k_rope_scale, k_rope, k_cache)
    latents = _scaled("c_kv_scale", c_kv_scale, c_kv, ckv_cache)
    store(keys, latents, rope_pages, latent_pages, slots, "PA_NZ" if cache_mode.endswith("NZ") else "PA_BNBD")
    return k_cache, ckv_cache, k_rope.to(kv.dtype), c_kv.to(kv.dtype)


def _pages(name: str, cache: Tensor, tokens: Tensor, mode: str) -> Tensor:
    """View the cache in layout PA_BNBD or PA_NZ. In mode "Norm" each sequence is a page."""
    channels = tokens.shape[-1]
    if mode == "Norm":
        if cache.dim() != 4 or (cache.shape[0], cache.shape[1], cache.shape[3]) != (len(tokens), 1, channels):
            raise wrong_shape(name, cache, f"({len(tokens)}, 1, positions, {channels}) in mode 'Norm'")
        return cache
    if cache.shape[2:] != (1, channels) or 0 in cache.shape:
        raise wrong_shape(name, cache, f"(pages, page size, 1, {channels}) in mode {mode!r}")
    if not mode.endswith("NZ"):
        return cache.transpose(1, 2)
    width = nz_group(Spec.of(name, cache))
    if channels % width or not cache[0].is_contiguous():
        raise ValueError(f"{name} must have dense pages, and a multiple of {width} channels, in mode {mode!r}")
    return cache.view(len(cache), 1, -1, cache.shape[1], width)


def _slots(index: Tensor, batch: int, length: int, page_size: int, mode: str) -> Tensor:
    """Return each token's slot. `index` holds positions ("Norm"), pages' first slots ("PA_BLK_*") or else slots."""
    by_page = mode.startswith("PA_BLK")
    entries = -(-length // page_size) if by_page else length
    if index.numel() != batch * entries or index.dtype not in INDICES:
        raise wrong_shape("index", index, f"{batch} * {entries} integers in mode {mode!r}")
    index = index.reshape(batch, entries)
    if mode == "Norm":
        # A position past the end gets a slot outside the cache, which is refused, and not one of the next sequence.
        starts = torch.arange(batch, device=index.device)[:, None] * page_size
        slots = (starts + index).where(index < page_size, batch * page_size)
    elif by_page:
        positions = torch.arange(length, device=index.device)
        index = index[:, positions // page_size]
        slots = index + positions % page_size
    else:
        return index.flatten()
    return slots.where(index >= 0, -1).flatten()


def _scaled(name: str, scale: Tensor | None, tokens: Tensor, cache: Tensor) -> Tensor:
    """Return the tokens as (tokens, 1, channels), times their scale if the cache is int8."""
    if (scale is not None) != (cache.dtype == torch.int8):
        raise ValueError(f"{name} must be given if its cache is int8, and only then, but that is {cache.dtype}")
    tokens = tokens.reshape(-1, 1, tokens.shape[-1])
    if scale is not None and scale.numel() not in (1, tokens.shape[-1]):
        raise wrong_shape(name, scale, f"({tokens.shape[-1]},) or (1,)")
    return tokens if scale is None else tokens * scale.flatten()
