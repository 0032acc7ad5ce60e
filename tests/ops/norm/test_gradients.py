"""Autograd, against that of the float64 formula."""

import pytest
import torch

import attnkit
from tests.support import norm_formula
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.memory import STRIDES, map_tensors
from tests.support.norms import LONG, QUANTS, full_call, run
from tests.support.process import threads
from tests.support.tracing import Recorder

INPUTS = ("x", "weight", "bias", "residual", "input_bias")


def leaves(call):
    return {key: call[key].detach().requires_grad_() for key in INPUTS if call.get(key) is not None}


def check_gradients(name, call, through=("y",), laid_out=lambda seed: seed):
    """Of every input, for random gradients of the results named in `through`."""
    formula, dtype = getattr(norm_formula, name), call["x"].dtype
    shapes = {result: x.shape for result, x in formula(**call).items()}
    seeds = [laid_out(torch.randn(shapes[result]).to(norm_formula.dtype_of(result, call["x"]))) for result in through]

    def gradients(function, inputs):
        results = function(call | inputs)
        outputs = [results[result] for result in through]
        weights = [seed.to(output.dtype) for seed, output in zip(seeds, outputs, strict=True)]
        return torch.autograd.grad(outputs, list(inputs.values()), weights, materialize_grads=True)

    with threads(1):
        exact = gradients(lambda call: formula(**call), leaves(map_tensors(torch.Tensor.double, call)))
        plain = gradients(lambda call: formula(**call, precision=dtype), leaves(call))
    actual = gradients(lambda call: dict(zip(shapes, run(name, call), strict=True)), leaves(call))
    for key, *three in zip(leaves(call), actual, exact, plain, strict=True):
        assert_accurate(*three, f"the gradient of {key}")


@pytest.mark.parametrize("shape", [(5, 7, 33), (1, 300, 128), (2, LONG)], ids=str)
def test_every_input(backend, name, dtype, shape):
    with threads(2):
        check_gradients(name, full_call(name, shape, dtype), through=("y", "sum"))


@pytest.mark.parametrize("shape", [(1, 24), (3, 111, 104), (17, LONG)], ids=str)
def test_a_weight_and_a_bias_alone(backend, name, dtype, shape):
    call = full_call(name, shape, dtype)
    with threads(2):
        check_gradients(name, {key: call[key] for key in ("x", "weight", "bias")})


def test_rows_of_one_number(backend, name):
    """The gradient of x is then the difference of two terms near dy * weight * rstd, which all but cancel.

    One row's error is luck, in PyTorch too, so this measures many, each against the size of its terms.
    """
    x, weight, dy = torch.randn(200, 1), torch.randn(1), torch.randn(200, 1)

    def gradient(function, dtype):
        leaf = x.to(dtype).requires_grad_()
        return torch.autograd.grad(function({"x": leaf, "weight": weight.to(dtype)}), leaf, dy.to(dtype))[0]

    def formula(call):
        return getattr(norm_formula, name)(**call, precision=call["x"].dtype)["y"]

    term = dy * weight * (x.square() * (name == "rms_norm") + 1e-5).rsqrt()
    exact, plain = gradient(formula, torch.float64), gradient(formula, torch.float32)
    actual = gradient(lambda call: run(name, call)[0], torch.float32)
    assert_accurate(actual / term, exact / term, plain / term)


SEEDS = {
    "one number": lambda seed: seed[0, 0, 0].expand_as(seed),
    "one row": lambda seed: seed[0, 0].expand_as(seed),
    "one for each row": lambda seed: seed[..., :1].expand_as(seed),
    "transposed": lambda seed: seed.mT.contiguous().mT,
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.each_value
def test_a_gradient_with_other_strides_than_x(backend, name, seed):
    call = full_call(name, (5, 7, 40), torch.bfloat16)
    check_gradients(name, {key: call[key] for key in ("x", "weight", "bias")}, laid_out=SEEDS[seed])


@pytest.mark.parametrize("forward_too", [False, True])
def test_a_mode_sees_the_backward_operator(name, forward_too):
    call = full_call(name, (9, 40))
    inputs, seed = leaves({key: call[key] for key in ("x", "weight", "bias")}), torch.randn(9, 40)
    (y,) = run(name, inputs)
    direct = torch.autograd.grad(y, inputs.values(), seed, retain_graph=True)
    with Recorder() as recorder:
        watched = torch.autograd.grad(run(name, inputs) if forward_too else y, inputs.values(), seed)
    assert_identical(watched, direct)
    operator, arguments = recorder.calls[-1]
    torch.library.opcheck(operator, [x.detach() if torch.is_tensor(x) else x for x in arguments])


@pytest.mark.parametrize("given", [(), ("weight",), ("bias", "residual")], ids=str)
def test_fewer_inputs(backend, name, given):
    call = full_call(name, (9, 40))
    check_gradients(name, {key: call[key] for key in ("x", *given)})


@pytest.mark.parametrize("weight", [(40,), (9, 40), None], ids=str)
def test_gemma(backend, dtype, weight):
    call = full_call("rms_norm", (3, 9, 40), dtype)
    check_gradients("rms_norm", call | {"gemma": True, "weight": weight and torch.randn(weight).to(dtype)})


@pytest.mark.parametrize("parameter", [(24,), (5, 24), (1, 1, 1, 5, 24), (4, 5, 24)], ids=str)
@pytest.mark.parametrize("axis", [1, -1])
def test_float32_parameters_shorter_and_longer_than_a_row(backend, name, parameter, axis):
    call = full_call(name, (4, 5, 24), torch.bfloat16) | {"begin_norm_axis": axis}
    call |= {key: torch.randn(parameter) for key in ("weight", "bias", "input_bias")}
    check_gradients(name, call)


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.each_value
def test_any_strides(backend, name, strides):
    check_gradients(name, map_tensors(STRIDES[strides], full_call(name, (5, 7, 40), torch.float16)))


@pytest.mark.parametrize(
    ("name", "result"),
    [("rms_norm", "sum"), ("rms_norm", "rstd"), *[("layer_norm", x) for x in ("sum", "mean", "variance", "rstd")]],
)
def test_through_the_other_results(name, dtype, result):
    call = full_call(name, (5, 7, 40), dtype)
    check_gradients(name, call, through=(result,))
    check_gradients(name, call, through=("y", result))


@pytest.mark.parametrize("weight", [(8,), (0, 8)], ids=str)
def test_no_rows(backend, name, weight):
    check_gradients(name, full_call(name, (0, 8)) | {"weight": torch.ones(weight)})


@pytest.mark.each_value
def test_a_zero_row_and_a_tiny_eps_give_no_nan_through_rstd(name):
    x = torch.zeros(2, 8, requires_grad=True)
    run(name, {"x": x}, eps=1e-30, return_rstd=True)[1].sum().backward()
    assert not x.grad.any()


def test_gradients_accumulate_apart(name):
    inputs = leaves({key: torch.randn(4, 8) for key in INPUTS})
    seed = torch.randn(4, 8)
    run(name, inputs)[0].backward(seed)
    once = {key: x.grad.clone() for key, x in inputs.items()}
    run(name, inputs)[0].backward(seed)
    assert_identical({key: x.grad / 2 for key, x in inputs.items()}, once)


@pytest.mark.parametrize("targets", [("x", "residual"), ("residual", "x")], ids=["straight", "crossed"])
def test_in_place(name, targets):
    call = full_call(name, (6, 40))

    def gradients(in_place):
        inputs = leaves(call)
        given = inputs | {key: inputs[key] * 2 for key in targets}
        outs = {"out": given[targets[0]], "sum_out": given[targets[1]]} if in_place else {}
        y, total, *_ = run(name, call | given | outs)
        return torch.autograd.grad((y * total).sum(), list(inputs.values()))

    assert_identical(gradients(in_place=True), gradients(in_place=False))


def test_autograd_notices_that_a_target_was_overwritten(name):
    for target in ("out", "sum_out"):
        tensor = torch.ones(2, 8)
        loss = (torch.ones(2, 8, requires_grad=True) * tensor).sum()
        run(name, {"x": torch.ones(2, 8), target: tensor})
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def assert_backward_raises(name, call):
    expected = run(name, call)
    for key in (key for key, x in call.items() if torch.is_tensor(x) and x.is_floating_point()):
        results = run(name, call | {key: call[key].detach().requires_grad_()})
        assert_identical(results, expected)
        for result in filter(torch.is_floating_point, results):
            with pytest.raises(NotImplementedError, match="has no backward pass"):
                result.sum().backward(retain_graph=True)


@pytest.mark.parametrize("quant", QUANTS)
def test_backward_of_a_quantised_call_raises(name, quant):
    assert_backward_raises(name, full_call(name, (4, 8), quant=quant))


def test_one_row_has_an_rstd_without_axes():
    x, weight, dy = torch.randn(3, 33)
    rstd = x.square().mean().rsqrt()
    found = attnkit.rms_norm_backward(grad_out=dy, x=x, rstd=rstd, weight=weight)
    inputs = x.clone().requires_grad_(), weight.clone().requires_grad_()
    wanted = torch.autograd.grad(inputs[0] * inputs[0].square().mean().rsqrt() * inputs[1], inputs, dy)
    torch.testing.assert_close(tuple(found), wanted)
