"""A short run, and proof that the fuzzer notices each kind of fault."""

import functools
import pkgutil
import textwrap

import pytest
import torch

import attnkit
from attnkit.backends import current_choice
from attnkit.backends.cpu.merge import MergeLauncher
from attnkit.ops.merge_attention_states import _prepare
from tests.fuzz.supervisor import fuzz
from tests.fuzz.trial import Trial

MERGE = "merge_attention_states"
OTHER_NAMES = {"Plan", "Report", "backend", "compat", "nn", "patch", "unpatch"}


def test_2000_calls_have_no_fault():
    reports = list(fuzz(0, 2000))
    assert [report for report in reports if report.fault] == []
    operators = set(attnkit.__all__) - OTHER_NAMES | {"flash_attn_backward", "flex_attention_backward"}
    seen = {(report.operator, report.outcome) for report in reports}
    assert seen == {(operator, outcome) for operator in operators for outcome in ("accepted", "refused")}


def writes_an_input(run, operands):
    run(operands)
    operands["lses[0]"].neg_()


def writes_between_the_rows(run, operands):
    run(operands)
    out = operands["out"]
    if not out.is_contiguous():
        out.as_strided([out.numel()], [1]).nan_to_num_()


def writes_before_refusing(run, operands):
    run(operands)
    raise ValueError("out is refused")


def is_a_little_off(run, operands):
    run(operands)
    operands["lse"].mul_(1.00001)


def leaves_a_result_unwritten(run, operands):
    run(operands | {"lse": operands["lse"].clone()})


def faults_of(name, count=400):
    for seed in range(count):
        try:
            Trial(seed, name).run()
        except AssertionError as fault:
            yield str(fault)
        except ValueError:  # the valid call that may come before a mutated one
            continue


@pytest.fixture
def unprepared_merges():
    """A prepared call keeps the method that it found."""
    _prepare.cache_clear()
    yield
    _prepare.cache_clear()


@pytest.mark.usefixtures("unprepared_merges")
@pytest.mark.parametrize(
    ("planted", "message"),
    [
        (writes_an_input, "stray write: outside"),
        (writes_between_the_rows, "stray write: outside"),
        (writes_before_refusing, "stray write: before"),
        (is_a_little_off, "wrong result: number 1"),
        (leaves_a_result_unwritten, "wrong result: number 1 holds nan"),
    ],
)
def test_a_fault_in_a_kernel_is_noticed(planted, message, monkeypatch):
    run = MergeLauncher.run
    monkeypatch.setattr(
        MergeLauncher, "run", lambda self, x, buffers: planted(functools.partial(run, self, buffers=buffers), x)
    )
    assert any(fault.startswith(message) for fault in faults_of(MERGE))


@pytest.mark.parametrize(
    ("name", "int8_input", "error"),
    [("unpad_flash_attention", "q", 0.005), ("mla_preprocess", "w_down", 0.005), ("flash_attn", None, 1e-5)],
)
def test_a_small_error_in_an_int8_path_or_in_the_lse_is_noticed(name, int8_input, error, monkeypatch):
    operator = getattr(attnkit, name)

    @functools.wraps(operator)
    def planted(**call):
        results = operator(**call)
        last = results[-1] if isinstance(results, tuple) else results
        chosen = call[int8_input].dtype == torch.int8 if int8_input else last.dtype != call["q"].dtype == torch.bfloat16
        if chosen and current_choice().name != "reference":
            last.detach().mul_(1 + error)
        return results

    monkeypatch.setattr(attnkit, name, planted)
    assert any(fault.startswith("wrong result: number") for fault in faults_of(name))


@pytest.mark.parametrize(
    ("check", "name", "message"),
    [
        ("attnkit.ops.targets.Targets:check_disjoint", "write_kv_cache", "stray write"),
        ("attnkit.ops.norm.lower:checked_epsilon", "ada_layer_norm", "unclear error"),
    ],
)
def test_a_missing_check_is_noticed(check, name, message, monkeypatch):
    owner, attribute = check.split(":")
    monkeypatch.setattr(pkgutil.resolve_name(owner), attribute, lambda _, value: value)
    assert any(fault.startswith(message) for fault in faults_of(name))


def test_a_read_past_a_result_is_a_crash_of_its_own_seed():
    seed = next(seed for seed in range(1000) if Trial(seed).name == MERGE and Trial(seed).run() == "accepted")
    script = """
        import ctypes, sys
        from attnkit.backends.cpu.merge import MergeLauncher
        from tests.fuzz.worker import work

        def overrun(self, operands, buffers):
            ctypes.string_at(operands["lse"].data_ptr() - 1, operands["lse"].nbytes + 2)

        MergeLauncher.run = overrun
        work(*map(int, sys.argv[1:]))
    """
    crashed, next_one = fuzz(seed, seed + 2, worker=("-c", textwrap.dedent(script)))
    assert (crashed.seed, crashed.fault) == (seed, "crash: the worker ended with status -11")
    assert (next_one.seed, next_one.fault) == (seed + 1, None)
