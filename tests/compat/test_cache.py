"""The growing cache holds what the stock one would, and does not copy itself for each token."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.integrations.executorch import register_dynamic_cache_export_support

from attnkit.compat.transformers.cache import grows, let_grow
from tests.compat.tiny_models import (
    DECODERS,
    SIZES,
    assert_agree,
    assert_gradients_agree,
    build,
    decoder,
    generated_logits,
    tokens,
)


def growing_layer(crops_in_place=True, layer=None):
    cache = DynamicCache()
    cache.layers.append(DynamicLayer() if layer is None else layer)
    let_grow(cache, crops_in_place=crops_in_place)
    return cache.layers[0]


def append(layer, count=1, mode=torch.no_grad, dtype=torch.float32):
    batch, seed = len(layer.keys) if layer.get_seq_length() else 2, layer.get_seq_length()
    states = torch.randn(batch, 2, count, 7, generator=torch.Generator().manual_seed(seed)).to(dtype)
    with mode():
        return layer.update(*states.split([4, 3], dim=-1))


def rebind(layer):
    layer.values = -layer.values


def append_to_a_copy(layer):
    with torch.no_grad():
        other = copy.copy(layer)
        other.crop(-1)
        append(other, 3)


ACTIONS = {
    "append": append,
    "append several": lambda layer: append(layer, 9),
    "append in inference mode": lambda layer: append(layer, mode=torch.inference_mode),
    "append with gradients on": lambda layer: append(layer, mode=torch.enable_grad),
    "append wider numbers": lambda layer: append(layer, dtype=torch.float64),
    "crop": lambda layer: layer.crop(-2),
    "reorder": lambda layer: layer.reorder_cache(torch.tensor([1, 1, 0])),
    "repeat": lambda layer: layer.batch_repeat_interleave(2),
    "select": lambda layer: layer.batch_select_indices(torch.tensor([1, 0])),
    "reset": lambda layer: (layer.reset(), append(layer, 3)),
    "rebind": rebind,
    "append to a copy": append_to_a_copy,
}


@settings(max_examples=150)
@given(st.lists(st.sampled_from(list(ACTIONS)), max_size=8), st.sampled_from([None, 20, 28]))
def test_any_use_leaves_the_stock_contents(names, window):
    stock = DynamicSlidingWindowLayer(window) if window else DynamicLayer()
    if window and {"crop", "append to a copy"} & set(names):
        stock.activate_past_recording()
    ours = growing_layer(layer=copy.copy(stock))
    for name in ["append several", "append several", *names, "append"]:
        with torch.no_grad():
            ACTIONS[name](ours), ACTIONS[name](stock)
        torch.testing.assert_close((ours.keys, ours.values), (stock.keys, stock.values), rtol=0, atol=0)
        assert ours.get_seq_length() == stock.get_seq_length()


def test_copies_grow_with_the_logarithm_of_the_length():
    layer = growing_layer()
    seen = [append(layer)[0] for _ in range(500)]  # all are kept, so no address is used twice
    assert seen[2].data_ptr() == seen[1].data_ptr()
    layer.crop(-5)
    seen.append(append(layer)[0])
    assert len({keys.data_ptr() for keys in seen}) <= 9
    assert seen[-1].data_ptr() == seen[-2].data_ptr()
    assert len(pickle.dumps(layer)) < 1.1 * (layer.keys.nbytes + layer.values.nbytes)


def test_another_batch_size_is_not_broadcast():
    layer = growing_layer()
    append(layer), append(layer)
    with torch.no_grad(), pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        layer.update(torch.ones(1, 2, 1, 4), torch.ones(1, 2, 1, 3))


def test_a_crop_outside_generate_overwrites_nothing():
    layer = growing_layer(crops_in_place=False)
    append(layer, 3)
    kept = append(layer, 2)[0]
    wanted = kept.clone()
    layer.crop(-3)
    append(layer, 3)
    assert torch.equal(kept, wanted)


def test_a_dropped_layer_is_freed_without_the_collector():
    gc.disable()
    try:
        reference = weakref.ref(growing_layer())
        assert reference() is None
    finally:
        gc.enable()


def kinds(cache):
    """Whether each layer grows in place."""
    return ["update" in vars(layer) for layer in cache.layers]


def decoded_by_hand(model):
    with torch.no_grad():
        return model(tokens(1), cache=model(tokens()).cache).cache


def generated_cache(model, **options):
    return model.generate(tokens(), max_new_tokens=2, return_dict_in_generate=True, **options).cache


@pytest.mark.parametrize(
    "run",
    [
        generated_cache,
        lambda model, **options: model(tokens(), **options).cache,
        lambda model, **options: model(tokens(), return_dict=False, **options)[1],
    ],
    ids=["generate", "forward", "tuple"],
)
def test_only_the_models_own_plain_layers_grow(run):
    model, _ = decoder("gemma2")
    assert kinds(run(model)) == [True, True]
    assert kinds(run(model, cache=DynamicCache(config=model.config))) == [False, False]


@pytest.mark.parametrize("make", [generated_cache, decoded_by_hand])
def test_a_saved_cache_is_a_stock_one(make):
    ours, wanted = map(make, decoder("llama"))
    assert grows(ours)
    files = io.BytesIO(), io.BytesIO()
    for cache, file in zip((ours, wanted), files, strict=True):
        torch.save(cache, file)
    assert files[0].tell() == files[1].tell()
    with torch.serialization.safe_globals([DynamicCache, DynamicLayer]):
        loaded = torch.load(io.BytesIO(files[0].getvalue()))
    torch.testing.assert_close(*(vars(cache.layers[1])["keys"] for cache in (loaded, wanted)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("given", [None, DynamicCache])
def test_after_generate_the_keys_are_tensors_of_their_own(given):
    model, _ = decoder("llama")
    layer = generated_cache(model, cache=given and given(config=model.config)).layers[0]
    assert layer.keys.untyped_storage().nbytes() == layer.keys.nbytes
    assert torch.equal(safetensors.torch.load(safetensors.torch.save({"keys": layer.keys}))["keys"], layer.keys)


@pytest.mark.parametrize("make", [generated_cache, decoded_by_hand])
def test_export_with_a_cache(make):
    def run(model):
        inputs = {"input_ids": tokens(2), "cache": make(model), "use_cache": True}
        program = torch.export.export(model, (), copy.copy(inputs) | {"cache": make(model)}, strict=False)
        return program.module()(**inputs).logits

    register_dynamic_cache_export_support()
    assert_agree(decoder("llama"), run)


def test_a_model_that_checks_the_class_of_its_layers():
    loops = {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    models = build("dory", **SIZES | DECODERS["llama"] | loops, recurrent_kv_cache_mode="last_loop")
    assert_agree(models, lambda model: generated_logits(model, tokens(), None))


def test_only_self_attention_grows_in_an_encoder_decoder():
    model, _ = build("bart", AutoModelForSeq2SeqLM, vocab_size=96, d_model=32, encoder_layers=1, decoder_layers=1)
    cache = generated_cache(model)
    assert (kinds(cache.self_attention_cache), kinds(cache.cross_attention_cache)) == ([True], [False])


def test_copies_of_a_prefix_go_their_own_ways():
    def run(model):
        prefix = model(tokens(2), cache=model(tokens()).cache).cache
        caches = [prefix, copy.deepcopy(prefix), pickle.loads(pickle.dumps(prefix))]
        for length, cache in enumerate(caches, start=3):
            model(tokens(length), cache=cache)
        return torch.cat([model(tokens(1), cache=cache).logits for cache in caches])

    assert_agree(decoder("llama"), run)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_gradients_flow_through_several_steps(family):
    def loss(model):
        first = model(tokens())
        return sum(model(tokens(length), cache=first.cache).logits.square().mean() for length in (1, 2))

    assert_gradients_agree(decoder(family), loss)
