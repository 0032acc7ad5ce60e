"""A `Plan` is a value."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch

import attnkit
from tests.backends.cpu.planner.pairs import random_request


@pytest.fixture
def plan():
    return attnkit.plan([1, 300], [5000, 300], num_heads=8, num_kv_heads=2, sparse_mode=3, workers=5)


def test_it_describes_itself(plan):
    assert (plan.q_lens, plan.kv_lens, plan.num_heads, plan.num_kv_heads) == ((1, 300), (5000, 300), 8, 2)
    assert plan.workers == len(plan.loads) == 5
    assert plan.imbalance == pytest.approx(max(plan.loads) / (sum(plan.loads) / 5))
    assert repr(plan).startswith("Plan(2 sequences, 5 workers")


@pytest.mark.parametrize("name", ["workers", "loads", "_recipe", "new"])
def test_it_is_immutable(plan, name):
    with pytest.raises(AttributeError):
        setattr(plan, name, 1)
    with pytest.raises(AttributeError):
        delattr(plan, name)


def test_it_keeps_its_own_copy_of_the_lengths():
    lengths = torch.tensor([70, 90])
    plans = (
        attnkit.plan(1, lengths, num_heads=1),
        attnkit.flash_attn_metadata(1, 1, 8, max_seqlen_q=1, seqused_kv=lengths),
    )
    lengths += 1
    assert [plan.kv_lens for plan in plans] == [(70, 90)] * 2


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy], ids=["pickle", "copy"])
def test_it_can_be_copied_before_and_after_use(plan, duplicate):
    before = duplicate(plan)
    pieces = list(plan.pieces())
    assert list(before.pieces()) == list(duplicate(plan).pieces()) == pieces


def test_threads_can_make_and_share_plans():
    def pieces(request):
        return list(attnkit.plan(**request, workers=13).pieces())

    requests = [random_request(Random(seed)) for seed in range(200)]
    expected = list(map(pieces, requests))
    shared = [plan for request in requests for plan in [attnkit.plan(**request, workers=13)] * 4]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pieces, requests)) == expected
        assert list(pool.map(lambda plan: list(plan.pieces()), shared)) == [x for x in expected for _ in range(4)]


def test_work_too_large_to_count_is_refused():
    with pytest.raises(ValueError, match="too many to count"):
        list(attnkit.plan(20971520, 20971520, num_heads=16, head_dim=256, workers=4).pieces())
