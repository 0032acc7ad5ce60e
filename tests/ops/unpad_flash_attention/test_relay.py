"""Shared prefixes."""

import math

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.process import THREAD_COUNTS, threads
from tests.support.unpad import Batch, batch_of, check_unpad


def relay(chosen, own, prefixes, **changes):
    keys = tuple(length + (prefixes[u] if u >= 0 else 0) for u, length in zip(chosen, own, strict=True))
    return Batch("relay", (1,) * len(keys), keys, prefixes=prefixes, chosen=chosen, **changes)


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param(relay((1, 0, -1, 1, 0), (3, 0, 7, 0, 20), (40, 5)), id="no own keys"),
        pytest.param(relay((-1, -1), (3, 0), (9,)), id="an unused prefix"),
        pytest.param(relay((0, 1), (3, 0), (0, 0)), id="empty prefixes"),
        pytest.param(relay((0,) * 9, tuple(range(9)), (33,), group=40, kv_heads=1), id="several blocks of sharers"),
    ],
)
def test_sequences_share_prefixes_in_any_pattern(backend, batch):
    check_unpad(batch.call())


@pytest.mark.parametrize("window", [4, 30])
def test_a_window_may_leave_the_prefix(backend, window):
    check_unpad(relay((0, 0, 1), (3, 20, 9), (50, 8)).call() | {"mask_type": "swa_norm", "window_size": window})


@pytest.mark.parametrize("count", THREAD_COUNTS)
@pytest.mark.parametrize("sharers", [2, 40])
def test_threads_split_a_long_prefix(count, sharers):
    call = relay((0,) * sharers, (5,) * sharers, (3000,), kv_heads=1, size=64, value_size=64).call()
    with threads(count):
        check_unpad(call)


def test_nan_in_one_prefix_reaches_only_its_sequences(backend):
    call = relay((0, 1, -1), (3, 3, 3), (9, 9)).call()
    call["k_share_tensor_list"][1][4] = math.nan
    assert check_unpad(call).isnan().flatten(1).all(1).tolist() == [False, True, False]


def test_the_map_is_read_at_each_call():
    call = relay((0, 1), (3, 3), (9, 9)).call()
    assert not torch.equal(check_unpad(call), check_unpad(call | {"kv_share_map": [1, 0]}))


def test_own_keys_may_be_a_tensor_without_elements_or_a_padded_cache():
    call = relay((0, 0), (0, 4), (9,), flat=True).call()
    expected, sides = check_unpad(call), [call.pop(f"{side}_tensor_list")[1] for side in "kv"]
    lists = {f"{side}_tensor_list": [torch.empty(0), own] for side, own in zip("kv", sides, strict=True)}
    assert_identical(attnkit.unpad_flash_attention(**call | lists), expected)
    padded = {side: own.expand(2, -1, -1) for side, own in zip("kv", sides, strict=True)}
    assert_identical(attnkit.unpad_flash_attention(**call | padded), expected)


def test_a_prefix_is_planned_once_for_all_who_share_it(planned_pairs):
    call = batch_of("relay", queries=(1,) * 8, keys=(110,) * 8, prefixes=(100,), chosen=(0,) * 8, group=1).call()
    assert sum(keys for _, keys in planned_pairs(call)) == 2 * (100 + 8 * 10)
