"""Roundings, and inputs that tend to go wrong."""

import math

import pytest
import torch

import attnkit
from tests.support import norm_formula
from tests.support.accuracy import assert_identical
from tests.support.norms import EVERY_KIND, LONG, QUANTS, check_norm, full_call, run

pytestmark = pytest.mark.usefixtures("backend")


def giving(y):
    """A call whose y is exactly that."""
    y = torch.as_tensor(y, dtype=torch.float32)
    return {"x": torch.zeros_like(y), "bias": y}


def int8(*values):
    return torch.tensor(values, dtype=torch.int8)


@pytest.mark.parametrize(("scale", "offset"), [(1.0, 0), (-0.25, 3)])
def test_static_values_round_ties_to_even_after_the_offset(name, scale, offset):
    ties = torch.arange(-128, 127) + 0.5
    options = {"quant": "static", "quant_scale": torch.tensor(scale), "quant_offset": int8(offset)}
    (quantised,) = run(name, giving((ties - offset) * scale) | options)
    assert quantised.tolist() == [round(tie) for tie in ties.tolist()]


@pytest.mark.parametrize(("quant", "least"), [("dynamic_symmetric", -127), ("dynamic_asymmetric", -128)])
def test_dynamic_values_round_ties_to_even(name, quant, least):
    y = [least, 127, *(n + 0.5 for n in range(-20, 20))]
    quantised, scale, *_ = run(name, giving(y), quant=quant)
    offset = -(least + 127) / 2
    assert scale == 1
    assert quantised.tolist() == [min(round(value + offset), 127) for value in y]


def test_quantised_values_saturate_at_minus_128_and_127(name):
    y = [-math.inf, -1e30, -1000, -128.6, -128, -127.4, 127, 127.5, 1000, 1e30, math.inf] * 3
    (quantised,) = run(name, giving(y), quant="static", quant_scale=torch.ones(1))
    assert quantised.tolist() == ([-128] * 5 + [-127] + [127] * 5) * 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_results_round_ties_to_even(name, dtype):
    ties = (1 + (torch.arange(37) + 0.5) * torch.finfo(dtype).eps) * (-1) ** torch.arange(37)
    x = torch.zeros(37, dtype=dtype)
    assert_identical(run(name, {"x": x, "bias": ties})[0], ties.to(dtype))
    assert_identical(run(name, {"x": x, "input_bias": ties, "return_sum": True})[1], ties.to(dtype))


@pytest.mark.parametrize("quant", QUANTS[1:])
@pytest.mark.each_value
def test_a_zero_row_has_values_of_0_and_a_scale_of_1(name, dtype, quant):
    x = torch.randn(3, 40).to(dtype).index_fill(0, torch.tensor(1), 0)
    quantised, scale, *rest = run(name, {"x": x}, eps=1e-12, quant=quant, return_normed=True)
    assert scale[1] == 1
    assert all(not result[1].any() and result[0].any() for result in (quantised, *rest))


@pytest.mark.parametrize("eps", [1e-40, 1e-300])
def test_an_eps_below_float32_counts_as_its_least_normal_number(name, eps):
    y, rstd = run(name, {"x": torch.zeros(1, 40)}, eps=eps, return_rstd=True)
    assert_identical((y, rstd), (torch.zeros(1, 40), torch.tensor([[2.0**63]])))


def test_a_constant_row_has_an_asymmetric_scale_of_1(name):
    quantised, scale, offset = run(name, giving([3.0] * 21), quant="dynamic_asymmetric")
    assert (quantised.tolist(), scale.item(), offset.item()) == ([0] * 21, 1, -3)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("quant", QUANTS[1:])
def test_a_dynamic_scale_ignores_what_lies_beside_the_row(quant, sign):
    x = torch.full((30, 32), 1e4)[:, 3:16].copy_(sign * (torch.rand(30, 13) + 1))
    check_norm("rms_norm", {"x": x, "quant": quant})


def test_the_variance_is_without_eps(dtype):
    x = torch.tensor([3.0, 7.0] * 20, dtype=dtype)
    y, *moments = attnkit.layer_norm(x, eps=12.0, return_mean=True, return_variance=True, return_rstd=True)
    assert [moment.item() for moment in moments] == [5, 4, 0.25]
    assert y.tolist() == [-0.5, 0.5] * 20


@pytest.mark.parametrize("width", [30, 4096, LONG + 1])
def test_a_mean_far_above_the_deviation(width):
    signs = (-1.0) ** torch.arange(width)
    torch.testing.assert_close(attnkit.layer_norm(10000 + signs, eps=1e-12), signs)
    x = 10000 + torch.randn(4, width)
    _, variance = attnkit.layer_norm(x, return_variance=True)
    torch.testing.assert_close(variance, x.double().var(1, correction=0, keepdim=True).float())
    check_norm("layer_norm", {"x": x})


def test_squares_beyond_float16():
    assert attnkit.rms_norm(torch.full((4096,), 300.0).half()).eq(1).all()


def test_the_sum_is_not_rounded_before_the_norm():
    signs = (-1.0) ** torch.arange(40).bfloat16()
    y, total = attnkit.layer_norm(torch.full_like(signs, 1024), residual=signs, return_sum=True)
    assert total.eq(1024).all()
    assert_identical(y, signs)


def test_gemma_adds_its_1_in_float32():
    x, weight = torch.ones(40, dtype=torch.bfloat16), torch.full((40,), 2.0**-10, dtype=torch.bfloat16)
    assert_identical(attnkit.rms_norm(x, weight, -x, gemma=True, eps=1e-30), weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [100, LONG])
def test_cast_before_weight_is_exactly_llamas_order(dtype, width):
    x, weight = torch.randn(2, width).to(dtype), torch.randn(width).to(dtype)
    n = norm_formula.rms_norm(x)["y"]
    clear = (n * (1 - 1e-6)).to(dtype) == (n * (1 + 1e-6)).to(dtype)  # of a boundary that float32 could cross
    expected = (n.to(dtype) * weight)[clear]
    assert_identical(attnkit.rms_norm(x, weight, cast_before_weight=True)[clear], expected)
    assert not attnkit.rms_norm(x, weight)[clear].equal(expected)


@pytest.mark.parametrize(("name", "quant"), EVERY_KIND[:-1])
@pytest.mark.parametrize(("width", "channel"), [(37, 0), (37, 36), (LONG, 5000)])
def test_a_nan_spoils_its_row_and_no_other(name, quant, width, channel):
    call = full_call(name, (2, width), torch.bfloat16, quant)
    clean = run(name, call)
    call["x"].view(2, width)[0, channel] = math.nan
    exact = getattr(norm_formula, name)(**call)
    for result, before, expected in zip(run(name, call), clean, exact.values(), strict=True):
        assert_identical(result[1], before[1])
        if result.is_floating_point():
            assert_identical(result.isnan(), expected.isnan())


@pytest.mark.parametrize("quant", QUANTS[1:])
@pytest.mark.parametrize(("width", "channel"), [(37, 0), (37, 20), (37, 36), (LONG, 5000)])
def test_one_nan_in_y_shows_in_its_dynamic_scale(quant, width, channel):
    y = torch.randn(width).index_fill(0, torch.tensor(channel), math.nan)
    assert run("rms_norm", giving(y), quant=quant)[1].isnan()
