"""`key_indices`: each query attends to the keys in a list of its own."""

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import EXTRAS, LAYOUTS, Case, indices, probe
from tests.support.gradients import check_gradients

SPARSE = Case((3, 0, 2, 2), (190, 4, 21, 0), spare=1, topk=40)
OPTIONS = {
    "plain": {},
    "causal": {"options": {"mask_mode": "causal"}},
    "band": {"options": {"mask_mode": "band", "win_left": 60, "win_right": 1}},
    "a list for each head": {"lists_by_head": True, "index_dtype": torch.int64},
    "rotary": {"rope_size": 16, "value_size": 48},
    **{name: {"extras": (name,)} for name in EXTRAS},
    "everything": {"extras": EXTRAS, "rope_size": 16, "options": {"softcap": 3.0, "mask_mode": "causal"}},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(backend, option, group):
    check_attention(SPARSE.call(group=group, seed=len(option), **OPTIONS[option]))


@pytest.mark.parametrize(("layout_q", "layout_kv"), LAYOUTS)
def test_each_layout(backend, layout_q, layout_kv, group):
    check_attention(SPARSE.call(group=group, layout_q=layout_q, layout_kv=layout_kv, **OPTIONS["causal"]))


@pytest.mark.parametrize(
    ("listed", "mean"),
    [([7, 1, -1, 5], 4), ([7, 1, 1, 3], 3), ([-1, 7, 1, 3], 0), ([2, -1, -5, 99], 2), ([], 0)],
    ids=["ended", "repeated", "empty", "anything after the end", "no entries"],
)
def test_the_meaning_of_a_list(backend, group, listed, mean):
    out, lse = attend(probe(1, 8, group), key_indices=indices(*listed).view(1, 1, 1, len(listed)))
    assert_identical(out, torch.full_like(out, mean))
    assert lse.isinf().all() == (mean == 0)


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "TND"])
@pytest.mark.parametrize("option", ["plain", "band", "a list for each head", "everything"])
def test_gradients(backend, option, layout):
    check_gradients(SPARSE.call(layout_q=layout, seed=len(layout + option), **OPTIONS[option]))


@pytest.mark.parametrize("index", [-2, 21, 2**32 + 1])
def test_a_bad_index_is_refused_before_anything_is_written(backend, index):
    call = SPARSE.call(index_dtype=torch.int64)
    call["key_indices"][2, 1, 0, :2] = torch.tensor([3, index])
    out = torch.ones_like(call["q"])
    with pytest.raises(ValueError, match=f"key_indices holds {index} in entry 1 for query 1 of sequence 2, .* 21 keys"):
        attnkit.flash_attn(**call, out=out)
    assert (out == 1).all()
