"""`fused_rope`, against the steps of a decoder layer taken one at a time."""

import pytest
import torch

from attnkit.ops.rope import _prepare_fused, fused_rope
from attnkit.ops.rope.lower import RopeFusion
from tests.support import rope_formula
from tests.support.accuracy import assert_accurate, assert_identical

BATCH, HEADS, KV_HEADS, CAPACITY = 2, 4, 2, 9


def layer(dtype=torch.float32, tokens=3, size=40, rotary=24, cached=True):
    """The projections are column slices of one tensor."""
    qkv = torch.randn(BATCH, tokens, (HEADS + 2 * KV_HEADS) * size).to(dtype)
    tensors = dict(zip("qkv", qkv.split([HEADS * size, KV_HEADS * size, KV_HEADS * size], -1), strict=True))
    tensors |= {name: torch.randn(1, tokens, rotary).to(dtype) for name in ("cos", "sin")}
    caches = {name: torch.full((BATCH, KV_HEADS, CAPACITY, size), 7.0).to(dtype) for name in ("k_cache", "v_cache")}
    return tensors | caches if cached else tensors


def formula(tensors, fusion, precision):
    def heads(name):
        x = tensors[name].unflatten(-1, (-1, fusion.head_dim))
        if (weight := tensors.get(f"{name}_norm_weight")) is None:
            return x
        wide = torch.promote_types(precision, torch.float32)
        n = x.to(wide) * (x.to(wide).square().mean(-1, keepdim=True) + fusion.eps).rsqrt()
        return ((n.to(precision) if fusion.round_first else n) * (weight.to(wide) + fusion.weight_plus_one)).to(
            precision
        )

    tables = tensors["cos"], tensors["sin"]
    return rope_formula.rope(heads("q"), heads("k"), *tables, interleaved=fusion.interleaved, precision=precision)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("fusion", "rotary", "normed"),
    [
        (RopeFusion(64), 64, ""),
        (RopeFusion(40, eps=1e-6, round_first=True), 24, "qk"),
        (RopeFusion(18, interleaved=True, eps=0.5, weight_plus_one=True), 18, "k"),
    ],
)
def test_it_normalises_rotates_and_appends(backend, dtype, fusion, rotary, normed, cached):
    tensors = layer(dtype, size=fusion.head_dim, rotary=rotary, cached=cached)
    tensors |= {f"{name}_norm_weight": torch.randn(fusion.head_dim).to(dtype) for name in normed}
    results = fused_rope(dict(tensors), fusion, 6)
    if cached:
        keys, values = (tensors[name].transpose(1, 2) for name in ("k_cache", "v_cache"))
        results = results, keys[:, 6:]
        assert_identical(values[:, 6:].flatten(2), tensors["v"])
        assert (keys[:, :6] == 7).all()
        assert (values[:, :6] == 7).all()
    for three in zip(results, formula(tensors, fusion, torch.float64), formula(tensors, fusion, dtype), strict=True):
        assert_accurate(*three)


def test_a_growing_cache_is_lowered_once():
    tensors = layer(tokens=1)
    _prepare_fused.cache_clear()
    for offset in range(CAPACITY):
        fused_rope(dict(tensors), RopeFusion(40), offset)
    assert _prepare_fused._prepare.cache_info().misses == 1
    assert_identical(tensors["v_cache"], tensors["v"].view(BATCH, KV_HEADS, 1, 40).expand(-1, -1, CAPACITY, -1))


@pytest.mark.parametrize("offset", [-1, CAPACITY - 2])
def test_tokens_must_fit_the_cache(offset):
    tensors = layer()
    with pytest.raises(ValueError, match=f"offset is {offset}, but 3 tokens must fit from there in a cache of 9"):
        fused_rope(dict(tensors), RopeFusion(40), offset)
    assert (tensors["k_cache"] == 7).all()


def test_it_steps_aside_for_autograd():
    tensors = layer() | {"q_norm_weight": torch.ones(40, requires_grad=True)}
    assert fused_rope(dict(tensors), RopeFusion(40)) is None
    assert (tensors["k_cache"] == 7).all()
    with torch.no_grad():
        assert fused_rope(dict(tensors), RopeFusion(40)).shape == (BATCH, 3, HEADS, 40)
