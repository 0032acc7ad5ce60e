"""Micro-tiles overrun into scratch memory that nobody wrote. What they find there must never reach a result."""

import ctypes

import pytest
import torch

import attnkit
from attnkit.runtime.threads import Scratch
from tests.support.accuracy import assert_identical, attend
from tests.support.cases import Case
from tests.support.memory import STRIDES
from tests.support.process import stop_replays, threads
from tests.support.unpad import Batch

_ZERO, _NAN = 0x00, 0xFF
_KEYS = (3, 131)  # the short sequence first, or the other would fill the panels with numbers
heads = pytest.mark.parametrize(
    ("kv_heads", "group"), [(3, 3), (4, 16), (1, 130)], ids=["ragged tiles", "most decode rows", "prefill"]
)
strides = pytest.mark.parametrize("strides", ["contiguous", "every other element"])


@pytest.fixture
def assert_ignores_scratch(monkeypatch):
    reserve = Scratch.reserve
    stop_replays(monkeypatch)

    def after_filling(byte, run, count):
        monkeypatch.setattr(Scratch, "reserve", lambda self, size: ctypes.memset(reserve(self, size), byte, size))
        with threads(count), attnkit.backend("cpu"):
            return run()

    return lambda run, count=1: assert_identical(after_filling(_NAN, run, count), after_filling(_ZERO, run, count))


@heads
@strides
def test_the_widest_bfloat16_heads(assert_ignores_scratch, kv_heads, group, strides):
    call = Case((1, 1), _KEYS, kv_heads, group, 1017, 1023, torch.bfloat16, rope_size=7).call()
    call |= {name: STRIDES[strides](call[name]) for name in "kv"}
    assert_ignores_scratch(lambda: attend(call))


@heads
@strides
def test_the_widest_int8_gemms(assert_ignores_scratch, kv_heads, group, strides):
    batch = Batch("encoder", (1, 1), _KEYS, group, kv_heads, 1001, 1023, torch.int8)
    call = batch.call() | batch.int8("qkv_offline")
    call |= {name: STRIDES[strides](call[name]) for name in "kv"}
    assert_ignores_scratch(lambda: attnkit.unpad_flash_attention(**call))


def test_a_decode_in_kv_splits(assert_ignores_scratch):
    call = Case((1,), (9001,), 1, 7, 72, dtype=torch.bfloat16).call()
    assert_ignores_scratch(lambda: attend(call), count=3)
