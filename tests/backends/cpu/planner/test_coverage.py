"""A plan covers every visible pair exactly once, and little else."""

from random import Random

import pytest

import attnkit
from tests.backends.cpu.planner.pairs import check_coverage, covered_pairs, random_request


@pytest.mark.parametrize("seed", range(4))
def test_every_visible_pair_is_in_one_piece(seed):
    random = Random(seed)
    for workers in range(1, 133):
        request = random_request(random)
        check_coverage(attnkit.plan(**request, workers=workers), request)


def test_sections_lose_no_pair(monkeypatch):
    monkeypatch.setattr("attnkit.backends.cpu.planner._SECTION_BYTES", 1)
    random, sectioned = Random(0), 0
    for _ in range(30):
        request = random_request(random) | {"num_heads": 48, "num_kv_heads": 16}
        request["q_lens"] = [random.randint(90, 200) for _ in request["q_lens"]]
        plan = attnkit.plan(**request, workers=random.randint(2, 3))
        check_coverage(plan, request)
        turns = [piece.worker for piece in plan.pieces()]
        sectioned += turns != sorted(turns)
    assert sectioned >= 5


def test_a_block_that_spans_two_heads_leaves_out_the_keys_of_the_positions_between():
    for queries in range(130, 256, 5):
        band = {"sparse_mode": 0, "pre_tokens": 120, "next_tokens": -100}
        request = {"q_lens": [queries], "kv_lens": [300], "num_heads": 2, "num_kv_heads": 1, "layout_q": "BNSD"} | band
        check_coverage(attnkit.plan(**request, workers=1), request)


@pytest.mark.parametrize(("q_lens", "kv_lens"), [([], []), ([0, 0], [0, 0]), ([0, 5], [7, 0])])
def test_nothing_to_do(q_lens, kv_lens):
    plan = attnkit.plan(q_lens, kv_lens, num_heads=2, workers=3)
    assert (list(plan.pieces()), plan.workers, plan.loads, plan.imbalance) == ([], 3, (0, 0, 0), 1)


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
@pytest.mark.parametrize(("window", "most"), [(None, 1.25), (1024, 2)])
def test_hidden_blocks_are_skipped(layout, window, most):
    mask = {"sparse_mode": 4, "pre_tokens": window - 1, "next_tokens": 0} if window else {"sparse_mode": 3}
    for tokens in (8192, 8191, 8193, 8229, 7999):
        seen = sum(min(position + 1, window or tokens) for position in range(tokens))
        for heads, kv_heads in [(1, 1), (3, 1), (7, 1), (8, 2), (32, 8)]:
            plan = attnkit.plan(tokens, tokens, num_heads=heads, num_kv_heads=kv_heads, layout_q=layout, **mask)
            assert heads * seen <= covered_pairs(plan).sum() <= most * heads * seen
