"""The forms that both functions take, and what they refuse. Ascend's balancer mishandles most of these silently."""

import numpy as np
import pytest
import torch

import attnkit
from tests.backends.cpu.planner.pairs import check_coverage
from tests.support.cases import indices
from tests.support.process import threads

REQUEST = {"q_lens": [300, 700], "kv_lens": [900, 400], "num_heads": 4, "num_kv_heads": 2}


def pieces(**changes):
    return list(attnkit.plan(**REQUEST | changes, workers=3).pieces())


@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "options", "expected"),
    [
        (3, 9, {}, [(3, 9)]),
        (3, [9], {"batch_size": 2}, [(3, 9), (3, 9)]),
        (torch.tensor(3), np.array([9, 0]), {}, [(3, 9), (3, 0)]),
        (range(2), indices(9, 4), {}, [(0, 9), (1, 4)]),
        ([3, 3, 8], [1, 2, 3], {"cumulative_q": True}, [(3, 1), (0, 2), (5, 3)]),
        ([0, 3, 8], [1, 2, 3], {"cumulative_q": True}, [(0, 1), (3, 2), (5, 3)]),
        ([0, 3, 8], [1, 2], {"cumulative_q": True}, [(3, 1), (5, 2)]),
        (1, [0, 3, 8], {"cumulative_kv": True, "batch_size": 2}, [(1, 3), (1, 5)]),
    ],
)
def test_forms_of_lengths(q_lens, kv_lens, options, expected):
    plan = attnkit.plan(q_lens, kv_lens, num_heads=1, **options)
    assert list(zip(plan.q_lens, plan.kv_lens, strict=True)) == expected


@pytest.mark.parametrize("mode", [None, 1, 2, 3])
@pytest.mark.parametrize("tokens", [0, 2**32 - 1])
def test_modes_without_a_band_ignore_the_windows(mode, tokens):
    request = REQUEST | {"sparse_mode": mode, "pre_tokens": tokens, "next_tokens": tokens}
    check_coverage(attnkit.plan(**request, workers=3), request)


def test_layouts_may_be_given_by_number():
    for number, name in enumerate(["BSND", "BNSD", "BSH", "NBSD", "TND", "NTD"]):
        assert pieces(layout_q=number, layout_kv=8, sparse_mode=3) == pieces(layout_q=name.lower(), sparse_mode=3)


def test_workers_default_to_the_threads():
    with threads(5):
        metadata = attnkit.flash_attn_metadata(1, 1, 8, batch_size=1, max_seqlen_q=1, max_seqlen_kv=1)
        assert attnkit.plan(**REQUEST).workers == metadata.workers == 5


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"sparse_mode": 5}, "sparse_mode is 5"),
        ({"layout_q": "SBND"}, "layout_q is 'SBND'"),
        ({"layout_q": "PA_NZ"}, "layout_q is 'PA_NZ'"),
        ({"layout_kv": 9}, "layout_kv is 9"),
        ({"kv_dtype": "int3"}, "kv_dtype is 'int3'"),
        ({"num_kv_heads": 0}, "num_kv_heads is 0"),
        ({"num_kv_heads": 3}, "num_heads is 4, but must be a multiple"),
        ({"head_dim": 0}, "head_dim is 0"),
        ({"head_dim_v": 1025}, "head_dim_v is 1025"),
        ({"workers": 0}, "workers is 0"),
        ({"pre_tokens": 1.5}, "pre_tokens is 1.5"),
        ({"batch_size": 3}, "q_lens has 2 entries, but there are 3"),
        ({"q_lens": 1, "kv_lens": 1, "batch_size": 2**24}, "batch_size is 16777216, but .* 0 to 1048576"),
        ({"kv_lens": range(10**30)}, "kv_lens has lengths for more than 1048576 sequences"),
        ({"q_lens": torch.ones(1).long().expand(2**40)}, "q_lens has lengths for more than 1048576"),
        ({"q_lens": np.empty((2**40, 0), int)}, "q_lens has lengths for more than 1048576"),
        ({"q_lens": 1, "kv_lens": [1] * (2**20 + 1)}, "has lengths for more than 1048576"),
        ({"q_lens": 1, "kv_lens": 1, "batch_size": 999, "num_heads": 2**16, "num_kv_heads": None}, "may have 4194304"),
        ({"q_lens": 2**30, "kv_lens": 1}, "blocks of rows, but a plan may have 4194304"),
        ({"kv_lens": [1, 2, 3]}, "kv_lens has 3 entries, but there are 2"),
        ({"kv_lens": [5, -1]}, r"kv_lens\[1\] is -1"),
        ({"kv_lens": torch.ones(2)}, r"kv_lens\[0\] is 1.0"),
        ({"kv_lens": [5, 2**31]}, "kv_lens gives sequence 1 a length of 2147483648"),
        ({"cumulative_kv": True}, "kv_lens gives sequence 1 a length of -500"),
        ({"q_lens": [0, 3, 8], "kv_lens": 9, "cumulative_q": True}, "q_lens starts with 0: give batch_size"),
    ],
)
def test_plan_refuses(changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        attnkit.plan(**REQUEST | changes)


@pytest.mark.parametrize(
    "lengths",
    [
        {"seqused_q": indices(300, 700), "seqused_kv": torch.tensor([900, 0, 400])[::2], "max_seqlen_q": 700},
        {"cu_seqlens_q": indices(0, 300, 1000), "cu_seqlens_kv": indices(0, 900, 1300), "layout_q": "TND"},
        {"cu_seqlens_q": indices(0, 310, 1010), "seqused_q": indices(300, 700), "seqused_kv": indices(900, 400)},
    ],
)
def test_both_functions_make_the_same_plan(lengths):
    with threads(3):
        plan = attnkit.flash_attn_metadata(4, 2, 64, **lengths, mask_mode="band", win_left=99)
    assert list(plan.pieces()) == pieces(sparse_mode=4, pre_tokens=99)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_heads_kv": 3}, "num_heads_q is 4, but must be a multiple"),
        ({"mask_mode": 2}, "mask_mode is 2"),
        ({"win_left": 5}, "win_left is 5"),
        ({"layout_q": "PA_NZ"}, "layout_q is 'PA_NZ'"),
        ({"max_seqlen_q": None}, "max_seqlen_q is None, but is required"),
        ({"max_seqlen_kv": -2}, "max_seqlen_kv is -2"),
        ({"seqused_kv": None, "max_seqlen_kv": 9}, "batch_size is None"),
        ({"batch_size": 3}, r"seqused_kv has shape \(2,\)"),
        ({"seqused_kv": None, "max_seqlen_kv": 9, "batch_size": 2**24}, "batch_size is 16777216"),
        ({"seqused_kv": indices(1).expand(2**40)}, "seqused_kv has lengths for more than 1048576"),
        ({"cu_seqlens_q": indices(0).expand(2**40)}, "cu_seqlens_q has lengths for more than 1048576"),
        ({"seqused_kv": [5, 9]}, "seqused_kv is of type list"),
        ({"seqused_kv": torch.ones(2)}, "seqused_kv has dtype float32"),
        ({"seqused_kv": indices(5, -1)}, r"seqused_kv\[1\] is -1"),
        ({"seqused_kv": torch.tensor([5, 2**31])}, r"seqused_kv\[1\] is 2147483648"),
        ({"cu_seqlens_kv": indices(0, 5, 13)}, r"seqused_kv\[1\] is 9"),
        ({"cu_seqlens_q": indices(1, 2, 3)}, r"cu_seqlens_q\[0\] is 1"),
        ({"cu_seqlens_q": indices(0, 4, 3)}, r"cu_seqlens_q\[2\] is 3"),
        ({"cu_seqlens_q": indices()}, "cu_seqlens_q has shape"),
    ],
)
def test_flash_attn_metadata_refuses(changes, complaint):
    request = {"num_heads_q": 4, "num_heads_kv": 2, "head_dim": 8, "max_seqlen_q": 1, "seqused_kv": indices(5, 9)}
    with pytest.raises(ValueError, match=complaint):
        attnkit.flash_attn_metadata(**request | changes)


def test_metadata_of_too_many_blocks_refuses_to_list_them():
    plan = attnkit.flash_attn_metadata(2**16, 2**16, 8, batch_size=999, max_seqlen_q=1, max_seqlen_kv=1)
    with pytest.raises(ValueError, match="a plan may have 4194304"):
        next(plan.pieces())
