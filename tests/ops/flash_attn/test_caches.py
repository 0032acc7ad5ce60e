"""Layouts, lengths and pages."""

import math

import pytest
import torch

from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import LAYOUTS, PAGED, Case, indices

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(("layout_q", "layout_kv"), LAYOUTS)
@pytest.mark.each_value
def test_unused_storage_never_affects_the_result(case, dtype, layout_q, layout_kv):
    case = case.but(dtype=dtype, layout_q=layout_q, layout_kv=layout_kv, spare=2, options={"mask_mode": 3})
    clean = check_attention(case.call(padding=0.0))
    for padding in (math.nan, math.inf):
        assert_identical(attend(case.call(padding=padding)), clean)


def test_bnsd_queries_may_give_a_bsnd_result(case):
    out, _ = check_attention(case.call(layout_q="BNSD"), layout_out="BSND")
    assert out.is_contiguous()


@pytest.mark.parametrize("layout", PAGED)
@pytest.mark.parametrize("page_size", [1, 5, 24, 128, 1500])
def test_any_page_size(case, layout, page_size):
    check_attention(case.call(layout_kv=layout, page_size=page_size), mask_mode=4, win_left=90)


def paged_call(group, table, lengths):
    k, v = torch.randn(2, 4, 16, 2, 32)
    q = torch.randn(len(table), 3, 2 * group, 32)
    return {"q": q, "k": k, "v": v, "block_table": indices(*table), "seqused_kv": indices(*lengths)}


def test_table_entries_past_the_length_may_hold_anything(group):
    call = paged_call(group, table=[[3, 0, -1, 999_999]], lengths=[32])
    call["k"][1:3] = call["v"][1:3] = math.nan
    check_attention(call)


def test_sequences_may_share_pages(group):
    check_attention(paged_call(group, table=[[2, 0, 1], [2, 3, 3]], lengths=[40, 35]), mask_mode="causal")


@pytest.mark.parametrize("layout", PAGED)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_k_and_v_may_be_halves_of_one_tensor(case, layout, axis):
    call = case.call(layout_kv=layout)
    k, v = torch.stack([call["k"], call["v"]], axis).unbind(axis)
    assert_identical(attend(call, k=k, v=v), attend(call))


def test_lengths_and_tables_may_change_in_place(group):
    call = paged_call(group, table=[[2, 0, 1], [1, 3, 0]], lengths=[5, 35]) | {"seqused_q": indices(1, 3)}
    check_attention(call)
    # Through NumPy, as a server's own code might: PyTorch's version counters do not see it.
    for name, values in {"seqused_kv": [48, 2], "block_table": [[3, 1, 0], [2, -1, -1]], "seqused_q": [3, 0]}.items():
        call[name].numpy()[:] = values
        check_attention(call)
    call["seqused_kv"].numpy()[1] = 17
    with pytest.raises(ValueError, match=r"block_table\[1, 1\] is -1"):
        attend(call)


def test_packed_starts_may_change_in_place():
    call = Case((1, 1, 40), (30, 50, 40), layout_q="TND").call() | {"mask_mode": "causal"}
    check_attention(call)
    call["cu_seqlens_q"].numpy()[1:3], call["cu_seqlens_kv"].numpy()[1:3] = [39, 41], [100, 100]
    check_attention(call)


def test_index_tensors_may_be_int64_or_of_mixed_widths(case):
    call = case.call(layout_q="TND", layout_kv="PA_BBND", spare=1)
    expected = attend(call)
    for name in ("cu_seqlens_q", "seqused_q", "seqused_kv", "block_table"):
        call[name] = call[name].long()
        assert_identical(attend(call), expected)


def test_pages_may_have_their_heads_and_channels_on_one_axis():
    q, (k, v, k_rope) = torch.randn(1, 2, 4, 24), torch.randn(3, 4, 2 * (16 + 5 + 8)).split([32, 10, 16], -1)
    call = {
        "q": q[..., :16],
        "q_rope": q[..., 16:],
        "block_table": torch.tensor([[2, 0]]),
        "seqused_kv": torch.tensor([7]),
    }
    flat = {"k": k, "v": v, "k_rope": k_rope}
    split = {name: x.unflatten(2, (2, -1)) for name, x in flat.items()}
    assert_identical(attend(call | flat), attend(call | split))
    with pytest.raises(ValueError, match=r"v has shape \(3, 4, 9\)"):
        attend(call | flat, v=v[..., :9])
