"""The gradients of a gradient penalty, against autograd through the formula."""

import pytest
import torch

import attnkit
from tests.support import norm_formula
from tests.support.memory import map_tensors
from tests.support.norms import full_call, run

INPUTS = ("x", "weight", "bias", "residual", "input_bias")


def penalty_gradients(function, call):
    """The loss is not linear in any result, so the gradients that enter the backward pass depend on the inputs too."""
    leaves = {key: call[key].detach().requires_grad_() for key in INPUTS if call.get(key) is not None}
    loss = sum(result.double().sin().sum() for result in function(call | leaves))
    first = torch.autograd.grad(loss, leaves.values(), create_graph=True)
    return torch.autograd.grad(sum(x.double().square().sum() for x in first), leaves.values(), materialize_grads=True)


def check(name, call):
    """Several roundings lie on the way, so the bound is a multiple of one."""
    wide = map_tensors(torch.Tensor.double, call)
    exact = penalty_gradients(lambda call: getattr(norm_formula, name)(**call).values(), wide)
    for found, expected in zip(penalty_gradients(lambda call: run(name, call), call), exact, strict=True):
        assert (found - expected).norm() <= 16 * torch.finfo(call["x"].dtype).eps * expected.norm()


def test_every_input_and_result(backend, name, dtype):
    check(name, full_call(name, (5, 7, 33), dtype))


@pytest.mark.parametrize("given", [(), ("weight",), ("bias", "residual")], ids=str)
def test_fewer_inputs(name, given):
    call = full_call(name, (9, 40))
    check(name, {key: call[key] for key in ("x", *given)})


@pytest.mark.parametrize("parameter", [(24,), (1, 1, 1, 5, 24), (4, 5, 24)], ids=str)
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.each_value
def test_parameters_shorter_and_longer_than_a_row(name, parameter, axis):
    call = full_call(name, (4, 5, 24)) | {"begin_norm_axis": axis} | ({"gemma": True} if name == "rms_norm" else {})
    check(name, call | {key: torch.randn(parameter) for key in ("weight", "bias", "input_bias")})


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_takes_a_hessian_and_a_third_derivative(name):
    def derivatives(norm):
        def loss(x):
            return norm(x, weight).sin().sum()

        grad, jacrev = torch.func.grad, torch.func.jacrev
        return jacrev(grad(loss))(x), grad(lambda x: grad(lambda x: grad(loss)(x).square().sum())(x).sum())(x)

    x, weight = torch.randn(2, 8), torch.randn(8)
    expected = derivatives(lambda x, weight: getattr(norm_formula, name)(x, weight)["y"])
    torch.testing.assert_close(derivatives(getattr(attnkit, name)), expected, rtol=1e-4, atol=1e-4)
