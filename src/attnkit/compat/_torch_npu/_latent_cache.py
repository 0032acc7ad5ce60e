"""torch_npu's operator that normalises MLA's latents, rotates its keys, and caches both."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnkit.backends import Choice
from attnkit.compat._shared import refuse, wrong_shape
from attnkit.compat._torch_npu._cache import store
from attnkit.compat._torch_npu._operator import Written, operator
from attnkit.compat._torch_npu._rotary import check_rotation, npu_interleave_rope
from attnkit.literals import PagedLayout
from attnkit.ops.checks import FLOATS, INDICES, check_choice, check_one_device
from attnkit.ops.direct import Prepared
from attnkit.ops.layouts import nz_group
from attnkit.ops.norm import prepare_rms_norm, rms_norm
from attnkit.ops.rope import prepare_rope
from attnkit.ops.write_kv_cache import prepare_cache_write
from attnkit.problem.view import Spec, Specs

_BY_SLOT: dict[str, PagedLayout] = {"PA": "PA_BBND", "PA_BNSD": "PA_BBND", "PA_NZ": "PA_NZ"}
_LAYOUTS: dict[str, PagedLayout] = {"Norm": "PA_BNBD", **_BY_SLOT, "PA_BLK_BNSD": "PA_BBND", "PA_BLK_NZ": "PA_NZ"}
_Results = tuple[Tensor, Tensor, Tensor, Tensor]


@operator("npu", names={"x": "kv", "weight": "gamma", "eps": "epsilon", "slots": "index", "v_cache": "ckv_cache"})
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
) -> _Results:
    """Normalise the latent channels of `kv`, rotate the others, and store both. A scaled cache holds int8(x * scale).

    The results are `(k_cache, ckv_cache, k_rope, c_kv)`.
    """
    refuse(k_rope_offset=k_rope_offset, c_kv_offset=c_kv_offset, v=v)
    tensors = {"kv": kv, "gamma": gamma, "cos": cos, "sin": sin, "index": index}
    tensors["k_cache"], tensors["ckv_cache"] = k_cache, ckv_cache
    if k_rope_scale is c_kv_scale is None and (direct := _prepare.unless_watched(tensors, (epsilon, cache_mode))):
        return direct(kv, gamma, cos, sin, index, k_cache, ckv_cache)

    rope_pages, latent_pages = _checked_pages(**tensors, mode=cache_mode)
    (batch, _, length, channels), latent = kv.shape, gamma.shape[0]
    x = kv if k_cache.dtype == ckv_cache.dtype == kv.dtype else kv.float()  # so that quantising is the only rounding
    latents, keys = x.split_with_sizes((latent, channels - latent), -1)
    c_kv = rms_norm(latents, gamma if gamma.dtype == x.dtype else gamma.float(), eps=epsilon)
    k_rope = npu_interleave_rope(keys, cos, sin)
    slots = _slots(index, batch, length, k_cache, cache_mode)
    keys = _scaled("k_rope_scale", k_rope_scale, k_rope, k_cache)
    latents = _scaled("c_kv_scale", c_kv_scale, c_kv, ckv_cache)
    store(keys, latents, rope_pages, latent_pages, slots, _LAYOUTS[cache_mode])
    return k_cache, ckv_cache, k_rope.to(kv.dtype), c_kv.to(kv.dtype)


@Prepared
def _prepare(specs: Specs, choice: Choice, epsilon: float, mode: str) -> Callable[..., _Results] | None:
    """Prepare the three launches, or return None if a tensor needs converting first.

    Each view would cost a call as much as a kernel does, so the launches get whole tensors, with the specs of views.
    """
    outlines = {
        name: torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for name, x in specs.items()
    }
    pages = _checked_pages(**outlines, mode=mode)
    kv, gamma, cos, sin, index, *caches = specs.values()
    if not {kv.dtype, cos.dtype, sin.dtype} <= {*FLOATS} or gamma.dtype not in (kv.dtype, torch.float32):
        return None
    if cos.shape != sin.shape or 0 in kv.shape or any(cache.dtype != kv.dtype for cache in caches):
        return None
    check_one_device(specs.values())
    (batch, _, length, channels), latent = kv.shape, gamma.shape[0]
    tokens, rotary, holds_slots = batch * length, channels - latent, len(index.shape) == 1 and mode in _BY_SLOT

    def dense(name: str, *shape: int, dtype: torch.dtype = kv.dtype) -> Spec:
        return Spec.dense(name, dtype, shape, kv.device)

    def viewed(name: str, view: Tensor) -> Spec:
        return Spec.of(name, view)._replace(device=kv.device)

    norm_specs = {"x": viewed("x", outlines["kv"][..., :latent]), "weight": gamma._replace(name="weight")}
    rope_specs = {name: viewed(name, outlines[name].expand(batch, 1, length, rotary)) for name in ("cos", "sin")}
    rope_specs["q"] = dense("q", batch, 1, length, rotary)
    write_specs = {
        "k": dense("k", tokens, 1, rotary),
        "v": dense("v", tokens, 1, latent),
        "k_cache": viewed("k_cache", pages[0]),
        "v_cache": viewed("v_cache", pages[1]),
        "slots": index._replace(name="slots") if holds_slots else dense("slots", tokens, dtype=torch.int64),
    }
    normalise = prepare_rms_norm(norm_specs, choice, epsilon)
    rotate = prepare_rope(rope_specs, choice, "BNSD", False, False, False)
    write = prepare_cache_write(write_specs, choice, _LAYOUTS[mode], 0, 0)
    step = kv.strides[3]
    evens_then_odds = (batch, length, 2, rotary // 2), (kv.strides[0], kv.strides[2], step, 2 * step)
    last: tuple[object, Tensor] = None, outlines["index"]

    def slots_of(index: Tensor, cache: Tensor) -> Tensor:
        """Reuse the last call's slots: all layers of a step have one index, and comparing it is far cheaper."""
        nonlocal last
        values, (known, slots) = index.tolist() if index.is_cpu else None, last
        if values is None or values != known:
            slots = _slots(index, batch, length, cache, mode).to(torch.int64, copy=True)
            last = values, slots
        return slots

    def call(
        kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, k_cache: Tensor, ckv_cache: Tensor
    ) -> _Results:
        c_kv = normalise({"x": kv, "weight": gamma})
        halves = kv.as_strided(*evens_then_odds, kv.storage_offset() + latent * step).contiguous()
        k_rope = rotate({"q": halves, "cos": cos, "sin": sin})
        slots = index if holds_slots else slots_of(index, k_cache)
        write({"k": k_rope, "v": c_kv, "k_cache": k_cache, "v_cache": ckv_cache, "slots": slots})
        return k_cache, ckv_cache, k_rope, c_kv

    return call


def _checked_pages(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, k_cache: Tensor, ckv_cache: Tensor, mode: str
) -> tuple[Tensor, Tensor]:
    """Check a call's shapes, and view its caches in the mode's layout."""
    check_choice("cache_mode", mode, _LAYOUTS)
    shape, sizes = kv.shape, gamma.shape
    if len(shape) != 4 or shape[1] != 1 or len(sizes) != 1 or sizes[0] >= shape[3]:
        raise wrong_shape("kv", kv, f"(B, 1, S, latent + rotary channels), where gamma is (latent,): {tuple(sizes)}")
    (batch, _, length, channels), latent = shape, sizes[0]
    for name, cache in (("k_cache", k_cache), ("ckv_cache", ckv_cache)):
        check_choice(f"the dtype of {name}", cache.dtype, (kv.dtype, torch.int8))
    check_rotation(kv[..., latent:], cos, sin, paired=True)
    rope_pages = _pages("k_cache", k_cache, batch, channels - latent, mode)
    latent_pages = _pages("ckv_cache", ckv_cache, batch, latent, mode)
    if k_cache.shape[:3] != ckv_cache.shape[:3]:
        raise wrong_shape("ckv_cache", ckv_cache, "that of k_cache, but for its last axis")
    entries = -(-length // k_cache.shape[1]) if mode.startswith("PA_BLK") else length
    if index.numel() != batch * entries or index.dtype not in INDICES:
        raise wrong_shape("index", index, f"{batch} * {entries} integers in mode {mode!r}")
    return rope_pages, latent_pages


def _pages(name: str, cache: Tensor, batch: int, channels: int, mode: str) -> Tensor:
    """View the cache in its mode's layout. In mode "Norm" each sequence is a page."""
    shape = cache.shape
    if mode == "Norm":
        if len(shape) != 4 or (shape[0], shape[1], shape[3]) != (batch, 1, channels):
            raise wrong_shape(name, cache, f"({batch}, 1, positions, {channels}) in mode 'Norm'")
        return cache
    if len(shape) != 4 or (shape[2], shape[3]) != (1, channels) or 0 in shape:
        raise wrong_shape(name, cache, f"(pages, page size, 1, {channels}) in mode {mode!r}")
    if not mode.endswith("NZ"):
        return cache
    width = nz_group(Spec.of(name, cache))
    if channels % width or not cache[0].is_contiguous():
        raise ValueError(f"{name} must have dense pages, and a multiple of {width} channels, in mode {mode!r}")
    return cache.view(shape[0], 1, -1, shape[1], width)


def _slots(index: Tensor, batch: int, length: int, cache: Tensor, mode: str) -> Tensor:
    """Return each token's slot. `index` holds positions ("Norm"), pages' first slots ("PA_BLK_*") or else slots."""
    if mode in _BY_SLOT:
        return index.flatten()
    if mode == "Norm":
        # A position past the end gets a slot outside the cache, which is refused, and not one of the next sequence.
        index, page_size = index.reshape(batch, length), cache.shape[2]
        starts = torch.arange(batch, device=index.device)[:, None] * page_size
        slots = (starts + index).where(index < page_size, batch * page_size)
    else:
        positions, page_size = torch.arange(length, device=index.device), cache.shape[1]
        index = index.reshape(batch, -(-length // page_size))[:, positions // page_size]
        slots = index + positions % page_size
    return slots.where(index >= 0, -1).flatten()


def _scaled(name: str, scale: Tensor | None, tokens: Tensor, cache: Tensor) -> Tensor:
    """Return the tokens as (tokens, 1, channels), times their scale if the cache is int8."""
    if (scale is not None) != (cache.dtype == torch.int8):
        raise ValueError(f"{name} must be given if its cache is int8, and only then, but that is {cache.dtype}")
    tokens = tokens.view(-1, 1, tokens.shape[-1])
    if scale is not None and scale.numel() not in (1, tokens.shape[-1]):
        raise wrong_shape(name, scale, f"({tokens.shape[-1]},) or (1,)")
    return tokens if scale is None else tokens * scale.flatten()
