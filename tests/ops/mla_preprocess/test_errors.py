"""Bad arguments raise ValueError, by name, before either cache is written."""

import math
import re

import pytest
import torch

from attnkit import mla_preprocess
from tests.support.accuracy import assert_identical
from tests.support.mla import CACHES, copied, make_call, to_nz

NEEDED = ("x", "w_down", "w_uq", "kv_norm_weight", "w_uk", "cos", "sin", "slot_mapping", *CACHES)
NEEDED += ("input_scale", "q_scale", "down_descale", "uq_descale", "kv_cache_scale", "q_nope_scale")
OPTIONAL = ("input_norm_weight", "input_norm_bias", "q_norm_bias", "input_offset", "q_offset", "down_bias", "uq_bias")


@pytest.fixture
def call():
    return make_call("per_tensor_asymm", "int8_nz")


def assert_refused(call, message, **changes):
    caches = {name: x for name, x in (call | changes).items() if name in CACHES and torch.is_tensor(x)}
    before = copied(caches)
    with pytest.raises(ValueError, match=re.escape(message)):
        mla_preprocess(**call | changes)
    assert_identical(caches, before)


@pytest.mark.parametrize("name", NEEDED)
def test_missing(call, name):
    assert_refused(call, f"{name} is None, but is required", **{name: None})


@pytest.mark.parametrize("name", [*NEEDED, *OPTIONAL, "q_norm_weight"])
def test_wrong_type_dtype_or_rank(call, name):
    assert_refused(call, f"{name} is of type list", **{name: [1]})
    assert_refused(call, f"{name} has dtype float64", **{name: call[name].double()})
    assert_refused(call, f"{name} has shape", **{name: call[name][None, None, None]})


@pytest.mark.parametrize("name", sorted({*NEEDED, *OPTIONAL} - {"x", "kv_norm_weight"}))
def test_wrong_width(call, name):
    assert_refused(call, f"{name} has shape", **{name: torch.cat([call[name]] * 2, -1)})


@pytest.mark.parametrize("slot", [15, 2**40])
def test_a_slot_out_of_range(backend, call, slot):
    call["slot_mapping"][-1] = slot
    assert_refused(call, f"slot_mapping[8] is {slot}, but the cache has 15 slots")


@pytest.mark.parametrize("name", ["input_scale", "q_scale", "kv_cache_scale"])
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_a_scale_that_cannot_divide(call, name, value):
    assert_refused(call, f"{name} is {value}, but must be finite", **{name: torch.tensor([value])})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eps", 0),
        ("eps", math.nan),
        ("quant_mode", 4),
        ("quant_mode", True),
        ("cache_mode", []),
        ("return_q_latent", 2),
    ],
)
def test_options(call, name, value):
    assert_refused(call, f"{name} is {value!r}", **{name: value})


def test_sizes_that_disagree():
    call = make_call()
    assert_refused(call, "for an even R above 0", w_down=call["w_down"][1:])
    assert_refused(call, "for an even R above 0", w_down=call["w_down"][16:])
    assert_refused(call, "H * (Dn + R) = 3 * (16 + 16) rows", w_uq=call["w_uq"][1:])
    assert_refused(call, "w_uk has shape (3, 0, 64)", w_uk=call["w_uk"][:, :0])
    assert_refused(call, "3 blocks of 5 slots, like kv_cache", rope_cache=call["rope_cache"][1:])
    assert_refused(call, "must be None when cache_mode is 'combined'", cache_mode="combined")
    assert_refused(call, "w_down has dtype bfloat16, but must be int8", quant_mode="per_token_symm")


def test_the_rules_of_nz():
    call = make_call(cache_mode="nz", nope=8)
    assert_refused(call, "with rows a multiple of 16", w_uq=to_nz(call["w_uq"]))
    assert_refused(call, "with Dn a multiple of 16", w_uk=to_nz(call["w_uk"]))
    uneven = to_nz(call["w_down"].repeat(2, 1)).unflatten(1, (-1, 16))[:, ::2]
    assert_refused(call, "its rows must be evenly spaced", w_down=uneven)
    assert_refused(call, "its blocks must be dense", kv_cache=torch.zeros(3, 5, 1, 80).bfloat16()[..., :64])
    assert_refused(make_call(rotary=6), "rope_cache would hold 6 channels", cache_mode="nz")


def test_a_depth_whose_sums_could_overflow():
    call = make_call("per_token_symm", tokens=1, hidden=2**17, heads=1, rank=1, latent=1, rotary=2)
    assert_refused(call, "w_down has 131072 columns, but int32 sums are exact only up to 131071")


def test_caches_that_overlap():
    call = make_call()
    assert_refused(call, "kv_cache shares memory with rope_cache", rope_cache=call["kv_cache"][..., :16])
    assert_refused(call, "kv_cache shares memory with kv_norm_weight", kv_norm_weight=call["kv_cache"][0, 0, 0])
    assert_refused(call, "kv_cache has strides", kv_cache=call["kv_cache"][:1].expand(3, -1, -1, -1))


def test_a_weight_without_memory(call):
    call["w_uk"].untyped_storage().resize_(0)
    assert_refused(call, "w_uk needs 6144 bytes")


def test_a_weight_on_another_device(call):
    assert_refused(call, "w_uk is on meta", w_uk=call["w_uk"].to("meta"))
