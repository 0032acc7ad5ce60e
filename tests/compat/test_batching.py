"""transformers' continuous batching gives the tokens of `generate`, and reads its paged cache in place."""

import warnings

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import cache_allocators

from attnkit.compat.transformers import batching, unpatch
from tests.compat.tiny_models import SIZES, build, decoder, new_decoder, tokens

PROMPTS = [tokens(length, 1)[0].tolist() for length in (3, 21, 1, 9)]
PROMPTS.append([*PROMPTS[1][:17], 5])  # shares pages with another
STEPS = 7


def settings():
    return GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1, pad_token_id=0)


def assert_batches_like(model, eager, persistent=False, **options):
    sizes = {"num_blocks": 64, "page_size": 4, "max_batch_tokens": 16, "return_logprobs": True} | options
    replies = model.generate_batch(
        PROMPTS, settings(), ContinuousBatchingConfig(**sizes), persistent_manager=persistent, warmup=False
    )
    for prompt, reply in zip(PROMPTS, replies.values(), strict=True):
        assert reply.error is None
        assert len(reply.generated_tokens) == STEPS
        with torch.no_grad():
            logits = eager(torch.tensor([prompt + reply.generated_tokens[:-1]])).logits[0, -STEPS:]
        wanted = logits.log_softmax(-1).max(-1)
        assert reply.generated_tokens == wanted.indices.tolist()
        torch.testing.assert_close(torch.tensor(reply.logprobs), wanted.values, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def _quick_and_quiet(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # which would take most of the time
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "attnkit")
        yield


@pytest.fixture
def copies(monkeypatch):
    """The type of layer, for each copy that transformers gathers from a cache."""
    found = []
    for name in ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator", "MLACacheAllocator"):
        kind = getattr(cache_allocators, name)

        def update(self, key, value, layer, read_index, write_index, stock=kind.update):
            found.extend([self.layer_type] * bool(len(read_index)))
            return stock(self, key, value, layer, read_index, write_index)

        monkeypatch.setattr(kind, "update", update)
    return found


@pytest.mark.parametrize(
    ("family", "patched"),
    [("llama", False), *((family, True) for family in ("llama", "gemma2", "gpt_oss", "gpt2", "deepseek_v3"))],
)
def test_chunks_and_decodes_match_eager(family, patched, copies):
    ours, eager = decoder(family, patched)
    assert_batches_like(ours, eager)
    assert ours.config._attn_implementation == "attnkit"
    assert "full_attention" not in copies


@pytest.mark.parametrize("window", [21, 24, 64])
def test_a_window_is_read_in_place_as_its_ring_wraps(window, copies):
    assert_batches_like(*new_decoder("mistral", sliding_window=window))
    assert not copies


def test_latents_are_expanded_where_they_cannot_be_absorbed():
    ours, eager = new_decoder("deepseek_v3")
    ours.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    eager.model.layers[0].self_attn.kv_b_proj.weight.data *= 2
    assert_batches_like(ours, eager)


def test_a_layer_that_changes_the_cached_values_gets_a_copy(copies):
    assert_batches_like(*build("diffllama", **SIZES))
    assert copies


def compiled_decode():
    """Any compiled step makes transformers pad them all."""
    compiled = CompileConfig(backend="eager", mode=None, fullgraph=False)
    return {"decode_compile_config": compiled, "q_padding_interval_size": 8, "kv_padding_interval_size": 128}


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_padded_steps(family, monkeypatch, copies):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_batches_like(*decoder(family), **compiled_decode())
    assert "full_attention" not in copies


@pytest.mark.large
def test_compiled_steps(copies):
    assert_batches_like(*new_decoder("llama", num_hidden_layers=1), **compiled_decode(), max_requests_per_batch=1)
    assert not copies


def test_a_kept_manager_outlives_unpatch():
    ours, eager = new_decoder("llama")
    assert_batches_like(ours, eager, persistent=True)
    unpatch(ours)
    assert_batches_like(ours, eager)
    assert ours.config._attn_implementation == "eager"


def test_another_interface_gets_the_stock_attention(monkeypatch):
    assert batching.has_known_interface()
    monkeypatch.setattr(batching.PagedAttentionCache, "update", lambda self, keys, values: None)
    assert not batching.has_known_interface.__wrapped__()
    monkeypatch.undo()
    monkeypatch.setattr(batching, "has_known_interface", lambda: False)
    ours, eager = new_decoder("llama")
    with pytest.warns(UserWarning, match="transformers has changed its paged cache"):
        assert_batches_like(ours, eager)
    assert ours.config._attn_implementation == "attnkit"


def test_another_layout_is_copied(monkeypatch, copies):
    kind = cache_allocators.FullAttentionCacheAllocator

    def with_keys_and_values_swapped(self, key, value, *others, stock=kind.update):
        return stock(self, value, key, *others)[::-1]

    monkeypatch.setattr(kind, "update", with_keys_and_values_swapped)
    with pytest.warns(UserWarning, match="a copy of the paged cache"):
        assert_batches_like(*decoder("llama"))
    assert copies


def test_a_model_without_kernels_gets_the_stock_attention():
    ours, eager = (model.double() for model in new_decoder("llama"))
    with pytest.warns(UserWarning, match="attnkit") as said:
        replies = ours.generate_batch(
            PROMPTS[:1], settings(), ContinuousBatchingConfig(num_blocks=2, max_batch_tokens=8)
        )
    assert any("continuous batching, as it has no kernels for float64" in str(each.message) for each in said)
    wanted = eager.generate(torch.tensor(PROMPTS[:1]), settings())[0, -STEPS:]
    assert replies["req_0"].generated_tokens == wanted.tolist()
