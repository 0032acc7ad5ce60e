"""Frames of image tokens, and text."""

import pytest
import torch

import attnkit
from tests.support import unpad_formula
from tests.support.accuracy import assert_identical
from tests.support.process import THREAD_COUNTS, threads
from tests.support.unpad import check_unpad, razor_call

ONE_HEAD = {"group": 1, "kv_heads": 1}


@pytest.mark.parametrize("reaches", [(128, 128), (256, 128), (0, 256), (128, 0), (0, 0), (1024, 1024)], ids=str)
def test_each_band(backend, reaches):
    check_unpad(razor_call(261, (1, 2), (5, 7), reaches, **ONE_HEAD))


@pytest.mark.parametrize(
    ("frame", "frames", "text"),
    [(130, (2, 1), (0, 0)), (3, (20, 30), (2, 2)), (0, (2, 2), (5, 9)), (130, (0, 1), (4, 0)), (130, (1, 0), (0, 4))],
    ids=["no text", "tiny frames", "empty frames", "no frames of queries", "no frames of keys"],
)
@pytest.mark.parametrize("reaches", [(128, 128), (0, 128)], ids=str)
def test_odd_sizes(backend, frame, frames, text, reaches):
    check_unpad(razor_call(frame, frames, text, reaches, **ONE_HEAD))


@pytest.mark.parametrize("bnsd", [False, True])
def test_batches_of_grouped_heads_with_logn_and_a_clamp(backend, bnsd):
    call = razor_call(135, (1, 2), (3, 2), (128, 128), batch=2, group=3, bnsd=bnsd, dtype=torch.bfloat16)
    options = {"scale_type": "logn_fp32", "logn": torch.rand(138) + 1, "is_clamp": True, "clamp_max": 2.0}
    check_unpad(call | options | {"batch_run_status": [0, 1]})


@pytest.mark.parametrize("count", THREAD_COUNTS)
def test_threads_split_the_keys_of_a_block(count):
    with threads(count):
        check_unpad(razor_call(200, (1, 24), (0, 50), (128, 128), size=64, value_size=64, **ONE_HEAD))


def test_lengths_may_be_given_too():
    call = razor_call(130, (1, 1), (3, 2), (128, 128), batch=2)
    given = attnkit.unpad_flash_attention(**call | {"q_seq_len": [133] * 2, "kv_seq_len": [132] * 2})
    assert_identical(given, check_unpad(call))


def test_only_visible_pairs_are_planned(planned_pairs):
    call = razor_call(300, (2, 3), (10, 20), (128, 256), **ONE_HEAD, value_size=920)
    probe = call | {"q": torch.zeros_like(call["q"]), "v": torch.eye(920)[:, None]}
    visible = unpad_formula.unpad_flash_attention(**probe).count_nonzero()
    assert sum(rows * keys for rows, keys in planned_pairs(call)) == visible < 0.7 * 610 * 920
