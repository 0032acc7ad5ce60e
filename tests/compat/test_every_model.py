"""Every model class of transformers that can be built tiny gives the results of `eager` on attnkit."""

import copy
import inspect
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, Cache

from attnkit.compat.transformers import patch
from tests.compat import every_model
from tests.compat.every_model import LENGTH

ALWAYS = {
    **{"BloomForCausalLM": 4, "CLIPModel": 4, "MambaForCausalLM": 4, "MPNetModel": 3, "LasrForCTC": 4},
    **{"PaliGemmaForConditionalGeneration": 6, "RecurrentGemmaForCausalLM": 5},
}
"""One of each kind runs without --exhaustive, with the number of uses that it has."""
CLASSES = [pytest.param(name, marks=() if name in ALWAYS else pytest.mark.large) for name in every_model.class_names()]
STAY_ON_EAGER = ("pegasus_x",)
"""Families that claim to take a fused attention, but cannot."""


def uses(model, inputs):
    """Functions of a model, each of which gives tensors, and the padding that their rows have."""
    parameters = inspect.signature(model.forward).parameters
    yield "unpadded", lambda model: model(**inputs), None
    if hasattr(model, "get_image_features"):
        yield "images", lambda model: model.get_image_features(every_model.images(model.config)), None
        yield "packed images", lambda model: model.get_image_features(*every_model.packed_images(model.config)), None
    given = inputs.get("input_ids", inputs.get("input_values", inputs.get("input_features")))
    if given is None or "attention_mask" not in parameters:
        return
    shape = given.shape if "input_ids" in inputs else given.shape[:2]
    left, right = torch.ones(2, *shape, dtype=torch.long)
    left[0, ..., :3] = right[0, ..., -(shape[-1] // 4) :] = 0
    yield "padded", lambda model: model(**inputs, attention_mask=right), right
    if "position_ids" in parameters:
        packed = {"position_ids": (torch.arange(LENGTH) % 6).repeat(*shape[:-1], 1)}
        packed |= {"use_cache": False} if "use_cache" in parameters else {}
        yield "packed", lambda model: model(**inputs, **packed), None
    if model.can_generate():
        prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
        steps = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        yield "generate", lambda model: model.generate(**prompt, **steps).logits, None
        yield "generate, padded", lambda model: model.generate(**prompt, attention_mask=left, **steps).logits, None


@torch.no_grad()
def results(run, model, padding=None):
    torch.manual_seed(0)  # some models draw masks or noise even in evaluation
    output = run(model)
    leaves = tree_leaves(dict(output) if isinstance(output, dict) else output, is_leaf=lambda x: isinstance(x, Cache))
    found = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()]
    if padding is None:
        return found
    return [x[padding.bool()] if x.shape[: padding.ndim] == padding.shape else x for x in found]


def assert_close(use, got, wanted):
    assert len(got) == len(wanted), use
    for ours, theirs in zip(got, wanted, strict=True):
        atol = 1e-4 * theirs.abs().where(theirs.abs() < 1e30, 0).max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, equal_nan=True, msg=lambda text: f"{use}: {text}")


@pytest.fixture
def stock_layers(monkeypatch):
    """The families whose layers have asked for an attention function that is not attnkit's."""
    found, get_interface = set(), AttentionInterface.get_interface

    def spy(self, name, default):
        if name != "attnkit":
            found.add(default.__module__.rpartition(".modeling_")[2])
        return get_interface(self, name, default)

    monkeypatch.setattr(AttentionInterface, "get_interface", spy)
    return found


@pytest.mark.parametrize("name", CLASSES)
def test_every_model_class(name, stock_layers, record_property):
    warnings.simplefilter("ignore")
    if isinstance(built := every_model.build(name), str):
        assert name not in ALWAYS
        pytest.skip(f"it cannot be built tiny: {built}")
    stock, inputs = built
    patched = copy.deepcopy(stock)
    patch(patched)
    by_name = type(stock)._from_config(copy.deepcopy(stock.config), attn_implementation="attnkit").eval()
    by_name.load_state_dict(stock.state_dict())
    if stock._supports_sdpa and any(x.isnan().any() for x in results(lambda model: model(**inputs), stock)):
        stock.set_attn_implementation("sdpa")  # Nemotron's streaming encoder reads the mask of `eager` upside down
    warnings.filterwarnings("error", "attnkit")  # no call goes back to transformers unless the report says so

    done = []
    for use, run, padding in uses(stock, inputs):
        try:
            wanted = results(run, stock, padding)
        except Exception:  # the stock model has no such use
            assert use != "unpadded"
            continue
        stock_layers.clear()
        assert_close(use, results(run, patched, padding), wanted)
        assert not (stock._supports_sdpa or stock._supports_flash_attn) or stock_layers <= {*STAY_ON_EAGER}, use
        if use in ("unpadded", "padded"):
            assert_close(f"{use}, by name", results(run, by_name, padding), wanted)
        done.append(use)
    record_property("uses", done)
    assert len(done) >= ALWAYS.get(name, 1)
