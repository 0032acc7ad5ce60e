"""The adapter under autocast and autograd, and the keywords that it is handed."""

from types import ModuleType

import pytest
import torch
from transformers import AttentionInterface, AutoModel, DataCollatorWithFlattening, StaticCache

import attnkit.compat.transformers
from attnkit.compat.transformers import attention
from tests.compat.tiny_models import (
    DECODERS,
    SIZES,
    assert_agree,
    build,
    decoder,
    new_decoder,
    padding,
    relative_error,
    stock,
    tokens,
)
from tests.support.tracing import torchscript


def attend(query=None, mask=None, **options):
    key, value = torch.randn(2, 2, 2, 6, 8, generator=torch.Generator().manual_seed(0))
    query = key if query is None else query
    return AttentionInterface()["attnkit"](torch.nn.Module(), query, key, value, mask, **options)[0]


def test_the_public_names():
    names = vars(attnkit.compat.transformers).items()
    public = {name for name, value in names if name[0] != "_" and not isinstance(value, ModuleType)}
    assert public == {*attnkit.compat.transformers.__all__} == {"Report", "patch", "unpatch"}


def test_the_cache_is_not_copied(monkeypatch):
    seen = []

    def spy(q, k, v, **options):
        seen.append((k.data_ptr(), v.data_ptr()))
        return attnkit.flash_attn(q, k, v, **options)

    monkeypatch.setattr(attention, "flash_attn", spy)
    with torch.no_grad():
        cache = decoder("llama")[0](tokens(), attention_mask=padding("holes")).cache
    assert seen == [(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in cache.layers]


def test_queries_shared_by_the_batch():
    query = torch.randn(1, 2, 3, 8)
    assert torch.equal(attend(query, is_causal=False), attend(query.repeat(2, 1, 1, 1), is_causal=False))


def test_a_position_bias_and_an_additive_mask_are_both_added():
    bias, mask = torch.randn(1, 2, 6, 6), torch.randn(2, 1, 1, 6)
    assert torch.equal(attend(mask=mask, position_bias=bias), attend(mask=mask + bias))


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3", "olmo2", "deepseek_v3"])
def test_autocast(family):
    ours, eager = decoder(family)
    with torch.no_grad():
        exact = eager(tokens()).logits
        with torch.autocast("cpu", torch.bfloat16):
            errors = [relative_error(model(tokens()).logits.float(), exact) for model in (ours, eager)]
    assert errors[0] <= 2 * errors[1]


def test_sinks_of_a_bfloat16_model():
    sinks = torch.tensor([1.5, -2.0])
    assert torch.equal(attend(is_causal=True, s_aux=sinks.bfloat16()), attend(is_causal=True, s_aux=sinks))


def packed_batch(*lengths):
    texts = [tokens(length, batch=1) for length in lengths]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": text[0].tolist()} for text in texts])
    return texts, {name: value for name, value in batch.items() if name != "labels"}


@pytest.mark.filterwarnings("ignore:attnkit leaves")
@pytest.mark.parametrize("weights", [False, True], ids=["on the kernels", "on eager"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("distilbert", {"hidden_dim": 32}),
        ("bert", {}),
        ("mistral", DECODERS["mistral"]),
        ("mistral", DECODERS["mistral"] | {"sliding_window": None}),
        ("gemma2", DECODERS["gemma2"]),
        ("deepseek_v3", DECODERS["deepseek_v3"]),
    ],
)
@torch.no_grad()
def test_packed_texts_do_not_see_each_other(family, options, weights):
    (ours, eager), (texts, batch) = build(family, AutoModel, **SIZES | options), packed_batch(5, 1, 7)
    alone = torch.cat([eager(text).last_hidden_state for text in texts], dim=1)
    assert relative_error(ours(**batch, output_attentions=weights).last_hidden_state, alone) < 1e-4


@pytest.mark.parametrize("room", ["padding", "a static cache"])
@torch.no_grad()
def test_packed_texts_with_room_after_them(room):
    (ours, eager), (texts, batch) = decoder("llama"), packed_batch(5, 7)
    if room == "padding":
        batch |= {name: torch.nn.functional.pad(batch[name], (0, 4)) for name in ("input_ids", "position_ids")}
    else:
        batch["cache"] = StaticCache(ours.config, 32)
    alone = torch.cat([eager(text).logits for text in texts], dim=1)
    assert relative_error(ours(**batch).logits[:, :12], alone) < 1e-4


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_layers_whose_is_causal_was_changed_do_what_they_did(implementation):
    models = [stock("llama", implementation=implementation, **SIZES) for _ in range(2)]
    for model in models:
        model.model.layers[0].self_attn.is_causal = False
    attnkit.compat.transformers.patch(models[0])
    assert_agree(models, lambda model: model(tokens()).logits)


def test_packed_lengths_run_through_the_rows_of_a_batch():
    query, lengths = torch.randn(2, 2, 6, 8), torch.tensor([0, 2, 6, 11, 12])
    texts = torch.tensor([[0, 0, 1, 1, 1, 1], [2, 2, 2, 2, 2, 3]])[:, None]
    got = attend(query, is_causal=False, cu_seq_lens_q=lengths, cu_seq_lens_k=lengths)
    torch.testing.assert_close(got, attend(query, texts[..., None] == texts[..., None, :]))


def test_the_packed_lengths_of_other_tokens_have_no_effect():
    lengths = torch.tensor([0, 2, 5])
    torch.testing.assert_close(attend(is_causal=True, cu_seq_lens_q=lengths), attend(is_causal=True))


@torch.no_grad()
def test_restarting_positions_part_texts_in_a_model_that_had_flash_attention():
    (_, ours), (_, eager), (texts, batch) = new_decoder("llama"), decoder("llama"), packed_batch(5, 7)
    ours.config._attn_implementation = "flash_attention_2"
    attnkit.compat.transformers.patch(ours)
    alone = torch.cat([eager(text).logits for text in texts], dim=1)
    assert relative_error(ours(batch["input_ids"], position_ids=batch["position_ids"]).logits, alone) < 1e-4


@pytest.mark.filterwarnings("error:attnkit leaves")
def test_inputs_of_other_parts_of_a_model_stay_on_the_kernels():
    stock("vit", AutoModel, num_hidden_layers=1, hidden_size=12)
    passing = {"token_type_ids": tokens(), "num_items_in_batch": 3, "interpolate_pos_encoding": True, "new": None}
    assert_agree(new_decoder("llama"), lambda model: model(tokens(), **passing).logits)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("family", "options"), [("bert", {}), ("mistral", DECODERS["mistral"])])
def test_a_torchscript_trace_serves_other_lengths(family, options):
    class Encoder(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids, mask):
            return self.model(ids, attention_mask=mask, use_cache=False).last_hidden_state

    ours, eager = map(Encoder, build(family, AutoModel, **SIZES | options))
    traced = torchscript().trace(ours, (tokens(), padding("none")))
    assert "attnkit::flash_attn" in str(traced.inlined_graph)
    for ids, mask in (tokens(9), padding("holes", 9)), (tokens(30, 1), padding("right", 30)[:1]):
        assert_agree((traced, eager), lambda model, ids=ids, mask=mask: model(ids, mask)[mask.bool()])
