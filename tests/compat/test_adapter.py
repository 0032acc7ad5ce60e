"""The adapter under autocast and autograd, and what it refuses."""

from types import ModuleType

import pytest
import torch
from transformers import AttentionInterface, AutoModel, AutoModelForSeq2SeqLM, BloomConfig

import attnkit.compat.transformers
from attnkit.compat.transformers import attention
from attnkit.compat.transformers.families import mask_use
from tests.compat.tiny_models import (
    LENGTH,
    SIZES,
    build,
    decoder,
    generated_logits,
    new_decoder,
    padding,
    relative_error,
    stock,
    tokens,
)


def attend(query=None, mask=None, **options):
    key, value = torch.randn(2, 2, 2, 6, 8, generator=torch.Generator().manual_seed(0))
    query = key if query is None else query
    return AttentionInterface()["attnkit"](torch.nn.Module(), query, key, value, mask, **options)[0]


def test_the_public_names():
    names = vars(attnkit.compat.transformers).items()
    public = {name for name, value in names if name[0] != "_" and not isinstance(value, ModuleType)}
    assert public == {*attnkit.compat.transformers.__all__} == {"Report", "patch", "unpatch"}


def test_the_cache_is_not_copied(monkeypatch):
    seen = []

    def spy(q, k, v, **options):
        seen.append((k.data_ptr(), v.data_ptr()))
        return attnkit.flash_attn(q, k, v, **options)

    monkeypatch.setattr(attention, "flash_attn", spy)
    with torch.no_grad():
        cache = decoder("llama")[0](tokens(), attention_mask=padding("holes")).cache
    assert seen == [(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in cache.layers]


def test_queries_shared_by_the_batch():
    query = torch.randn(1, 2, 3, 8)
    assert torch.equal(attend(query, is_causal=False), attend(query.repeat(2, 1, 1, 1), is_causal=False))


def test_a_position_bias_and_an_additive_mask_are_both_added():
    bias, mask = torch.randn(1, 2, 6, 6), torch.randn(2, 1, 1, 6)
    assert torch.equal(attend(mask=mask, position_bias=bias), attend(mask=mask + bias))


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3", "olmo2", "deepseek_v3"])
def test_autocast(family):
    ours, eager = decoder(family)
    with torch.no_grad():
        exact = eager(tokens()).logits
        with torch.autocast("cpu", torch.bfloat16):
            errors = [relative_error(model(tokens()).logits.float(), exact) for model in (ours, eager)]
    assert errors[0] <= 2 * errors[1]


def test_sinks_of_a_bfloat16_model():
    sinks = torch.tensor([1.5, -2.0])
    assert torch.equal(attend(is_causal=True, s_aux=sinks.bfloat16()), attend(is_causal=True, s_aux=sinks))


@pytest.mark.parametrize("family", ["bloom", "mpt", "xglm"])
@pytest.mark.parametrize("length", [2, LENGTH])
def test_models_with_their_own_attention_are_refused(family, length):
    model, _ = build(family, patched=False, **SIZES)
    with pytest.raises(NotImplementedError, match="work only with their own attention code"):
        model(tokens(length))


def test_models_that_do_not_say_what_is_causal_are_refused():
    layers = {"vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    pegasus = stock("pegasus_x", AutoModelForSeq2SeqLM, "attnkit", **layers)
    for model in pegasus, stock("splinter", AutoModel, "attnkit", **SIZES):
        with pytest.raises(NotImplementedError, match="work only with their own attention code"):
            model(tokens(), decoder_input_ids=tokens())
    with pytest.raises(NotImplementedError, match="Module has no mask, and no is_causal"):
        attend()


def test_a_subclass_of_a_refused_model_is_refused():
    class CustomConfig(BloomConfig):
        pass

    stock("bloom", **SIZES)
    with pytest.raises(NotImplementedError, match="config is a CustomConfig"):
        mask_use(CustomConfig())


def test_dropout_is_refused():
    with pytest.raises(NotImplementedError, match=r"dropout is 0\.1"):
        build("gpt2", **SIZES)[0].train()(tokens())


def test_attention_weights_are_refused():
    model, _ = decoder("llama")
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(tokens(), output_attentions=True)
    with pytest.raises(NotImplementedError, match="output_attentions"):
        generated_logits(model, tokens(), padding("none"), output_attentions=True)


@pytest.mark.parametrize(("family", "patched"), [("gpt2", True), ("gpt2", False), ("opt", False), ("falcon", True)])
def test_a_model_that_collects_attention_weights_itself_runs_with_a_warning(family, patched):
    model, _ = new_decoder(family, patched)
    given = tokens()
    with pytest.warns(UserWarning, match="output_attentions"):
        logits = model(given, output_attentions=True).logits
    assert torch.equal(logits, model(given).logits)
    model.set_attn_implementation("eager")
    assert model(tokens(), output_attentions=True).attentions[0].shape == (2, 4, LENGTH, LENGTH)


@pytest.mark.parametrize("option", ["sinks", "block_indices", "indices", "cu_seq_lens_q"])
def test_options_that_would_be_lost_are_refused(option):
    with pytest.raises(NotImplementedError, match=f"^{option} "):
        attend(is_causal=True, **{option: torch.tensor([0, 2, 6])})
