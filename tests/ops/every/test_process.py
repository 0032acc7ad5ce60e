"""Every operator, living in a process beside other threads, forks and PyTorch's own settings."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnkit
from attnkit.runtime import threads as team
from tests.support.accuracy import assert_identical
from tests.support.process import run_python, threads
from tests.support.samples import SAMPLES, THREADED, with_fresh_targets

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def test_the_table_has_every_public_operator():
    operators = set(attnkit.__all__) - {"Plan", "backend", "compat", "nn"}
    assert {name.partition(",")[0] for name in SAMPLES} == operators


def assert_repeats(run, monkeypatch):
    sizes, launch = set(), team.launch
    monkeypatch.setattr(team, "launch", lambda *arguments: (sizes.add(arguments[-1]), launch(*arguments)))
    with threads(3):
        expected = [result.clone() for result in run()]
        for _ in range(1000):
            results = run()
            with threads(1):
                assert all(map(torch.equal, results, expected))
                for result in results:
                    result.zero_()  # or memory that the next call fails to write would still be right
    assert 3 in sizes


def test_a_threaded_call_gives_the_same_bits_1000_times(sample, monkeypatch):
    call = with_fresh_targets(sample.make(THREADED))
    assert_repeats(lambda: sample.run(call), monkeypatch)


@pytest.mark.parametrize(("queries", "keys"), [(130, 130), (7, 3000), (1, 30_000)], ids=["rows", "split keys", "parts"])
def test_bfloat16_attention_gives_the_same_bits_1000_times(queries, keys, monkeypatch):
    """Some ISAs have products of their own for it, and idle threads take parts of a long decode."""
    q, k, v = (torch.randn(1, *sizes, 32).bfloat16() for sizes in ((queries, 4), (keys, 1), (keys, 1)))
    assert_repeats(lambda: attnkit.flash_attn(q, k, v, return_softmax_lse=True), monkeypatch)


def test_a_threaded_gradient_gives_the_same_bits_1000_times(monkeypatch):
    call = SAMPLES["layer_norm"].make(THREADED)
    inputs = [call[name].requires_grad_() for name in ("x", "weight")]
    y, seed = attnkit.layer_norm(*inputs), torch.randn_like(call["x"])
    assert_repeats(lambda: torch.autograd.grad(y, inputs, seed, retain_graph=True), monkeypatch)


def test_python_threads_may_call_at_once(sample):
    # Two threads share each shape, and so whatever is cached by shape.
    calls = [sample.make(length) for length in (THREADED, 40) for _ in range(2)]

    def repeat(call):
        torch.set_num_threads(2)
        return [sample.run(with_fresh_targets(call)) for _ in range(8)]

    with threads(2), ThreadPoolExecutor(len(calls)) as pool:
        assert_identical(list(pool.map(repeat, calls)), list(map(repeat, calls)))


@pytest.mark.parametrize("count", [1, 3])
def test_pytorch_keeps_its_thread_count_and_its_subnormals(sample, count):
    subnormals = torch.full((1 << 18,), 1e-40)  # enough for every thread of the pool to get some
    with threads(count):
        sample.run(sample.make(THREADED))
        assert torch.get_num_threads() == count
        assert (subnormals * 2).view(torch.int32).all()


@linux_only
def test_one_thread_means_one_thread():
    run_python("""
        import os, torch
        torch.set_num_threads(1)
        before = set(os.listdir("/proc/self/task"))
        from tests.support.samples import SAMPLES, THREADED
        for name, sample in SAMPLES.items():
            sample.run(sample.make(THREADED))
            assert set(os.listdir("/proc/self/task")) <= before and torch.get_num_threads() == 1, name
    """)


@linux_only
def test_forked_children_may_call_after_their_parent_used_threads():
    run_python("""
        import os, signal, torch
        from tests.support.samples import SAMPLES, THREADED
        calls = [(sample, sample.make(THREADED)) for sample in SAMPLES.values()]

        def results():
            return [x.view(torch.int8).numpy().tobytes() for sample, call in calls for x in sample.run(call)]

        torch.set_num_threads(1)
        alone = results()
        torch.set_num_threads(2)
        shared = results()

        def agrees(_=None):
            return results() == alone

        assert list(torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=agrees, timeout=60)) == [True, True]
        if os.fork() == 0:  # unlike a loader's workers, this child keeps the thread count
            signal.alarm(60)
            os._exit(0 if agrees() else 1)
        assert os.wait()[1] == 0
        assert results() == shared
    """)


@linux_only
@pytest.mark.parametrize("calls", [2000, pytest.param(100_000, marks=pytest.mark.large)])
def test_memory_stays_bounded_while_lengths_change(calls):
    run_python(f"from tests.support.soak import soak; soak({calls})")
