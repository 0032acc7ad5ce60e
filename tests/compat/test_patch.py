"""What `patch` changes and reports, and the life of a model afterwards."""

import copy
import gc
import pickle
import pickletools
import threading
import weakref

import pytest
import torch
from torch.nn.utils import parametrize
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSpeechSeq2Seq, pipeline

import attnkit
from attnkit.compat.transformers import attention, norms, patch, unpatch
from tests.compat.tiny_models import (
    DECODERS,
    SIZES,
    assert_agree,
    assert_gradients_agree,
    decoder,
    generated_logits,
    new_decoder,
    padding,
    relative_error,
    stock,
    tokens,
)


def generate(model):
    return generated_logits(model, tokens(), padding("left"))


def classes(model):
    return [type(module) for module in model.modules()]


@pytest.fixture
def absorbed(monkeypatch):
    """Whether each call of attention since was on latents."""
    calls = []

    def spy(q, k, v, **options):
        calls.append("k_rope" in options)
        return attnkit.flash_attn(q, k, v, **options)

    monkeypatch.setattr(attention, "flash_attn", spy)
    return calls


def test_models_that_share_a_config_are_unpatched_in_any_order():
    first = stock("gpt2", **SIZES)
    second, before = type(first)(first.config), first.config._attn_implementation
    for change in (patch, unpatch):
        for model in (first, second):
            change(model)
    assert first.config._attn_implementation == before != "attnkit"


def test_global_and_backward_hooks_keep_the_expansion(absorbed):
    model = new_decoder("deepseek_v3")[1]
    patch(model)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        generate(model)
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.register_full_backward_hook(lambda *_: None)
    generate(model)
    assert absorbed
    assert not any(absorbed)


def test_the_report():
    report = patch(new_decoder("gemma2")[1])
    assert str(report).splitlines() == [
        "swapped    1 x attention: Gemma2ForCausalLM",
        "swapped    1 x cache: Gemma2ForCausalLM",
        "swapped    9 x norm: Gemma2RMSNorm",
        "swapped    2 x fused layer: Gemma2DecoderLayer",
        "swapped    2 x fused attention: Gemma2Attention",
        "swapped    2 x fused MLP: Gemma2MLP",
        "swapped   15 x linear: Linear",
    ]
    assert patch(stock("gpt2", **SIZES)).left == {"norm: LayerNorm (PyTorch's is fused already)": 5}


@pytest.mark.parametrize("family", DECODERS)
def test_every_norm_but_pytorchs_is_swapped(family):
    found = [module for name, module in decoder(family)[0].named_modules() if name.endswith(("norm", "ln_f"))]
    assert found
    assert all(isinstance(module, norms.FusedNorm | torch.nn.LayerNorm) for module in found)


def test_patching_twice_and_unpatching():
    model = new_decoder("deepseek_v3")[1]
    before, parameters, names, logits = classes(model), list(model.parameters()), set(vars(model)), generate(model)
    assert patch(model) == patch(model)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    unpatch(model)
    unpatch(model)
    assert (classes(model), set(vars(model)), model.config._attn_implementation) == (before, names, "eager")
    assert torch.equal(generate(model), logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(clone):
    (original, _), (_, eager) = new_decoder("deepseek_v3"), new_decoder("deepseek_v3")
    copied = clone(original)
    assert classes(copied) == classes(original)
    for parameter in original.parameters():
        parameter.data.zero_()
    assert_agree((copied, eager), generate)
    unpatch(copied)
    assert (copied.config._attn_implementation, original.config._attn_implementation) == ("eager", "attnkit")


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForCausalLM])
def test_a_pickle_names_nothing_private(auto):
    model = stock("deepseek_v3", auto, **SIZES | DECODERS["deepseek_v3"])
    report = patch(model)
    words = {argument for _, argument, _ in pickletools.genops(pickle.dumps((model, report), protocol=2))}
    ours = {word for word in words if isinstance(word, str) and word.startswith("attnkit.")}
    assert ours == {"attnkit.compat.transformers patch", "attnkit.compat.transformers Report"}


def test_a_pickled_layer_imports_what_registers_its_attention():
    assert b"attnkit.compat.transformers" in pickle.dumps(decoder("llama")[0].model.layers[0])


def test_a_copy_keeps_a_wrapper_that_forwards_attributes():
    class Wrapper(torch.nn.Sequential):
        def __getattr__(self, name):
            return getattr(self._modules["0"], name) if vars(self).get("_modules") else super().__getattr__(name)

    wrapper = Wrapper(decoder("llama")[0])
    assert classes(copy.deepcopy(wrapper)) == classes(wrapper)


def test_a_copy_goes_through_the_models_own_state():
    class Guarded(type(decoder("llama")[1])):
        def __getstate__(self):
            return super().__getstate__() | {"lock": None}

    model = Guarded(copy.deepcopy(decoder("llama")[1].config))
    model.lock = threading.Lock()
    patch(model)
    assert copy.deepcopy(model).lock is None


def test_a_model_that_borrows_the_methods_of_generate():
    codec = {
        "model_type": "mimi",
        "num_filters": 4,
        "num_quantizers": 2,
        "num_hidden_layers": 1,
        "intermediate_size": 8,
    }
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 64, "num_codebooks": 2}
    tokens_of = {"audio_bos_token_id": 2048, "audio_pad_token_id": 4001 + 2 * 2049, "bos_token_id": 2}
    model = stock("kyutai_speech_to_text", AutoModelForSpeechSeq2Seq, codec_config=codec, **sizes, **tokens_of)
    model.generation_config.audio_window_size, audio = 1, torch.randn(1, 1, 4 * 1920)
    wanted = model.generate(input_values=audio, max_new_tokens=2)
    patch(model)
    assert torch.equal(model.generate(input_values=audio, max_new_tokens=2), wanted)


def test_a_pickle_keeps_an_implementation_that_was_set_after_patching():
    model, _ = new_decoder("llama")
    model.set_attn_implementation("sdpa")
    assert pickle.loads(pickle.dumps(model)).config._attn_implementation == "sdpa"


def test_what_is_saved_is_the_stock_model(tmp_path):
    for name, model in zip(("ours", "stock"), models := new_decoder("deepseek_v3"), strict=True):
        model.save_pretrained(tmp_path / name)
    ours, wanted = ({file.name: file.read_bytes() for file in (tmp_path / n).iterdir()} for n in ("ours", "stock"))
    assert ours == wanted
    assert_agree((AutoModelForCausalLM.from_pretrained(tmp_path / "ours"), models[0]), generate)


def test_a_patched_model_is_freed_without_the_collector():
    gc.disable()
    try:
        references = list(map(weakref.ref, new_decoder("deepseek_v3")[0].modules()))
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_wrapper_is_looked_into_and_hooks_stay():
    model, calls = new_decoder("llama")[1], []
    model.model.norm.register_forward_hook(lambda module, *_: calls.append(isinstance(module, norms.FusedNorm)))
    for change in (patch, unpatch):
        change(torch.nn.Sequential(model))
        model(tokens())
    assert calls == [True, False]


def test_unpatching_keeps_a_later_parametrisation():
    models = new_decoder("llama")
    for model in models:
        parametrize.register_parametrization(model.model.norm, "weight", torch.nn.Tanh())
    assert_agree(models, generate)
    unpatch(models[0])
    assert torch.equal(*map(generate, models))


def test_gradient_checkpointing():
    models = new_decoder("deepseek_v3")
    for model in models:
        model.train().gradient_checkpointing_enable()
    assert_gradients_agree(models, lambda model: model(tokens(), labels=tokens()).loss)


@pytest.mark.parametrize(
    ("family", "options"),
    [("deepseek_v2", {}), ("deepseek_v3", {}), ("deepseek_v3", {"rope_interleave": False}), ("deepseek_v32", {})],
    ids=str,
)
def test_decode_is_absorbed_and_prefill_is_not(absorbed, family, options):
    yarn = {"rope_type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 16}
    assert_agree(new_decoder(family, rope_parameters=yarn, max_position_embeddings=64, **options), generate)
    assert absorbed == [False] * 2 + [True] * 4


class Lora(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + x[..., :2] @ self.weight[:, -2:].T


CHANGES = {
    "adapter": lambda layer: setattr(layer.kv_b_proj, "__class__", Lora),
    "hook": lambda layer: layer.kv_b_proj.register_forward_hook(lambda module, inputs, output: 2 * output),
    "other adapter": lambda layer: setattr(layer.q_b_proj, "__class__", Lora),
    "weights": lambda layer: layer.load_state_dict({k: -v for k, v in layer.state_dict().items()}, assign=True),
    "dtype": lambda layer: layer.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_absorbed_layers_follow_later_changes(absorbed, change):
    models = new_decoder("deepseek_v3", num_hidden_layers=1)
    generate(models[0])
    for model in models:
        CHANGES[change](model.model.layers[0].self_attn)
    assert_agree(models, generate)
    plain = change not in ("adapter", "hook")
    assert absorbed[-1] == plain == ("kv_b_proj is not a plain nn.Linear" not in str(patch(models[0])))


def test_another_implementation_can_be_set_afterwards():
    models = new_decoder("deepseek_v3")
    models[0].set_attn_implementation("sdpa")
    assert_agree(models, generate)


@pytest.mark.parametrize("how", ["to", "autocast"])
@torch.no_grad()
def test_decoding_in_bfloat16(how):
    def decode(model):
        cache = model(tokens()).cache
        return torch.cat([model(token, cache=cache).logits for token in tokens(6).split(1, dim=1)]).float()

    models = new_decoder("deepseek_v3")
    exact = decode(models[1])
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        errors = [relative_error(decode(model.bfloat16() if how == "to" else model), exact) for model in models]
    assert errors[0] <= 2 * errors[1]


def test_a_part_that_cannot_be_served_keeps_its_implementation():
    backbone = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4, "backbone_config": backbone}
    models, pixels = [stock("detr", AutoModel, **sizes) for _ in range(2)], torch.randn(2, 3, 16, 16)
    assert "attention: ResNetBackbone" in " ".join(patch(models[0]).left)
    assert models[0].config.backbone_config._attn_implementation == "eager"
    assert_agree(models, lambda model: model(pixels).last_hidden_state)


def test_a_pipeline_is_looked_into():
    classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    (wanted,) = classify("A fine film.")
    assert "attention: DistilBertForSequenceClassification" in patch(classify).swapped
    assert classify("A fine film.") == [wanted | {"score": pytest.approx(wanted["score"])}]
    unpatch(classify)
    assert classify.model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("change", [patch, unpatch])
def test_what_is_not_a_model_is_refused(change):
    with pytest.raises(ValueError, match="model is a Linear"):
        change(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("patcher", [attnkit.patch, patch])
def test_precision_reaches_prefill_but_not_training_and_the_latest_call_decides(patcher):
    model, ids = new_decoder("llama", num_hidden_layers=1)[0], tokens(100)

    @torch.no_grad()
    def logits(model, use_cache=False):
        return model(ids, use_cache=use_cache).logits

    default, trained = logits(model), model(ids).logits
    assert "int8 prefill" in str(patcher(model, precision="int8"))
    for rounded in (logits(model), logits(model, use_cache=True), logits(copy.deepcopy(model))):
        assert relative_error(rounded, default) > 1e-4
        assert torch.cosine_similarity(rounded.flatten(), default.flatten(), dim=0) > 0.999
    assert torch.equal(model(ids).logits, trained)
    patcher(model)
    assert torch.equal(logits(model), default)
    with pytest.raises(ValueError, match="precision is 'int4'"):
        patcher(model, precision="int4")


def test_precision_without_transformers_is_reported():
    assert any(what.startswith("precision") for what in attnkit.patch(torch.nn.Linear(4, 4), precision="int8").left)
