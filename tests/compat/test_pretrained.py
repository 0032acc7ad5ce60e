"""Real models give the float32 results of `sdpa`. The first run downloads them."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForMaskedLM, AutoTokenizer

import attnkit.compat.transformers  # noqa: F401
from tests.compat.tiny_models import generated_logits, relative_error

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The capital of France is",
    "A lighthouse keeper climbs the stairs at dusk, trims the wick, winds the clockwork that turns the lens, and "
    "writes the weather in the log. In the morning he puts out the lamp and",
]


def load(auto, name):
    return auto.from_pretrained(name, dtype=torch.float32, attn_implementation="attnkit")


def assert_like_sdpa(model, run):
    results = []
    for implementation in ("attnkit", "sdpa"):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        with torch.no_grad():
            results.append(run())
    assert relative_error(*results) < 1e-3


@pytest.fixture(scope="module")
def smollm2():
    return load(AutoModelForCausalLM, SMOLLM2)


@pytest.fixture(scope="module")
def prompts():
    return AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")(TEXTS, padding=True, return_tensors="pt")


def test_smollm2(smollm2, prompts):
    assert_like_sdpa(smollm2, lambda: smollm2(prompts.input_ids[1:].repeat(1, 4)).logits)


def test_smollm2_left_padded(smollm2, prompts):
    assert not prompts.attention_mask.all()
    assert_like_sdpa(smollm2, lambda: smollm2(**prompts).logits[prompts.attention_mask.bool()])


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 36}], ids=str)
def test_smollm2_generates_from_a_left_padded_batch(smollm2, prompts, options):
    ids, mask = prompts.input_ids, prompts.attention_mask
    assert 36 < ids.shape[1] <= 2 * 36
    assert_like_sdpa(smollm2, lambda: generated_logits(smollm2, ids, mask, steps=3, **options))


def test_bert():
    name = "google-bert/bert-base-uncased"
    model = load(AutoModelForMaskedLM, name)
    inputs = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    assert_like_sdpa(model, lambda: model(**inputs).logits)


def test_vit():
    model = load(AutoModelForImageClassification, "google/vit-base-patch16-224")
    pixels = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert_like_sdpa(model, lambda: model(pixels).logits)
