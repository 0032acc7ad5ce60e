"""Queries and keys in two parts."""

import pytest
import torch

from tests.support.accuracy import assert_stays_inside, check_attention
from tests.support.cases import LAYOUTS, Case
from tests.support.memory import STRIDES, map_tensors
from tests.support.process import threads
from tests.support.quantisation import Scheme

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(("layout_q", "layout_kv"), LAYOUTS)
def test_every_layout(case, dtype, layout_q, layout_kv):
    call = case.call(dtype=dtype, layout_q=layout_q, layout_kv=layout_kv, rope_size=16, spare=1)
    check_attention(call, mask_mode="causal")


@pytest.mark.parametrize("layout_kv", ["BSND", "PA_BBND", "PA_NZ"])
@pytest.mark.parametrize("q_mode", [None, 0, 3])
def test_the_scales_of_int8_do_not_touch_the_rotary_part(case, layout_kv, q_mode):
    scheme = Scheme("int8", 3, 3, offsets=True) if q_mode is None else Scheme("int8", 0, 0, False, True, q_mode)
    check_attention(case.call(dtype=torch.bfloat16, layout_kv=layout_kv, scheme=scheme, rope_size=48), softcap=5.0)


def test_the_parts_may_be_views_of_one_latent_cache(group, dtype):
    whole = Case((1, 2), (200, 45), 1, 4 * group, 576, dtype=dtype, layout_kv="PA_BBND").call()
    (q, q_rope), (k, k_rope) = (whole[name].split([512, 64], -1) for name in "qk")
    check_attention(whole, q=q, k=k, v=k, q_rope=q_rope, k_rope=k_rope)


@pytest.mark.parametrize("strides", STRIDES)
def test_they_may_have_any_strides(case, strides):
    check_attention(map_tensors(STRIDES[strides], case.call(dtype=torch.bfloat16, head_size=40, rope_size=24)))


def test_threads_may_share_the_keys(long_case, dtype):
    with threads(3):
        check_attention(long_case.call(dtype=dtype, rope_size=24))


@pytest.mark.parametrize(("head_size", "rope_size"), [(1, 1), (17, 7), (40, 33), (1023, 1), (1, 1023), (513, 511)])
def test_odd_and_largest_widths_stay_inside_the_tensors(group, dtype, head_size, rope_size):
    call = Case((3, 3), (137, 137), 3, group, head_size, 24, dtype, rope_size=rope_size).call()
    check_attention(call)
    for side in ("start", "end"):
        assert_stays_inside(call, side)
