"""Gradients of attention, against autograd through the formula."""

import torch

import attnkit
from tests.support import formula
from tests.support.accuracy import assert_accurate
from tests.support.memory import map_tensors


def ours(**call):
    return attnkit.flash_attn(**call, return_softmax_lse=True)


def gradients(function, call, used=(0, 1)):
    """Of each float tensor, for fixed random gradients of the results that are `used`."""
    leaves = {
        name: x.detach().requires_grad_() for name, x in call.items() if torch.is_tensor(x) and x.is_floating_point()
    }
    results, generator = function(**call | leaves), torch.Generator().manual_seed(1)
    given = [torch.randn(result.shape, generator=generator).bfloat16().to(result.dtype) for result in results]
    given[1] = given[1].masked_fill(results[1].isinf(), 0)
    found = torch.autograd.grad(
        [results[index] for index in used], leaves.values(), [given[index] for index in used], materialize_grads=True
    )
    return dict(zip(leaves, found, strict=True))


def expected_gradients(call, used=(0, 1)):
    """The exact ones, and those of plain PyTorch."""
    wide = map_tensors(lambda x: x.double() if x.is_floating_point() else x, call)
    exact = gradients(formula.flash_attn, wide, used)
    return exact, gradients(lambda **call: formula.flash_attn(**call, precision=call["q"].dtype), call, used)


def check_gradients(call, used=(0, 1), found=None):
    """Holds those `found`, or else those of `flash_attn`, to the error rule."""
    exact, plain = expected_gradients(call, used)
    for name, gradient in (found or gradients(ours, call, used)).items():
        assert gradient.dtype == call[name].dtype
        assert gradient.isfinite().all()
        assert_accurate(gradient, exact[name], plain[name], f"the gradient of {name}")
