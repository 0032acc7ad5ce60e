"""Strides, bounds, and weights that change."""

import pytest
import torch

from attnkit import mla_preprocess
from tests.support.accuracy import assert_identical
from tests.support.memory import STRIDES, guarded, map_tensors, spread
from tests.support.mla import CACHE_MODES, copied, make_call, outcome, to_nz

ODD = {"hidden": 77, "rank": 45, "nope": 21, "latent": 83, "rotary": 6}
CALLS = {
    "int8": lambda: make_call("per_tensor_asymm", "int8_nz", nope=17),
    "odd int8": lambda: make_call("per_token_asymm", "combined", **ODD),
    "floats": lambda: make_call("none", "nz", nope=17),
    "odd floats": lambda: make_call("none", "split", torch.float32, **ODD),
    "NZ weights": lambda: {name: to_nz(x) if name.startswith("w_") else x for name, x in make_call().items()},
}
each_call = pytest.mark.parametrize("kind", CALLS)


@each_call
@pytest.mark.parametrize("strides", STRIDES)
def test_strides(backend, kind, strides):
    call = CALLS[kind]()
    assert_identical(outcome(map_tensors(STRIDES[strides], copied(call))), outcome(call))


@each_call
@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_outside_the_tensors_is_touched(backend, kind, side):
    call = CALLS[kind]()
    call["slot_mapping"][:] = torch.tensor([0, -1, 14, 3, 4, 5, 9, 10, 11])
    assert_identical(outcome(map_tensors(lambda x: guarded(x, side), call)), outcome(call))


def test_caches_may_be_parts_of_one_buffer(backend):
    call = make_call()
    both = torch.cat([call["kv_cache"], call["rope_cache"]], -1)
    assert_identical(outcome(call | {"kv_cache": both[..., :64], "rope_cache": both[..., 64:]}), outcome(call))


@pytest.mark.parametrize("cache_mode", CACHE_MODES)
def test_negative_slots_write_nothing(backend, cache_mode):
    call = make_call(cache_mode=cache_mode)
    caches = sum(name.endswith("_cache") for name in call)
    skipped = outcome(copied(call) | {"slot_mapping": torch.tensor([-1, -2, -(2**63)] * 3)})
    assert_identical(skipped[-caches:], outcome(call, lambda **_: ()))
    assert_identical(skipped[:-caches], outcome(call)[:-caches])


def test_a_block_past_element_2_to_the_31(backend):
    call = make_call(cache_mode="combined", tokens=1) | {"slot_mapping": torch.tensor([0], dtype=torch.int32)}
    far = spread(call["kv_cache"], 2050, 2**20)
    mla_preprocess(**call | {"kv_cache": far, "slot_mapping": call["slot_mapping"] + 2049 * 5})
    assert_identical(far[2049, 0], outcome(call)[-1][0, 0])


def test_weights_that_change_unseen_are_read_afresh():
    with torch.inference_mode():
        call, other = make_call("per_token_symm"), make_call("per_token_symm")
        outcome(call)
        for name in ("w_down", "w_uq", "w_uk"):
            call[name].copy_(other[name])
        assert_identical(outcome(copied(call)), outcome(call))
