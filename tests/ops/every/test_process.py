"""Every operator, living in a process beside other threads, forks and PyTorch's own settings."""

import itertools
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import attnkit
from attnkit.runtime import threads as team
from attnkit.runtime.threads import Scratch
from tests.support.accuracy import assert_identical
from tests.support.process import run_python, stop_replays, threads
from tests.support.samples import SAMPLES, THREADED, with_fresh_targets

LAUNCHERS = (
    "backends/cpu/**/launch.py",
    "backends/cpu/merge.py",
    "backends/cpu/cache_write.py",
    "backends/cpu/planner/__init__.py",
    "ops/plan/result.py",
    "runtime/threads.py",
    "runtime/strided.py",
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def test_the_table_has_every_public_operator():
    others = {"Plan", "Report", "backend", "compat", "nn", "patch", "quantise_weight", "unpatch"}
    assert {name.partition(",")[0] for name in SAMPLES} == set(attnkit.__all__) - others


def assert_repeats(run, monkeypatch):
    sizes, launch = set(), team.launch
    monkeypatch.setattr(team, "launch", lambda *arguments: (sizes.add(arguments[-1]), launch(*arguments)))
    with threads(3):
        with monkeypatch.context() as patch:
            stop_replays(patch)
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


@pytest.mark.parametrize(("queries", "keys"), [(130, 130), (7, 3000), (1, 30_000)], ids=["rows", "split-KV", "parts"])
def test_bfloat16_attention_gives_the_same_bits_1000_times(queries, keys, monkeypatch):
    """Some ISAs have products of their own for it, and idle threads take parts of a long decode."""
    q, k, v = (torch.randn(1, *sizes, 32).bfloat16() for sizes in ((queries, 4), (keys, 1), (keys, 1)))
    assert_repeats(lambda: attnkit.flash_attn(q, k, v, return_softmax_lse=True), monkeypatch)


@pytest.mark.parametrize(
    ("name", "leaves", "length"),
    [
        ("layer_norm", ("x", "weight"), THREADED),
        ("flex_attention", ("query", "key", "value", "table"), THREADED),
        ("flash_attn, key_indices", "qkv", THREADED // 4),
        ("flash_attn, block map", "qkv", THREADED // 2),
    ],
)
def test_a_threaded_gradient_gives_the_same_bits_1000_times(name, leaves, length, monkeypatch):
    call = SAMPLES[name].make(length)
    inputs = [call[leaf].requires_grad_() for leaf in leaves]
    seed = torch.randn_like(y := SAMPLES[name].run(call)[0])
    assert_repeats(lambda: torch.autograd.grad(y, inputs, seed, retain_graph=True), monkeypatch)


def test_python_threads_may_call_at_once(sample):
    # Two threads share each shape, and so whatever is cached by shape.
    calls = [sample.make(length) for length in (THREADED, 40) for _ in range(2)]

    def repeat(call):
        torch.set_num_threads(2)
        return [sample.run(with_fresh_targets(call)) for _ in range(8)]

    with threads(2), ThreadPoolExecutor(len(calls)) as pool:
        assert_identical(list(pool.map(repeat, calls)), list(map(repeat, calls)))


def launcher_files():
    files = set()
    for pattern in LAUNCHERS:
        found = list(Path(attnkit.__file__).parent.glob(pattern))
        assert found, f"no file of attnkit matches {pattern}"
        files.update(map(str, found))
    return files


def at_each_line(handler, run):
    """Calls `handler` where a signal handler or a finaliser could run: before each line that launches a kernel."""
    files = launcher_files()

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in files:
            return None
        handler()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return run()
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("length", [9, 40], ids=["same shape", "larger shape"])
def test_a_call_may_begin_in_the_middle_of_another(sample, length):
    outer, inner, nested = sample.make(9), sample.make(length), []
    expected = [sample.run(with_fresh_targets(call)) for call in (outer, inner)]
    results = at_each_line(
        lambda: nested.append(sample.run(with_fresh_targets(inner))), lambda: sample.run(with_fresh_targets(outer))
    )
    assert_identical(results, expected[0])
    assert nested
    assert all(all(map(torch.equal, results, expected[1])) for results in nested)


def test_a_call_is_right_after_ctrl_c_at_any_line_of_another(sample):
    def interrupt():
        if not next(lines_left):
            raise KeyboardInterrupt

    call, lines = sample.make(9), []
    expected = sample.run(with_fresh_targets(call))
    at_each_line(lambda: lines.append(None), lambda: sample.run(with_fresh_targets(call)))
    for line in range(len(lines)):
        lines_left = itertools.count(line, -1)
        with suppress(KeyboardInterrupt):
            at_each_line(interrupt, lambda: sample.run(with_fresh_targets(call)))
        assert all(map(torch.equal, sample.run(with_fresh_targets(call)), expected))


def bytes_kept_by(run):
    """NumPy tells `tracemalloc` of its arrays."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def many_sequences(count):
    attnkit.flash_attn(*[torch.empty(count, 0, 1, 8)] * 3)


def many_tokens(count):
    x, cache = torch.zeros(count, 1, 1), torch.zeros(count, 1, 1, 1)
    attnkit.write_kv_cache(x, x, cache, cache.clone(), torch.arange(count))


@pytest.mark.parametrize("run", [many_sequences, many_tokens])
def test_large_scratch_memory_is_given_back(run):
    with threads(1):
        run(3)
        assert bytes_kept_by(lambda: run(2**20)) < 1 << 20


def test_ordinary_scratch_memory_is_kept_for_the_next_call(sample, monkeypatch):
    call, grown, reserve = sample.make(THREADED), [], Scratch.reserve
    stop_replays(monkeypatch)
    with threads(3):
        sample.run(call)  # which may drop buffers that were made for fewer threads
        sample.run(call)
        monkeypatch.setattr(
            Scratch, "reserve", lambda self, size: (grown.append(size > self._size), reserve(self, size))[1]
        )
        sample.run(call)
    assert bool(grown) == (sample is not SAMPLES["swiglu"])  # which needs none
    assert not any(grown)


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
