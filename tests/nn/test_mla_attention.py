"""`MLAAttention` against transformers' own DeepSeek modules."""

import copy

import pytest
import torch
from transformers import DynamicCache
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as v2
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

from attnkit.nn import MLAAttention, MLAPreprocess
from tests.support.accuracy import assert_identical
from tests.support.tracing import Recorder

HIDDEN, PAGE_SIZE = 48, 4
TABLE = torch.tensor([[5, 0, 7, 2], [1, 6, 3, 8]])
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 8}
YARN |= {"mscale": 1.0, "mscale_all_dim": 0.7}
FAMILIES = {
    "V2": (v2.DeepseekV2Config, v2.DeepseekV2Attention, v2.DeepseekV2RotaryEmbedding),
    "V3": (v3.DeepseekV3Config, v3.DeepseekV3Attention, v3.DeepseekV3RotaryEmbedding),
}


def stock(family="V3", **options):
    config_class, attention_class, rotary_class = FAMILIES[family]
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 64}
    sizes |= {"q_lora_rank": 24, "kv_lora_rank": 32, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
    config = config_class(**sizes | copy.deepcopy(options), attn_implementation="eager")
    attention = attention_class(config, 0).eval().requires_grad_(False)
    for weight in attention.parameters():
        weight.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.normal_(std=1.5 * weight.shape[1] ** -0.5)
    return attention, rotary_class(config)


def stock_step(attention, rotary, x, start=0, past=None):
    stop = start + x.shape[1]
    mask = torch.full((1, 1, x.shape[1], stop), -torch.inf).triu(start + 1)
    angles = rotary(x, torch.arange(start, stop)[None])
    return attention(x, attention_mask=mask, position_embeddings=angles, cache=past)[0]


def arguments_for(rotary, x, start=0):
    positions = torch.arange(start, start + x.shape[1])
    slots = TABLE[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    arguments = {"x": x, "position_embeddings": rotary(x, positions[None]), "slot_mapping": slots}
    return arguments | {"block_table": TABLE, "seqused_kv": torch.full((2,), start + x.shape[1])}


def assert_matches(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize(("family", "order"), [("V2", {}), ("V3", {}), ("V3", {"rope_interleave": False})], ids=str)
@pytest.mark.parametrize("rank", [24, None])
@pytest.mark.parametrize("rope", [{}, {"rope_parameters": YARN}], ids=["plain", "yarn"])
def test_prefill_and_then_decode(family, order, rank, rope):
    attention, rotary = stock(family, q_lora_rank=rank, **order, **rope)
    layer, past = MLAAttention.from_transformers(attention), DynamicCache()
    cache = layer.new_cache(9, PAGE_SIZE).fill_(torch.nan)
    for start, count in ((0, 9), (9, 3), (12, 1), (13, 1)):
        x = torch.randn(2, count, HIDDEN)
        expected = stock_step(attention, rotary, x, start, past)
        assert_matches(layer(cache=cache, **arguments_for(rotary, x, start)), expected)


@pytest.fixture
def parts():
    attention, rotary = stock()
    layer = MLAAttention.from_transformers(attention)
    return attention, rotary, layer, arguments_for(rotary, torch.randn(2, 9, HIDDEN)) | {"cache": layer.new_cache(9, 4)}


def test_packed_sequences(parts):
    attention, rotary, layer, call = parts
    lengths = torch.tensor([9, 5])
    kept = torch.arange(9) < lengths[:, None]
    packed = {"x": call["x"][kept], "slot_mapping": call["slot_mapping"][kept], "seqused_kv": lengths}
    packed |= {"position_embeddings": rotary(call["x"], kept.nonzero()[None, :, 1])}
    out = layer(**call | packed, cu_seqlens_q=torch.tensor([0, 9, 14]))
    assert_matches(out, stock_step(attention, rotary, call["x"])[kept])


def test_left_padding(parts):
    attention, rotary, layer, call = parts
    call["position_embeddings"] = rotary(call["x"], torch.arange(9) - torch.tensor([[0], [4]]))
    out = layer(**call, first_keys=torch.tensor([0, 4]))
    assert_matches(out[:1], stock_step(attention, rotary, call["x"][:1]))
    assert_matches(out[1:, 4:], stock_step(attention, rotary, call["x"][1:, 4:]))


def test_no_tokens(parts):
    _, rotary, layer, call = parts
    assert layer(**call | arguments_for(rotary, call["x"][:, :0])).shape == (2, 0, HIDDEN)


def test_one_compiled_graph_serves_every_length_after_loading_a_state_dict(parts, compile_only_once):
    _, rotary, layer, _ = parts
    other = copy.deepcopy(MLAAttention.from_transformers(stock()[0]))
    other.load_state_dict(layer.state_dict())
    compiled = torch.compile(other, fullgraph=True, dynamic=True, backend="aot_eager")
    cache, expected = layer.new_cache(9, PAGE_SIZE), layer.new_cache(9, PAGE_SIZE)
    for start, count in ((0, 7), (7, 5)):
        call = arguments_for(rotary, torch.randn(2, count, HIDDEN), start)
        assert_matches(compiled(**call, cache=cache), layer(**call, cache=expected))
        assert_identical(cache, expected)


def test_inductor_keeps_the_check_before_the_write(parts):
    *_, layer, call = parts
    with pytest.raises(ValueError, match="block_table"):
        torch.compile(layer, fullgraph=True)(**call | {"block_table": TABLE + 9})
    assert not call["cache"].any()


def test_hooks_and_unequal_epsilons_are_refused():
    attention, _ = stock()
    with attention.o_proj.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="o_proj has a hook"):
        MLAAttention.from_transformers(attention)
    attention.q_a_layernorm.variance_epsilon = 0.1
    with pytest.raises(ValueError, match="q_a_layernorm must have the epsilon"):
        MLAAttention.from_transformers(attention)


def test_backward_raises(parts):
    *_, layer, call = parts
    call["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        layer(**call).sum().backward()


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("x", lambda x: x[0]),
        ("x", lambda x: x.double()),
        ("x", lambda x: x[..., 1:]),
        ("cache", lambda x: x[..., 1:]),
        ("cache", lambda x: x[0]),
        ("cache", lambda x: x.half()),
        ("slot_mapping", lambda x: x + 30),
        ("slot_mapping", lambda x: x[0]),
        ("block_table", lambda x: x + 5),
        ("block_table", lambda x: None),
        ("seqused_kv", lambda x: x + 30),
        ("seqused_kv", lambda x: x[:1]),
        ("seqused_kv", lambda x: x.float()),
        ("position_embeddings", lambda x: x[0]),
        ("position_embeddings", lambda x: (x[0][:, 1:], x[1])),
        ("position_embeddings", lambda x: (x[0][..., 1:], x[1])),
        ("first_keys", lambda x: torch.zeros(2)),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(parts, name, spoil):
    *_, layer, call = parts
    call[name] = spoil(call.get(name))
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        layer(**call)
    assert not call["cache"].any()


def test_where_contents_are_not_checked_there_is_one_attention_call_and_shapes_still_are(parts, monkeypatch):
    attention, rotary, layer, call = parts
    monkeypatch.setattr("attnkit.nn._mla.checks_contents", lambda tensor: False)
    for table in (TABLE[:1], TABLE.float()):
        with pytest.raises(ValueError, match=r"^block_table"):
            layer(**call | {"block_table": table})
    assert not call["cache"].any()
    with Recorder() as recorder:
        assert_matches(layer(**call), stock_step(attention, rotary, call["x"]))
    assert [function for function, _ in recorder.calls].count(torch.ops.attnkit.flash_attn.default) == 1


def test_modules_that_would_be_misread_are_refused():
    attention = stock()[0]
    attention.o_proj = torch.nn.Sequential(attention.o_proj)
    for module, message in (
        (attention, "o_proj is a Sequential"),
        (stock(attention_bias=True)[0], "has a bias"),
        (torch.nn.Linear(1, 1), "attention is a Linear"),
    ):
        with pytest.raises(ValueError, match=message):
            MLAAttention.from_transformers(module)


def test_parts_that_do_not_fit_are_refused(parts):
    layer = parts[2]
    given = {"preprocess": layer.preprocess, "w_uv": layer.w_uv, "w_out": layer.w_out, "softmax_scale": 1.0}
    wrong = {"preprocess": MLAPreprocess(**layer.preprocess.state_dict()), "softmax_scale": None}
    for name, value in (wrong | {"w_uv": layer.w_uv[1:], "w_out": layer.w_out.half()}).items():
        with pytest.raises(ValueError, match=f"^{name}"):
            MLAAttention(**given | {name: value})
