"""The scale, softcap, ALiBi, bias and sinks."""

import math

import pytest
import torch

from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import Case, probe
from tests.support.process import threads

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("scale", [None, 0.0, 1.0, -0.25])
def test_the_scale_is_taken_literally_and_defaults_to_that_of_q(case, scale):
    check_attention(case.call(value_size=48), softmax_scale=scale, mask_mode="causal")


@pytest.mark.parametrize("cap", [0.01, 2.0, 50.0, 1e4, 3e38])
def test_softcap_is_accurate_near_zero_and_in_saturation(case, cap):
    check_attention(case.call(), softcap=cap, mask_mode="causal")


def test_alibi_measures_from_the_bottom_right_diagonal_both_ways(group):
    out, _ = attend(probe(2, 3, group), alibi_slopes=torch.full((group,), math.log(2)))
    probs = torch.tensor([[1 / 2, 1, 1 / 2], [1 / 4, 1 / 2, 1]])
    means = probs @ torch.arange(3.0) / probs.sum(-1)
    torch.testing.assert_close(out, means[None, :, None, None].expand_as(out))


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
def test_softcap_comes_before_alibi_and_bias_and_spares_the_sinks(case, dtype, layout):
    check_attention(case.call(dtype=dtype, layout_q=layout, extras=("alibi_slopes", "attn_bias", "sinks")), softcap=1.0)


@pytest.mark.parametrize("bias_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_bias_has_a_dtype_of_its_own(case, bias_dtype):
    shape = len(case.q_lengths), case.kv_heads * case.group, max(case.q_lengths), max(case.kv_lengths)
    check_attention(case.call(), attn_bias=torch.randn(shape).to(bias_dtype))


def test_a_sink_is_an_unscaled_logit_without_a_value(group, dtype):
    sinks = torch.linspace(1, 3, group)
    out, lse = attend(probe(2, 5, group, dtype), sinks=sinks, softmax_scale=0.25)
    row_sum = 5 + sinks.exp()[:, None]
    torch.testing.assert_close(out, (sum(range(5)) / row_sum).to(dtype).expand_as(out))
    torch.testing.assert_close(lse, row_sum.log().expand_as(lse), rtol=0, atol=1e-6)


def test_a_sink_counts_once_when_threads_share_the_keys(long_case):
    with threads(7):
        check_attention(long_case.call(extras=("sinks",)))


@pytest.mark.parametrize("sink", [-math.inf, -1e4, 1e4])
def test_extreme_sinks_do_not_overflow(case, sink):
    check_attention(case.call(), sinks=torch.full((case.kv_heads * case.group,), sink), mask_mode="causal")


def test_only_a_row_whose_keys_are_all_masked_has_the_sink_as_its_lse(group):
    call = Case(q_lengths=(3, 2), kv_lengths=(2, 0), group=group, spare=1, extras=("sinks",)).call()
    out, lse = check_attention(call, mask_mode="causal")
    masked, padding, without_keys = (0, 0), (0, 3), (1, 0)
    torch.testing.assert_close(lse.mT[masked], call["sinks"])
    assert (lse.mT[padding] == math.inf).all()
    assert (lse.mT[without_keys] == math.inf).all()
    assert all((out[row] == 0).all() for row in (masked, padding, without_keys))


def test_sinks_of_length_zero_are_no_sinks(case):
    assert_identical(attend(case.call(), sinks=torch.empty(0)), attend(case.call()))
