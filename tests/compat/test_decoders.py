"""Tiny random decoders give the logits of `eager`, however they are padded, cached and packed."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.compat.tiny_models import (
    DECODERS,
    SIZES,
    WINDOW,
    assert_agree,
    assert_gradients_agree,
    build,
    decoder,
    generated_logits,
    new_decoder,
    padding,
    tokens,
)

families = pytest.mark.parametrize("family", DECODERS)


@families
@pytest.mark.parametrize("kind", ["none", "left", "right", "holes"])
def test_forward(family, kind):
    mask = padding(kind)
    assert_agree(decoder(family), lambda model: model(tokens(), attention_mask=mask).logits[mask.bool()])


@families
@pytest.mark.parametrize(
    ("kind", "cache", "chunk"),
    [
        *[("none", None, 8), ("left", None, None), ("holes", None, 8)],
        *[("none", "static", None), ("left", "static", 8), ("holes", "static", None)],
    ],
)
def test_generate(family, kind, cache, chunk):
    if family == "falcon" and cache == "static":
        pytest.skip("transformers cannot run ALiBi Falcon with a static cache")
    options = {"cache_implementation": cache, "prefill_chunk_size": chunk}
    assert_agree(decoder(family), lambda model: generated_logits(model, tokens(), padding(kind), **options))


@pytest.mark.parametrize("family", ["mistral", "gemma2", "llama4_text"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_decoding_grows_past_the_window(family, cache):
    ids, options = tokens(2), {"steps": 2 * WINDOW, "cache_implementation": cache}
    assert_agree(decoder(family), lambda model: generated_logits(model, ids, torch.ones_like(ids), **options))


@families
def test_packed_rows(family):
    positions = torch.stack([torch.cat([torch.arange(n) for n in lengths]) for lengths in ((7, 1, 11), (2, 17))])
    assert_agree(decoder(family), lambda model: model(tokens(), position_ids=positions, use_cache=False).logits)


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
def test_beam_search(family):
    options = {"steps": 6, "num_beams": 3}
    assert_agree(decoder(family), lambda model: generated_logits(model, tokens(), padding("left"), **options))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_prompt_lookup_decoding(family):
    """It proposes the prompt's own continuations, and crops the cache where they are wrong."""
    ids, options = torch.arange(3, SIZES["vocab_size"])[None], {"steps": 6, "prompt_lookup_num_tokens": 3}
    assert_agree(decoder(family), lambda model: generated_logits(model, ids, torch.ones_like(ids), **options))


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
def test_attention_alone_without_patch(family):
    assert_agree(new_decoder(family, patched=False), lambda model: generated_logits(model, tokens(), padding("holes")))


@families
def test_a_training_step(family):
    mask = padding("right")
    inputs = {"input_ids": tokens(), "attention_mask": mask, "labels": tokens().where(mask.bool(), -100)}
    assert_gradients_agree(decoder(family), lambda model: model(**inputs).loss)


@pytest.mark.parametrize("kind", ["none", "left"])
def test_a_decoder_can_be_made_bidirectional(kind):
    mask = padding(kind)
    assert_agree(decoder("gemma2"), lambda m: m(tokens(), attention_mask=mask, is_causal=False).logits[mask.bool()])


@pytest.mark.parametrize("kind", ["none", "left", "holes"])
def test_a_model_that_slices_the_rows_of_its_mask(kind):
    layers = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": WINDOW}
    layers["layer_types"] = ["sliding_attention", "full_attention"] * 2
    sizes = {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "vocab_size_per_layer_input": 96,
        "hidden_size_per_layer_input": 8,
    }
    models = build("gemma4_text", **SIZES | layers | sizes)
    assert_agree(models, lambda model: model(tokens(), attention_mask=padding(kind), logits_to_keep=2).logits)


@pytest.mark.parametrize("prefix", [[*range(6)], [*range(6), 11, 12]], ids=["in one piece", "in two pieces"])
@pytest.mark.parametrize("kind", ["none", "right"])
def test_a_block_of_tokens_that_see_each_other(prefix, kind):
    text = {"model_type": "gemma", **SIZES, "num_key_value_heads": 2, "head_dim": 8}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    models = build("paligemma", AutoModelForImageTextToText, text_config=text, vision_config=vision)
    mask = padding(kind)
    types = mask.clone()  # padding has the prefix's type, as it does from the processor
    types[:, prefix] = 0
    assert_agree(models, lambda m: m(tokens(), attention_mask=mask, token_type_ids=types).logits[mask.bool()])
    assert_agree(models, lambda m: m(tokens()).logits)  # causal, although the layers say that they are not
