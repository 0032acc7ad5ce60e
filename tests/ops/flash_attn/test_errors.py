"""Bad input gets a ValueError that names the argument and its value, and nothing is written."""

import math
import re

import numpy as np
import pytest
import torch
from torch import zeros

import attnkit
from tests.support.cases import Case, indices
from tests.support.quantisation import Scheme

_CASE = Case(q_lengths=(3, 3), kv_lengths=(40, 40), kv_heads=2, group=2, head_size=32)
PADDED = _CASE.call()
PACKED = _CASE.call(layout_q="TND")
PAGED = _CASE.call(layout_kv="PA_BBND")  # 6 pages of 16, in a table of (2, 3)
NZ = _CASE.call(layout_kv="PA_NZ")
BAND = PADDED | {"mask_mode": "band"}


def quantised(*scheme, layout_q="BSND", layout_kv=None, head_size=32, rope_size=0, **more):
    sizes = {"head_size": head_size, "value_size": 32, "rope_size": rope_size}
    return _CASE.call(
        dtype=torch.bfloat16, scheme=Scheme(*scheme, **more), layout_q=layout_q, layout_kv=layout_kv, **sizes
    )


INT8 = quantised("int8", 0, 0, offsets=True)
BY_TOKEN = quantised("int8", 3, 3, offsets=True)
BY_SLOT = quantised("int8", 5, 5, layout_kv="PA_BBND")
FP8 = quantised("fp8", 0, 0)
FP4 = quantised("fp4", 6, 6)
FULL = quantised("int8", 0, 0, per_tensor=True, q_mode=0)
BLOCKS = quantised("fp8", 7, 7, q_mode=7)
ROPE = _CASE.call(rope_size=16)


def modes(mode):
    return {"k_quant_mode": mode, "v_quant_mode": mode}


def refusal(message, call=PADDED, **changes):
    return pytest.param(call | changes, message, id=message)


def assert_refused(call, message):
    marked = torch.full(PACKED["q"].shape if "cu_seqlens_q" in call else PADDED["q"].shape, 777.0)
    if "k_quant_mode" in call and "v_quant_mode" in call:
        marked = marked.bfloat16()
    before = marked.clone()
    with pytest.raises(ValueError, match=re.escape(message)):
        attnkit.flash_attn(**{"out": marked} | call)
    assert torch.equal(marked, before)


BAD_OPTIONS = [
    refusal("layout_q is 'BSH'", layout_q="BSH"),
    refusal("layout_q is 'PA_BBND'", layout_q="PA_BBND"),
    refusal("layout_q is None", layout_q=None),
    refusal("layout_q is ['BSND']", layout_q=["BSND"]),
    refusal("layout_kv is 'BNSD'", layout_kv="BNSD"),
    refusal("layout_kv is 'BSND'", PACKED, layout_kv="BSND"),
    refusal("layout_out is 'BNSD'", layout_out="BNSD"),
    refusal("layout_out is 'BSND'", PACKED, layout_out="BSND"),
    refusal("mask_mode is 1", mask_mode=1),
    refusal("mask_mode is True", mask_mode=True),
    refusal("mask_mode is 'window'", mask_mode="window"),
    refusal("mask_mode is None", mask_mode=None),
    refusal("mask_mode is tensor(3)", mask_mode=torch.tensor(3)),
    refusal("win_left is 5", win_left=5),
    refusal("win_right is 0", mask_mode="causal", win_right=0),
    refusal("win_left is -2", BAND, win_left=-2),
    refusal("win_right is 1.5", BAND, win_right=1.5),
    refusal("win_left is [4, 0]", BAND, win_left=[4, 0]),
    refusal("win_left is tensor(4)", BAND, win_left=torch.tensor(4)),
    refusal("max_seqlen_q is -2", max_seqlen_q=-2),
    refusal("max_seqlen_kv is -2", max_seqlen_kv=-2),
    refusal("max_seqlen_kv is '40'", max_seqlen_kv="40"),
    refusal("softmax_scale is nan", softmax_scale=math.nan),
    refusal("softmax_scale is 1e+39", softmax_scale=1e39),
    refusal("softmax_scale is '1'", softmax_scale="1"),
    refusal("softmax_scale is tensor(0.5000)", softmax_scale=torch.tensor(0.5)),
    refusal("softcap is -1.0", softcap=-1.0),
    refusal("softcap is inf", softcap=math.inf),
    refusal("softcap is {}", softcap={}),
    refusal("return_softmax_lse is 'yes'", return_softmax_lse="yes"),
    refusal("return_softmax_lse is array([1, 0])", return_softmax_lse=np.array([1, 0])),
    refusal("batch_invariant is array([1])", batch_invariant=np.array([1])),
    refusal("batch_invariant is tensor(True)", batch_invariant=torch.tensor(True)),
]

BAD_TENSORS = [
    refusal("q is of type NoneType", q=None),
    refusal("k is of type ndarray", k=PADDED["k"].numpy()),
    refusal("seqused_kv is of type list", seqused_kv=[40, 40]),
    refusal("out is of type str", out="q"),
    refusal("v is a torch.sparse_coo tensor", v=PADDED["v"].to_sparse()),
    refusal("q is a nested tensor", q=torch.nested.as_nested_tensor(list(PADDED["q"]), layout=torch.jagged)),
    refusal("k is on meta, but q is on cpu", k=PADDED["k"].to("meta")),
    refusal("sinks is on meta, but q is on cpu", sinks=zeros(4, device="meta")),
    refusal("out is on meta, but q is on cpu", out=PADDED["q"].to("meta")),
    refusal("q has dtype float64", q=PADDED["q"].double()),
    refusal("q has dtype complex64", q=PADDED["q"].cfloat()),
    refusal("k has dtype float16", k=PADDED["k"].half()),
    refusal("v has dtype int8", v=PADDED["v"].char()),
    refusal("q has shape (3, 4, 32)", q=zeros(3, 4, 32)),
    refusal("k has shape (2, 40, 2, 32)", PACKED, k=PADDED["k"]),
    refusal("v has shape ()", v=zeros(())),
    refusal("q has shape (2, 3, 0, 32)", q=zeros(2, 3, 0, 32)),
    refusal("k has shape (2, 40, 0, 32)", k=zeros(2, 40, 0, 32)),
    refusal("q has head size 0", q=zeros(2, 3, 4, 0)),
    refusal("v has head size 0", v=zeros(2, 40, 2, 0)),
    refusal("q has head size 1025", q=zeros(2, 3, 4, 1025)),
    refusal("v has head size 1025", v=zeros(2, 40, 2, 1025)),
    refusal("k has head size 16, but q has 32", k=zeros(2, 40, 2, 16)),
    refusal("v has shape (2, 39, 2, 32)", v=zeros(2, 39, 2, 32)),
    refusal("v has shape (2, 40, 1, 32)", v=zeros(2, 40, 1, 32)),
    refusal("v has shape (5, 16, 2, 32)", PAGED, v=zeros(5, 16, 2, 32)),
    refusal("k has batch size 1, but q has 2", k=zeros(1, 40, 2, 32), v=zeros(1, 40, 2, 32)),
    refusal("q has 6 heads", q=zeros(2, 3, 6, 32), k=zeros(2, 40, 4, 32), v=zeros(2, 40, 4, 32)),
    refusal("k has shape (6, 0, 2, 32)", PAGED, k=zeros(6, 0, 2, 32), v=zeros(6, 0, 2, 32)),
    refusal("k has shape (6, 2, 4, 16, 8)", NZ, k=zeros(6, 2, 4, 16, 8)),
    refusal("cu_seqlens_q is None", PACKED, cu_seqlens_q=None),
    refusal("cu_seqlens_kv is None", PACKED, cu_seqlens_kv=None),
    refusal("block_table is None", PAGED, block_table=None),
    refusal("seqused_kv is None", PAGED, seqused_kv=None),
    refusal("cu_seqlens_kv is a tensor of shape (3,)", PAGED, cu_seqlens_kv=indices(0, 40, 80)),
    refusal("cu_seqlens_q is a tensor of shape (3,)", cu_seqlens_q=indices(0, 3, 6)),
    refusal("block_table is a tensor of shape (2, 3)", block_table=PAGED["block_table"]),
    refusal("cu_seqlens_q has shape (0,)", PACKED, cu_seqlens_q=indices()),
    refusal("cu_seqlens_kv has shape (2,)", PACKED, cu_seqlens_kv=indices(0, 80)),
    refusal("cu_seqlens_q has dtype float32", PACKED, cu_seqlens_q=zeros(3)),
    refusal("seqused_q has shape (3,)", seqused_q=indices(1, 1, 1)),
    refusal("seqused_kv has shape (2, 1)", seqused_kv=indices([1], [1])),
    refusal("seqused_kv has dtype int16", seqused_kv=indices(1, 1).short()),
    refusal("block_table has shape (1, 3)", PAGED, block_table=indices([0, 1, 2])),
    refusal("block_table has shape (2,)", PAGED, block_table=indices(0, 1)),
    refusal("block_table has dtype float32", PAGED, block_table=zeros(2, 3)),
    refusal("sinks has dtype float16", sinks=zeros(4).half()),
    refusal("sinks has shape (2,)", sinks=zeros(2)),
    refusal("alibi_slopes has dtype float64", alibi_slopes=zeros(4).double()),
    refusal("alibi_slopes has shape (3, 4)", alibi_slopes=zeros(3, 4)),
    refusal("attn_mask has dtype float32", attn_mask=zeros(3, 40)),
    refusal("attn_mask has shape (40,)", attn_mask=zeros(40).bool()),
    refusal("attn_mask has shape (3, 3, 40)", attn_mask=zeros(3, 3, 40).bool()),
    refusal("attn_mask has shape (2, 2, 3, 40)", attn_mask=zeros(2, 2, 3, 40).bool()),
    refusal("attn_bias has dtype bool", attn_bias=zeros(1, 1, 3, 40).bool()),
    refusal("where True hides a key. Numbers go in attn_bias", attn_mask=zeros(3, 40).long()),
    refusal("A boolean mask goes in attn_mask", attn_bias=zeros(3, 40).bool()),
    refusal("heads in layout BSND", attn_bias=zeros(1, 3, 4, 40)),
    refusal("attn_bias has shape (3, 40)", attn_bias=zeros(3, 40)),
    refusal("key_ranges has dtype float32", key_ranges=zeros(1, 1, 2)),
    refusal("key_ranges has shape (2, 3, 3)", key_ranges=zeros(2, 3, 3).int()),
    refusal("key_ranges has shape (3, 3, 2)", key_ranges=zeros(3, 3, 2).int()),
    refusal("out has dtype float16", out=zeros(2, 3, 4, 32).half()),
    refusal("out has shape (2, 4, 3, 32)", out=zeros(2, 4, 3, 32)),
    refusal("out has strides (0, 128, 32, 1)", out=zeros(1, 3, 4, 32).expand(2, -1, -1, -1)),
    refusal("out has strides (384, 128, 16, 1)", out=zeros(768).as_strided((2, 3, 4, 32), (384, 128, 16, 1))),
    refusal("out shares memory with q", out=PADDED["q"]),
    refusal("out shares memory with v", out=PADDED["v"].flatten()[-768:].view(2, 3, 4, 32)),
]

_OUT = PADDED["q"].bfloat16()

BAD_QUANTISATION = [
    refusal("k_quant_mode is 8", INT8, k_quant_mode=8),
    refusal("v_quant_mode is -1", INT8, v_quant_mode=-1),
    refusal("q_quant_mode is 'token'", FULL, q_quant_mode="token"),
    refusal("out_dtype is 'half precision'", FULL, out_dtype="half precision"),
    refusal("out_dtype is float32", FULL, out_dtype=torch.float32),
    refusal("out_dtype is float16", INT8, out_dtype="float16"),
    refusal("out has dtype bfloat16", FULL, out_dtype="float16"),
    refusal("k has dtype int8, but must be float32", INT8, q=PADDED["q"]),
    refusal("k has dtype int16", INT8, k=INT8["k"].short()),
    refusal("k has dtype float8_e5m2", FP8, k=FP8["k"].view(torch.float8_e5m2)),
    refusal("k has dtype float8_e4m3fn, but must be int8", FULL, k=FP8["k"]),
    refusal("k has dtype bfloat16, but must be int8", FULL, k=PADDED["k"].bfloat16()),
    refusal("v has dtype float8_e4m3fn", INT8, v=FP8["v"]),
    refusal("q has dtype uint8", FP4, q=FULL["q"].byte()),
    refusal("k has head size 256, but q has 32", INT8, k=INT8["k"].int(), v=INT8["v"].int()),
    refusal("k has shape (6, 2, 2, 16, 16)", NZ | INT8, layout_kv="PA_NZ", k=NZ["k"].char(), v=NZ["v"].char()),
    refusal("k packs int4", NZ | INT8, layout_kv="PA_NZ", k=NZ["k"].int(), v=NZ["v"].int()),
    refusal("k packs float4", NZ | FP4, layout_kv="PA_NZ"),
    *(refusal(f"{name} is a tensor of shape (1,)", **{name: zeros(1)}) for name in ("q_scale", "k_scale", "v_offset")),
    *(refusal(f"{side}_quant_mode is 3, but must be 0", **{f"{side}_quant_mode": 3}) for side in "qkv"),
    refusal("q_scale is a tensor of shape (1,), but must be None", INT8, q_scale=zeros(1)),
    *(refusal(f"{name} is None", INT8, **{name: None}) for name in ("k_scale", "v_scale", "k_offset", "v_offset")),
    refusal("k_scale is of type float", INT8, k_scale=0.5),
    refusal("k_scale is on meta", INT8, k_scale=zeros(1, device="meta")),
    refusal("v_quant_mode is 2", INT8, v_quant_mode=2),
    refusal("v_quant_mode is 0", INT8, k_quant_mode=1),
    refusal("k_scale has dtype float16", INT8, k_scale=zeros(1).half()),
    refusal("k_scale has dtype bfloat16", BY_TOKEN, k_scale=zeros(2, 2, 40).bfloat16()),
    refusal("v_scale has dtype float32", FP4, v_scale=FP4["v_scale"].float()),
    refusal("k_offset has dtype int8", BY_TOKEN, k_offset=zeros(2, 2, 40).char()),
    refusal("v_offset has shape (2, 2, 41)", BY_TOKEN, v_offset=zeros(2, 2, 41)),
    refusal("k_offset is given, but must be None as k is float8", FP8, k_offset=zeros(1), v_offset=zeros(1)),
    refusal("k_offset is given, but must be None as k is float4", FP4, k_offset=zeros(1), v_offset=zeros(1)),
    *(refusal(f"k_scale has shape {shape}", FP8, k_scale=zeros(shape)) for shape in [(2,), (32,), (32, 2), (0,)]),
    refusal("k_scale has shape (1, 40)", FP8 | modes(1), k_scale=zeros(1, 40)),
    refusal("k_scale has shape (2, 2, 40)", BY_TOKEN | modes(1)),
    refusal("k_scale has shape (4,)", FP8 | modes(2), k_scale=zeros(4)),
    refusal("v_scale has shape (2, 40, 2)", BY_TOKEN, v_scale=zeros(2, 40, 2)),
    refusal("k_scale has shape (6, 15)", BY_SLOT | modes(4), k_scale=zeros(6, 15)),
    refusal("v_scale has shape (5, 2, 16)", BY_SLOT, v_scale=zeros(5, 2, 16)),
    refusal("k_scale has shape (2, 2, 40, 1)", FP4, k_scale=FP4["k_scale"][0]),
    refusal("k_scale has shape (1, 2, 2, 40, 2)", FP4, k_scale=zeros(1, 2, 2, 40, 2).byte()),
    refusal("k_scale has shape (2, 2, 1)", BLOCKS, k_scale=zeros(2, 2, 1)),
    *(refusal(f"k_quant_mode is {mode}, which needs a paged", INT8 | modes(mode)) for mode in (4, 5)),
    *(
        refusal(f"k_quant_mode is {mode}, which is not defined", quantised(stored, mode, mode, layout_q="TND"))
        for stored, mode in [("int8", 1), ("int8", 3), ("fp4", 6)]
    ),
    refusal("v_quant_mode is 1, which is not defined", quantised("int8", 0, 1, layout_q="TND")),
    refusal("k_quant_mode is 6 and k is int8", INT8 | modes(6)),
    refusal("k_quant_mode is 0 and k is float4", FP4 | modes(0)),
    refusal("k has head size 48, but mode 6", quantised("fp4", 6, 6, head_size=48)),
    refusal("k_quant_mode is 7, which needs a quantised q", FP8 | modes(7)),
    refusal("q_scale is None", FULL, q_scale=None),
    refusal("q_scale has dtype float64", FULL, q_scale=zeros(1).double()),
    refusal("q_scale has shape (4,)", FULL, q_scale=zeros(4)),
    refusal("q_scale has shape (2, 4, 3)", FULL, q_quant_mode=3, q_scale=zeros(2, 4, 3)),
    refusal("q_scale has shape (2, 4, 2, 1)", BLOCKS, q_scale=zeros(2, 4, 2, 1)),
    refusal("q_quant_mode is 1", FULL, q_quant_mode=1),
    refusal("q_quant_mode is 7", FULL, q_quant_mode=7),
    refusal("q_quant_mode is 7, but", quantised("fp8", 7, 7, q_mode=7, layout_q="TND", layout_kv="PA_BBND")),
    refusal("q has head size 160, but mode 7", quantised("fp8", 7, 7, q_mode=7, head_size=160)),
    refusal("k_quant_mode is 2, but must be 0", FULL | modes(2)),
    refusal("k_quant_mode is 0, but must be 7", BLOCKS | modes(0)),
    refusal("v_scale has shape (2, 32)", FULL, v_scale=zeros(2, 32)),
    refusal("k_offset is given, but must be None when q", FULL, k_offset=zeros(1), v_offset=zeros(1)),
    refusal("out shares memory with k_scale", FP8, out=_OUT, k_scale=_OUT[0, 0, :2]),
]

BAD_ROTARY_PARTS = [
    refusal("q_rope is None", ROPE, q_rope=None),
    refusal("k_rope is None", ROPE, k_rope=None),
    refusal("q_rope has dtype float16", ROPE, q_rope=ROPE["q_rope"].half()),
    refusal("k_rope has dtype int8", ROPE, k_rope=ROPE["k_rope"].char()),
    refusal("q_rope has dtype float32", FULL, q_rope=ROPE["q_rope"], k_rope=ROPE["k_rope"]),
    refusal("q_rope has shape (2, 3, 2, 16)", ROPE, q_rope=zeros(2, 3, 2, 16)),
    refusal("k_rope has shape (2, 39, 2, 16)", ROPE, k_rope=zeros(2, 39, 2, 16)),
    refusal("k_rope has shape (40, 2, 16)", ROPE, k_rope=zeros(40, 2, 16)),
    refusal("k_rope has width 8, but q_rope has 16", ROPE, k_rope=zeros(2, 40, 2, 8)),
    *(refusal(f"q_rope has width {n}", q_rope=zeros(2, 3, 4, n), k_rope=zeros(2, 40, 2, n)) for n in (0, 993)),
]

_ENDLESS = zeros(2, 1, 2, 32).expand(-1, 2**31, -1, -1)

# Each backend checks these itself. Faults are in the last sequence, to catch one that writes as it goes.
BAD_CONTENTS = [
    refusal("seqused_q[1] is 4", seqused_q=indices(3, 4)),
    refusal("seqused_q[1] is -1", seqused_q=indices(3, -1)),
    refusal("seqused_kv[1] is 41", seqused_kv=indices(40, 41)),
    refusal("seqused_kv[1] is 4294967297", seqused_kv=torch.tensor([40, 2**32 + 1])),
    refusal("seqused_kv[1] is 31", PACKED, cu_seqlens_kv=indices(0, 50, 80), seqused_kv=indices(50, 31)),
    refusal("seqused_kv[1] is 49", PAGED, seqused_kv=indices(40, 49)),
    refusal("seqused_kv[1] is -16", PAGED, seqused_kv=indices(40, -16)),
    refusal("cu_seqlens_q[0] is 1", PACKED, cu_seqlens_q=indices(1, 3, 6)),
    refusal("cu_seqlens_q[1] is -1", PACKED, cu_seqlens_q=indices(0, -1, 6)),
    refusal("cu_seqlens_q[2] is 6", PACKED, cu_seqlens_q=indices(0, 7, 6)),
    refusal("cu_seqlens_q[2] is 5", PACKED, cu_seqlens_q=indices(0, 3, 5)),
    refusal("cu_seqlens_kv[2] is 81", PACKED, cu_seqlens_kv=indices(0, 40, 81)),
    refusal("cu_seqlens_kv[2] is 80", PACKED, cu_seqlens_kv=torch.tensor([0, 2**32 + 40, 80])),
    refusal("cu_seqlens_q[0] is 0", PACKED, cu_seqlens_q=indices(0), cu_seqlens_kv=indices(0)),
    refusal("block_table[1, 2] is 6, but the cache has 6 pages", PAGED, block_table=indices([0, 1, 2], [3, 4, 6])),
    refusal("block_table[1, 2] is -1", PAGED, block_table=indices([0, 1, 2], [3, 0, -1]), seqused_kv=indices(9, 33)),
    refusal("block_table[1, 0] is 4294967296", PAGED, block_table=torch.tensor([[0, 1, 2], [2**32, 4, 5]])),
    refusal("attn_mask covers 2 queries", attn_mask=zeros(2, 40).bool()),
    refusal("attn_mask covers 39 keys", attn_mask=zeros(3, 39).bool(), seqused_kv=indices(5, 40)),
    refusal("attn_bias covers 2 queries", attn_bias=zeros(1, 1, 2, 40), seqused_q=indices(2, 3)),
    refusal("attn_bias covers 1 keys", attn_bias=zeros(1, 1, 3, 1)),
    refusal("key_ranges covers 2 queries", key_ranges=zeros(1, 2, 2).int()),
    refusal("key_ranges covers 0 queries", key_ranges=zeros(1, 0, 2).int()),
    refusal("k_scale covers 39 keys", quantised("int8", 1, 1), k_scale=zeros(2, 39), seqused_kv=indices(5, 40)),
    refusal("v_scale covers 1 keys", quantised("int8", 3, 3, layout_kv="PA_BBND"), v_scale=zeros(2, 2, 1)),
    refusal("v_scale covers 39 keys", FP4, v_scale=FP4["v_scale"][:, :, :, :39]),
    refusal("k_scale covers 0 keys", BLOCKS, k_scale=zeros(2, 2, 0, 1)),
    refusal("block_table[1, 2] is 7", BY_SLOT, block_table=indices([0, 1, 2], [3, 4, 7])),
    refusal("has 2147483648 tokens", k=_ENDLESS, v=_ENDLESS),
]


@pytest.mark.parametrize(("call", "message"), BAD_OPTIONS + BAD_TENSORS + BAD_QUANTISATION + BAD_ROTARY_PARTS)
def test_bad_arguments_are_refused(call, message):
    assert_refused(call, message)


@pytest.mark.parametrize(("call", "message"), BAD_CONTENTS)
@pytest.mark.each_value
def test_bad_lengths_and_tables_are_refused(backend, call, message):
    assert_refused(call, message)
