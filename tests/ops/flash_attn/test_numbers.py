"""Range, rounding and NaN."""

import math
from dataclasses import replace

import pytest
import torch

import attnkit
from tests.support import formula
from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import Case, probe
from tests.support.process import threads

pytestmark = pytest.mark.usefixtures("backend")
sixteen_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.each_value
def test_scores_may_exceed_the_range_of_float16(group, dtype, sign):
    call = Case((2,), (150,), kv_heads=1, group=group, head_size=128, dtype=dtype).call()
    call["q"].fill_(256)
    call["k"].fill_(256 * sign)
    out, lse = attend(call)
    torch.testing.assert_close(out, call["v"].double().mean(1, keepdim=True).to(dtype).expand_as(out))
    torch.testing.assert_close(lse, torch.full_like(lse, sign * 256**2 * math.sqrt(128) + math.log(150)))


@sixteen_bits
def test_large_scores_are_never_rounded_to_16_bits(case, dtype):
    """Plain PyTorch does round them, so the bound is instead a rounding of the probabilities and one of the result."""
    call = case.call(dtype=dtype, padding=0.0)
    call["q"] *= 100
    error = attend(call)[0] - formula.flash_attn(**call)[0]
    assert error.abs().max() <= 2 * torch.finfo(dtype).eps * call["v"].abs().max()


@pytest.mark.parametrize("step", [0.5, -0.5])
def test_the_maximum_may_keep_rising_or_falling(group, step):
    call = probe(2, 600, group)
    call["q"][..., 0], call["k"][..., 0] = 1, step * torch.arange(600)[:, None]
    check_attention(call, v=torch.randn_like(call["v"]), softmax_scale=1.0)


@sixteen_bits
def test_sums_over_many_keys_are_kept_in_float32(group, dtype):
    call = probe(1, 70_000, group, dtype)
    out, _ = attend(call, v=torch.ones_like(call["v"]))
    assert (out == 1).all()


@sixteen_bits
def test_results_round_ties_to_even(group, dtype):
    steps = 1 + torch.finfo(dtype).eps * torch.arange(17.0)
    neighbours = torch.stack([steps[:-1], steps[1:]]) * torch.tensor([1, -1]).repeat_interleave(8)
    out, _ = attend(probe(1, 2, group, dtype), v=neighbours.to(dtype)[None, :, None])
    assert_identical(out, neighbours.mean(0).to(dtype).expand_as(out))


@pytest.mark.large
def test_every_finite_float16_value_passes_through(group):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    v = values[values.isfinite()].view(-1, 1, 1, 256)
    out, _ = attend({"q": v.new_zeros(len(v), 1, group, 16), "k": v.new_zeros(len(v), 1, 1, 16), "v": v})
    assert_identical(out, v.expand_as(out))


@pytest.mark.parametrize("softcap", [0.0, 5.0])
@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.each_value
def test_a_visible_nan_spoils_its_own_sequence_only(case, dtype, name, softcap):
    call = case.call(dtype=dtype) | {"softcap": softcap}
    clean_out, clean_lse = attend(call)
    call[name][0, 1] = math.nan
    out, lse = attend(call)
    rows = 1 if name == "q" else slice(case.q_lengths[0])
    assert out[0, rows].isnan().all()
    assert name == "v" or lse[0, :, rows].isnan().all()
    assert_identical((out[1:], lse[1:]), (clean_out[1:], clean_lse[1:]))


@pytest.mark.parametrize("key", [0, 2500, -1])
def test_a_visible_nan_survives_the_merge_of_shared_keys(long_case, dtype, key):
    call = long_case.call(dtype=dtype)
    call["k"][0, key, 0, 3] = math.nan
    with threads(3):
        assert all(result.isnan().all() for result in attend(call))


def test_asking_for_the_lse_changes_no_bit_of_out(case, dtype):
    call = replace(case, dtype=dtype).call()
    assert_identical(attend(call)[0], attnkit.flash_attn(**call))
