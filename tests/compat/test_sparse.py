"""Models whose indexers select each query's keys give the results of `eager` on `key_indices`."""

import copy
import pickle
import warnings
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, DynamicCache, StaticCache

import attnkit
from attnkit.compat.transformers import attention, patch, selection, unpatch
from attnkit.compat.transformers.cache import let_grow
from attnkit.compat.transformers.fusions import indexer
from tests.compat.tiny_models import (
    LENGTH,
    SIZES,
    WINDOW,
    assert_agree,
    assert_gradients_agree,
    decoder,
    generated_logits,
    padding,
    relative_error,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("error:attnkit")

_DENSE = {"mlp_layer_types": ["dense"] * 2}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 12}
_MLA = _DENSE | _LATENT | {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 2}  # so many scores tie at 0
_DSA = _MLA | {"q_lora_rank": 16}
_SHARING = _DSA | {"indexer_types": ["full", "shared"]}
_GQA = {"num_key_value_heads": 2, "head_dim": 16}
_INDEXED = {"layer_types": ["indexed_attention"] * 2}
_EXPERTS = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts_per_tok": 2}
_QWEN = _GQA | _INDEXED | {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN |= {"indexer_budget": 6, "indexer_compress_ratio": 3}
_KOLIBRI = {"index_topk": 3, "index_num_local_tokens": 2, "index_num_sink_tokens": 1, "index_num_heads": 2}
_KOLIBRI |= {"index_pool_size": 12, "index_compression": 2, "mlp_only_intermediate_size": 32}
_BLOCKS = {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 3, "index_topk_blocks": 2, "rotary_dim": 8}
_SLIDING = {"layer_types": ["sliding_attention", "indexed_attention"], "sliding_window": WINDOW}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
MODELS = {
    "deepseek_v32": ("DeepseekV32Model", _DSA),
    "axk2": ("AXK2Model", _DSA),
    "dots3_note_text": ("Dots3NoteTextModel", _DSA | _INDEXED | {"head_dim": 32}),
    "glm_moe_dsa": ("GlmMoeDsaModel", _SHARING),
    "glm5_next_text": ("Glm5NextTextModel", _DSA | _INDEXED | {"qk_rope_head_dim": 0, "index_kpool": 3}),
    "hy_v4": ("HYV4Model", _SHARING),
    "hy_v4_vl_text": ("HYV4VLTextModel", _SHARING | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}),
    "mistral_large4_text": ("MistralLarge4TextModel", _MLA | {"no_rope_layers": [1, 0]}),
    "qwen4_text": ("Qwen4TextModel", _QWEN),
    "qwen4_exp_text": ("Qwen4ExpTextModel", _QWEN | _EXPERTS | {"num_experts": 2}),
    "qwen4_moe_text": ("Qwen4MoeTextModel", _QWEN | _EXPERTS | {"num_experts": 2}),
    "kolibri1_1": ("Kolibri1_1Model", _GQA | _SLIDING | _KOLIBRI),
    "minimax_m3_vl_text": (
        "MiniMaxM3VLTextModel",
        _GQA | _DENSE | _INDEXED | _BLOCKS | {"dense_intermediate_size": 32},
    ),
}
OTHER_INDEXERS = ("kolibri1_1", "minimax_m3_vl_text")
KINDS = ("deepseek_v32", "qwen4_text", "minimax_m3_vl_text")
"""One that lists tokens, one that lists groups and then a tail, and one that lists blocks for each KV head."""
_V4 = {"head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "sliding_window": WINDOW}
_V4 |= {"index_topk": 2, "index_head_dim": 16, "index_n_heads": 2, "layer_types": ["compressed_sparse_attention"] * 2}
_V4 |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_layer_types": ["moe"] * 2}
OWN_ATTENTION = {"deepseek_v4": ("DeepseekV4Model", _V4)}
"""It has the lightning indexer, but passes no lists on."""


def stock(family, implementation="eager", **options):
    name, settings = (MODELS | OWN_ATTENTION)[family]
    config = AutoConfig.for_model(family, **copy.deepcopy(SIZES | settings | options))
    model_class = getattr(import_module(type(config).__module__.replace("configuration_", "modeling_")), name)
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation=implementation).eval()
    for parameter in model.parameters():  # norms, sinks and gates start at constants
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def new_pair(family, **options):
    ours = stock(family, **options)
    patch(ours)
    return ours, stock(family, **options)


pair = cache(new_pair)


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of the two operators since."""
    found = SimpleNamespace(flash_attn=[], lightning_indexer=[])

    def spy(file, name):
        def call(*tensors, **options):
            getattr(found, name).append(options)
            return getattr(attnkit, name)(*tensors, **options)

        monkeypatch.setattr(file, name, call)

    spy(attention, "flash_attn")
    spy(indexer, "lightning_indexer")
    return found


def real_states(model, kind="left", length=LENGTH):
    mask = padding(kind, length)
    return model(tokens(length), attention_mask=mask, use_cache=False).last_hidden_state[mask.bool()]


def decoded(model, kind="left", new_cache=DynamicCache):
    """A prompt, a second chunk of it, and three steps."""
    cache, mask, states = new_cache(config=model.config), padding(kind), []
    for start, end in ((0, 13), (13, 16), (16, 17), (17, 18), (18, 19)):
        output = model(tokens()[:, start:end], attention_mask=mask[:, :end], cache=cache)
        states.append(output.last_hidden_state)
    return torch.cat(states, dim=1)[mask.bool()]


@pytest.mark.parametrize("family", MODELS)
def test_prefill(family, calls):
    for kind in ("none", "left", "right") + ("holes",) * (family != "kolibri1_1"):
        assert_agree(pair(family), lambda model, kind=kind: real_states(model, kind))
    assert_agree(pair(family), lambda model: real_states(model, "left", length=5))  # fewer keys than are selected
    assert "key_indices" in calls.flash_attn[-1]
    assert all(call["attn_mask"] is call["attn_bias"] is None for call in calls.flash_attn)
    assert bool(calls.lightning_indexer) == (family not in OTHER_INDEXERS)


@pytest.mark.parametrize("family", MODELS)
def test_decode(family, calls):
    assert_agree(pair(family), decoded)
    assert_agree(pair(family), lambda model: decoded(model, new_cache=lambda config: StaticCache(config, 24)))
    assert "key_indices" in calls.flash_attn[-1]


@pytest.mark.parametrize("family", MODELS)
def test_gradients(family, calls):
    assert_gradients_agree(pair(family), lambda model: real_states(model).sin().sum())
    assert "key_indices" in calls.flash_attn[-1]


@pytest.mark.parametrize("family", MODELS)
def test_the_report(family):
    report = patch(stock(family))
    swapped, left = ({line.partition(":")[0] for line in lines} for lines in (report.swapped, report.left))
    assert "attention" in swapped - left
    assert ("MLA" in swapped - left) == ("kv_lora_rank" in MODELS[family][1])
    assert "indexer" in left if family in OTHER_INDEXERS else "fused indexer" in swapped and "indexer" not in left


@pytest.mark.parametrize("family", [*KINDS, "hy_v4"])
def test_by_name(family, calls):
    assert_agree((stock(family, "attnkit"), pair(family)[1]), decoded)
    assert all("key_indices" in call for call in calls.flash_attn)


@pytest.mark.parametrize("family", KINDS)
def test_a_dense_mask_serves_where_it_is_faster(family, calls, monkeypatch):
    monkeypatch.setattr(selection, "NEGLIGIBLE", 0)
    assert_agree(pair(family), decoded)
    assert calls.flash_attn[0]["attn_mask"] is not None
    assert "key_indices" in calls.flash_attn[-1]


@pytest.mark.parametrize("family", ["deepseek_v32", "glm5_next_text"])
def test_packed_texts(family):
    ends = torch.tensor([0, 2, 16, 30], dtype=torch.int32)
    packing = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "use_cache": False}
    assert_agree(pair(family), lambda model: model(tokens(30, batch=1), **packing).last_hidden_state)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text"])
def test_the_cache_grows_in_place(family):
    caches = [DynamicCache(config=model.config) for model in pair(family)]
    let_grow(caches[0])
    remaining = iter(caches)
    assert_agree(pair(family), lambda model: decoded(model, new_cache=lambda config: next(remaining)))
    ours, theirs = (cache.layers[0] for cache in caches)
    pickled = pickle.loads(pickle.dumps(ours))
    for states in (lambda layer: layer.keys, lambda layer: layer.compressed_states["indexer"]):
        assert relative_error(states(pickled), states(theirs)) < 1e-4
        assert states(ours).untyped_storage().nbytes() > states(pickled).untyped_storage().nbytes()


def test_beam_search_and_cropping_keep_the_indexers_keys_in_step():
    models, ids = decoder("deepseek_v32"), tokens(6, batch=1).repeat(1, 3)
    assert_agree(models, lambda model: generated_logits(model, tokens(), padding("left"), steps=6, num_beams=3))
    assert_agree(models, lambda model: generated_logits(model, ids, None, steps=8, prompt_lookup_num_tokens=3))


@pytest.mark.parametrize("family", KINDS)
def test_attention_weights_come_from_eager(family):
    def weights(model):
        return torch.stack(model(tokens(), output_attentions=True).attentions)

    with pytest.warns(UserWarning, match="output_attentions"):
        assert_agree(new_pair(family), weights)


def test_dropout_takes_a_dense_mask(calls):
    model = new_pair("deepseek_v32", attention_dropout=0.5)[0].train()
    real_states(model).sum().backward()
    assert all(call["dropout_p"] == 0.5 and call["attn_mask"] is not None for call in calls.flash_attn)


def test_what_the_operators_refuse_goes_to_the_stock_code(monkeypatch):
    for module, name in ((attention, "flash_attn"), (indexer, "lightning_indexer")):
        monkeypatch.setattr(module, name, Mock(side_effect=NotImplementedError(f"no kernel for {name}")))
    with pytest.warns(UserWarning, match="no kernel") as said:
        assert_agree(new_pair("deepseek_v32"), decoded)
    assert len(said) == 2


def test_an_indexer_with_other_code_or_a_hook_runs_its_own(calls, monkeypatch):
    def with_repeats_and_gaps(module, inputs, keys):
        return torch.cat([keys[..., :1], -torch.ones_like(keys), keys + 99, keys], dim=-1)

    models = new_pair("deepseek_v32")
    for layer in (layer for model in models for layer in model.layers):
        layer.self_attn.indexer.register_forward_hook(with_repeats_and_gaps)
    assert_agree(models, decoded)

    file = import_module(type(models[1]).__module__)
    select = file.select_topk_indices
    monkeypatch.setattr(file, "select_topk_indices", lambda scores, budget: select(scores, budget - 1))
    assert_agree(pair("deepseek_v32"), decoded)
    assert "indexer: DeepseekV32Indexer (its code" in str(patch(stock("deepseek_v32")))
    assert not calls.lightning_indexer


def test_deepseek_v4_selects_pooled_groups_unless_its_scorer_is_changed(calls, monkeypatch):
    models = new_pair("deepseek_v4")
    for run in (real_states, decoded, lambda model: real_states(model, "holes"), lambda x: real_states(x, length=3)):
        assert_agree(models, run)
    assert_gradients_agree(models, lambda model: real_states(model).sin().sum())
    assert calls.lightning_indexer

    calls.lightning_indexer.clear()
    scorers = [layer.self_attn.compressor.indexer.scorer for model in models for layer in model.layers]
    hooks = [scorer.register_forward_hook(lambda module, inputs, scores: -scores) for scorer in scorers]
    assert_agree(models, decoded)
    for hook in hooks:
        hook.remove()
    score = type(scorers[0]).forward
    monkeypatch.setattr(type(scorers[0]), "forward", lambda *arguments: -score(*arguments))
    assert_agree(models, decoded)
    assert not calls.lightning_indexer


@pytest.mark.parametrize("family", KINDS)
def test_pickles_copies_and_unpatch(family, calls):
    ours, theirs = pair(family)
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert_agree((twin, theirs), real_states)
        assert "key_indices" in calls.flash_attn.pop()
        calls.flash_attn.clear()
        unpatch(twin)
        assert torch.equal(real_states(twin), real_states(theirs))
        assert not calls.flash_attn


@pytest.mark.parametrize("mask", ["causal", "dense"])
def test_the_keyword_indices_applies_under_the_mask(mask):
    torch.manual_seed(0)
    (q, k, v), indices = torch.randn(3, 2, 2, 9, 16), torch.randint(-1, 9, (2, 9, 4))
    indices[..., -1] = 0
    causal = torch.ones(9, 9, dtype=torch.bool).tril()
    listed = (indices[..., None] == torch.arange(9)).any(dim=-2)[:, None]
    wanted = functional.scaled_dot_product_attention(q, k, v, listed & causal).transpose(1, 2)
    call = nn.Module(), q, k, v, None if mask == "causal" else causal
    assert relative_error(attention.attend(*call, is_causal=True, indices=indices)[0], wanted) < 1e-5
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        left_to_sdpa = attention.attend(*call, is_causal=True, indices=indices, unknown=1)[0]
    assert relative_error(left_to_sdpa, wanted) < 1e-5


@pytest.mark.large
def test_a_sparse_model_compiles_into_one_graph():
    ours, theirs = pair("deepseek_v32")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_agree((compiled, theirs), real_states)
