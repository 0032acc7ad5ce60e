"""`patch(model, weights=...)`, and the life of a quantised model."""

import copy
import io
import pickle
import pickletools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

import attnkit
from attnkit.nn import QuantisedWeight
from tests.compat.tiny_models import DECODERS, SIZES, relative_error, stock, tokens


class Tied(nn.Module):
    """As nanoGPT is built."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(96, 64), nn.Linear(64, 96, bias=False)
        self.body = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.body(self.embedding(ids)))


def quantised(weights="int4"):
    model = Tied()
    attnkit.patch(model, weights=weights)
    return model


def as_floats(model):
    plain = Tied()
    plain.load_state_dict(model.state_dict())
    return plain


@torch.no_grad()
def assert_same(*models):
    """int4's kernel rounds the activations to 16 bits."""
    got, wanted = (getattr(y := model(tokens(3)), "logits", y) for model in models)
    assert relative_error(got, wanted) < 1e-3


@pytest.mark.parametrize(("weights", "error"), [("int8", 0.02), ("int4", 0.2)])
def test_weights_are_replaced_and_freed(weights, error):
    model = Tied()
    wanted, original = model(tokens(3)).detach(), weakref.ref(model.body[0].weight)
    report = attnkit.patch(model, weights=weights)
    assert original() is None
    bytes_each = 1 + 4 / 64 if weights == "int8" else 1 / 2 + 4 / 32
    assert (model.body[0].weight.element_size(), model.body[0].weight.nbytes) == (bytes_each, bytes_each * 128 * 64)
    assert model.head.weight is model.embedding.weight
    assert repr(model.head.weight) == "QuantisedWeight(int8, shape=(96, 64), dtype=torch.float32)"
    assert report.swapped[f"{weights} weights: Linear"] == (3 if weights == "int8" else 2)
    assert report == attnkit.patch(model, weights="int8")
    assert 0 < relative_error(model(tokens(3)), wanted) < error
    assert_same(model, as_floats(model))


def test_nothing_points_into_the_checkpoint_afterwards():
    layer, mapped = nn.Linear(32, 32), np.arange(33 * 32, dtype=np.float32)
    layer.load_state_dict(
        {"weight": torch.from_numpy(mapped[32:]).view(32, 32), "bias": torch.from_numpy(mapped[:32])}, assign=True
    )
    bias, wanted, mapped = layer.bias, layer.bias.detach().clone(), weakref.ref(mapped)
    attnkit.patch(layer, weights="int8")
    assert mapped() is None
    assert layer.bias is bias
    assert torch.equal(bias, wanted)


def test_which_layers_get_which_weights():
    class Lora(nn.Module):
        adapter_layer_names = ("lora",)

    adapted, broken, attention = Lora(), nn.Linear(32, 32), nn.MultiheadAttention(32, 2)
    adapted.base, adapted.lora = nn.Linear(32, 32), nn.ModuleDict({"default": nn.Linear(32, 4)})
    broken.weight.data[0, 0] = torch.inf
    odd, router, head, offloaded = (
        nn.Linear(40, 32),
        nn.Linear(32, 8),
        nn.Linear(32, 32),
        nn.Linear(4, 4, device="meta"),
    )
    report = attnkit.patch(nn.ModuleList([adapted, broken, attention, odd, router, offloaded, head]), weights="int4")
    assert [layer.weight._stored for layer in (adapted.base, odd, router, head)] == ["int4", "int8", "int8", "int8"]
    assert set(report.left) == {
        "weights: Linear (it is an adapter)",
        "weights: Linear (its weight is empty or not finite)",
        "weights: Linear (it is offloaded, or its forward was replaced)",
        "weights: NonDynamicallyQuantizableLinear (MultiheadAttention reads its weight)",
    }


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_other_code_reads_the_weight_as_floats(mode):
    weight, x = quantised().body[0].weight, torch.randn(3, 64)
    floats = weight.dequantize()
    reads = [
        lambda w: nn.functional.linear(x, w),
        lambda w: x @ w.T,
        lambda w: x.double() @ w.double().t(),
        lambda w: w[3:5] + w.data.view(2, 64, 64).sum(),
        lambda w: torch.cat([w, w.float()]),
        lambda w: torch.einsum("nk,mk->mn", w, x),
    ]
    with mode():
        assert weight.to(torch.float32).half().T.quantised.dtype == torch.int32
        for read in reads:
            assert relative_error(read(weight), read(floats)) < 1e-3


@torch.no_grad()
def test_a_write_is_refused():
    def merge(w):
        w.data += 1

    weight = quantised().body[0].weight
    writes = (merge, nn.init.normal_, lambda w: w.data.__setitem__(0, 1), lambda w: torch.neg(w, out=w))
    for write in (*writes, lambda w: setattr(w, "data", torch.ones(w.shape)), lambda w: torch._foreach_add_([w], 1)):
        with pytest.raises(RuntimeError, match=r"call attnkit\.unpatch"):
            write(weight)


def test_hooks_run_and_gradients_pass_through():
    model = quantised("int8")
    models, x = (model.body, as_floats(model).body), torch.randn(3, 64, requires_grad=True)
    for each in models:
        each[0].register_forward_hook(lambda module, inputs, y: 2 * y)
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), [x, each[0].bias]) for each in models))
    assert not model.body[0].weight.requires_grad


def test_unpatching_gives_trainable_floats():
    model = Tied()
    model.body[0].weight.requires_grad = False
    attnkit.patch(model, weights="int4")
    wanted = copy.deepcopy(model)
    attnkit.unpatch(model)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert [name for name, each in model.named_parameters() if not each.requires_grad] == ["body.0.weight"]
    assert model.head.weight is model.embedding.weight
    assert b"attnkit" not in pickle.dumps(model)
    assert_same(model, wanted)


def test_loading_a_state_dict():
    model, other = quantised(), Tied()
    before = model.body[0].weight.quantised.clone()
    model.load_state_dict(model.state_dict())
    assert torch.equal(model.body[0].weight.quantised, before)
    model.load_state_dict(other.state_dict())
    attnkit.patch(other, weights="int4")
    assert_same(model, other)


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, _saved_and_loaded])
def test_a_copy_stays_quantised(clone):
    model = quantised()
    wanted = as_floats(model)
    copied = clone(model)
    model.load_state_dict(Tied().state_dict())
    assert isinstance(copied.head.weight, QuantisedWeight)
    assert isinstance(copied.head.weight, nn.Parameter)
    assert copied.head.weight is copied.embedding.weight
    assert_same(copied, wanted)
    assert_same(as_floats(copied), wanted)


def test_a_pickle_names_nothing_private():
    words = {argument for _, argument, _ in pickletools.genops(pickle.dumps(quantised(), protocol=2))}
    assert {word for word in words if str(word).startswith("attnkit.")} == {"attnkit.nn QuantisedWeight"}


@pytest.mark.parametrize("how", ["to", "autocast"])
@torch.no_grad()
def test_in_bfloat16(how):
    model = quantised("int8")
    wanted = model(tokens(3))
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        got = (model.bfloat16() if how == "to" else model)(tokens(3))
    assert (got.dtype, type(model.head.weight)) == (torch.bfloat16, QuantisedWeight)
    assert model.head.weight is model.embedding.weight
    assert relative_error(got, wanted) < 0.02
    assert model.to("meta")(tokens(3).to("meta")).is_meta


@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model: torch.export.export(model, (tokens(3),)).module(),
    ],
    ids=["compile", "export"],
)
def test_tracing(trace):
    model = quantised()
    assert_same(trace(model), as_floats(model))


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
def test_save_pretrained_writes_the_rounded_model(tmp_path, family):
    model = stock(family, **SIZES | DECODERS[family])
    attnkit.patch(model, weights="int4")
    assert model.get_output_embeddings().weight._stored == "int8"
    stored = {each._stored for name, each in model.named_parameters() if name.endswith("q_proj.weight")}
    assert stored == ({"int8"} if family == "llama" else set())
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert loaded.num_parameters() == model.num_parameters()
    assert_same(model, loaded)
    assert_same(pickle.loads(pickle.dumps(model)), loaded)


def test_a_model_that_reads_its_weights_dtype():
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    model = stock("t5", AutoModelForSeq2SeqLM, **sizes)
    attnkit.patch(model, weights="int8")
    got = model(tokens(3), decoder_input_ids=tokens(2)).logits
    attnkit.unpatch(model)
    assert relative_error(got, model(tokens(3), decoder_input_ids=tokens(2)).logits) < 1e-4


def test_offloading_as_accelerate_does_it():
    def put(value):
        layer._parameters["weight"] = type(layer.weight)(value, requires_grad=layer.weight.requires_grad)

    model = quantised()
    layer, floats = model.body[0], as_floats(model)
    saved = layer.state_dict()["weight"]
    put(layer.weight.to("meta"))
    assert isinstance(layer.weight, QuantisedWeight)
    assert layer.weight.is_meta
    put(saved)
    assert_same(model, floats)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "llama", "xlm"])
def test_the_head_of_a_classifier_still_trains(family):
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(family, **sizes))
    report = attnkit.patch(model, weights="int8")
    body = set(model.base_model.parameters())
    head = [parameter for parameter in model.parameters() if parameter not in body]
    assert any(isinstance(parameter, QuantisedWeight) for parameter in body)
    assert all(type(parameter) is nn.Parameter and parameter.requires_grad for parameter in head)
    assert report.left["weights: Linear (it is a task's head)"] == sum(parameter.ndim == 2 for parameter in head) > 0
