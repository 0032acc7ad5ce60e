"""What attnkit cannot serve goes to the code that it replaced, and the report or one warning says so."""

import copy
import warnings

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq
from transformers.models.llama import modeling_llama

import attnkit
from attnkit.compat.modules import speed
from attnkit.compat.transformers import attention, patch
from tests.compat.tiny_models import (
    DECODERS,
    SIZES,
    assert_agree,
    assert_gradients_agree,
    build,
    generated_logits,
    new_decoder,
    padding,
    stock,
    tokens,
)
from tests.support.process import run_python, transformers_4

SEQ2SEQ = {"vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}


@pytest.fixture
def said():
    """Gives attnkit's warnings since the test began, repeats included."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [text for text in (str(each.message) for each in caught) if "attnkit" in text]


def assert_said_once(said, words):
    assert [words in text for text in said()] == [True]


def pair(family, implementation, **options):
    models = [stock(family, implementation=implementation, **SIZES | DECODERS[family] | options) for _ in range(2)]
    patch(models[0])
    return models


@pytest.mark.parametrize("kind", ["none", "left", "holes"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "deepseek_v3", "falcon"])
def test_a_refused_call_gets_the_stock_masks_and_dropout(family, implementation, kind, said, monkeypatch):
    monkeypatch.setattr(attention, "MAX_HEAD_SIZE", 4)

    def logits(model):
        torch.manual_seed(1)
        return model.train()(tokens(), attention_mask=padding(kind)).logits[padding(kind).bool()]

    assert_agree(pair(family, implementation, attention_dropout=0.3), logits)
    assert_said_once(said, "at most 4 channels")


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["none", "holes"])
def test_a_model_that_turns_to_float64(implementation, kind, said):
    models = [model.double() for model in pair("qwen3", implementation)]
    mask = padding(kind).flip(1)  # in float64, `eager` gives NaN for a query that sees no key
    ours, wanted = (generated_logits(model, tokens(), mask, prefill_chunk_size=8) for model in models)
    torch.testing.assert_close(ours, wanted, rtol=0, atol=1e-12)
    assert_said_once(said, "float64")


def test_a_model_in_float64_is_left_and_the_others_are_patched():
    both = torch.nn.ModuleList([stock("llama", **SIZES), stock("llama", **SIZES).double()])
    assert patch(both).left == {"model: LlamaForCausalLM (no kernels for float64)": 1}
    assert [model.config._attn_implementation for model in both] == ["attnkit", "eager"]


@pytest.mark.parametrize("compiled", [False, True])
def test_heads_beyond_the_limit(said, compiled):
    ours, wanted = pair("llama", "sdpa", head_dim=1026, num_hidden_layers=1, initializer_range=0.05)
    ours = torch.compile(ours, fullgraph=True, backend="eager") if compiled else ours
    assert_agree((ours, wanted), lambda model: model(tokens(), use_cache=False).logits)
    assert_said_once(said, "1024")


def test_forward_mode_derivatives(said):
    def tangent(model):
        x = model.get_input_embeddings()(tokens())
        return torch.func.jvp(lambda x: model(inputs_embeds=x, use_cache=False).logits, (x,), (x.flip(1),))[1]

    assert_agree(pair("llama", "eager"), tangent)
    assert_said_once(said, "forward-mode")


def weights(output, mask):
    return torch.stack(output.attentions).transpose(2, 3)[:, mask.bool()]


@pytest.mark.parametrize("kind", ["none", "holes"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2", "opt", "falcon", "deepseek_v3"])
def test_attention_weights(family, kind, said):
    mask = padding(kind)
    assert_agree(new_decoder(family), lambda m: weights(m(tokens(), attention_mask=mask, output_attentions=True), mask))
    assert_said_once(said, "output_attentions")


@pytest.mark.filterwarnings("ignore:attnkit leaves")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("how", ["by name", "compiled"])
def test_attention_weights_in_other_ways(family, how):
    ours, eager = new_decoder(family, patched=how == "compiled", num_hidden_layers=1)
    if how == "compiled":
        ours(tokens(), output_hidden_states=True)  # transformers installs its hooks, which Dynamo cannot trace
        ours = torch.compile(ours, fullgraph=True, backend="eager")
    assert_agree((ours, eager), lambda model: model(tokens(), output_attentions=True, use_cache=False).attentions[0])


@pytest.mark.filterwarnings("ignore:attnkit leaves")
def test_attention_weights_of_an_encoder_decoder_that_generates():
    def run(model):
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_attentions": True, "return_dict_in_generate": True}
        output = model.generate(tokens(), attention_mask=padding("right"), **options)
        found = output.encoder_attentions, output.decoder_attentions[-1], output.cross_attentions[-1]
        return torch.cat([layers[0].flatten() for layers in found])

    assert_agree(build("bart", AutoModelForSeq2SeqLM, **SEQ2SEQ, init_std=0.3), run)


def test_a_config_that_asks_for_attention_weights(said):
    before, (after, eager) = stock("gpt2", **SIZES, output_attentions=True), build("gpt2", **SIZES)
    assert "attention: GPT2LMHeadModel (config.output_attentions is set)" in patch(before).left
    after.config.output_attentions = True
    assert_said_once(said, "output_attentions")
    for model in before, after:
        assert torch.equal(model(tokens()).attentions[1], eager(tokens(), output_attentions=True).attentions[1])


def test_an_unknown_keyword_reaches_the_models_own_function(monkeypatch, said):
    original = modeling_llama.eager_attention_forward

    def tempered(module, query, *args, temperature=1, **kwargs):
        return original(module, query / temperature, *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", tempered)
    assert_agree(new_decoder("llama"), lambda model: model(tokens(), temperature=3).logits)
    assert_said_once(said, "temperature")


def test_an_unknown_keyword_leaves_a_model_on_sdpa(monkeypatch, said):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", lambda *args: pytest.fail("eager is slower"))
    assert_agree(pair("llama", "sdpa"), lambda model: model(tokens(), task="query").logits)
    assert_said_once(said, "task")


def test_a_hook_still_gets_the_weights_of_eager(said):
    def hooked(model):
        seen = []
        model.model.layers[1].self_attn.register_forward_hook(lambda module, inputs, output: seen.append(output[1]))
        model(tokens())
        return seen[0]

    assert_agree(new_decoder("llama"), hooked)
    assert_said_once(said, "hook")


@pytest.mark.filterwarnings("ignore:attnkit leaves")
def test_attention_weights_under_gradient_checkpointing():
    models = new_decoder("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    for model in models:
        model.train().gradient_checkpointing_enable()
    assert_gradients_agree(models, lambda model: model(tokens(), labels=tokens(), output_attentions=True).loss)


def test_a_stock_model_with_a_layer_from_elsewhere():
    class Layer(modeling_llama.LlamaDecoderLayer):
        def forward(self, hidden_states, attention_mask=None, **kwargs):
            return super().forward(hidden_states, attention_mask & (torch.arange(19) != 1), **kwargs)

    models = [stock("llama", implementation="sdpa", **SIZES) for _ in range(2)]
    for model in models:
        model.model.layers[0].__class__ = Layer
    assert "a layer has code of its own" in str(patch(models[0]))
    assert_agree(models, lambda model: model(tokens(), attention_mask=padding("right")).logits)


@pytest.mark.parametrize(
    ("family", "options"),
    [("bloom", SIZES), ("mpt", SIZES), ("mpnet", SIZES), ("gpt_neo", SIZES | {"attention_types": [[["global"], 2]]})],
)
@pytest.mark.parametrize("patched", [True, False])
def test_a_model_with_its_own_attention_code(family, options, patched, said):
    ours, eager = (stock(family, AutoModel, name, **options) for name in ("eager" if patched else "attnkit", "eager"))
    if patched:
        assert f"attention: {type(ours).__name__} (it has none, or its own code)" in patch(ours).left
    assert len(said()) == (not patched)
    assert_agree((ours, eager), lambda model: model(tokens(), attention_mask=padding("holes")).last_hidden_state)


def test_code_from_elsewhere_gets_the_mask_that_sdpa_would():
    class OwnConfig(transformers.LlamaConfig):
        pass

    class OwnModel(transformers.LlamaModel):
        config_class = OwnConfig

        @classmethod
        def _can_set_attn_implementation(cls):
            return True

    def hide_a_key(layer, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] & (torch.arange(19) != 1)}

    wanted = OwnModel(OwnConfig(**SIZES)).eval()
    wanted.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    ours = copy.deepcopy(wanted)
    assert "attention: OwnModel" in patch(ours).swapped
    assert_agree((ours, wanted), lambda model: model(tokens(), attention_mask=padding("right")).last_hidden_state)


def test_whisper_is_still_patched_after_timestamps():
    name, features = "openai/whisper-tiny", torch.randn(1, 80, 3000)
    models = [AutoModelForSpeechSeq2Seq.from_pretrained(name) for _ in range(2)]
    patch(models[0])
    options = {"return_token_timestamps": True, "max_new_tokens": 3, "language": "en"}
    torch.testing.assert_close(*(model.generate(features, **options)["token_timestamps"] for model in models))
    assert models[0].config._attn_implementation == "attnkit"


def test_under_transformers_4_the_model_is_left_with_a_warning():
    script = """
        import pytest, transformers, attnkit

        model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12))
        with pytest.warns(UserWarning, match=r"found transformers 4.57.6, but patch works with 5.27"):
            report = attnkit.compat.transformers.patch(model)
        assert report.left and not report.swapped
        assert (type(model), model.config._attn_implementation) == (transformers.GPT2Model, "sdpa")
        attnkit.compat.transformers.unpatch(model)
    """
    run_python(script, **transformers_4())


@pytest.mark.parametrize(
    ("length", "dtype", "implementation", "left"),
    [
        (64, torch.bfloat16, "sdpa", True),
        (63, torch.bfloat16, "sdpa", False),
        (64, torch.float32, "sdpa", False),
        (64, torch.bfloat16, "eager", False),
    ],
)
def test_prefill_is_left_to_pytorchs_amx(length, dtype, implementation, left, said, monkeypatch):
    monkeypatch.setattr(speed, "_HAS_AMX", True)
    calls, sdpa = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda *a, **k: calls.append(1) or sdpa(*a, **k)
    )
    ids = torch.randint(3, 50, (1, length))
    with torch.no_grad():
        ours, theirs = (model.to(dtype) for model in pair("llama", implementation))
        ours.generate(ids, max_new_tokens=2, min_new_tokens=2)
        assert len(calls) == left * ours.config.num_hidden_layers, "decode is always ours"
        assert (ours(ids).logits - theirs(ids).logits).norm() < 0.03 * theirs(ids).logits.norm()
    assert ["AMX" in text for text in said()] == [True] * left


@pytest.mark.large
def test_leaving_prefill_to_pytorchs_amx_breaks_no_graph(said, monkeypatch):
    monkeypatch.setattr(speed, "_HAS_AMX", True)
    ours, theirs = (model.bfloat16() for model in pair("llama", "sdpa", num_hidden_layers=1))
    ids = torch.randint(3, 50, (1, 64))
    with torch.no_grad():
        logits = torch.compile(ours, fullgraph=True, backend="eager")(ids, use_cache=False).logits
        assert (logits - theirs(ids).logits).norm() < 0.03 * logits.norm()
    assert_said_once(said, "AMX")


def test_prefill_is_ours_again_with_our_own_amx_but_not_its_gradients(monkeypatch):
    monkeypatch.setattr(speed, "_HAS_AMX", True)
    query = torch.zeros(1, dtype=torch.bfloat16)
    with attnkit.backend("cpu", isa="amx" if speed.has_amx() else "amx-twin"):
        assert not speed.attends_slower(query, 64)
        assert speed.attends_slower(query.requires_grad_(), 64)
