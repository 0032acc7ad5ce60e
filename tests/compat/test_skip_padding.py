"""`patch(model, skip_padding=True)` gives `eager`'s results for real tokens, and computes no others."""

import copy
import pickle

import pytest
import torch
from transformers import AutoModel, BertTokenizer

import attnkit
from attnkit.compat import _program
from attnkit.compat.transformers import padding as skipping
from attnkit.compat.transformers import patch, unpatch
from attnkit.compat.transformers.fusions.recognition import code_of, names_checksum, original, source_checksum
from tests.compat.tiny_models import SIZES, assert_agree, assert_gradients_agree, padding, stock, tokens

FAMILIES = {"bert": {}, "roberta": {}, "electra": {}, "distilbert": {"hidden_dim": 32}, "mpnet": {}}


def build(family="bert", **options):
    ours, theirs = (stock(family, AutoModel, **SIZES | FAMILIES.get(family, {}) | options) for _ in "ab")
    return ours, theirs, attnkit.patch(ours, skip_padding=True)


def skips(model):
    with torch.no_grad():
        return not model(tokens(), attention_mask=padding("right"))[0][0, -1].any()


@pytest.mark.parametrize(("path", "entry"), (skipping._STACKS | skipping._WRAPPERS).items())
def test_each_original_is_the_code_that_was_read(path, entry):
    code = code_of(original(path))
    assert (names_checksum(code), source_checksum(code)) == entry[:2]


@pytest.mark.parametrize("row_tokens", [8, 1024])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_mask(monkeypatch, family, row_tokens):
    for stack in (skipping.BertStack, skipping.MpnetStack):
        monkeypatch.setattr(stack, "_row_tokens", row_tokens)
    ours, theirs, _ = build(family)
    empty_text = padding("none") * torch.tensor([[0], [1]])
    for mask in (*map(padding, ("none", "left", "right", "holes")), empty_text):
        with torch.no_grad():
            got, wanted = (model(tokens(), attention_mask=mask).last_hidden_state for model in (ours, theirs))
        assert_agree((got, wanted * mask[..., None]), lambda states: states)
        assert not got[mask == 0].any()


@pytest.mark.parametrize("checkpoints", [False, True])
def test_training(checkpoints):
    ours, theirs, _ = build(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    if checkpoints:
        ours.activation_checkpointing_enable()
    mask, models = padding("holes"), (ours.train(), theirs.train())
    assert not ours(tokens(), attention_mask=mask)[0][mask == 0].any()
    assert_gradients_agree(models, lambda model: model(tokens(), attention_mask=mask)[0][mask == 1].sin().sum())


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_it_steps_aside_for_what_would_see_packed_tokens(family):
    (*models, _), mask, shapes = build(family), padding("right"), []
    assert_agree(models, lambda m: torch.stack(m(tokens(), mask, output_hidden_states=True).hidden_states))
    assert skips(models[0])
    dense = models[0].encoder.layer[1].output.dense
    with dense.register_forward_hook(lambda module, inputs, y: shapes.append(y.shape)):
        assert not skips(models[0])
    assert shapes == [(2, 19, 32)]
    models[0].encoder.layer[1].output.dense = torch.nn.Sequential(dense, torch.nn.Softmax(1))
    assert not skips(models[0])


def test_copies_pickles_and_unpatching():
    model = build()[0]
    assert skips(copy.deepcopy(model))
    assert skips(pickle.loads(pickle.dumps(model)))
    for undo in (patch, unpatch):
        assert patch(model, skip_padding=True).swapped["skipped padding: BertEncoder"]
        undo(model)
        assert not skips(model)


def test_the_report_says_what_keeps_its_padding():
    assert build(is_decoder=True)[2].left["padding: BertEncoder (it is a decoder)"]
    assert build("llama")[2].left["padding: LlamaModel (no way to skip it is written for its code)"]


def test_it_is_the_default_in_a_sentence_transformer_that_pools_by_the_mask(tmp_path, monkeypatch):
    package = pytest.importorskip("sentence_transformers")
    stock("bert", AutoModel, **SIZES).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    model, texts = package.SentenceTransformer(str(tmp_path), device="cpu"), ["a b a a b", "b", "a a b"]
    wanted = model.encode(texts, convert_to_tensor=True)
    assert attnkit.patch(model).swapped["skipped padding: BertEncoder"]
    assert_agree((model.encode(texts, convert_to_tensor=True), wanted), lambda embeddings: embeddings)
    assert not model(model.preprocess(texts))["token_embeddings"][1, -1].any()
    assert not attnkit.patch(model, skip_padding=False).swapped["skipped padding: BertEncoder"]
    model[1] = torch.nn.Identity()
    assert not attnkit.patch(model).swapped["skipped padding: BertEncoder"]

    monkeypatch.setattr(package.SentenceTransformer, "__init__", package.SentenceTransformer.__init__)  # to restore it
    _program._wrap_sentence_transformer(package)  # as `attnkit run --patch` does
    assert skips(package.SentenceTransformer(str(tmp_path), device="cpu")[0].model)
