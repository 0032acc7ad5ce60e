"""The modules, beside PyTorch's."""

import copy
from itertools import product

import pytest
import torch
from torch._subclasses import FakeTensorMode

import attnkit
from tests.support.accuracy import assert_accurate, assert_identical

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
MODULES = [
    ("RMSNorm", {"normalized_shape": 40}),
    ("RMSNorm", {"normalized_shape": (3, 40), "eps": 1e-6}),
    ("RMSNorm", {"normalized_shape": 40, "elementwise_affine": False}),
    ("LayerNorm", {"normalized_shape": 40}),
    ("LayerNorm", {"normalized_shape": [3, 40], "eps": 1e-6, "bias": False}),
    ("LayerNorm", {"normalized_shape": 40, "elementwise_affine": False}),
]


@pytest.fixture(params=MODULES, ids=str)
def modules(request, dtype):
    """Ours, loaded from PyTorch's, and PyTorch's."""
    name, arguments = request.param
    ours, theirs = (getattr(package, name)(**arguments, dtype=dtype) for package in (attnkit.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def test_a_module_agrees_with_pytorchs(modules, dtype):
    x, seed = (torch.randn(2, 20, 3, 40) * torch.tensor([1e-3, 1]).view(2, 1, 1, 1)).to(dtype)  # small, so eps shows
    exact = copy.deepcopy(modules[1]).double()
    exact.eps = exact.eps or torch.finfo(torch.float32).eps

    def results(module, x):
        y = module(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, *module.parameters()], seed.to(x.dtype))

    ours, theirs = (results(module, x.clone()) for module in modules)
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-5, rtol=max(2 * torch.finfo(dtype).eps, 1e-5))
    for three in zip(ours, results(exact, x.double()), theirs, strict=True):
        assert_accurate(*three)


def test_state_dicts_go_both_ways(modules):
    ours, theirs = modules
    assert_identical(dict(ours.state_dict()), dict(theirs.state_dict()))


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_a_residual_is_added_and_the_sum_returned(name):
    module, (x, residual) = getattr(attnkit.nn, name)(40), torch.randn(2, 5, 40)
    assert_identical(module(x, residual), (module(x + residual), x + residual))


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_a_wrong_width_is_refused_even_without_a_weight(name):
    with pytest.raises(ValueError, match=r"x has shape \(5, 41\), but must end in .* \(40,\)"):
        getattr(attnkit.nn, name)(40, elementwise_affine=False)(torch.ones(5, 41))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_every_mix_of_dtypes_gives_pytorchs_result(name, autocast):
    for of_x, of_parameters, of_residual in product(FLOATS, [*FLOATS, torch.float64], [None, *FLOATS]):
        ours, theirs = getattr(attnkit.nn, name)(40, dtype=of_parameters), getattr(torch.nn, name)(40)
        for parameter in ours.parameters():
            torch.nn.init.normal_(parameter)
        theirs.load_state_dict(ours.state_dict())  # in float32, which PyTorch's takes beside any input
        inputs = [torch.randn(5, 40, dtype=dtype, requires_grad=True) for dtype in (of_x, of_residual) if dtype]
        with torch.autocast("cpu", enabled=autocast):
            results = ours(*inputs) if of_residual else (ours(*inputs),)
            summed = sum(inputs)
            assert [x.dtype for x in results] == [theirs(summed).dtype, summed.dtype][: len(results)]
        exact = theirs(sum(x.float() for x in inputs))
        expected = exact, *torch.autograd.grad(exact.sum(), [*inputs, *theirs.parameters()])
        found = results[0], *torch.autograd.grad(results[0].sum(), [*inputs, *ours.parameters()])
        for actual, wanted in zip(found, expected, strict=True):
            bound = (2 * torch.finfo(actual.dtype).eps + 1e-5) * wanted.abs().max().item()
            torch.testing.assert_close(actual.float(), wanted.float(), atol=bound, rtol=0)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_autocast_on_a_gpu_widens_the_result_as_it_does_pytorchs(name):
    with FakeTensorMode(), torch.no_grad():
        ours, theirs = (getattr(package, name)(40, elementwise_affine=False) for package in (attnkit.nn, torch.nn))
        x = torch.empty(5, 40, dtype=torch.float16, device="cuda")
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would want a real GPU
        try:
            assert [result.dtype for result in ours(x, x)] == [theirs(x).dtype, x.dtype]
        finally:
            torch.set_autocast_enabled("cuda", False)
