"""Roundings, extremes and special values."""

import math

import pytest
import torch

from attnkit import mla_preprocess
from tests.support.accuracy import assert_identical
from tests.support.mla import QUANT_MODES, check_call, copied, make_call, outcome


def bare_gemm(x, weights, **changes):
    """x @ weights.T as the rotary queries: without query compression or rotation, they come straight from w_uq."""
    (tokens, hidden), rows = x.shape, len(weights)
    call = make_call("per_tensor_asymm", dtype=x.dtype, tokens=tokens, hidden=hidden, heads=1, rank=0, rotary=rows)
    call |= dict.fromkeys(("input_norm_weight", "cos", "sin", "q_offset", "uq_bias"))
    call |= {"x": x, "q_scale": torch.ones(1), "uq_descale": torch.ones(16 + rows)}
    call["w_uq"][16:] = weights
    return mla_preprocess(**call | changes)[1][:, 0]


@pytest.mark.parametrize("tokens", [2, 8])
def test_int8_sums_do_not_saturate(backend, tokens):
    extremes = torch.tensor([[-128.0], [127.0]]).expand(2, 1024)
    x = extremes.repeat(tokens // 2, 1)
    assert_identical(bare_gemm(x, extremes), x @ extremes.T)


def test_int8_sums_are_exact_beyond_float32(backend):
    x, weights = torch.randint(100, 128, (1, 8192)), torch.randint(100, 128, (6, 8192))
    bias = torch.cat([torch.zeros(16), torch.arange(6)]).long()
    bias[16:] -= (x @ weights.T)[0]
    assert_identical(bare_gemm(x.float(), weights, uq_bias=bias.int())[0], torch.arange(6.0))


@pytest.mark.parametrize(("value", "bias"), [(127, 2**31 - 1), (-128, -(2**31))])
def test_a_sum_and_its_bias_may_pass_int32(backend, value, bias):
    x, weights = torch.full((1, 64), float(value)), torch.full((2, 64), 127)
    out = bare_gemm(x, weights, uq_bias=torch.full((18,), bias, dtype=torch.int32))
    assert_identical(out, torch.full((1, 2), float(64 * value * 127 + bias)))


def test_quantised_values_round_to_even_and_saturate(backend):
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 0.75, -0.75, 127.5, 1000, -1000]])
    quantised = torch.tensor([[0.0, 2, 2, 0, -2, 1, -1, 127, 127, -128]])
    assert_identical(bare_gemm(x, torch.eye(10)), quantised)


def test_each_token_has_its_own_scale(backend):
    call = make_call("per_token_symm", dtype=torch.float32) | {"input_norm_weight": None}
    call["x"] *= 10.0 ** torch.arange(-4, 5)[:, None]
    check_call(call)


def test_int8_results_saturate(backend):
    call = make_call(cache_mode="int8_nz") | {
        "q_nope_scale": torch.tensor([1e3]),
        "kv_cache_scale": torch.tensor([1e-3]),
    }
    call["kv_cache"].zero_()
    q_nope, *_, cache, _ = outcome(copied(call))
    for quantised in (q_nope, cache[cache != 0]):
        assert ((quantised == 127) | (quantised == -128)).float().mean() > 0.8
    check_call(call)


def test_activations_are_rounded_before_a_gemm(backend):
    """The bias is under half of bfloat16's last place, so it vanishes, and the two channels cancel."""
    call = make_call(tokens=1, hidden=2, heads=1, rank=0, rotary=2) | {"cos": None, "sin": None, "eps": 1e-30}
    call |= {"x": torch.ones(1, 2), "input_norm_weight": torch.ones(2), "input_norm_bias": torch.tensor([2**-9, 0])}
    call |= {name: call[name].bfloat16() for name in ("x", "input_norm_weight", "input_norm_bias")}
    call["w_uq"][:] = torch.tensor([512, -512])
    assert not mla_preprocess(**call)[1].any()


@pytest.mark.parametrize("eps", [{}, {"eps": 1e-5}], ids=["default", "given"])
def test_eps(backend, eps):
    call = make_call(dtype=torch.float32) | eps
    call["x"] *= 1e-3
    call["w_down"] *= 1e-3
    check_call(call)


@pytest.mark.parametrize("quant_mode", QUANT_MODES)
@pytest.mark.parametrize("value", [0, 3])
def test_a_constant_token(backend, quant_mode, value):
    call = make_call(quant_mode, dtype=torch.float32, tokens=1) | {"input_norm_weight": None, "q_norm_bias": None}
    call["x"].fill_(value)
    check_call(call)


@pytest.mark.parametrize("eps", [1e-40, 1e-300])
def test_a_zero_token_and_an_eps_below_float32(backend, eps):
    call = make_call(dtype=torch.float32, tokens=1) | {"input_norm_bias": None, "q_norm_bias": None, "eps": eps}
    call["x"].zero_()
    assert not any(result.any() for result in mla_preprocess(**call))
    assert not any(call[name].isnan().any() for name in ("kv_cache", "rope_cache"))


def test_float16_squares_do_not_overflow(backend):
    call = make_call(dtype=torch.float16)
    call["x"] *= 3000
    check_call(call)


@pytest.mark.parametrize("quant_mode", QUANT_MODES[1:])
def test_a_nan_spoils_its_own_token_alone(backend, quant_mode):
    call = make_call(quant_mode, hidden=77, rank=45, nope=21) | {"input_norm_weight": None}
    clean = mla_preprocess(**copied(call))
    call["x"][3, 40] = math.nan
    for result, expected in zip(mla_preprocess(**call), clean, strict=True):
        expected[3] = math.nan
        assert_identical(result, expected)
