"""Bad input gets a ValueError that names the argument and its value, and nothing is written."""

import math
import re

import numpy as np
import pytest
import torch
from torch import zeros

import attnkit
from tests.support.cases import Case, indices

_CASE = Case(q_lengths=(3, 3), kv_lengths=(40, 40), kv_heads=2, group=2, head_size=32)
PADDED = _CASE.call()
PACKED = _CASE.call(layout_q="TND")
PAGED = _CASE.call(layout_kv="PA_BBND")  # 6 pages of 16, in a table of (2, 3)
NZ = _CASE.call(layout_kv="PA_NZ")
BAND = PADDED | {"mask_mode": "band"}


def refusal(message, call=PADDED, **changes):
    return pytest.param(call | changes, message, id=message)


def assert_refused(call, message):
    marked = torch.full(PACKED["q"].shape if "cu_seqlens_q" in call else PADDED["q"].shape, 777.0)
    with pytest.raises(ValueError, match=re.escape(message)):
        attnkit.flash_attn(**{"out": marked} | call)
    assert (marked == 777).all()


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
    refusal("attn_mask has 2 rows", attn_mask=zeros(2, 40).bool()),
    refusal("attn_mask has 39 columns", attn_mask=zeros(3, 39).bool(), seqused_kv=indices(5, 40)),
    refusal("attn_bias has 2 rows", attn_bias=zeros(1, 1, 2, 40), seqused_q=indices(2, 3)),
    refusal("attn_bias has 1 columns", attn_bias=zeros(1, 1, 3, 1)),
    refusal("key_ranges has 2 rows", key_ranges=zeros(1, 2, 2).int()),
    refusal("key_ranges has 0 rows", key_ranges=zeros(1, 0, 2).int()),
    refusal("has 2147483648 tokens", k=_ENDLESS, v=_ENDLESS),
]


@pytest.mark.parametrize(("call", "message"), BAD_OPTIONS + BAD_TENSORS)
def test_bad_arguments_are_refused(call, message):
    assert_refused(call, message)


@pytest.mark.parametrize(("call", "message"), BAD_CONTENTS)
def test_bad_lengths_and_tables_are_refused(backend, call, message):
    assert_refused(call, message)
