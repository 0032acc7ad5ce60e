"""`patch(model, kv_cache="int8")` gives the results of the stock model, but for rounding."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, DynamicLayer

import attnkit
from attnkit.compat.transformers import int8_cache, patch, unpatch
from attnkit.compat.transformers.fusions import steps
from attnkit.compat.transformers.int8_cache import Int8Layer
from tests.compat.tiny_models import DECODERS, SIZES, generated_logits, padding, relative_error, stock, tokens

pytestmark = pytest.mark.filterwarnings("ignore:attnkit leaves a layer of this cache")
ROUNDING = 0.03
"""Of the largest logit. Keys, values, queries and attention's result each keep 8 bits, in two layers."""


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def build(family="llama", **options):
    ours, theirs = (stock(family, **SIZES | DECODERS[family] | {"initializer_range": 0.15} | options) for _ in "ab")
    return ours, theirs, attnkit.patch(ours, kv_cache="int8")


def decoded(model, mask=None, between=lambda cache: None):
    """Return the logits of a prompt, a chunk and single steps, and the cache."""
    ids, cache, logits, start = tokens(), None, [], 0
    for end in (9, 12, *range(13, 20)):
        output = model(ids[:, start:end], attention_mask=None if mask is None else mask[:, :end], cache=cache)
        cache, start = output.cache, end
        logits.append(output.logits[:, -1])
        between(cache)
    return torch.stack(logits), cache


def kinds(cache):
    return [type(layer) for layer in cache.layers]


@pytest.mark.parametrize("kind", ["none", "left", "holes"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "opt"])
def test_decoding(family, kind):
    ours, theirs, _ = build(family)
    (got, cache), (wanted, _) = decoded(ours, padding(kind)), decoded(theirs, padding(kind))
    assert type(cache.layers[-1]) is Int8Layer
    assert 1e-4 < relative_error(got, wanted) < ROUNDING


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["none", "left"])
def test_recorded_steps_give_the_same_bits_while_the_buffers_grow(monkeypatch, kind, dtype):
    monkeypatch.setattr(int8_cache, "_LEAST_SPARE", 6)
    model, played, play = build()[0].to(dtype), [], steps._Record.play
    monkeypatch.setattr(steps._Int8Record, "play", lambda *arguments: played.append(1) or play(*arguments))
    got = decoded(model, padding(kind))[0]
    assert played
    monkeypatch.setattr(steps, "_MOST_SEQUENCES", 0)
    assert torch.equal(got, decoded(model, padding(kind))[0])


def test_it_takes_little_over_half_the_memory_of_16_bits():
    cache = build(head_dim=128)[0](tokens(1000, batch=1)).cache
    assert cache.layers[0].keys.shape == (1, 2, 1000, 128)
    assert cache.layers[0].nbytes < 0.6 * (2 * 2 * 1000 * 128 * 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
        lambda cache: (cache.batch_repeat_interleave(2), cache.batch_select_indices(torch.tensor([3, 0]))),
        lambda cache: cache.crop(-1),
    ],
    ids=["reorder", "select", "crop"],
)
def test_the_methods_of_a_cache_keep_it_in_int8(change):
    ours, theirs, _ = build()
    (got, cache), (wanted, _) = decoded(ours, between=change), decoded(theirs, between=change)
    assert kinds(cache) == [Int8Layer] * 2
    assert relative_error(got, wanted) < ROUNDING


def test_beam_search():
    ours, theirs, _ = build()
    got, wanted = (generated_logits(model, tokens(), padding("left"), 2, num_beams=2) for model in (ours, theirs))
    assert relative_error(got, wanted) < ROUNDING


@pytest.mark.parametrize(
    "edit",
    [lambda layer: layer.values[:, :, :5].zero_(), lambda layer: setattr(layer, "values", -layer.values)],
    ids=["in place", "rebound"],
)
def test_a_layer_that_a_program_edits_holds_floats_from_then_on(edit):
    ours, theirs, _ = build()
    with pytest.warns(UserWarning, match="code other than attention uses its keys"):
        (got, cache), (wanted, _) = (decoded(model, between=lambda c: edit(c.layers[0])) for model in (ours, theirs))
    assert kinds(cache) == [DynamicLayer, Int8Layer]
    assert relative_error(got, wanted) < ROUNDING


def test_keys_that_are_held_survive_a_crop():
    model = build()[0]
    cache = model(tokens()).cache
    held, before = cache.layers[0].keys, copy.deepcopy(cache).layers[0].keys.clone()
    cache.crop(-3)
    model(tokens(3), cache=cache)
    assert torch.equal(held, before)


def test_gradients_and_attention_weights_get_floats():
    ours, theirs, _ = build()
    outputs = [model(tokens(1), cache=model(tokens()).cache, output_attentions=False) for model in (ours, theirs)]
    with pytest.warns(UserWarning, match="output_attentions"):
        got = ours(tokens(2), cache=outputs[0].cache, output_attentions=True).attentions[0]
    wanted = theirs(tokens(2), cache=outputs[1].cache, output_attentions=True).attentions[0]
    assert relative_error(got, wanted) < ROUNDING
    cache = ours(tokens()).cache
    with torch.enable_grad():
        ours(tokens(2), cache=cache).logits.sum().backward()
    assert ours.model.layers[0].self_attn.k_proj.weight.grad.any()


def test_a_layer_with_huge_keys_stays_float():
    model = build()[0]
    model.model.layers[0].self_attn.k_proj.weight[0] *= 1000
    assert kinds(model(tokens(), cache=DynamicCache(config=model.config)).cache) == [DynamicLayer, Int8Layer]


@pytest.mark.large
def test_compiled_code_gets_floats():
    model = build()[0]
    cache = model(tokens()).cache
    wanted = model(tokens(1), cache=copy.deepcopy(cache)).logits
    model.model.layers[1].compile(backend="eager")
    assert relative_error(model(tokens(1), cache=cache).logits, wanted) < ROUNDING
    assert kinds(cache) == [Int8Layer, DynamicLayer]
    assert kinds(model(tokens()).cache) == [DynamicLayer] * 2


def test_copies_pickles_and_unpatching():
    model = build()[0]
    wanted, cache = decoded(model)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(decoded(copied)[0], wanted)
    loaded = pickle.loads(pickle.dumps(cache))
    assert (kinds(loaded), kinds(cache)) == ([DynamicLayer] * 2, [Int8Layer] * 2)
    assert torch.equal(loaded.layers[1].keys, cache.layers[1].keys)
    for undo in (patch, unpatch):
        patch(model, kv_cache="int8")
        undo(model)
        assert kinds(model(tokens()).cache) == [DynamicLayer] * 2


@pytest.mark.parametrize(
    ("family", "left"),
    [
        ("qwen3", "DynamicSlidingWindowLayer (only for full attention)"),
        ("mistral", "MistralForCausalLM (no layer keeps all its keys)"),
        ("deepseek_v3", "DeepseekV3ForCausalLM (it caches latents)"),
    ],
)
def test_the_report_says_what_stays_float(family, left):
    assert build(family)[2].left[f"int8 cache: {left}"]


@pytest.mark.parametrize("options", [{"kv_cache": "int4"}, {"kv_cache": torch.int8}, {"skip_padding": "yes"}])
def test_bad_options(options):
    for function in (patch, attnkit.patch):
        with pytest.raises(ValueError, match=next(iter(options))):
            function(stock("llama", **SIZES), **options)
