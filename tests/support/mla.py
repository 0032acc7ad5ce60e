"""Calls of `mla_preprocess`, and a formula for it that shares nothing with the package."""

import torch

import attnkit
from tests.support.memory import map_tensors

QUANT_MODES = ("per_tensor_asymm", "per_token_symm", "per_token_asymm", "none")
CACHE_MODES = ("combined", "split", "int8_nz", "nz")
CALL_ARGUMENTS = ("x", "cos", "sin", "slot_mapping", "kv_cache", "rope_cache")
CACHES = CALL_ARGUMENTS[-2:]
PAGE_SIZE = 5


def to_nz(x):
    """(..., rows, channels) as (..., groups, rows, group)."""
    return x.unflatten(-1, (-1, 32 if x.dtype == torch.int8 else 16)).transpose(-2, -3).contiguous()


def make_call(
    quant_mode="none",
    cache_mode="split",
    dtype=torch.bfloat16,
    *,
    tokens=9,
    hidden=128,
    heads=3,
    rank=64,
    nope=16,
    latent=64,
    rotary=16,
):
    """Every optional tensor is there. The caches hold noise, and the second token has a negative slot."""

    def normal(*shape, gain=1.0):
        return (torch.randn(shape) * gain).to(dtype)

    def int8s(*shape, most=128):
        return torch.randint(-most, most, shape, dtype=torch.int8)

    call = {"quant_mode": quant_mode, "cache_mode": cache_mode, "return_q_latent": True}
    call |= {"x": normal(tokens, hidden), "cos": normal(tokens, rotary), "sin": normal(tokens, rotary)}
    call |= {"w_uk": normal(heads, nope, latent, gain=nope**-0.5), "q_norm_weight": None}
    for name, width in (("input", hidden), ("q", rank), ("kv", latent)):
        call |= {f"{name}_norm_weight": 1 + normal(width, gain=0.2)} if width else {}
        call |= {f"{name}_norm_bias": normal(width, gain=0.3)} if width and name != "kv" else {}
    shapes = (latent + rotary + rank, hidden), (heads * (nope + rotary), rank or hidden)
    for name, source, scale, (rows, depth) in zip(
        ("down", "uq"), ("input", "q"), (1 / 47.3, 1 / 37.1), shapes, strict=True
    ):
        call[f"w_{name}"] = normal(rows, depth, gain=depth**-0.5) if quant_mode == "none" else int8s(rows, depth)
        descale = (torch.rand(rows) + 0.5) * depth**-0.5 / 74
        call[f"{name}_descale"] = descale * scale if quant_mode == "per_tensor_asymm" else descale
        call[f"{name}_bias"] = torch.randint(-9999, 9999, (rows,), dtype=torch.int32)
        call |= {f"{source}_scale": torch.tensor([scale]), f"{source}_offset": int8s(1, most=20)}
    call |= {"kv_cache_scale": torch.tensor([0.02]).to(dtype), "q_nope_scale": torch.rand(heads) * 30 + 30}

    pages = tokens // PAGE_SIZE + 2
    call["slot_mapping"] = torch.randperm(pages * PAGE_SIZE)[:tokens]
    call["slot_mapping"][1:2] = -1 - tokens % 2
    latents, keys = normal(pages, PAGE_SIZE, latent), normal(pages, PAGE_SIZE, rotary)
    if cache_mode == "combined":
        return call | {"kv_cache": torch.cat([latents, keys], -1)[:, :, None]}
    if cache_mode == "split":
        return call | {"kv_cache": latents[:, :, None], "rope_cache": keys[:, :, None]}
    return call | {
        "kv_cache": to_nz(latents if cache_mode == "nz" else int8s(*latents.shape)),
        "rope_cache": to_nz(keys),
    }


def without_ignored(call):
    """The arguments that the call's modes use."""
    static, cache_scales = ("_scale", "_offset", "down_bias", "uq_bias"), ("kv_cache_scale", "q_nope_scale")
    ignored = {"per_tensor_asymm": (), "none": (*static, "_descale")}.get(call["quant_mode"], static)
    used = {name: x for name, x in call.items() if not name.endswith((*ignored, *cache_scales))}
    return used | {name: call[name] for name in cache_scales if call["cache_mode"] == "int8_nz"}


def copied(call):
    return map_tensors(torch.clone, call)


def through_module(**call):
    arguments = [call.pop(name, None) for name in CALL_ARGUMENTS]
    return attnkit.nn.MLAPreprocess(**call)(*arguments)


def outcome(call, operator=attnkit.mla_preprocess):
    """The results and then the caches, which are changed in place."""
    results = operator(**call)
    return *(results if isinstance(results, tuple) else [results]), *(call[name] for name in CACHES if name in call)


def slot_rows(call):
    """The latents and the rotary keys, as (slots, channels)."""
    caches = [call[name] for name in CACHES if name in call]
    rows = [(x.transpose(1, 2) if "nz" in call["cache_mode"] else x).flatten(2).flatten(0, 1) for x in caches]
    return rows if len(rows) == 2 else rows[0].tensor_split([len(call["kv_norm_weight"])], -1)


def formula(call):
    """q_nope, q_rope, q_latent, the latent and the rotary key in float64, before their last rounding."""
    dtype, mode = call["x"].dtype, call["quant_mode"]
    c = {name: x.double() for name, x in call.items() if isinstance(x, torch.Tensor)}

    def rms(v, name):
        if f"{name}_norm_weight" not in c:
            return v
        v = v / (v.square().mean(-1, keepdim=True) + call.get("eps", 1e-6)).sqrt()
        return v * c[f"{name}_norm_weight"] + c.get(f"{name}_norm_bias", 0)

    def sat(v):
        return v.round(decimals=9).round().clamp(-128, 127)  # the first keeps exact ties exact

    def linear(v, name, source):
        w, high, low = c[f"w_{name}"].T, v.amax(-1, keepdim=True), v.amin(-1, keepdim=True)
        if mode == "none":
            return v.to(dtype).double() @ w
        if mode == "per_tensor_asymm":
            acc = sat(v / c[f"{source}_scale"] + c.get(f"{source}_offset", 0)) @ w
            return (acc + c.get(f"{name}_bias", 0)) * c[f"{name}_descale"]
        s = torch.maximum(high, -low) / 127 if mode == "per_token_symm" else (high - low) / 255
        s = s.where(s != 0, 1)
        o = 0 if mode == "per_token_symm" else -(high + low) / (2 * s)
        return (sat(v / s + o) @ w - o * w.sum(0)) * c[f"{name}_descale"] * s

    def rope(v):
        if "cos" not in c:
            return v
        return (
            v * c["cos"][:, None] + torch.cat([-v[..., rotary // 2 :], v[..., : rotary // 2]], -1) * c["sin"][:, None]
        )

    heads, nope, latent = c["w_uk"].shape
    rotary = len(c["w_uq"]) // heads - nope
    h = rms(c["x"], "input")
    d = linear(h, "down", "input").to(dtype).double()
    q_latent = rms(d[:, latent + rotary :], "q") if "q_norm_weight" in c else h
    u = linear(q_latent, "uq", "q").to(dtype).double().unflatten(1, (heads, -1))
    q_nope, latents = torch.einsum("thn,hnl->thl", u[..., :nope], c["w_uk"]), rms(d[:, :latent], "kv")
    if call["cache_mode"] == "int8_nz":
        q_nope, latents = sat(q_nope.to(dtype) * c["q_nope_scale"][:, None]), sat(latents / c["kv_cache_scale"])
    return q_nope, rope(u[..., nope:]), q_latent, latents, rope(d[:, None, latent : latent + rotary])[:, 0]


def check_call(call):
    """Against the formula. Slots that no token has, and all other arguments, must keep their bits."""
    before, results = copied(call), attnkit.mla_preprocess(**call)
    if call["cache_mode"] == "combined":
        results = *results[0].tensor_split([len(call["kv_norm_weight"])], -1), results[1]
    expected, slots = formula(before), call["slot_mapping"]
    for name, actual, exact in zip(("q_nope", "q_rope", "q_latent"), results, expected, strict=False):
        assert actual.dtype == (call["kv_cache"] if name == "q_nope" else call["x"]).dtype
        assert_near(actual, exact, name, call["quant_mode"])
    for name, rows, old, exact in zip(CACHES, slot_rows(call), slot_rows(before), expected[3:], strict=True):
        assert_near(rows[slots[slots >= 0]], exact[slots >= 0], name, call["quant_mode"])
        unused = ~torch.isin(torch.arange(len(rows)), slots)
        assert torch.equal(rows[unused], old[unused])
    assert all(torch.equal(x, before[name]) for name, x in call.items() if torch.is_tensor(x) and name not in CACHES)


def assert_near(actual, exact, name, quant_mode):
    """Each token is within a rounding or two. But a number so near a tie that it took the other value moves a whole
    token, so one in eight of the quantised may be a few steps out."""
    assert actual.shape == exact.shape
    errors, sizes = ((x.flatten(1).double().square().mean(1).sqrt()) for x in (actual - exact, exact))
    allowed = 0.2 if actual.dtype == torch.int8 else sizes * (torch.finfo(actual.dtype).eps + 2**-20)
    moved = ~(errors <= allowed)
    assert moved.sum() <= (0 if quant_mode == "none" and actual.is_floating_point() else len(errors) // 8), (
        f"{name} is off by {errors / sizes}"
    )
    assert (errors <= 0.02 * sizes)[moved].all(), f"{name} is off by {errors / sizes}"
