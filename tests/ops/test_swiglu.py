"""`swiglu` and its derivatives, against PyTorch's activations in float64."""

import math
from functools import partial

import pytest
import torch

import attnkit
from tests.support import rope_formula
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.memory import STRIDES, guarded

each_activation = pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])


def with_gradients(function, gate, up, dout):
    gate, up = gate.detach().requires_grad_(), up.detach().requires_grad_()
    out = function(gate, up)
    return out.detach(), *torch.autograd.grad(out, (gate, up), dout.to(out.dtype))


def check(gate, up, dout, activation="silu"):
    formula = partial(rope_formula.swiglu, activation=activation)
    results = with_gradients(partial(attnkit.swiglu, activation=activation), gate, up, dout)
    exact = with_gradients(formula, gate.double(), up.double(), dout)
    plain = with_gradients(partial(formula, precision=gate.dtype), gate, up, dout)
    for name, *three in zip(("out", "dgate", "dup"), results, exact, plain, strict=True):
        assert (three[0].dtype, three[0].is_contiguous()) == (gate.dtype, True)
        assert_accurate(*three, name)


@each_activation
def test_halves_of_one_tensor(backend, dtype, activation):
    gate, up = (3 * torch.randn(3, 5, 2 * 53)).to(dtype).chunk(2, -1)
    check(gate, up, torch.randn(3, 5, 53).to(dtype), activation)


@pytest.mark.parametrize("shape", [(), (1,), (0, 4), (3, 0), (1, 1, 1), (7, 1), (2, 3, 2, 3, 2, 5), (3, 3001)])
def test_any_shape(backend, shape):
    gate, up, dout = (torch.randn(shape) for _ in range(3))
    check(gate.permute([*range(len(shape))][::-1]).contiguous().permute([*range(len(shape))][::-1]), up, dout)
    check(gate, up, dout)


@pytest.mark.parametrize("placed", STRIDES.values(), ids=STRIDES)
def test_any_strides_and_nothing_beyond_them(backend, placed):
    gate, up = (torch.randn(2, 3, 37).bfloat16() for _ in range(2))
    for side in ("start", "end"):
        check(guarded(placed(gate), side), guarded(up, side), torch.randn(2, 1, 1).bfloat16().expand(2, 3, 37))


@each_activation
def test_large_gates_saturate_and_nan_stays(backend, dtype, activation):
    gate = torch.tensor([-6e4, -200, 0, 200, 6e4, math.nan] * 3).to(dtype)
    ones = torch.ones_like(gate)
    out, dgate, _ = with_gradients(partial(attnkit.swiglu, activation=activation), gate, ones, ones)
    assert_identical(out, gate.relu())
    assert_identical(dgate, (gate.sign() + 1).where(~gate.isnan(), math.nan) / 2)


@each_activation
def test_second_derivatives(activation):
    def penalty_gradients(function, dtype):
        gate, up, dout = leaves = [x.to(dtype).requires_grad_() for x in inputs.clone()]
        dgate, dup = torch.autograd.grad(function(gate, up, activation=activation), (gate, up), dout, create_graph=True)
        return torch.autograd.grad((dgate.square() + dup.sin()).sum(), leaves)

    inputs = 2 * torch.randn(3, 200)
    exact = penalty_gradients(rope_formula.swiglu, torch.float64)
    plain = penalty_gradients(partial(rope_formula.swiglu, precision=torch.float32), torch.float32)
    for three in zip(penalty_gradients(attnkit.swiglu, torch.float32), exact, plain, strict=True):
        assert_accurate(*three)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "relu"}, "activation is 'relu', but must be 'silu', 'gelu' or 'gelu_tanh'"),
        ({"activation": ["silu"]}, r"activation is \['silu'\]"),
        ({"up": None}, "up is of type NoneType, but must be a tensor"),
        ({"up": torch.ones(3)}, r"up has shape \(3,\), but must be \(2, 3\), like gate"),
        ({"up": torch.ones(2, 3).half()}, "up has dtype float16, but must be float32, like gate"),
        ({"gate": torch.ones(2, 3).double()}, "gate has dtype float64, but must be float16, bfloat16 or float32"),
    ],
)
def test_errors(change, message, requires_grad):
    call = {name: torch.ones(2, 3, requires_grad=requires_grad) for name in ("gate", "up")}
    with pytest.raises(ValueError, match=message):
        attnkit.swiglu(**call | change)


def test_the_operators_pass_opcheck():
    gate, up, dout = (torch.randn(3, 5).T.requires_grad_() for _ in range(3))
    torch.library.opcheck(torch.ops.attnkit.swiglu, (gate, up, "gelu"))
    torch.library.opcheck(torch.ops.attnkit._swiglu_backward, (gate, up, dout, "silu"))
