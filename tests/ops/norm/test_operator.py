"""The registered operators under PyTorch's tracers and modes."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.memory import STRIDES, map_tensors
from tests.support.norms import EVERY_KIND, PLAIN, full_call, run
from tests.support.tracing import Recorder, compiled, torchscript

LENGTHS = (5, 17, 40)


pytestmark = pytest.mark.usefixtures("compile_only_once")


@pytest.mark.parametrize(("name", "quant"), EVERY_KIND)
def test_the_registered_operator_equals_the_direct_call(name, quant):
    call = map_tensors(STRIDES["all axes reversed"], full_call(name, (6, 8), torch.float16, quant))
    fewer = {key: x for key, x in call.items() if not key.startswith("return_")}
    with Recorder():
        results = run(name, call), run(name, fewer)
    torch.testing.assert_close(results, (run(name, call), run(name, fewer)), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    ("name", "quant"), [("rms_norm", None), ("rms_norm", "static"), ("layer_norm", None), *EVERY_KIND[-4:]]
)
def test_opcheck(name, quant):
    call = map_tensors(STRIDES["all axes reversed"], full_call(name, (6, 8), quant=quant))
    if name in PLAIN and not quant:
        call = map_tensors(torch.Tensor.requires_grad_, call)
    with Recorder() as recorder:
        run(name, call)
    torch.library.opcheck(*recorder.calls[-1])


def test_one_compiled_graph_serves_every_length_forward_and_backward(name):
    def step(x, residual, weight, bias):
        y, total, rstd = getattr(attnkit, name)(
            x.transpose(0, 1), weight, bias, residual=residual, zoom_scale=0.5, return_sum=True, return_rstd=True
        )
        return y, total * rstd

    def results(function):
        outputs = function(*inputs)
        return outputs, torch.autograd.grad(outputs, inputs, seeds)

    graph = compiled(step)
    for length in LENGTHS:
        inputs = [torch.randn(shape, requires_grad=True) for shape in [(length, 3, 24), (3, length, 24), 24, 24]]
        seeds = torch.randn(2, 3, length, 24).unbind()
        assert_identical(results(graph), results(step))


@pytest.mark.parametrize("training", [False, True])
def test_one_compiled_graph_serves_every_length_in_place(name, training):
    def step(x, residual):
        return getattr(attnkit, name)(x, weight, residual=residual, out=x, sum_out=residual)[0] * 2

    def results(function, *inputs):
        inputs = [x.clone() for x in inputs]
        result = function(*inputs)
        return result, inputs, torch.autograd.grad(result.sum(), weight) if training else ()

    graph, weight = compiled(step), torch.randn(24, requires_grad=training)
    for length in LENGTHS:
        inputs = torch.randn(2, length, 24)
        assert_identical(results(graph, *inputs), results(step, *inputs))


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (lambda x: {"out": x[:1]}, r"out has shape \(1, 8\), but must be \(4, 8\)"),
        (lambda x: {"sum_out": x.half()}, "sum_out has dtype float16, but must be float32"),
        (lambda x: {"out": x, "sum_out": x}, "out shares memory with sum_out"),
    ],
)
def test_a_compiled_call_refuses_a_bad_target(targets, message):
    with pytest.raises(ValueError, match=message):
        torch.compile(lambda x: attnkit.rms_norm(x, **targets(x)), backend="eager")(torch.ones(4, 8))


class InPlace(torch.nn.Module):
    def forward(self, x, weight):
        x = x * 2
        attnkit.rms_norm(x, weight, out=x)
        return x


TRACERS = {
    "make_fx": lambda inputs: make_fx(InPlace())(*inputs),
    "make_fx, symbolic": lambda inputs: make_fx(InPlace(), tracing_mode="symbolic")(*inputs),
    "jit.trace": lambda inputs: torchscript().trace(InPlace(), inputs),
    "export": lambda inputs: torch.export.export(InPlace(), inputs).module(),
    "functionalize": lambda inputs: torch.func.functionalize(InPlace()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_records_the_call_and_not_its_result(tracer):
    examples, others = ((torch.randn(4, 8), torch.randn(8)) for _ in range(2))
    assert_identical(TRACERS[tracer](examples)(*others), InPlace()(*others))
