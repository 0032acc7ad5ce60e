"""Tiny random encoders and encoder-decoders give the results of `eager`."""

import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM

from tests.compat.tiny_models import (
    SIZES,
    assert_agree,
    assert_gradients_agree,
    build,
    generated_logits,
    padding,
    tokens,
)

paddings = pytest.mark.parametrize("kind", ["none", "left", "right", "holes"])
ENCODERS = {"bert": {}, "modernbert": {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}}
_STACK = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GEMMA = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5}
_GEMMA["layer_types"] = ["sliding_attention", "full_attention"]
ENCODER_DECODERS = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3},
    "t5gemma2": {
        "encoder": {"text_config": _GEMMA, "vision_config": _STACK},
        "decoder": _GEMMA,
    },
}


@paddings
@pytest.mark.parametrize("family", ENCODERS)
def test_encoder(family, kind):
    models, mask = build(family, AutoModel, **SIZES, **ENCODERS[family]), padding(kind)
    assert_agree(models, lambda model: model(tokens(), attention_mask=mask).last_hidden_state[mask.bool()])


@paddings
@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_encoder_decoder(family, kind):
    models = build(family, AutoModelForSeq2SeqLM, vocab_size=96, **ENCODER_DECODERS[family])
    mask, targets = padding(kind), {"decoder_input_ids": tokens(7), "decoder_attention_mask": padding("right", 7)}
    assert_agree(models, lambda model: model(input_ids=tokens(), attention_mask=mask, **targets).logits)
    assert_agree(models, lambda model: generated_logits(model, tokens(), mask))
    assert_agree(models, lambda model: generated_logits(model, tokens(), mask, cache_implementation="static"))


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_a_training_step(family):
    models = build(family, AutoModelForSeq2SeqLM, vocab_size=96, **ENCODER_DECODERS[family])
    assert_gradients_agree(models, lambda m: m(tokens(), attention_mask=padding("holes"), labels=tokens(7)).loss)


def test_vit():
    models = build("vit", AutoModel, **_STACK, image_size=16, patch_size=4, initializer_range=0.3)
    pixels = torch.randn(2, 3, 16, 16)
    assert_agree(models, lambda model: model(pixels).last_hidden_state)


def test_a_model_that_adds_its_mask_to_a_bias():
    models = build("beit", AutoModel, **_STACK, image_size=16, patch_size=4, use_shared_relative_position_bias=True)
    pixels, mask = torch.randn(2, 3, 16, 16), padding("holes", 17)
    assert_agree(models, lambda model: model(pixels, attention_mask=mask).last_hidden_state)
