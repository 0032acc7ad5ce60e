"""What `quantise_weight` takes and refuses, and what it makes of unusual numbers."""

import numpy as np
import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.linear_formula import numbers_of
from tests.support.memory import STRIDES

each_kind = pytest.mark.parametrize("stored", ["int8", "int4"])
STEPS = {"int8": 127, "int4": 4}
"""No weight is off by more than its row's largest over this."""


def assert_near(weight, stored):
    numbers = numbers_of(*attnkit.quantise_weight(weight, stored))
    assert ((numbers - weight).abs() <= weight.double().abs().amax(1, keepdim=True) / STEPS[stored]).all()
    return numbers


def test_the_results_have_the_documented_form(dtype):
    weight = torch.nn.Parameter(torch.randn(5, 128).to(dtype))
    found = [*attnkit.quantise_weight(weight, "int8"), *attnkit.quantise_weight(weight, "int4", group_size=64)]
    forms = [(torch.int8, (5, 128)), (torch.float32, (5,)), (torch.int32, (5, 16)), (dtype, (5, 2))]
    assert [(x.dtype, x.shape) for x in found] == forms
    assert not any(x.requires_grad for x in found)


@each_kind
@pytest.mark.parametrize("strides", STRIDES)
def test_strides_change_nothing_and_the_weight_stays(stored, strides):
    weight = torch.randn(5, 64)
    strided = STRIDES[strides](weight.clone())
    found = attnkit.quantise_weight(strided, stored)
    assert_identical((found, strided), (attnkit.quantise_weight(weight, stored), weight))
    assert all(x.is_contiguous() for x in found)


@each_kind
def test_zeros_stay_zeros(stored, dtype):
    weight = torch.randn(4, 64).to(dtype)
    weight[0], weight[1, :32], weight[2, ::2] = 0, 0, 0
    assert not assert_near(weight, stored)[weight == 0].any()


@each_kind
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_and_tiny_weights(stored, sign, dtype):
    limits, weight = torch.finfo(dtype), torch.rand(4, 64) * 2 - 1
    weight[:, 0] = sign
    for size in (limits.max, limits.tiny * 256):
        numbers = assert_near((weight * size).to(dtype), stored)
        assert numbers.to(dtype).isfinite().all()


@each_kind
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_output_and_no_other(stored, value):
    weight = torch.randn(4, 64)
    weight[2, 40] = value
    quantised, scale = attnkit.quantise_weight(weight, stored)
    assert attnkit.linear(torch.randn(64), quantised, weight_scale=scale).isfinite().tolist() == [1, 1, 0, 1]


def test_int4_beats_plain_rounding_and_keeps_numbers_that_it_can_hold():
    weight = torch.randn(64, 32)
    step = weight.gather(1, weight.abs().argmax(1, keepdim=True)) / -8
    plain, searched = (weight / step).round().clamp(-8, 7) * step, numbers_of(*attnkit.quantise_weight(weight, "int4"))
    errors = [(each - weight).square().sum(1) for each in (plain, searched)]
    assert (errors[1] <= errors[0] * 1.0001).all()
    assert errors[1].sum() < 0.95 * errors[0].sum()
    torch.testing.assert_close(numbers_of(*attnkit.quantise_weight(plain, "int4")).float(), plain)


ERRORS = [
    ({"weight": None}, "weight is of type NoneType"),
    ({"weight": torch.ones(4, 96).double()}, "weight has dtype float64"),
    ({"weight": torch.ones(4, 96).char()}, "weight has dtype int8"),
    ({"weight": torch.ones(96)}, r"weight has shape \(96,\)"),
    ({"weight": torch.ones(0, 96)}, r"weight has shape \(0, 96\)"),
    *(({"dtype": x}, "but must be 'int8' or 'int4'") for x in ("int2", torch.int8, None, np.array([1, 2]))),
    *(({"group_size": size}, "a power of two from 16 that divides the 96 channels") for size in (8, 48, 64)),
    *(({"group_size": size}, "group_size is .* must be an integer") for size in (0, -32, 32.0, None)),
]


@pytest.mark.parametrize(("changes", "message"), ERRORS)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=message):
        attnkit.quantise_weight(**{"weight": torch.ones(4, 96), "dtype": "int4"} | changes)
