"""First and second derivatives of `linear`, against autograd through its formula."""

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.linear_formula import numbers_of, product
from tests.support.process import threads


def drawn(stored, dtype, tokens):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(2, tokens, 96), (70, 96), (70,)])
    weight = weight / 8
    if stored in ("int8", "int4"):
        weight, scale = attnkit.quantise_weight(weight, stored)
        return {"x": x, "weight": weight, "bias": bias, "weight_scale": scale}
    return {"x": x, "weight": weight.T.contiguous().T if stored == "transposed" else weight, "bias": bias}


def formula(x, weight, bias, weight_scale=None):
    return product(x, numbers_of(weight, weight_scale), bias)


def derivatives(function, call, order):
    """The gradient of each float tensor. For the second order, the loss is a random sum of the first gradients."""
    leaves = {name: x.detach().requires_grad_() for name, x in call.items() if x.is_floating_point()}
    generator, out = torch.Generator().manual_seed(1), function(**call | leaves)
    results = [out if order == 1 else out.square()]
    for _ in range(order):
        seeds = [(torch.randn(x.shape, generator=generator) / 4).bfloat16().to(x.dtype) for x in results]
        results = torch.autograd.grad(results, leaves.values(), seeds, create_graph=True)
    return {name: x.detach() for name, x in zip(leaves, results, strict=True)}


def check_derivatives(call, order):
    wide = {name: x.double() if x.is_floating_point() else x for name, x in call.items()}
    with threads(1):
        exact, plain = derivatives(formula, wide, order), derivatives(formula, call, order)
    for name, found in derivatives(attnkit.linear, call, order).items():
        assert found.dtype == call[name].dtype
        assert_accurate(found, exact[name], plain[name], f"the gradient of {name}")


@pytest.mark.parametrize("tokens", [1, 45])
@pytest.mark.parametrize("stored", ["rows", "transposed", "int8", "int4"])
def test_gradients(backend, stored, tokens, dtype):
    check_derivatives(drawn(stored, dtype, tokens), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("stored", ["rows", "int8", "int4"])
def test_second_derivatives(stored, dtype):
    check_derivatives(drawn(stored, dtype, 5), 2)


def test_a_weight_has_its_gradient_in_its_own_layout():
    """Otherwise autograd would copy it at every step."""
    for stored in ("rows", "transposed"):
        call = drawn(stored, torch.float32, 5)
        assert derivatives(attnkit.linear, call, 1)["weight"].stride() == call["weight"].stride()


@pytest.mark.parametrize("name", ["x", "weight"])
def test_only_what_a_gradient_needs_is_kept(name):
    """As with `F.linear`, the one factor that needs a gradient may change before the backward pass."""
    call = drawn("rows", torch.float32, 5)
    leaf = call[name].requires_grad_()
    (expected,) = torch.autograd.grad(attnkit.linear(**call).sum(), leaf)
    out = attnkit.linear(**call)
    leaf.detach().zero_()
    assert_identical(torch.autograd.grad(out.sum(), leaf)[0], expected)
