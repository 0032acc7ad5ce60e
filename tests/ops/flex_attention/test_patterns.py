"""The usual patterns, in both passes, against the formula with autograd."""

import pytest
import torch

import attnkit
from tests.support import flex
from tests.support.accuracy import assert_identical
from tests.support.process import threads

SCORE_MODS = {
    "alibi": (flex.alibi, lambda: torch.rand(4) / 8),
    "softcap": (flex.softcap, lambda: torch.tensor(1.5)),
    "bias": (flex.dense_bias, lambda: torch.randn(2, 4, 75, 150)),
    "relative": (flex.relative_table, lambda: torch.randn(4, 300)),
    "t5": (flex.t5_buckets, lambda: torch.randn(32, 4)),
    "points": (lambda at: lambda s, b, h, i, j: s - (at[i] - at[j]).norm(dim=-1), lambda: torch.randn(150, 2)),
}
MASKS = {
    "window": lambda: flex.sliding_window(40),
    "documents": lambda: flex.documents((torch.rand(2, 150) < 0.03).cumsum(1)),
    "prefix": lambda: flex.prefix_lm(torch.tensor([100, 7])),
    "neighbourhood": lambda: flex.neighbourhood(13, 2),
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mods(name):
    make, learned = SCORE_MODS[name]
    flex.check(flex.tokens(), make, [learned()])


@pytest.mark.parametrize("size", [(32, 32), (20, 7), (128, 128)], ids=str)
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, size):
    flex.check(flex.tokens(), mask=flex.block_mask(MASKS[name](), 2, 1, 75, 150, size))


def test_a_table_under_a_window_on_every_backend(backend):
    if backend == "triton":
        pytest.skip("PyTorch's function serves a GPU")
    mask = flex.block_mask(flex.sliding_window(40), 1, 1, 75, 150)
    flex.check(flex.tokens(), flex.t5_buckets, [torch.randn(32, 4)], mask)


@pytest.mark.parametrize("queries", [1, 3, 75])
def test_dtypes_and_decode(dtype, queries):
    mask = flex.block_mask(MASKS["prefix"](), 2, 1, queries, 150)
    flex.check(flex.tokens(queries=queries, dtype=dtype), flex.relative_table, [torch.randn(4, 300)], mask)


def test_heads_with_blocks_of_their_own():
    def mask_mod(b, h, q_idx, kv_idx):
        return (kv_idx // 32 == h) | (kv_idx > 100 + q_idx)

    flex.check(flex.tokens(queries=5), mask=flex.block_mask(mask_mod, 1, 4, 5, 150, (5, 32)))


@pytest.mark.parametrize("name", ["alibi", "t5"])
def test_threads_add_up_a_captured_gradient_in_order(name):
    make, learned = SCORE_MODS[name]
    inputs, learned = flex.tokens(1, 4, 1, 300, 300), learned().requires_grad_()
    with threads(3):
        flex.check(inputs, make, [learned])
        outs = (attnkit.flex_attention(*inputs, make(learned), enable_gqa=True) for _ in range(5))
        first, *others = (torch.autograd.grad(out.sum(), learned) for out in outs)
    assert_identical(others, [first] * 4)
