"""`key_indices`: each query attends to the keys in a list of its own."""

import pytest
import torch

import attnkit
from attnkit.backends.cpu.attention.dense_lists import gathered_or_masked
from attnkit.ops.dispatch import specs_of
from attnkit.ops.flash_attn import flash_attn_with_statistics
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import FlashAttnOptions
from tests.support.accuracy import assert_identical, assert_stays_inside, attend, check_attention
from tests.support.cases import EXTRAS, LAYOUTS, Case, indices, probe
from tests.support.gradients import check_gradients, gradients, ours
from tests.support.memory import STRIDES
from tests.support.process import threads

SPARSE = Case((3, 0, 2, 2), (190, 4, 21, 0), spare=1, topk=40)
LONG = Case((1,), (9001,), kv_heads=1, head_size=64, topk=3000, repeats=False, seed=2)
MANY = Case((70, 66), (90, 131), group=1, topk=60, repeats=False)
"""So many queries, and such long lists, that the CPU backend makes a dense mask of them."""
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


def test_queries_in_bnsd_also_take_the_lists_as_the_indexer_returns_them(backend):
    call = SPARSE.call(layout_q="BNSD")
    assert_identical(attend(call, key_indices=call["key_indices"].transpose(1, 2).contiguous()), attend(call))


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


def test_contents_are_checked_again_once_calls_repeat(group):
    call = SPARSE.call(group=group)
    for _ in range(4):
        attend(call)
    call["key_indices"][0, 0, 0, :2] = indices(189, -1)
    check_attention(call)
    call["key_indices"][0, 0, 0, 0] = 190
    with pytest.raises(ValueError, match="key_indices holds 190"):
        attend(call)


def test_a_bad_index_is_refused_in_the_backward_pass_and_among_many_queries():
    call = MANY.call()
    out = attnkit.flash_attn(**call | {"q": call["q"].requires_grad_()})
    call["key_indices"].data[1, 65, 0, 0] = 131
    for run in (lambda: attend(call), out.sum().backward):
        with pytest.raises(ValueError, match="key_indices holds 131"):
            run()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key_indices": torch.zeros(4, 4, 1, 9)}, ValueError, "key_indices has dtype float32"),
        ({"key_indices": torch.zeros(4, 4, 9).int()}, ValueError, r"must be \(4, 4, 1 or 2, topk\) in layout BSND"),
        ({"key_indices": torch.zeros(4, 4, 4, 9).int()}, ValueError, "key_indices has shape"),
        ({"key_indices": torch.zeros(4, 3, 1, 9).int()}, ValueError, "key_indices has shape"),
        ({"dropout_p": 0.5}, NotImplementedError, "key_indices .* dropout_p"),
        ({"precision": "int8"}, NotImplementedError, "key_indices .* precision"),
    ],
)
def test_what_is_not_served_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        attend(SPARSE.call(), **changes)


def test_a_second_derivative_is_refused_by_name():
    call = SPARSE.call(padding=0.0)
    (dq,) = torch.autograd.grad(attend(call, q=call["q"].requires_grad_())[0].sum(), call["q"], create_graph=True)
    with pytest.raises(NotImplementedError, match="key_indices"):
        dq.sum().backward()


@pytest.mark.parametrize("layout_kv", ["BSND", "PA_BBND"])
def test_latent_keys_that_hold_the_values(backend, layout_kv, group):
    call = SPARSE.call(kv_heads=1, group=group, head_size=80, dtype=torch.bfloat16, layout_kv=layout_kv, topk=150)
    check_attention(call, v=call["k"][..., :64])


def test_a_quantised_cache(scheme, group):
    layout_kv = next(layout for layout in ("PA_BBND", "BSND") if scheme.allows("BSND", layout))
    call = SPARSE.call(group=group, head_size=64, dtype=torch.bfloat16, layout_kv=layout_kv, scheme=scheme)
    if scheme.q_mode is None:
        check_attention(call)
    else:
        with pytest.raises(NotImplementedError, match=r"key_indices .* q is quantised"):
            attend(call)


def test_the_statistics_add_up_to_the_lse(backend):
    call = SPARSE.call(extras=("sinks",))
    (out, lse), (same, statistics) = attend(call), flash_attn_with_statistics(**call)
    assert_identical(same, out)
    torch.testing.assert_close(statistics[..., 0] + statistics[..., 1].log(), lse.where(lse.isfinite(), -torch.inf))


@pytest.mark.parametrize("count", [1, 3])
def test_threads_share_one_long_list(group, count):
    with threads(count):
        check_attention(LONG.call(group=8 * group))


def test_batch_invariant_rows_do_not_depend_on_the_threads(group):
    call = LONG.call(group=group) | {"batch_invariant": True}
    with threads(1):
        alone = check_attention(call)
    with threads(3):
        assert_identical(attend(call), alone)


@pytest.mark.parametrize("group", [3, 150])
def test_threads_share_the_gradients_of_one_kv_head(group):
    call = Case((9,), (300,), kv_heads=1, group=group, topk=400).call()
    with threads(3):
        check_gradients(call, found=(first := gradients(ours, call)))
        assert_identical(gradients(ours, call), first)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("strides", ["contiguous", "every other element"])
def test_nothing_is_read_outside_the_lists(group, side, strides):
    call = SPARSE.call(group=group, topk=64, spare=0, extras=EXTRAS)
    assert_stays_inside(call | {"key_indices": STRIDES[strides](call["key_indices"])}, side)


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "TND"])
@pytest.mark.parametrize("option", ["causal", "attn_mask", "everything", "repeats"])
def test_many_queries_with_long_lists(layout, option):
    call = MANY.call(layout_q=layout, spare=1, seed=len(layout), **OPTIONS.get(option, {"repeats": True}))
    check_attention(call)
    check_gradients(call)


@pytest.mark.parametrize(
    ("tokens", "topk", "stored_lists", "has_mask"),
    [(8000, 1000, 8000, True), (40_000, 4096, 40_000, False), (16_000, 4096, 16_000, True), (16_000, 4096, 1, False)],
)
def test_a_mask_of_the_lists_is_small_or_no_larger_than_they_are(tokens, topk, stored_lists, has_mask):
    x = torch.empty(1, tokens, 1, 64, device="meta")
    lists = x.new_empty(1, stored_lists, 1, topk, dtype=torch.int32).expand(1, tokens, 1, topk)
    problem, _ = lower(specs_of({"q": x, "k": x, "v": x, "key_indices": lists}), FlashAttnOptions())
    gathered = object()
    assert (gathered_or_masked(lambda _: gathered, problem) is not gathered) == has_mask


def test_what_the_masks_memory_held_before_changes_no_bit(monkeypatch):
    """The first sequence is shorter, and its last rows share tiles with the second."""
    call, empty = Case((117, 11), (48, 900), group=1, topk=600, layout_q="TND").call(), torch.empty
    lists, keys = call["key_indices"].fill_(-1), torch.arange(896)
    lists[:117, 0, :48], lists[117:, 0, :560] = keys[:48], keys[keys % 128 >= 48]
    results = []
    for byte in (0, 1):
        monkeypatch.setattr(torch, "empty", lambda *shape, byte=byte, **options: empty(*shape, **options).fill_(byte))
        results.append(attend(call))
    assert_identical(*results)


@pytest.mark.parametrize("case", [SPARSE, MANY], ids=["few queries", "many queries"])
def test_a_nan_in_an_unlisted_key_goes_nowhere(case):
    call = case.call()
    call["key_indices"][call["key_indices"] == 3] = -1
    call["k"][:, 3] = call["v"][:, 3] = torch.nan
    assert attend(call)[0].isfinite().all()
    assert all(gradient.isfinite().all() for gradient in gradients(ours, call).values())
