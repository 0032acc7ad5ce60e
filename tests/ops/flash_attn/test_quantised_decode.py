"""Decode over quantised caches in bfloat16, where the CPU multiplies q and P as int16."""

import math

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical, assert_stays_inside, attend, check_attention
from tests.support.cases import Case
from tests.support.quantisation import Scheme

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.large]


@pytest.fixture(params=[Scheme("int8", 5, 5), Scheme("int4", 3, 3, offsets=True), Scheme("fp4", 6, 6)], ids=str)
def case(request):
    return Case((1, 1), (200, 77), head_size=64, dtype=torch.bfloat16, layout_kv="PA_BBND", scheme=request.param)


def test_any_rows_and_channels(case):
    step = case.scheme.channel_multiple(case.layout_kv)
    for group, size in enumerate((1024, 33, 96, 72, 256, 160, 128), 1):
        size += -size % step
        call = case.call(group=group, head_size=size, value_size=max(size - 32, 32), page_size=(16, 37, 128)[group % 3])
        check_attention(call)
        assert_stays_inside(call, "end")


def test_rows_may_see_different_keys(case):
    call = case.call(q_lengths=(3, 2), extras=("sinks",)) | {"mask_mode": "band", "win_left": 70, "win_right": 0}
    out, _ = check_attention(call)
    assert_identical(attnkit.flash_attn(**call), out)


def test_small_channels_of_q_count_beside_a_large_one(case):
    """The large one meets only zeros, so the scores come from the low term alone."""
    call = case.call(scheme=case.scheme._replace(offsets=False))
    call["k"][..., 0], call["q"][..., 0] = 0, 2.0**13
    check_attention(call)


def test_many_small_probabilities_count_beside_a_large_one(case):
    call = case.call(kv_lengths=(3000, 64))
    check_attention(call, q=call["q"] * 4)


@pytest.mark.parametrize("name", ["q", "v_scale"])
def test_nan_survives_the_integers(name):
    case = Case((1, 1), (200, 77), dtype=torch.bfloat16, scheme=Scheme("int8", 3, 3))
    call = case.call()
    expected, _ = attend(call)
    if name == "q":
        call["q"][0, 0, 1, 5] = expected[0, 0, 1] = math.nan
    else:
        call["v_scale"][0, 1, 70] = expected[0, 0, case.group :] = math.nan
    assert_identical(attend(call)[0], expected)
