"""Real models, once patched, give the float32 results of `sdpa`. The first run downloads them."""

import copy

import pytest
import torch
from transformers import (
    AutoFeatureExtractor,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

from attnkit import flash_attn
from attnkit.compat.transformers import attention, patch, unpatch
from tests.compat.tiny_models import generated_logits, relative_error

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The capital of France is",
    "A lighthouse keeper climbs the stairs at dusk, trims the wick, winds the clockwork that turns the lens, and "
    "writes the weather in the log. In the morning he puts out the lamp and",
]


def load(auto, name):
    return auto.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")


def patched_and_stock(model, run):
    for change, implementation in ((patch, "attnkit"), (unpatch, "sdpa")):
        change(model)
        assert model.config._attn_implementation == implementation
        yield run()


@torch.no_grad()
def assert_like_sdpa(model, run):
    assert relative_error(*patched_and_stock(model, run)) < 1e-3


@pytest.fixture(scope="module")
def smollm2():
    return load(AutoModelForCausalLM, SMOLLM2)


@pytest.fixture(scope="module")
def prompts():
    return AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")(TEXTS, padding=True, return_tensors="pt")


def test_smollm2(smollm2, prompts):
    assert_like_sdpa(smollm2, lambda: smollm2(prompts.input_ids[1:].repeat(1, 4)).logits)


@torch.no_grad()
def test_int8_precision_on_smollm2s_activations(smollm2, prompts, monkeypatch):
    cosines = []

    def compared(*tensors, **options):
        rounded, default = (flash_attn(*tensors, **options | change) for change in ({}, {"precision": None}))
        cosines.append(torch.cosine_similarity(rounded.double().flatten(), default.double().flatten(), dim=0))
        return rounded

    monkeypatch.setattr(attention, "flash_attn", compared)
    patch(smollm2, precision="int8")
    smollm2.model(prompts.input_ids[1:].repeat(1, 4))
    unpatch(smollm2)
    assert len(cosines) == smollm2.config.num_hidden_layers
    assert 0.999 <= min(cosines) <= max(cosines) < 1 - 1e-7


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


def test_t5():
    name = "google-t5/t5-small"
    model, texts = load(AutoModelForSeq2SeqLM, name), [f"translate English to German: {text}" for text in TEXTS]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    assert_like_sdpa(model, lambda: generated_logits(model, inputs.input_ids, inputs.attention_mask, steps=6))


def test_whisper():
    name = "openai/whisper-tiny"
    model, chirp = load(AutoModelForSpeechSeq2Seq, name), torch.sin(torch.linspace(0, 150, 48000) ** 2)
    features = AutoFeatureExtractor.from_pretrained(name)(chirp.numpy(), sampling_rate=16000, return_tensors="pt")
    assert_like_sdpa(model, lambda: generated_logits(model, features.input_features, None, steps=6, language="en"))


def test_fine_tuning_smollm2_follows_the_stock_loss_curve(smollm2, prompts):
    ids = prompts.input_ids[1:, :16]

    def losses():
        model, curve = copy.deepcopy(smollm2).train(), []
        optimiser = torch.optim.SGD(model.parameters(), lr=2e-3)
        for _ in range(10):
            curve.append(model(ids, labels=ids).loss)
            curve[-1].backward()
            optimiser.step()
            optimiser.zero_grad()
        return torch.stack(curve).detach()

    ours, stock = patched_and_stock(smollm2, losses)
    assert stock[-1] < 0.75 * stock[0]
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=0)
