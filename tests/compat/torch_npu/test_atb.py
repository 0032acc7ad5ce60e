"""ATB's attention, the merges, and MLA preprocessing."""

import math

import pytest
import torch

from attnkit.compat import _torch_npu as npu
from attnkit.compat._torch_npu import atb
from attnkit.compat._torch_npu._operator import OPERATORS
from tests.compat.torch_npu import formulas as f
from tests.compat.torch_npu.samples import mla_arguments
from tests.support import mla


def written(operator, arguments, like):
    out = torch.full(like.shape, math.nan, dtype=arguments["query"].dtype)
    assert f.both_ways(operator, arguments | {"out": out}) is None
    f.close(out, like, out.dtype)


def test_flash_attention(dtype):
    q, k, v = (f.sequences([3, 6], heads, 16, dtype) for heads in (4, 2, 2))
    tensors = {"query": torch.cat(q), "key": torch.cat(k), "value": torch.cat(v)}
    rest = {"seq_len": f.lengths_of(q), "scale_value": 0.2, "num_heads": 4, "num_kv_heads": 2}
    expected = f.joined(map(f.attention, q, k, v, [0.2] * 2))[0]
    written(npu._npu_flash_attention_unpad, tensors | rest, expected)

    hidden = f.TRIANGLE[:8, :8]
    bias = None if dtype == torch.bfloat16 else torch.randn(8, 8).to(dtype)
    mask = hidden.to(dtype) if bias is None else bias.masked_fill(hidden, -10000)
    expected = f.joined(f.attention(*x, 0.2, hidden, bias) for x in zip(q, k, v, strict=True))[0]
    written(npu._npu_flash_attention, tensors | {"mask": mask} | rest, expected)


def test_paged_attention_and_its_mla_form():
    q, k, v = f.sequences([1, 1], 4, 24), f.sequences([6, 9], 2, 24), f.sequences([6, 9], 2, 8)
    (key_cache, table), (value_cache, _) = f.paged(k), f.paged(v)
    first = {"query": torch.cat(q), "key_cache": key_cache}
    rest = {
        "num_kv_heads": 2,
        "num_heads": 4,
        "scale_value": 0.2,
        "block_table": table,
        "context_lens": f.lengths_of(k),
    }
    arguments, expected = first | {"value_cache": value_cache} | rest, f.joined(map(f.attention, q, k, v, [0.2] * 2))[0]
    written(npu._npu_paged_attention, arguments, expected)
    assert f.both_ways(npu._npu_paged_attention_get_workspace, arguments | {"out": expected}).dtype == torch.uint8
    expected = f.joined(f.attention(a, b, b[..., :16], 0.2) for a, b in zip(q, k, strict=True))[0]
    written(npu._npu_paged_attention_mla, first | rest | {"mla_vheadsize": 16}, expected)


def test_splitfuse_adds_a_row_of_its_mask_for_each_query(dtype):
    q, k, v = f.sequences([3, 2], 4, 16, dtype), f.sequences([6, 9], 2, 16, dtype), f.sequences([6, 9], 2, 8, dtype)
    (key_cache, table), mask = f.paged(k), torch.randn(5, 10).masked_fill(torch.rand(5, 10) < 0.3, -10000).to(dtype)
    arguments = {"query": torch.cat(q), "key_cache": key_cache, "value_cache": f.paged(v)[0], "block_table": table}
    arguments |= {"context_lens": f.lengths_of(k), "mask": mask, "seq_len": f.lengths_of(q)}
    arguments |= {"num_kv_heads": 2, "num_heads": 4, "scale_value": 0.2}
    expected = f.joined(map(f.attention, q, k, v, [0.2] * 2, [None] * 2, mask.split([3, 2])))[0]
    written(npu._npu_paged_attention_splitfuse, arguments, expected)


@pytest.mark.parametrize("update_type", [0, 1])
def test_attention_update_takes_plus_infinity_for_an_empty_part(update_type):
    lse, outs = torch.randn(5, 3), torch.randn(5, 3, 8)
    lse[0, 1] = lse[1] = math.inf
    arguments = {"lse": lse.unbind(1), "local_out": list(outs.unbind(1)), "update_type": update_type}
    out, merged_lse = f.both_ways(npu.npu_attention_update, arguments)
    lse = lse.masked_fill(lse == math.inf, -math.inf)
    f.close(out, (lse.softmax(1).nan_to_num(0)[..., None] * outs).sum(1))
    if update_type:
        f.close(merged_lse, lse.logsumexp(1))
    else:
        assert merged_lse is None


@pytest.mark.parametrize("first_keys", [[3, 2], [5, 1]])
def test_ring_mla_joins_a_top_left_causal_chunk_with_an_unmasked_one(first_keys):
    q, chunks = f.sequences([3, 2], 4, 24), [f.sequences(lengths, 2, 32) for lengths in (first_keys, [0, 4])]

    def ring(chunk, **options):
        queries, (k_nope, k_rope, value) = torch.cat(q), torch.cat(chunk).split([16, 8, 8], -1)
        seqlen = torch.stack([f.lengths_of(q), f.lengths_of(chunk)]).unique_consecutive(dim=0).squeeze(0)
        arguments = {"q_nope": queries[..., :16], "q_rope": queries[..., 16:], "k_nope": k_nope, "k_rope": k_rope}
        arguments |= {"value": value, "mask": f.TRIANGLE[:512, :512].half(), "seqlen": seqlen}
        return f.both_ways(atb.npu_ring_mla, arguments | {"head_num": 4, "kv_head_num": 2}, qk_scale=0.2, **options)

    def check(results, keys):
        hidden = [
            f.outside(len(q[b]), len(keys[b]), math.inf, 0) & (torch.arange(len(keys[b])) < first_keys[b])
            for b in (0, 1)
        ]
        out, lse = f.joined(f.attention(q[b], keys[b][..., :24], keys[b][..., 24:], 0.2, hidden[b]) for b in (0, 1))
        f.close(results[0], out)
        f.close(results[1], lse.T)

    out, lse = ring(chunks[0], mask_type="mask_type_triu")
    check((out, lse), chunks[0])
    ring(chunks[1], calc_type="calc_type_default", pre_out=out, prev_lse=lse, output=out, softmax_lse=lse)
    check((out, lse), list(map(torch.cat, zip(*chunks, strict=True))))


MODES = [
    (None, "per_token_symm", None, "split"),
    ("per_tensor_quant_asymm", "per_tensor_asymm", "nzcache", "nz"),
    ("per_token_quant_symm", "per_token_symm", "int8_nzcache", "int8_nz"),
    ("no_quant", "none", "krope_ctkv", "split"),
]


@pytest.mark.parametrize(("quant_mode", "our_quant", "cache_mode", "our_cache"), MODES)
@pytest.mark.parametrize("form", ["returning", "in place", "vllm-ascend"])
def test_mla_preprocess(form, quant_mode, our_quant, cache_mode, our_cache):
    call = mla.make_call(our_quant, our_cache, nope=16, heads=2) | {"eps": 1e-6 if form == "vllm-ascend" else 1e-5}
    call["x"] /= 300  # so that epsilon matters
    if form == "vllm-ascend":
        del call["input_norm_weight"], call["input_norm_bias"]
    expected, caches = mla.formula(call), (call["kv_cache"], call["rope_cache"])
    arguments, keywords = mla_arguments(call)
    keywords |= {"cache_mode": cache_mode, "quant_mode": quant_mode}
    q_nope, q_rope, inner = (torch.zeros(x.shape, dtype=torch.bfloat16) for x in expected[:3])
    targets = {
        "q_out0": q_nope.to(caches[0].dtype),
        "kv_cache_out0": caches[0],
        "q_out1": q_rope,
        "kv_cache_out1": caches[1],
    }
    if form == "vllm-ascend":
        arguments = {"hiddenState": call["x"]} | dict(list(arguments.items())[3:]) | keywords
        arguments |= {"enable_inner_out": True} | targets | {"inner_out": inner}
        results = f.both_ways(OPERATORS["_C_ascend", "mla_preprocess"], arguments)
    else:
        results = f.both_ways(atb.npu_mla_preprocess, arguments, **keywords, **targets if form == "in place" else {})
    assert list(map(id, results[1:4:2])) == list(map(id, caches))
    assert form == "returning" or list(map(id, results[:4])) == list(map(id, targets.values()))
    used = call["slot_mapping"] >= 0
    pairs = [*zip(results[::2], expected, strict=False)]
    pairs += [
        (rows[call["slot_mapping"][used]], x[used]) for rows, x in zip(mla.slot_rows(call), expected[3:], strict=True)
    ]
    for actual, exact in pairs:
        mla.assert_near(actual, exact, "a result", our_quant)
