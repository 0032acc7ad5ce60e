"""The busiest worker has at most 1.1 times the mean."""

from random import Random

import pytest

import attnkit
from tests.backends.cpu.planner.pairs import covered_pairs

WORKERS = (2, 3, 4, 5, 7, 8, 13, 16, 24, 31, 36, 48, 64, 72, 96, 108, 131, 132)
HEADS = [(1, 1), (2, 2), (3, 1), (8, 1), (8, 2), (12, 12), (32, 8)]
MASKS = {"causal": {"sparse_mode": 3}, "window": {"sparse_mode": 4, "pre_tokens": 1023, "next_tokens": 0}}


def check_balance(*lengths, **options):
    for workers in WORKERS:
        plan = attnkit.plan(*lengths, **options, workers=workers)
        pairs = covered_pairs(plan)
        assert plan.imbalance <= 1.1, (workers, options)
        assert pairs.max() <= 1.1 * pairs.mean(), (workers, options)


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
@pytest.mark.parametrize(("heads", "kv_heads"), [*HEADS, (128, 1)])
def test_long_ragged_decode(heads, kv_heads, layout):
    random = Random(heads)
    for lengths in ([131072], [200_000, 17, 300, 4096, 0, 1], [random.randint(1, 32768) for _ in range(40)]):
        check_balance(1, lengths, num_heads=heads, num_kv_heads=kv_heads, head_dim=128, layout_q=layout)


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("heads", "kv_heads"), HEADS)
def test_prefill(heads, kv_heads, mask, layout):
    for lengths, size in (([8192], 64), ([8229], 128), ([6000, 37, 2500, 900], 128)):
        sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": size}
        check_balance(lengths, lengths, **sizes, layout_q=layout, **MASKS[mask])


def test_rows_that_see_nothing_are_shared_out_too():
    assert attnkit.plan(100_000, 16, num_heads=1, sparse_mode=3, workers=8).imbalance <= 1.1


def test_a_long_sequence_after_a_short_one_is_charged_its_own_cost():
    for lengths in ([64, 4096], [4096, 64]):
        check_balance(lengths, lengths, num_heads=4)


def test_a_tiny_call_stays_on_one_worker():
    assert {piece.worker for piece in attnkit.plan(1, 32, num_heads=2, workers=8).pieces()} == {0}
