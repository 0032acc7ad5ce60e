"""The table of the Ascend guide is true, and bad input is refused in torch_npu's words before anything is written."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from attnkit.compat import _torch_npu as npu
from attnkit.compat._torch_npu import atb
from attnkit.compat._torch_npu._operator import OPERATORS
from tests.compat.torch_npu.samples import outcome, samples
from tests.support.accuracy import assert_identical
from tests.support.tracing import Recorder

GUIDE = (Path(__file__).parents[3] / "docs/ascend.md").read_text("utf-8")
ADAPTERS = {name: getattr(npu, name) for name in npu.__all__} | {f"atb.{x}": getattr(atb, x) for x in atb.__all__}
ADAPTERS |= {f"{space}.{name}": adapter for (space, name), adapter in OPERATORS.items() if space == "_C_ascend"}
ROWS = [
    line.split("|")[1:-1]
    for line in GUIDE.split("\n## Operators")[1].split("\n## ")[0].splitlines()
    if line[:3] == "| `"
]
TABLE = {name: row[1:] for row in ROWS for name in re.findall(r"`([\w.]+)`", row[0])}


def named_in(cell, parameters):
    """A star stands for any letters, and what is in brackets is a remark."""
    patterns = [re.compile(x.replace("*", r"\w*")) for x in re.findall(r"`([\w*]+)`", re.sub(r"\(.*?\)", "", cell))]
    assert all(any(map(pattern.fullmatch, parameters)) for pattern in patterns), f"{cell} names no argument"
    return {name for name in parameters if any(pattern.fullmatch(name) for pattern in patterns)}


def probe(parameter, given):
    """A value of the right kind that an operator cannot use without showing it."""
    kind = str(parameter.annotation)
    if "Sequence" in kind:
        return [99] * 7
    if "Tensor" in kind:
        return torch.full((7, 1, 1, 1, 3, 3), 99.0)
    return torch.float64 if "dtype" in kind else not given if "bool" in kind else "?" if "str" in kind else 99


def test_the_table_has_every_operator():
    assert TABLE.keys() == ADAPTERS.keys() == samples().keys()


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_argument_is_refused_or_has_no_effect_just_if_the_table_says_so(name):
    adapter, call = ADAPTERS[name], samples()[name]
    parameters, usual = inspect.signature(adapter).parameters, outcome(adapter, call)
    refused, idle = set(), set()
    for argument, parameter in parameters.items():
        if argument == "query" and name.endswith("workspace"):
            continue
        value = probe(parameter, call.get(argument, parameter.default))
        try:
            result, after = outcome(adapter, call | {argument: value})
            assert_identical(result, usual[0])
            assert all(torch.equal(x, after[other]) for other, x in usual[1].items() if other != argument)
            idle.add(argument)
        except NotImplementedError as error:
            refused.add(str(error).split()[0])
        except (ValueError, AssertionError):
            pass
    _, raising, without_effect = TABLE[name]
    assert refused == named_in(raising, parameters)
    assert idle == (
        parameters.keys() - {"query"} if "all" in without_effect.split() else named_in(without_effect, parameters)
    )


FIA, LATENTS = "npu_fused_infer_attention_score", "npu_kv_rmsnorm_rope_cache"
INDEXER, SPARSE = "npu_lightning_indexer", "npu_sparse_flash_attention"
MISTAKES = [
    (FIA, {"actual_seq_lengths": [3, 1]}, r"\[0, \*actual_seq_lengths\]\[2\] is 1"),
    (FIA, {"actual_seq_lengths": None}, "actual_seq_lengths is None"),
    (FIA, {"actual_seq_lengths": [3.0, 4.0]}, r"actual_seq_lengths is \[3.0, 4.0\]"),
    (FIA, {"actual_seq_lengths_kv": [6, 9]}, r"actual_seq_lengths_kv\[1\] is 9"),
    (FIA, {"atten_mask": None}, "atten_mask is None"),
    (FIA, {"atten_mask": torch.ones(4, 6, dtype=torch.bool)}, r"atten_mask has shape \(4, 6\)"),
    (FIA, {"num_heads": 3}, "query has shape .* with 3 heads"),
    (FIA, {"block_size": 128}, "block_size is 128"),
    (FIA, {"key": [1]}, "key is of type list"),
    (FIA, {"input_layout": "SBH"}, "input_layout is 'SBH'"),
    ("npu_incre_flash_attention", {"query": torch.ones(2, 2, 32)}, "query has shape"),
    (INDEXER, {"actual_seq_lengths_key": None}, "actual_seq_lengths_key is None"),
    (INDEXER, {"actual_seq_lengths_key": torch.tensor([6, 9])}, r"actual_seq_lengths_key\[1\] is 9"),
    (INDEXER, {"actual_seq_lengths_query": torch.tensor([3, 5])}, "actual_seq_lengths_query"),
    (INDEXER, {"layout_key": "BSND"}, "layout_key is 'BSND'"),
    (INDEXER, {"sparse_count": 0}, "sparse_count is 0"),
    (SPARSE, {"block_table": None}, "block_table must be given"),
    (SPARSE, {"sparse_block_size": 0}, "sparse_block_size is 0"),
    (SPARSE, {"sparse_indices": torch.full((4, 1, 2), -2)}, "sparse_indices holds -2"),
    (SPARSE, {"sparse_indices": torch.zeros(4, 2).int()}, "sparse_indices has shape"),
    ("npu_fusion_attention", {"actual_seq_qlen": [4]}, "actual_seq_qlen"),
    ("_npu_paged_attention", {"context_lens": torch.tensor([4, 5, 1, 1])}, r"context_lens\[1\] is 5"),
    ("_npu_paged_attention", {"out": torch.zeros(4, 2, 16).half()}, "out has dtype float16"),
    ("_npu_reshape_and_cache", {"slot_indices": torch.tensor([0, 1, 12])}, r"slot_indices\[2\] is 12"),
    ("npu_scatter_pa_kv_cache", {"cache_mode": "PA_NZ"}, "key_cache has shape"),
    ("npu_gather_pa_kv_cache", {"value": torch.zeros(2, 2, 16)}, "value has shape"),
    ("npu_gather_pa_kv_cache", {"seq_offset": torch.tensor([0, 4])}, "inside the 1 pages"),
    (LATENTS, {"index": torch.tensor([[0, 1, 10]])}, r"index\[2\]"),
    (LATENTS, {"c_kv_scale": torch.ones(16)}, "c_kv_scale must be given if its cache is int8"),
    (LATENTS, {"ckv_cache": torch.zeros(1, 1, 10, 16, dtype=torch.float64)}, "ckv_cache"),
    ("npu_rms_norm", {"gamma": torch.ones(1)}, "gamma has shape"),
    ("npu_add_rms_norm", {"x2": torch.ones(16)}, "x2 has shape"),
    ("npu_dynamic_quant", {"smooth_scales": torch.ones(2, 16), "group_index": torch.tensor([1, 2])}, "group_index"),
    ("atb.npu_mla_preprocess", {"q_out1": torch.zeros(9, 3, 8).bfloat16()}, "q_out1 has shape"),
    ("atb.npu_mla_preprocess", {"quant_scale1": None}, "quant_scale1 is None"),
    ("npu_swiglu", {"dim": 0}, "self has shape .* even size"),
    ("npu_apply_rotary_pos_emb", {"key": torch.ones(4, 2, 16)}, "cos has shape"),
    ("_npu_rotary_embedding", {"positions": torch.tensor([0, 9, 1])}, "positions"),
    ("npu_mrope", {"positions": -torch.ones(3, 3).long()}, "positions must be from 0 to 8"),
    ("npu_mrope", {"mrope_section": [4, 2, 1]}, "mrope_section is .* sum to 8"),
    ("npu_quantize", {"axis": 1}, "scales has shape"),
    ("npu_quant_matmul", {"x2": torch.ones(8, 16, dtype=torch.int8)}, "x2 has shape"),
    ("npu_quant_matmul", {"offset": torch.ones(1), "output_dtype": torch.float16}, "offset is given"),
    ("npu_weight_quant_batchmatmul", {"antiquant_group_size": 32}, "antiquant_scale has shape"),
    ("npu_scatter_nd_update_", {"indices": torch.tensor([[0], [1], [3]])}, "indices reach"),
    ("npu_mla_prolog", {"cache_index": torch.tensor([0, 1, 8])}, r"cache_index\[2\] is 8"),
    ("npu_mla_prolog", {"kr_cache": torch.zeros(2, 4, 1, 8)}, "kr_cache has shape"),
    ("npu_mla_prolog_v3", {"cache_index": None}, "cache_index must be given"),
    ("atb.npu_ring_mla", {"prev_lse": None}, "prev_lse"),
    ("atb.npu_ring_mla", {"output": torch.zeros(4, 2, 16), "softmax_lse": torch.zeros(4, 2)}, "softmax_lse has shape"),
]


@pytest.mark.parametrize(("name", "changes", "message"), MISTAKES)
def test_mistakes(name, changes, message):
    call = samples()[name] | changes
    before = {argument: x.clone() for argument, x in call.items() if torch.is_tensor(x)}
    with pytest.raises(ValueError, match=message):
        ADAPTERS[name](**call)
    assert all(torch.equal(call[argument], x) for argument, x in before.items())


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in ADAPTERS
        if re.search("(score|v2|incre.*|paged_attention(_mla)?|(and|scatter.*|rope)_cache)$", name)
    ],
)
def test_no_cache_is_copied(name):
    call = samples()[name]
    caches = [call[x] for x in call if "cache" in x and torch.is_tensor(call[x])] or [call["key"], call["value"]]
    with Recorder() as recorder:
        ADAPTERS[name](**call)
    storages = {cache.untyped_storage().data_ptr() for cache in caches}
    readers = {
        function
        for function, arguments in recorder.calls
        if not function.is_view
        and any(torch.is_tensor(x) and x.untyped_storage().data_ptr() in storages for x in arguments)
    }
    assert {function.namespace for function in readers} == {"attnkit"}
