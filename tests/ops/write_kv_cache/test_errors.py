"""Bad input is named, and changes nothing."""

import re

import pytest
import torch

from attnkit import write_kv_cache
from tests.support.cache_writes import FP8, INT8, assert_same_bits, copied, make_call


def assert_refused(call, message):
    before = copied(call)
    with pytest.raises(ValueError, match=re.escape(message)):
        write_kv_cache(**call)
    assert_same_bits(call, before)


@pytest.mark.parametrize(
    ("mode", "name", "index", "value", "message"),
    [
        (5, "slots", 3, 20, "slots[3] is 20, but the cache has 20 slots"),
        (5, "slots", 3, 2**32 + 1, "slots[3] is 4294967297"),
        (3, "positions", (3, 0), 2, "positions[3, 0] is 2, but k_scale covers 2 sequences"),
        (3, "positions", (3, 0), -1, "positions[3, 0] is -1"),
        (1, "positions", (3, 1), 300, "positions[3, 1] is 300, but k_scale covers 300 positions"),
        (1, "positions", (3, 1), -1, "positions[3, 1] is -1"),
        (7, "positions", (3, 1), 512, "positions[3, 1] is 512, but k_scale covers 512 positions"),
    ],
)
@pytest.mark.each_value
def test_contents_are_checked_on_every_call(backend, mode, name, index, value, message):
    call = make_call(FP8, mode)
    write_kv_cache(**copied(call))
    call[name][index] = value
    assert_refused(call, message)


def test_the_smaller_scale_sets_the_limit(backend):
    call = make_call(INT8, 1)
    assert_refused(call | {"v_scale": torch.ones(2, 299)}, "positions[0, 1] is 299, but v_scale covers 299 positions")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"layout_kv": "TND"}, "layout_kv is 'TND'"),
        (lambda c: {"k_quant_mode": 8}, "k_quant_mode is 8"),
        (lambda c: {"v_quant_mode": 5}, "v_quant_mode is 5"),
        (lambda c: {"slots": [0, 1, 2, 3]}, "slots is of type list"),
        (lambda c: {"slots": c["slots"].float()}, "slots has dtype float32"),
        (lambda c: {"slots": c["slots"][:3]}, "slots has shape (3,)"),
        (lambda c: {"k": c["k"].double()}, "k has dtype float64"),
        (lambda c: {"k": c["k"][None]}, "k has shape (1, 4, 3, 64)"),
        (lambda c: {"k": c["k"][..., :32]}, "k has shape (4, 3, 32)"),
        (lambda c: {"v": c["v"][:3]}, "v has shape (3, 3, 64)"),
        (lambda c: {"v": c["v"].half()}, "v has dtype float16"),
        (lambda c: {"v": None}, "v_cache is a tensor"),
        (lambda c: {"v": None, "v_cache": None}, "v_scale is a tensor"),
        (lambda c: {"v_cache": None}, "v_cache is None"),
        (lambda c: {"k_cache": c["k_cache"].long()}, "k_cache has dtype int64"),
        (lambda c: {"v_cache": c["v_cache"].half()}, "v_cache has dtype float16"),
        (lambda c: {"v_cache": c["v_cache"][:4]}, "v_cache has shape (4, 4, 3, 64)"),
        (lambda c: {"k_cache": c["k_cache"].half(), "v_cache": c["v_cache"].half()}, "k_scale is a tensor"),
        (lambda c: {"k_scale": None}, "k_scale is None"),
        (lambda c: {"k_scale": c["k_scale"][:, :2]}, "k_scale has shape (2, 2, 300)"),
        (lambda c: {"positions": None}, "positions is None, but is required"),
        (lambda c: {"positions": c["positions"].T}, "positions has shape (2, 4)"),
        (lambda c: {"k_cache": c["k_cache"][:1].expand(5, 4, 3, 64)}, "k_cache has strides (0, 192, 64, 1)"),
        (lambda c: {"v_cache": c["k_cache"]}, "k_cache shares memory with v_cache"),
        (lambda c: {"v_scale": c["k_scale"]}, "k_scale shares memory with v_scale"),
        (lambda c: {"slots": c["v_cache"].flatten()[-32:].view(torch.int64)}, "v_cache shares memory with slots"),
    ],
)
def test_arguments(change, message):
    call = make_call(INT8, 3)
    write_kv_cache(**copied(call))
    assert_refused(call | change(call), message)


def test_positions_that_no_scale_needs():
    assert_refused(make_call(INT8, 5) | {"positions": torch.zeros(4, 2).long()}, "positions is a tensor")


@pytest.mark.parametrize("mode", [0, 2, 7])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_given_scale_must_be_finite(backend, mode, value):
    call = make_call(FP8, mode)
    call["v_scale"].fill_(value)
    assert_refused(call, f"v_scale holds {value}")


def test_a_refused_write_leaves_autograd_alone():
    cache, k = torch.zeros(2, 4, 1, 16), torch.ones(1, 1, 16, requires_grad=True)
    with pytest.raises(ValueError, match="slots"):
        write_kv_cache(k, None, cache, None, torch.tensor([99]))
    assert not cache.requires_grad
