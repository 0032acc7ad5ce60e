"""Living in a process beside other threads and forks."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch

from tests.support.accuracy import assert_identical
from tests.support.norms import LONG, full_call, run
from tests.support.process import run_python, threads


def test_python_threads_may_call_at_once(backend):
    # Two threads share each shape, and so whatever is cached by shape.
    kinds = [("rms_norm", (300, 128)), ("layer_norm", (2, LONG)), ("rms_norm_backward", (300, 128))]
    calls = [(name, full_call(name, shape)) for name, shape in kinds for _ in range(2)]

    def repeat(name, call):
        torch.set_num_threads(2)
        return [run(name, call) for _ in range(5)]

    with threads(2):
        serial = [repeat(*call) for call in calls]
        with ThreadPoolExecutor(len(calls)) as pool:
            futures = [pool.submit(copy_context().run, repeat, *call) for call in calls]
    assert_identical([future.result() for future in futures], serial)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_may_call_after_its_parent_used_threads():
    run_python("""
        import os, signal, numpy, torch, attnkit
        torch.set_num_threads(2)
        x, weight = torch.randn(64, 16384), torch.randn(16384)

        def results():
            y, rstd = attnkit.rms_norm(x, weight, return_rstd=True)
            return [result.numpy() for result in (y, *attnkit.rms_norm_backward(y, x, rstd, weight))]

        expected = results()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(0 if all(numpy.allclose(a, b, atol=1e-3) for a, b in zip(results(), expected)) else 1)
        assert os.wait()[1] == 0
    """)
