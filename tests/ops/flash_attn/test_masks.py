"""Which keys a query sees."""

import math

import pytest
import torch

import attnkit
from tests.support import formula
from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import Case, indices, probe

pytestmark = pytest.mark.usefixtures("backend")

CAUSAL = {"mask_mode": "causal"}


def band(left, right):
    return {"mask_mode": "band", "win_left": left, "win_right": right}


def as_mask(hidden):
    return {"attn_mask": hidden}


def as_bias(hidden):
    return {"attn_bias": torch.zeros(hidden.shape).masked_fill(hidden, -math.inf)[None, None]}


def assert_rows_are(out, means):
    torch.testing.assert_close(out, torch.tensor(means, dtype=out.dtype)[None, :, None, None].expand_as(out))


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "means"),
    [
        pytest.param(2, 5, CAUSAL, [1.5, 2], id="causal is aligned to the bottom right"),
        pytest.param(8, 8, band(3, 0), [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5], id="a window is a reach, not a count"),
        pytest.param(8, 8, band(1, 1), [0.5, 1, 2, 3, 4, 5, 6, 6.5], id="both bounds are inclusive"),
        pytest.param(3, 8, band(0, 0), [5, 6, 7], id="a band of one key"),
        pytest.param(3, 8, band(1, -1), [5.5, 6, 6.5], id="-1 removes the right bound"),
        pytest.param(3, 8, band(-1, 1), [3, 3.5, 3.5], id="-1 removes the left bound"),
        pytest.param(3, 8, band(2**31 - 1, 2**63), [3.5, 3.5, 3.5], id="huge reaches do not wrap"),
    ],
)
@pytest.mark.each_value
def test_mean_index_of_the_visible_keys(group, queries, keys, mask, means):
    assert_rows_are(attend(probe(queries, keys, group) | mask)[0], means)


@pytest.mark.parametrize("reach", [7, 2**31 - 1])
def test_a_window_that_reaches_the_first_key_is_causal(group, reach):
    call = Case((8,), (8,), group=group).call()
    assert_identical(attend(call | band(reach, 0)), attend(call | CAUSAL))


def test_causal_queries_before_the_first_key_are_empty(group):
    call = probe(5, 2, group) | CAUSAL
    out, lse = attend(call, v=call["v"] + 1)
    assert_rows_are(out, [0, 0, 0, 1, 1.5])
    assert (out[:, :3] == 0).all()
    assert (lse[..., :3] == math.inf).all()


@pytest.mark.parametrize(
    "mask", [{}, CAUSAL, band(0, 0), band(15, 0), band(16, 17), band(64, 1), band(97, -1)], ids=str
)
def test_exactly_the_visible_keys_have_a_probability(case, dtype, mask):
    """v is the identity, so the result is the probabilities, and one wrong key shows even in 16 bits."""
    keys = max(case.kv_lengths)
    call = case.call(dtype=dtype, value_size=keys, padding=0.0) | mask
    call["v"][:] = torch.eye(keys)[:, None]
    call["q"] /= 4  # keeps every visible weight far above float16's smallest number
    assert torch.equal(attend(call)[0] != 0, formula.flash_attn(**call)[0] != 0)


@pytest.mark.parametrize("hide", [as_mask, as_bias])
@pytest.mark.each_value
def test_a_wholly_hidden_row_is_empty(group, dtype, hide):
    hidden = torch.zeros(4, 4, dtype=torch.bool)
    hidden[1] = True
    out, lse = check_attention(Case((4,), (4,), group=group, dtype=dtype).call() | hide(hidden))
    assert (out[:, 1] == 0).all()
    assert (lse[..., 1] == math.inf).all()


@pytest.mark.parametrize("hide", [as_mask, as_bias])
@pytest.mark.parametrize("queries", [2, 700])
def test_whole_leading_blocks_of_keys_may_be_hidden(queries, hide):
    i, j = torch.arange(700 - queries, 700)[:, None], torch.arange(700)
    out, _ = attend(probe(queries, 700, group=1) | hide((j < i - 9) | (j > i)))
    assert_rows_are(out, [(max(row - 9, 0) + row) / 2 for row in range(700 - queries, 700)])


@pytest.mark.parametrize("hide", [as_mask, as_bias])
def test_one_mask_row_serves_every_head(group, hide):
    out, _ = attend(probe(1, 1024, group=4 * group) | hide(torch.arange(1024)[None] >= 600))
    assert_rows_are(out, [299.5])


def test_the_lowest_finite_bias_hides_keys_without_overflow(group):
    call, bias = probe(2, 300, group), torch.zeros(1, 1, 1, 300)
    bias[..., :128] = torch.finfo(torch.float32).min
    assert_rows_are(attend(call, attn_bias=bias)[0], [(128 + 299) / 2] * 2)

    out, lse = attend(call, attn_bias=bias.fill_(torch.finfo(torch.float32).min))
    assert out.isfinite().all()
    assert not lse.isnan().any()


LAST_KEY_HIDDEN = torch.tensor([[False] * 39 + [True]] * 3 + [[False] * 40])


@pytest.mark.parametrize(
    "mask",
    [
        CAUSAL,
        band(5, 0),
        as_mask(LAST_KEY_HIDDEN),
        as_bias(LAST_KEY_HIDDEN),
        {"key_ranges": indices([[0, 39]] * 3 + [[0, 40]])},
        CAUSAL | {"softcap": 5.0},
    ],
    ids=lambda mask: "+".join(mask),
)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.each_value
def test_a_poisoned_key_reaches_only_the_rows_that_see_it(group, dtype, mask, poison):
    call = Case((4,), (40,), group=group, dtype=dtype).call() | mask
    clean_out, clean_lse = attend(call)
    call["k"][:, -1] = poison
    out, lse = attend(call)
    assert_identical((out[:, :3], lse[..., :3]), (clean_out[:, :3], clean_lse[..., :3]))
    assert out[:, 3].isnan().all()


@pytest.mark.parametrize("mask", [CAUSAL, band(9, 2)], ids=str)
def test_the_compressed_mask_is_ignored(case, mask):
    call = case.call() | mask
    assert_identical(attend(call, attn_mask=torch.ones(2048, 2048, dtype=torch.int8)), attend(call))


@pytest.mark.parametrize(("mode", "shape"), [("none", (2048, 2048)), ("causal", (1, 2048, 2048))])
def test_an_explicit_mask_may_have_the_compressed_size(group, mode, shape):
    hidden = torch.zeros(shape, dtype=torch.int8)
    hidden[..., :4] = -128
    assert_rows_are(attend(probe(1, 8, group), mask_mode=mode, attn_mask=hidden)[0], [5.5])


@pytest.mark.parametrize("index_dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_key_ranges_are_clipped_and_may_be_empty(group, index_dtype):
    limits = torch.iinfo(index_dtype)
    ranges = [[2, 5], [limits.min, limits.max], [100, limits.max], [4, 4], [9, 3], [limits.max, limits.max]]
    out, lse = attend(probe(6, 120, group), key_ranges=torch.tensor([ranges], dtype=index_dtype))
    assert_rows_are(out, [3, 59.5, 109.5, 0, 0, 0])
    assert (lse[..., 3:] == math.inf).all()


@pytest.mark.parametrize("extras", [("attn_mask",), ("key_ranges",), ("attn_mask", "key_ranges")], ids="+".join)
@pytest.mark.parametrize("layouts", [("BNSD", "BNSD"), ("TND", "PA_BBND")], ids="-".join)
def test_explicit_masks_count_from_the_top_left_and_add_to_the_mode(case, extras, layouts):
    check_attention(case.call(extras=extras, layout_q=layouts[0], layout_kv=layouts[1], spare=2) | band(50, 3))


@pytest.mark.parametrize("window", [2**31 - 1, 2**70])
@pytest.mark.parametrize("mode", [0, 3, 4])
def test_a_window_beyond_every_length_is_no_window(mode, window):
    call, windows = probe(3, 8, 1) | {"mask_mode": mode}, {"win_left": window, "win_right": window}
    sizes = {"batch_size": 1, "max_seqlen_q": 3, "max_seqlen_kv": 8}
    heads = call["q"].shape[2], call["k"].shape[2], call["q"].shape[3]
    widths = {"head_dim_v": call["v"].shape[3]}
    band = {"sparse_mode": mode, "pre_tokens": window, "next_tokens": window}
    plans = [None, attnkit.flash_attn_metadata(*heads, mask_mode=mode, **sizes, **widths, **windows)]
    plans.append(attnkit.plan(3, 8, num_heads=heads[0], num_kv_heads=heads[1], head_dim=heads[2], **widths, **band))
    for plan in plans:
        torch.testing.assert_close(attend(call, metadata=plan, **windows), attend(call))
