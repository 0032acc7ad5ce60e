"""Teams of threads, from each OpenMP runtime and from none."""

import ctypes
from ctypes import c_int32, c_void_p

import pytest
import torch

import attnkit
from attnkit.runtime import openmp
from attnkit.runtime import threads as pool
from attnkit.runtime.instructions import fetch_add
from attnkit.runtime.kernel import load
from attnkit.runtime.language import Target, step
from attnkit.runtime.record import Counter, Record
from tests.support.process import threads


class Roll(Record):
    present: Counter


@step
def answer(roll: Roll) -> None:
    fetch_add(roll.present, 1)


def roll_call(team):
    roll = Roll()
    pool.launch(load(answer, Target()), ctypes.addressof(roll), team)
    return roll.present[0]


@pytest.fixture
def patch_runtime(monkeypatch):
    openmp.fork.cache_clear()
    yield lambda name, value: monkeypatch.setattr(openmp, name, value)
    openmp.fork.cache_clear()


def test_a_team_has_the_size_that_was_asked_for():
    with threads(3):
        assert [roll_call(team) for team in (pool.available(), 2, 1, 3)] == [3, 2, 1, 3]


@pytest.mark.skipif("aarch64-apple" in Target.triple, reason="a ctypes callback cannot be variadic there")
def test_a_runtime_without_gnus_interface_is_called_as_it_documents(patch_runtime):
    asked = []

    @ctypes.CFUNCTYPE(c_int32, c_void_p)
    def global_thread_num(location):
        return 7

    @ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_int32)
    def push_num_threads(location, thread, count):
        asked.append((ctypes.c_char_p.from_address(location + 16).value.count(b";"), thread, count))

    @ctypes.CFUNCTYPE(None, c_void_p, c_int32, ctypes.CFUNCTYPE(None, *[c_void_p] * 4), c_void_p, c_void_p)
    def fork_call(location, count, outlined, *shared):
        for _ in range(asked[-1][2]):
            outlined(None, None, *shared[:count])

    addresses = (ctypes.cast(function, c_void_p).value for function in (global_thread_num, push_num_threads, fork_call))
    patch_runtime("_kmp", openmp._Kmp(*addresses, location=openmp._kmp.location))
    patch_runtime("_gomp", 0)
    assert roll_call(5) == 5
    assert asked == [(6, 7, 5)]


def test_without_a_runtime_calls_use_one_thread_and_warn_once(patch_runtime):
    patch_runtime("FOUND", False)
    patch_runtime("_gomp", 0)  # so that starting a team would crash
    pool._without_a_pool.cache_clear()
    x = torch.randn(4099, 97)
    with threads(2), pytest.warns(UserWarning, match="run on one thread") as said:
        results = [attnkit.rms_norm(x) for _ in range(4)]  # the last are replays
    assert len(said) == 1
    for result in results:
        torch.testing.assert_close(result, torch.nn.functional.rms_norm(x, (97,), eps=1e-5))
