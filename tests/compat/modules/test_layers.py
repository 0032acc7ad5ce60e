"""`attnkit.patch` on plain modules: which calls it serves, and that all else works as before."""

import copy
import gc
import io
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers.pytorch_utils import Conv1D

import attnkit
from attnkit.compat.modules import speed
from tests.compat.tiny_models import SIZES, relative_error, stock, tokens
from tests.support.process import run_python
from tests.support.tracing import torchscript

WIDTH = 512
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 8}


def pair(*layers):
    """The same model twice: patched, and stock."""
    model = nn.Sequential(*layers or (nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH, bias=False)))
    models = model, copy.deepcopy(model)
    attnkit.patch(model)
    return models


@torch.no_grad()
def assert_same(models, x=None):
    x = torch.randn(2, 3, WIDTH) if x is None else x
    torch.testing.assert_close(*(model(x) for model in models), rtol=1e-4, atol=1e-5)


class Zeroed(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return -result.as_subclass(torch.Tensor) if func is nn.functional.linear else result


def test_what_is_swapped(served):
    models = pair(*(kind(WIDTH, WIDTH) for kind in (nn.Linear, Conv1D, Zeroed, Doubled)))
    assert_same(models)
    assert len(served) == 3
    assert str(attnkit.patch(SimpleNamespace(model=models[0], name="a pipeline"))).splitlines() == [
        "swapped    1 x linear: Linear",
        "swapped    1 x linear: Conv1D",
        "swapped    1 x linear: Zeroed",
        "left       1 x linear: Doubled (its class has its own forward)",
    ]


@pytest.mark.parametrize(
    ("width", "rows", "dtype", "trains", "ours"),
    [
        (WIDTH, 2, torch.float32, False, True),
        (WIDTH, 300, torch.float32, False, False),
        (WIDTH, 4, torch.float32, True, False),
        (32, 1, torch.float32, False, False),
        (32, 1, torch.bfloat16, False, False),
        (WIDTH, 100, torch.bfloat16, False, True),
        (WIDTH, 100, torch.bfloat16, True, True),
        (WIDTH, 0, torch.bfloat16, False, False),
        (WIDTH, 1, torch.float64, False, False),
    ],
)
def test_each_call_goes_to_the_faster_side(served, width, rows, dtype, trains, ours):
    model = pair(nn.Linear(width, width))[0].to(dtype)
    with torch.set_grad_enabled(trains):
        y = model(torch.randn(rows, width, dtype=dtype))
    assert (bool(served), y.shape, y.dtype, y.requires_grad) == (ours, (rows, width), dtype, trains)


@pytest.mark.parametrize(("amd", "capability"), [(True, "AVX512"), (True, "AVX2"), (False, "AVX512")])
def test_large_products_and_training_are_ours_only_on_amd_with_avx512(served, monkeypatch, amd, capability):
    monkeypatch.setattr(speed, "is_amd", lambda: amd)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(speed, "_runs_the_best_isa", lambda: True)
    for name, least in zip(("_LEAD_FROM", "_RECORDED_LEAD_FROM"), speed._leads(), strict=True):
        monkeypatch.setattr(speed, name, least)
    models, x = pair(nn.Linear(WIDTH, WIDTH)), torch.randn(300, WIDTH)
    assert_same(models, x)
    for model in models:
        model(x[:4]).sum().backward()  # too small on any CPU
        model(x).square().mean().backward()
    torch.testing.assert_close(*(model[0].weight.grad for model in models))
    assert len(served) == (2 if amd and capability == "AVX512" else 0)


def test_other_hardware_is_left_to_pytorch(served, monkeypatch):
    monkeypatch.setattr(speed, "has_amx", lambda: True)
    assert torch.bfloat16 not in speed._dtypes()[0]
    assert not speed._dtypes()[1], "nor in training, or under autocast"
    patched = pair()
    monkeypatch.setattr(speed.sys, "platform", "darwin")
    monkeypatch.setattr(speed, "SERVED", speed._dtypes()[0])
    assert_same(patched)
    assert not served
    assert attnkit.patch(patched[1]).left == {"linear: Linear (PyTorch's uses hardware that attnkit does not)": 2}


def _wrap_forward(layer):
    """As accelerate offloads a layer."""
    inner = layer.forward
    layer.forward = lambda x: inner(x).flip(-1)


def _subclass_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Negating))


CHANGES = {
    "hook": lambda layer: layer.register_forward_hook(lambda module, inputs, y: 2 * y),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "parametrisation": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softsign()),
    "pruning": lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
    "class": lambda layer: setattr(layer, "__class__", Doubled),
    "forward": _wrap_forward,
    "tensor subclass": _subclass_weight,
    "new weights": lambda layer: layer.load_state_dict({k: -v for k, v in layer.state_dict().items()}, assign=True),
    "compile": lambda layer: layer.compile(backend="eager"),
}


@pytest.mark.parametrize("width", [8, WIDTH])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(served, change, width):
    models, x = pair(nn.Linear(width, width), nn.Linear(width, width)), torch.randn(3, width)
    for model in models:
        CHANGES[change](model[0])
    for step in (attnkit.patch, attnkit.unpatch):
        assert_same(models, x)
        step(models[0])
    assert_same(models, x)
    assert len(served) == (0 if width < WIDTH else 4 if change == "new weights" else 2)


def test_changes_to_every_layer_take_effect(monkeypatch):
    models = pair()
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y + 1):
        assert_same(models)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight)
    assert_same(models)


@torch.no_grad()
def test_unusual_inputs():
    models, x = pair(), torch.randn(4, WIDTH)
    for each in (x[0], x.T.contiguous().T, x.as_subclass(Negating), x.to_sparse()):
        assert_same([model[2] for model in models], each)
    torch.testing.assert_close(*(model[0](input=x) for model in models))
    torch.testing.assert_close(*(torch.vmap(model)(x) for model in models))
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    torch.testing.assert_close(*(model(nested).values() for model in models))
    for bad, message in ((x[:, 1:], "cannot be multiplied"), (x.half(), "same dtype")):
        with pytest.raises(RuntimeError, match=message):
            models[0](bad)


@pytest.mark.parametrize("how", ["to", "autocast"])
def test_training_in_bfloat16(served, how):
    def gradients(model, x):
        loss = model(x).float().square().sum()
        return torch.cat([each.flatten().float() for each in torch.autograd.grad(loss, [x, *model.parameters()])])

    models, x = pair(), torch.randn(48, WIDTH, requires_grad=True)
    exact = gradients(models[1], x)
    if how == "to":
        models, x = [model.bfloat16() for model in models], x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        errors = [relative_error(gradients(model, x), exact) for model in models]
        assert len(served) == 2
        calls = []
        models[0][0].register_full_backward_hook(lambda *_: calls.append(1))
        gradients(models[0], x)
    assert errors[0] <= 2 * errors[1]
    assert calls


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torchscript().script(model),
        lambda model, x: torchscript().trace(model, x),
    ],
    ids=["compile", "export", "fx", "script", "trace"],
)
@torch.no_grad()
def test_tracers_find_the_stock_model(trace):
    models = pair()
    traced = trace(models[0], torch.randn(2, 3, WIDTH))
    assert_same((traced, models[1]))
    assert "attnkit" not in getattr(traced, "code", "")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_is_left_as_it_is():
    model = pair()[1]
    script = torchscript().script(copy.deepcopy(model))
    assert not attnkit.patch(script, weights="int4").swapped
    attnkit.unpatch(script)
    assert_same((script, model))


def test_copies(served):
    model, wanted = pair()
    deep, shallow, pickled = copy.deepcopy(model), copy.copy(model[0]), pickle.loads(pickle.dumps(model))
    shallow._parameters = dict(wanted[0]._parameters)
    nn.init.zeros_(model[0].weight)
    assert_same((pickled, wanted))
    assert_same((shallow, wanted[0]))
    assert not served
    assert_same((deep, wanted))
    assert len(served) == 2
    torch.save(model, saved := io.BytesIO())
    assert b"attnkit." not in saved.getvalue()


def test_a_replica_on_another_device_uses_its_own_weights():
    layer = pair()[0][2]
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.empty(7, WIDTH, device="meta"), None
    assert replica(torch.empty(3, WIDTH, device="meta")).shape == (3, 7)


def test_nothing_is_copied_kept_or_left_behind():
    model = pair()[1]
    before = [dict(vars(module)) for module in model.modules()], list(map(id, model.parameters()))
    attnkit.patch(model)
    assert list(map(id, model.parameters())) == before[1]
    attnkit.unpatch(model)
    assert [vars(module) for module in model.modules()] == before[0]
    gc.disable()
    try:
        reference = weakref.ref(pair()[0][0])
        assert reference() is None
    finally:
        gc.enable()


def test_transformers_is_not_imported():
    run_python(
        "import sys, torch, attnkit; layer = torch.nn.Linear(32, 32); attnkit.patch(layer, weights='int8');"
        "attnkit.unpatch(layer); assert 'transformers' not in sys.modules"
    )


def test_a_model_of_transformers_gets_everything():
    models = [nn.Sequential(stock("llama", **SIZES), nn.Linear(4, 4)) for _ in range(2)]
    report = attnkit.patch(models[0])
    assert report == attnkit.compat.transformers.patch(models[1])
    assert (report.swapped["attention: LlamaForCausalLM"], report.swapped["linear: Linear"]) == (1, 16)
    attnkit.unpatch(models[0])
    assert models[0][0].config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("model", "weights", "message"), [("gpt2", None, "model is a str"), (nn.Tanh(), "int2", "weights is 'int2'")]
)
def test_bad_arguments(model, weights, message):
    with pytest.raises(ValueError, match=message):
        attnkit.patch(model, weights=weights)


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_experts(served, monkeypatch, family, weights):
    monkeypatch.setattr(speed, "is_faster", lambda *_: True)
    model = stock(family, **SIZES | {"intermediate_size": 64, "num_hidden_layers": 1}, **EXPERTS)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_()
    assert any(what.startswith("experts: ") for what in attnkit.patch(model, weights=weights).swapped)
    got = model(tokens(5)).logits
    assert served.count((128, 32)) > 1
    attnkit.unpatch(model)
    assert relative_error(got, model(tokens(5)).logits) < 1e-4


def test_a_report_that_is_taken_for_the_model_says_so():
    model = attnkit.patch(nn.Linear(2, 2))
    for use, error in ((lambda: model.eval(), AttributeError), (lambda: model(torch.ones(2)), TypeError)):
        with pytest.raises(error, match="changes the model in place"):
            use()
    with pytest.raises(ValueError, match="changes the model in place"):
        attnkit.unpatch(model)
    assert pickle.loads(pickle.dumps(model)) == copy.deepcopy(model) == model


def test_a_report_reads_the_same_at_a_prompt_and_is_never_blank():
    assert repr(report := attnkit.patch(Doubled(2, 2))) == str(report)
    assert repr(report) == "left       1 x linear: Doubled (its class has its own forward)"
    assert str(attnkit.patch(nn.Conv1d(2, 2, 1))).startswith("swapped nothing")
