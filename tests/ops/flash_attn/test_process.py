"""Living in a process beside other threads, forks and PyTorch's own settings."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch

from tests.support.accuracy import assert_identical, attend
from tests.support.cases import FEW_ROWS, FEW_ROWS_SPLIT, MANY_ROWS, MANY_ROWS_SPLIT
from tests.support.process import run_python, threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@pytest.mark.large
def test_python_threads_may_call_at_once(backend):
    # Two threads share each shape, and so whatever is cached by shape.
    cases = (FEW_ROWS, MANY_ROWS, FEW_ROWS_SPLIT, MANY_ROWS_SPLIT)
    calls = [case.call(seed=seed) for case in cases for seed in range(2)]
    serial = [attend(call) for call in calls]
    count = torch.get_num_threads()

    def repeat(call):
        torch.set_num_threads(count)
        return [attend(call) for _ in range(5)]

    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(copy_context().run, repeat, call) for call in calls]
    assert_identical([future.result() for future in futures], [[expected] * 5 for expected in serial])


@pytest.mark.parametrize("count", [1, 3])
def test_pytorch_keeps_its_thread_count_and_its_subnormals(backend, count):
    subnormals = torch.full((1 << 18,), 1e-40)  # enough for every thread of the pool to get some
    with threads(count):
        attend(MANY_ROWS_SPLIT.call())
        assert torch.get_num_threads() == count
        assert (subnormals * 2).view(torch.int32).all()


@linux_only
def test_one_thread_means_one_thread():
    run_python("""
        import os, torch
        torch.set_num_threads(1)
        before = set(os.listdir("/proc/self/task"))
        import attnkit
        attnkit.flash_attn(*torch.randn(3, 1, 512, 4, 64))
        assert set(os.listdir("/proc/self/task")) <= before
        assert torch.get_num_threads() == 1
    """)


@linux_only
def test_forked_children_may_call_after_their_parent_used_threads():
    run_python("""
        import os, signal, numpy, torch, attnkit
        torch.set_num_threads(2)
        q, k, v = torch.randn(3, 1, 512, 4, 64)
        expected = attnkit.flash_attn(q, k, v).numpy()

        def agrees(_=None):
            return numpy.allclose(attnkit.flash_attn(q, k, v).numpy(), expected, atol=1e-6)

        assert list(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=agrees, timeout=60)) == [True] * 4

        if os.fork() == 0:  # unlike a loader's workers, this child keeps the thread count
            signal.alarm(60)
            os._exit(0 if agrees() else 1)
        assert os.wait()[1] == 0
        assert agrees()
    """)
