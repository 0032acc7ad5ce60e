"""Models trace into one graph, which stays right when the contents of its inputs change."""

import pytest
import torch
from transformers import MistralConfig, StaticCache
from transformers.masking_utils import create_sliding_window_causal_mask

from attnkit.compat.transformers.attention import attend
from tests.compat.tiny_models import (
    LENGTH,
    SIZES,
    WINDOW,
    build,
    new_decoder,
    padding,
    relative_error,
    tokens,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "eager"} | options)


def one_layer(window):
    return build("mistral", **SIZES | {"num_hidden_layers": 1}, num_key_value_heads=2, sliding_window=window)


def test_one_graph_serves_every_padding():
    ours, eager = one_layer(WINDOW)
    ours = compiled(ours, backend="aot_eager")
    for index, mask in enumerate(map(padding, ["none", "left", "holes"])):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            logits = [model(tokens(), attention_mask=mask, use_cache=False).logits for model in (ours, eager)]
        assert relative_error(*(each[mask.bool()] for each in logits)) < 1e-4


def test_one_graph_serves_several_lengths():
    config = MistralConfig(sliding_window=WINDOW, attn_implementation="attnkit")

    def attention(x, mask):
        return attend(None, x, x, x, create_sliding_window_causal_mask(config, x[:, 0], mask, None))[0]

    traced = compiled(attention, dynamic=True)
    for index, length in enumerate([11, 14]):
        x, mask = torch.randn(2, 4, length, 8), padding("holes", length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert torch.equal(traced(x, mask), attention(x, mask))


def test_packed_rows():
    ours, eager = one_layer(WINDOW)
    inputs = {"position_ids": torch.arange(LENGTH)[None] % 8, "use_cache": False}
    assert relative_error(compiled(ours)(tokens(), **inputs).logits, eager(tokens(), **inputs).logits) < 1e-4


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_compiled_and_plain_steps_share_a_growing_cache(family):
    ours, eager = new_decoder(family, num_hidden_layers=1)
    steps, cache = [ours, compiled(ours), ours], ours(tokens()[:, :-3]).cache
    logits = [step(token, cache=cache).logits for step, token in zip(steps, tokens()[:, -3:].split(1, 1), strict=True)]
    assert relative_error(torch.cat(logits, dim=1), eager(tokens()).logits[:, -3:]) < 1e-4


def test_decoding_with_a_static_cache():
    ours, eager = one_layer(None)
    cache, step = StaticCache(config=ours.config, max_cache_len=32), compiled(ours)
    ours(tokens()[:, :-3], cache=cache)
    logits = torch.cat([step(token, cache=cache).logits for token in tokens()[:, -3:].split(1, dim=1)], dim=1)
    assert relative_error(logits, eager(tokens()).logits[:, -3:]) < 1e-4
