"""The modules, beside PyTorch's."""

import copy

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_accurate, assert_identical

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
