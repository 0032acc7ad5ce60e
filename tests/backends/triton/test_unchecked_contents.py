"""On a GPU nothing checks lengths, tables and slots. Whatever they hold, no access falls outside the tensors."""

from functools import partial

import pytest
import torch

import attnkit
from attnkit.backends.triton.attention import block_lists
from attnkit.backends.triton.attention.backward.launcher import TritonAttentionGradient
from attnkit.backends.triton.gpu import Gpu, allocate
from tests.support import mla
from tests.support.accuracy import assert_identical, attend
from tests.support.cache_writes import INT8, assert_same_bits, copied, make_call
from tests.support.cases import Case
from tests.support.gradients import gradients, ours
from tests.support.memory import guarded, map_tensors
from tests.support.quantisation import Scheme

WILD = [-(2**63), -(2**31), -1, 999, 2**31 + 1, 2**63 - 1]
sides = pytest.mark.parametrize("side", ["start", "end"])


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch, triton_backend):
    monkeypatch.setattr(type(Gpu.of(torch.device("cpu"))), "is_host", False)


@pytest.mark.parametrize("shape", [(1, 1, 8, 5), (1, 1, 3, 8), (1, 1, 8, 1)])
def test_lengths_that_shapes_give_are_still_checked(shape):
    with pytest.raises(ValueError, match="attn_bias covers"):
        attend(Case((8,), (8,)).call(), attn_bias=torch.zeros(shape))


def fenced(call, side):
    return map_tensors(lambda x: guarded(x, side) if x.is_cpu else x, call)


@sides
@pytest.mark.parametrize(
    ("layouts", "name"),
    [
        *((("TND", "TND"), name) for name in ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")),
        *((("BSND", "PA_BBND"), name) for name in ("block_table", "seqused_q", "seqused_kv")),
    ],
    ids=str,
)
def test_attention(layouts, name, side):
    case = Case((3, 1), (20, 9), 1, layout_q=layouts[0], layout_kv=layouts[1], spare=1, index_dtype=torch.int64)
    call = case.call(extras=("attn_bias", "attn_mask", "key_ranges"))
    call["out"] = torch.empty_like(call["q"])
    for wild in WILD:
        call[name][(1, 0)[: call[name].ndim]] = wild
        attend(fenced(call, side))


@pytest.mark.parametrize(("side", "wild"), [("start", -(2**31)), ("end", 2**63 - 1)])
@pytest.mark.parametrize("names", ["cu_seqlens", "seqused"])
def test_attentions_backward_pass(monkeypatch, names, side, wild):
    run = TritonAttentionGradient.__call__  # its operands include the gradients
    monkeypatch.setattr(TritonAttentionGradient, "__call__", lambda self, operands: run(self, fenced(operands, side)))
    case = Case((3, 1), (9, 4), 1, 1, layout_q="TND", spare=1, index_dtype=torch.int64)
    call = case.call(extras=("attn_bias", "key_ranges", "sinks", "alibi_slopes"))
    call[f"{names}_q"][1] = call[f"{names}_kv"][1] = wild
    gradients(ours, call)


@pytest.mark.parametrize(("side", "wild"), [("start", -(2**31)), ("end", 2**63 - 1)])
def test_block_lists(monkeypatch, small_blocks, side, wild):
    small_blocks()
    monkeypatch.setattr(block_lists, "allocate", lambda specs: fenced(allocate(specs), side))
    call = Case((3, 1), (17, 2), 1, 1, 16, layout_q="TND", index_dtype=torch.int64).call()
    call["cu_seqlens_q"][1] = call["cu_seqlens_kv"][1] = wild
    gradients(ours, fenced(call | {"attn_mask": torch.zeros(3, 17, dtype=torch.bool)}, side))


@pytest.mark.parametrize(("side", "layout"), [("start", "BSND"), ("end", "PA_BBND")])
def test_a_bad_key_index_names_no_key_or_ends_the_list(side, layout):
    call = Case((1,), (9,), 1, layout_kv=layout).call()
    run = partial(gradients, ours) if layout == "BSND" else attend
    expected = run(call | {"key_indices": torch.tensor([[[[4, -1]]]])})
    wild = torch.tensor([[[[4, 9, 2**32 + 1, *reversed(WILD), 1]]]])
    assert_identical(run(fenced(call | {"key_indices": wild}, side)), expected)


@pytest.mark.parametrize(("side", "wild"), [("start", -(2**31)), ("end", 2**63 - 1)])
def test_the_indexer(side, wild):
    call = Case((3, 1), (20, 9), 1, layout_q="TND", layout_kv="PA_BBND", index_dtype=torch.int64).call()
    call["cu_seqlens_q"][1] = call["seqused_kv"][1] = call["block_table"][1, 0] = wild
    call["weights"] = torch.ones(4, 2)
    del call["v"]
    attnkit.lightning_indexer(**fenced(call, side), topk=4)


@sides
@pytest.mark.parametrize("page_size", [16, 128])
def test_a_bad_sequence_spares_the_others(side, page_size):
    call = Case((1, 1), (300, 140), 1, layout_kv="PA_BNBD", page_size=page_size).call(
        dtype=torch.float16, scheme=Scheme("int8", 3, 3)
    )
    expected, _ = attend(call)
    call["block_table"][1], call["seqused_kv"][1] = torch.tensor(2**31 - 1), 2**31 - 1
    assert_identical(attend(fenced(call, side))[0][0], expected[0])


def test_keys_in_a_cache_without_pages_are_no_keys():
    call = Case((1,), (0,), layout_kv="PA_BBND").call()
    out, _ = attend(call, block_table=torch.tensor([[5]]), seqused_kv=torch.tensor([9]))
    assert not out.any()


@sides
@pytest.mark.parametrize(("name", "index"), [("slots", 2), ("positions", (2, 0)), ("positions", (2, 1))], ids=str)
def test_a_token_without_room_is_not_written(name, index, side):
    before = make_call(INT8, 3)
    expected = copied(before)
    expected["slots"][2] = -1
    attnkit.write_kv_cache(**expected)
    for wild in (*WILD, {"slots": 20, "positions": 300}[name]):
        call = fenced(before, side)
        call[name][index] = wild
        attnkit.write_kv_cache(**call)
        assert_same_bits({name: x for name, x in call.items() if name.endswith(("cache", "scale"))}, expected)


@sides
def test_a_row_outside_the_residual_adds_nothing(side):
    x, weight = torch.randn(len(WILD), 24), torch.ones(24)
    call = {"x": x, "residual": torch.randn(3, 24), "indices": torch.tensor(WILD), "weight": weight}
    assert_identical(attnkit.gather_pre_rms_norm(**fenced(call, side))[1], x)


@sides
def test_mla_preprocessing_skips_a_slot_outside_the_cache(side):
    before = mla.make_call(tokens=len(WILD) + 1)
    before["slot_mapping"] = torch.tensor([*WILD, len(before["kv_cache"]) * mla.PAGE_SIZE])
    attnkit.mla_preprocess(**(call := fenced(before, side)))
    assert_same_bits(call, before)
